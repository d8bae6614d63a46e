//! What a second core costs a send, and what the epoll back end costs: one connection, 16 queues, 64 in flight.
//!
//! The brokers take turns, and none polls. With two shards, half of the sends cross to the other core, which on a
//! machine with two cores is also the generator's.

use std::fs::File;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::{BODY_BYTES, QUEUES_PER_TOPIC, fill};
use crate::clock;
use crate::latency::median;
use crate::load::{Limit, SendPlan, Shape};
use crate::report::{Report, Target};
use crate::server::{Cluster, Setup};

const BACK_ENDS: [&str; 2] = ["uring", "epoll"];

#[derive(Args)]
pub struct Cores {
    /// Rounds for each broker.
    #[arg(long, default_value = "5")]
    rounds: NonZeroU32,
    /// The length of a round.
    #[arg(long, default_value = "1", value_parser = clock::seconds)]
    seconds: Duration,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Clone, Copy)]
struct Figures {
    rate: f64,
    cpu_micros: f64,
    /// For 1,000 sends.
    sleeps: f64,
}

impl Cores {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let mut bench = self.setup.prepare()?;
        let mut cpus = bench.server_cpus()?;
        cpus.push(bench.generator_core);
        let mut brokers = Vec::new();
        for back_end in BACK_ENDS {
            for cores in [cpus[0].to_string(), format!("{},{}", cpus[0], cpus[1])] {
                bench.server_cores = cores;
                let settings = ["busyPollMicros=0", &format!("ioBackend={back_end}")];
                brokers.push((bench.start_corestage(&settings)?, Vec::new()));
            }
        }
        // The first round is a warm-up.
        for _ in 0..=self.rounds.get() {
            for (cluster, rounds) in &mut brokers {
                rounds.push(round(cluster, self.seconds)?);
            }
        }
        let medians = Vec::from_iter(brokers.iter().map(|(_, rounds)| medians(&rounds[1..])));
        for (back_end, pair) in BACK_ENDS.iter().zip(medians.chunks(2)) {
            for (shards, it) in ["one shard", "two shards"].iter().zip(pair) {
                report.figure(format!("{back_end}, {shards}: rate"), it.rate, "msg/s");
                report.figure(format!("{back_end}, {shards}: CPU"), it.cpu_micros, "µs");
            }
            let name = format!("{back_end}: CPU for a send, two shards against one");
            let ratio = pair[1].cpu_micros / pair[0].cpu_micros;
            report.judge(name, ratio, "x", Target::AtMost(1.2));
            let name = format!("{back_end}: sleeps for 1,000 sends that cross");
            report.judge(name, 2.0 * pair[1].sleeps, "", Target::AtMost(20.0));
        }
        let ratio = medians[2].rate / medians[0].rate;
        report.judge(
            "rate on epoll against uring",
            ratio,
            "x",
            Target::AtLeast(0.7),
        );
        Ok(())
    }
}

fn round(cluster: &Cluster, length: Duration) -> Result<Figures> {
    let queues = cluster.create_topic("cores", QUEUES_PER_TOPIC)?;
    let (generator, broker) = (cluster.generator, cluster.broker.pid());
    let starts = generator.admin()?.ends(&queues)?;
    let plan = SendPlan::new(&queues, Shape::plain(BODY_BYTES), Limit::Time(length));
    let sleeps = || broker.threads_sleeps(|name| name.starts_with("core-"));
    let slept_before = sleeps()?;
    let (sent, cpu) = broker.cpu_during(|| fill(cluster, &plan))?;
    let (slept, messages) = (sleeps()? - slept_before, sent.totals.messages as f64);
    generator.read_back(&queues, &starts, &sent)?;
    rustix::fs::syncfs(File::open(cluster.store())?)?;
    Ok(Figures {
        rate: sent.messages_per_second(),
        cpu_micros: cpu.as_secs_f64() * 1e6 / messages,
        sleeps: slept as f64 * 1e3 / messages,
    })
}

fn medians(rounds: &[Figures]) -> Figures {
    let of = |figure: fn(&Figures) -> f64| median(&Vec::from_iter(rounds.iter().map(figure)));
    Figures {
        rate: of(|it| it.rate),
        cpu_micros: of(|it| it.cpu_micros),
        sleeps: of(|it| it.sleeps),
    }
}
