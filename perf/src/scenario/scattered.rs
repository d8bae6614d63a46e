//! What the broker reads from the disk for messages that lie far apart, by the kernel's count.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use corestage_shards::QueueOffset;

use super::{BODY_BYTES, QUEUES_PER_TOPIC, fill};
use crate::clock;
use crate::load::{Delivery, Limit, SendPlan, Shape};
use crate::report::{Report, Target};
use crate::server::{Bench, Setup};

const SMALL_BODY_BYTES: usize = 200;

#[derive(Args)]
pub struct Scattered {
    /// The queues that a scattered backlog is spread over.
    #[arg(long, default_value = "1024")]
    queues: NonZeroU32,
    /// Messages in each backlog, and timers. They must take many times the broker's cache.
    #[arg(long, default_value = "1000000")]
    messages: u64,
    /// How long after it is set a timer is due, at the least. Setting them all must take less.
    #[arg(long, default_value = "10", value_name = "SECONDS", value_parser = clock::seconds)]
    delay: Duration,
    /// The time over which the timers fall due, in random order.
    #[arg(long, default_value = "30", value_name = "SECONDS", value_parser = clock::seconds)]
    spread: Duration,
    #[command(flatten)]
    setup: Setup,
}

impl Scattered {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let (bench, many) = (self.setup.prepare()?, self.queues.get());
        for (queues, body_bytes, target) in [
            (many, BODY_BYTES, Some(Target::AtMost(5.0))),
            (many, SMALL_BODY_BYTES, None),
            (QUEUES_PER_TOPIC, BODY_BYTES, None),
        ] {
            let (read_per_served, rate) = drain(&bench, queues, body_bytes, self.messages)?;
            let backlog = format!("{queues} queues, {body_bytes} B");
            let name = format!("{backlog}: read for a byte served");
            match target {
                Some(target) => report.judge(name, read_per_served, "bytes", target),
                None => report.figure(name, read_per_served, "bytes"),
            }
            report.figure(format!("{backlog}: drained at"), rate, "msg/s");
        }
        report.judge(
            format!("read for a timer of {SMALL_BODY_BYTES} B"),
            fire(&bench, self.messages, self.delay, self.spread)?,
            "bytes",
            Target::AtMost(5000.0),
        );
        Ok(())
    }
}

/// Returns the bytes read for a byte served, and the messages served in a second.
fn drain(bench: &Bench, queues: u32, body_bytes: usize, messages: u64) -> Result<(f64, f64)> {
    let mut cluster = bench.start_corestage(&[])?;
    let queues = cluster.create_topic("backlog", queues)?;
    let plan = SendPlan {
        at_random: true,
        ..SendPlan::new(&queues, Shape::plain(body_bytes), Limit::Requests(messages))
    };
    let sent = fill(&cluster, &plan)?;
    // A new process has nothing in memory.
    cluster.crash_and_restart()?;
    let (broker, starts) = (cluster.broker.pid(), vec![QueueOffset(0); queues.len()]);
    let before = broker.disk_read_bytes()?;
    let received = cluster.generator.read_back(&queues, &starts, &sent)?;
    let read = broker.disk_read_bytes()? - before;
    ensure!(
        read >= received.record_bytes / 2,
        "the kernel counted {read} bytes, so most of the backlog did not come from a disk"
    );
    Ok((
        read as f64 / received.record_bytes as f64,
        received.messages_per_second(),
    ))
}

/// Returns the bytes read for each timer, until the last is in its queue.
fn fire(bench: &Bench, timers: u64, delay: Duration, spread: Duration) -> Result<f64> {
    let cluster = bench.start_corestage(&[])?;
    let queues = cluster.create_topic("timers", QUEUES_PER_TOPIC)?;
    let shape = Shape {
        delivery: Delivery::Timer { delay, spread },
        ..Shape::plain(SMALL_BODY_BYTES)
    };
    let (broker, starts) = (cluster.broker.pid(), vec![QueueOffset(0); queues.len()]);
    let before = broker.disk_read_bytes()?;
    let plan = SendPlan::new(&queues, shape, Limit::Requests(timers));
    let sent = fill(&cluster, &plan)?;
    ensure!(
        sent.elapsed < delay,
        "timers fell due while others were still being set; raise --delay"
    );
    cluster.generator.await_ends(&queues, &starts, &sent)?;
    let read = broker.disk_read_bytes()? - before;
    cluster.generator.read_back(&queues, &starts, &sent)?;
    Ok(read as f64 / timers as f64)
}
