//! Many popped messages that are not acknowledged: memory, and a crash.

use anyhow::{Context, Result};
use clap::Args;

use super::{QUEUES_PER_TOPIC, fill};
use crate::load::{Limit, PopPlan, SendPlan, Shape};
use crate::report::{Report, Target};
use crate::server::Setup;

const BODY_BYTES: usize = 128;
/// They are sent after the crash, and must be all that a pop then finds.
const WITNESSES: u64 = 1000;

#[derive(Args)]
pub struct Leases {
    /// The messages in flight. A group may have 100,000 in each of the 16 queues.
    #[arg(long, default_value = "1000000")]
    messages: u64,
    #[command(flatten)]
    setup: Setup,
}

impl Leases {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let mut cluster = self.setup.prepare()?.start_corestage(&[])?;
        let (generator, queues) = (
            cluster.generator,
            cluster.create_topic("leased", QUEUES_PER_TOPIC)?,
        );
        let mut admin = generator.admin()?;
        let starts = admin.ends(&queues)?;
        let plan = PopPlan {
            group: admin.create_group(&queues, &starts)?,
            topic: queues[0].topic.clone(),
            pops_in_flight: 4,
            acks: false,
        };
        let sends =
            |count| SendPlan::new(&queues, Shape::plain(BODY_BYTES), Limit::Requests(count));
        let sent = fill(&cluster, &sends(self.messages))?;
        let before = cluster.broker.pid().memory_mib()?;
        let popped = generator.pop(&plan, &sent)?;
        report.figure("messages in flight", popped.totals.messages as f64, "msg");
        report.figure(
            "rate of popping them",
            popped.messages_per_second(),
            "msg/s",
        );
        let growth = cluster.broker.pid().peak_memory_mib()? - before;
        report.judge("more memory", growth, "MiB", Target::Under(256.0));

        let ready = cluster.crash_and_restart()?.as_secs_f64();
        report.judge("ready after kill -9", ready, "s", Target::AtMost(2.0));
        let witnesses = fill(&cluster, &sends(WITNESSES))?;
        generator
            .pop(&plan, &witnesses)
            .context("popping after the crash")?;
        report.figure(
            "peak memory after the restart",
            cluster.broker.pid().peak_memory_mib()?,
            "MiB",
        );
        Ok(())
    }
}
