//! Large sends against fio, which shows what the disk takes when nothing else is done.

use std::num::NonZeroU32;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use corestage_shards::QueueOffset;

use super::{QUEUES_PER_TOPIC, fill};
use crate::latency::median;
use crate::load::{Limit, SendPlan, Shape};
use crate::report::{MIB, Report, Target};
use crate::server::{Bench, Pid, Setup};

/// Enough to have touched all of the broker's buffers.
const WARM_UP_BYTES: u64 = 128 << 20;

#[derive(Args)]
pub struct Bandwidth {
    /// Bytes in each body.
    #[arg(long, default_value = "16384", value_name = "BYTES")]
    size: NonZeroU32,
    /// What fio and the broker each write in a round.
    #[arg(long, default_value = "2048")]
    mib: NonZeroU32,
    /// Rounds of each, in turn. A figure is their median.
    #[arg(long, default_value = "5")]
    rounds: NonZeroU32,
    #[command(flatten)]
    setup: Setup,
}

struct Round {
    mib_per_second: f64,
    /// The longest that a write or a send took.
    stall_millis: f64,
}

/// The shares of a core that were used during a round.
struct Cpu {
    broker: f64,
    generator: f64,
}

impl Bandwidth {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let (bench, bytes) = (self.setup.prepare()?, u64::from(self.mib.get()) << 20);
        let mut rounds = Vec::new();
        for _ in 0..self.rounds.get() {
            let fio = run_fio(&bench, bytes)?;
            let (sends, cpu) = send(&bench, bytes, self.size.get())?;
            rounds.push((fio, sends, cpu));
        }
        let mut figure = |name: &str, unit, pick: fn(&(Round, Round, Cpu)) -> f64| {
            let values: Vec<f64> = rounds.iter().map(pick).collect();
            report.series(name, &values);
            report.figure(name, median(&values), unit);
            median(&values)
        };
        let fio = figure("fio writes", "MiB/s", |it| it.0.mib_per_second);
        let sends = figure("the broker takes bodies at", "MiB/s", |it| {
            it.1.mib_per_second
        });
        let fio_stall = figure("fio's longest write", "ms", |it| it.0.stall_millis);
        let stall = figure("the longest send", "ms", |it| it.1.stall_millis);
        figure("broker CPU", "%", |it| it.2.broker * 100.0);
        figure("generator CPU", "%", |it| it.2.generator * 100.0);
        let (share, stalls) = (sends / fio, stall / fio_stall);
        report.judge("bandwidth against fio", share, "x", Target::AtLeast(0.9));
        report.judge("stall against fio", stalls, "x", Target::AtMost(1.0));
        Ok(())
    }
}

/// Writes as a shard does, on the broker's cores: direct, into allocated space, with four writes of 1 MiB in flight.
fn run_fio(bench: &Bench, bytes: u64) -> Result<Round> {
    let directory = bench.directory()?;
    rustix::fs::sync();
    let output = Command::new("taskset")
        .args(["-c", &bench.server_cores, "fio", "--name=log", "--rw=write"])
        .args(["--direct=1", "--fallocate=native", "--ioengine=libaio"])
        .args(["--bs=1M", "--iodepth=4", "--output-format=json"])
        .arg(format!("--size={bytes}"))
        .current_dir(directory.path())
        .output()
        .context("cannot run taskset; install util-linux")?;
    ensure!(
        output.status.success(),
        "this scenario needs fio, which failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let results: serde_json::Value =
        serde_json::from_slice(&output.stdout).context("fio's results are not JSON")?;
    let number = |path: &str| {
        let value = results.pointer(&format!("/jobs/0/write/{path}"));
        (value.and_then(|it| it.as_f64())).with_context(|| format!("fio's results lack {path}"))
    };
    Ok(Round {
        mib_per_second: number("bw_bytes")? / MIB,
        stall_millis: number("lat_ns/max")? / 1e6,
    })
}

fn send(bench: &Bench, bytes: u64, body_bytes: u32) -> Result<(Round, Cpu)> {
    // Polling would count waiting for the disk as work.
    let cluster = bench.start_corestage(&["flushDiskType=ASYNC_FLUSH", "busyPollMicros=0"])?;
    let send = |queues, bytes: u64| {
        let limit = Limit::Requests(bytes.div_ceil(body_bytes.into()));
        let shape = Shape::plain(body_bytes as usize);
        fill(&cluster, &SendPlan::new(queues, shape, limit))
    };
    let warm_up = cluster.create_topic("warm-up", QUEUES_PER_TOPIC)?;
    let queues = cluster.create_topic("large", QUEUES_PER_TOPIC)?;
    rustix::fs::sync();
    send(&warm_up, WARM_UP_BYTES.min(bytes))?;
    let broker = cluster.broker.pid();
    let ((sent, generator_cpu), broker_cpu) =
        broker.cpu_during(|| Pid::own().cpu_during(|| send(&queues, bytes)))?;
    let starts = vec![QueueOffset(0); queues.len()];
    cluster.generator.read_back(&queues, &starts, &sent)?;
    let round = Round {
        mib_per_second: sent.totals.body_bytes as f64 / MIB / sent.elapsed.as_secs_f64(),
        stall_millis: sent.latencies.percentile_millis(100.0),
    };
    let cpu = Cpu {
        broker: broker_cpu.div_duration_f64(sent.elapsed),
        generator: generator_cpu.div_duration_f64(sent.elapsed),
    };
    Ok((round, cpu))
}
