//! Creating topics one by one: the last must not be much slower than the first.

use std::num::NonZeroU32;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;

use crate::client::{Admin, PATIENCE};
use crate::clock;
use crate::latency::median;
use crate::report::{Report, Target};
use crate::server::Setup;

const QUEUES_PER_TOPIC: u32 = 4;

#[derive(Args)]
pub struct Topics {
    /// Topics to create.
    #[arg(long, default_value = "100000")]
    topics: NonZeroU32,
    /// Topics in each timed block.
    #[arg(long, default_value = "1000")]
    block: NonZeroU32,
    #[command(flatten)]
    setup: Setup,
}

impl Topics {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let (count, block) = (self.topics.get(), self.block.get());
        ensure!(
            count % block == 0 && count > block,
            "--topics must be two or more whole blocks"
        );
        let cluster = self.setup.prepare()?.start_corestage(&[])?;
        let topics: Vec<String> = (0..count).map(|number| format!("topic-{number}")).collect();
        let mut admin = cluster.generator.admin()?;
        let mut rates = Vec::new();
        for block in topics.chunks(block as usize) {
            let start = Instant::now();
            for topic in block {
                admin.create_topic(topic, QUEUES_PER_TOPIC)?;
            }
            rates.push(block.len() as f64 / start.elapsed().as_secs_f64());
        }
        let created = Instant::now();

        let (first, last) = (rates[0], rates[rates.len() - 1]);
        report.figure("topics", count.into(), "");
        report.figure("creation rate, first block", first, "1/s");
        report.figure("creation rate, median block", median(&rates), "1/s");
        report.figure("creation rate, last block", last, "1/s");
        report.series("creation rate", &rates);
        report.judge(
            "ratio of the last rate to the first",
            last / first,
            "x",
            Target::AtLeast(0.5),
        );

        let mut name_server = Admin::connect(cluster.name_server_address)?;
        clock::retry(PATIENCE, || {
            let routed = name_server.routed_topics()?;
            let missing = topics
                .iter()
                .filter(|&topic| !routed.contains(topic))
                .count();
            ensure!(
                missing == 0,
                "the name server lacks {missing} of the topics"
            );
            Ok(())
        })?;
        report.figure(
            "all known to the name server after",
            created.elapsed().as_secs_f64(),
            "s",
        );
        report.figure(
            "broker peak memory",
            cluster.broker.pid().peak_memory_mib()?,
            "MiB",
        );
        report.figure(
            "name server peak memory",
            cluster.name_server.pid().peak_memory_mib()?,
            "MiB",
        );
        Ok(())
    }
}
