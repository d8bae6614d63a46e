//! Many pending timers: memory, a crash, and then the lateness of others that fall due.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use corestage_shards::QueueOffset;

use super::{MEMORY_MIB, QUEUES_PER_TOPIC, RESTART_SECONDS, fill};
use crate::clock;
use crate::load::{Delivery, Limit, SendPlan, Shape};
use crate::report::{Report, Target};
use crate::server::Setup;

const HOUR: Duration = Duration::from_secs(3600);
/// Timers that are set just before the crash and must fire after it.
const WITNESSES: u64 = 1000;

#[derive(Args)]
pub struct Timers {
    /// Timers that stay pending: they are due in 2 to 48 hours, in random order.
    #[arg(long, default_value = "10000000")]
    pending: u64,
    /// Timers that fall due each second while lateness is measured.
    #[arg(long, default_value = "10000")]
    rate: NonZeroU32,
    /// How long lateness is measured.
    #[arg(long, default_value = "20", value_parser = clock::seconds)]
    seconds: Duration,
    /// How far ahead those timers are set.
    #[arg(long, default_value = "5", value_name = "SECONDS", value_parser = clock::seconds)]
    delay: Duration,
    /// Bytes in each body.
    #[arg(long, default_value = "128", value_name = "BYTES")]
    size: usize,
    #[command(flatten)]
    setup: Setup,
}

impl Timers {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let timer = |delay, spread| Shape {
            delivery: Delivery::Timer { delay, spread },
            ..Shape::plain(self.size)
        };
        let soon = timer(self.delay, Duration::ZERO);
        let mut cluster = self.setup.prepare()?.start_corestage(&[])?;
        let generator = cluster.generator;
        let pending = cluster.create_topic("pending", QUEUES_PER_TOPIC)?;
        let due = cluster.create_topic("due", QUEUES_PER_TOPIC)?;
        let empty = [QueueOffset(0); QUEUES_PER_TOPIC as usize];

        let sent = fill(
            &cluster,
            &SendPlan::new(
                &pending,
                timer(2 * HOUR, 46 * HOUR),
                Limit::Requests(self.pending),
            ),
        )?;
        report.figure("pending timers", sent.totals.messages as f64, "msg");
        report.figure("rate of setting them", sent.messages_per_second(), "msg/s");
        report.judge(
            "peak memory while setting them",
            cluster.broker.pid().peak_memory_mib()?,
            "MiB",
            MEMORY_MIB,
        );

        let witnesses = fill(
            &cluster,
            &SendPlan::new(&due, soon, Limit::Requests(WITNESSES)),
        )?;
        report.judge(
            "ready after kill -9",
            cluster.crash_and_restart()?.as_secs_f64(),
            "s",
            RESTART_SECONDS,
        );
        generator.read_back(&due, &empty, &witnesses)?;

        let plan = SendPlan {
            rate: Some(self.rate),
            ..SendPlan::new(&due, soon, Limit::Time(self.seconds))
        };
        let (sent, received) = generator.end_to_end(&[plan])?.remove(0);
        ensure!(
            sent.busy + received.expired == 0,
            "the broker refused or skipped timers"
        );
        report.figure(
            "timers that fell due",
            received.totals.messages as f64,
            "msg",
        );
        report.figure(
            "lateness p50",
            received.latencies.percentile_millis(50.0),
            "ms",
        );
        report.judge(
            "lateness p99",
            received.latencies.percentile_millis(99.0),
            "ms",
            Target::Under(20.0),
        );
        report.figure(
            "lateness max",
            received.latencies.percentile_millis(100.0),
            "ms",
        );
        report.judge(
            "peak memory after the restart",
            cluster.broker.pid().peak_memory_mib()?,
            "MiB",
            MEMORY_MIB,
        );

        ensure!(
            generator.admin()?.ends(&pending)? == empty,
            "pending timers fired hours early"
        );
        Ok(())
    }
}
