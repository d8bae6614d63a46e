//! Many queues that all hold messages: filled, crashed and read back.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use corestage_shards::QueueOffset;

use super::{BODY_BYTES, MEMORY_MIB, RESTART_SECONDS, fill};
use crate::latency::peak;
use crate::load::{Limit, SendPlan, Shape};
use crate::report::{Report, Target};
use crate::server::{Pid, Setup};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Args)]
pub struct Queues {
    /// Queues in all.
    #[arg(long, default_value = "100000")]
    queues: NonZeroU32,
    /// Queues in each topic.
    #[arg(long, default_value = "100")]
    queues_per_topic: NonZeroU32,
    /// Messages of 1 KiB in each queue. The default fills several segments.
    #[arg(long, default_value = "5")]
    messages_per_queue: NonZeroU32,
    #[command(flatten)]
    setup: Setup,
}

impl Queues {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let mut cluster = self.setup.prepare()?.start_corestage(&[])?;
        let (total, per_topic) = (self.queues.get(), self.queues_per_topic.get());
        let mut admin = cluster.generator.admin()?;
        let mut queues = Vec::new();
        for first in (0..total).step_by(per_topic as usize) {
            queues.extend(
                admin.create_topic(&format!("queues-{first}"), per_topic.min(total - first))?,
            );
        }
        report.figure("queues", queues.len() as f64, "");

        let messages = u64::from(total) * u64::from(self.messages_per_queue.get());
        let plan = SendPlan::new(&queues, Shape::plain(BODY_BYTES), Limit::Requests(messages));
        let broker = cluster.broker.pid();
        let (sent, mut open_files) =
            broker.watch(SAMPLE_INTERVAL, Pid::open_files, || fill(&cluster, &plan))?;
        report.figure("send rate", sent.messages_per_second(), "msg/s");
        report.judge(
            "peak memory while filling",
            broker.peak_memory_mib()?,
            "MiB",
            MEMORY_MIB,
        );

        report.judge(
            "ready after kill -9",
            cluster.crash_and_restart()?.as_secs_f64(),
            "s",
            RESTART_SECONDS,
        );

        let starts = vec![QueueOffset(0); queues.len()];
        let read_back = || cluster.generator.read_back(&queues, &starts, &sent);
        let broker = cluster.broker.pid();
        let (received, open_files_later) =
            broker.watch(SAMPLE_INTERVAL, Pid::open_files, read_back)?;
        open_files.extend(open_files_later);
        report.figure("read-back rate", received.messages_per_second(), "msg/s");
        report.judge(
            "peak memory, restarting and reading back",
            broker.peak_memory_mib()?,
            "MiB",
            MEMORY_MIB,
        );
        report.judge(
            "most open files",
            peak(&open_files),
            "",
            Target::Under(1000.0),
        );
        Ok(())
    }
}
