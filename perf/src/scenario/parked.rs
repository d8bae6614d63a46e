//! Many connections, each with a long poll that waits.
//!
//! The figure is the broker's own memory; the kernel's sockets are not in it. Afterwards every pull
//! must wake with a message, which shows that all were really parked.

use std::num::NonZeroU32;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use corestage::protocol::{Envelope, PullHeader, Request, RequestCode};
use corestage_shards::QueueKey;
use corestage_shards::record::Record;

use super::{BODY_BYTES, QUEUES_PER_TOPIC, fill};
use crate::client::{Connection, GROUP};
use crate::load::{Limit, SendPlan, Shape};
use crate::report::{Report, Target};
use crate::server::Setup;

/// Under the two minutes after which a broker closes a silent connection.
const PARK_MILLIS: i64 = 100_000;
const PULL: i32 = 1;
const FOLLOW_UP: i32 = 2;

#[derive(Args)]
pub struct Parked {
    /// Connections, each with one parked pull.
    #[arg(long, default_value = "10000")]
    connections: NonZeroU32,
    #[command(flatten)]
    setup: Setup,
}

impl Parked {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let cluster = self.setup.prepare()?.start_corestage(&[])?;
        let queues = cluster.create_topic("parked", QUEUES_PER_TOPIC)?;
        let (broker, count) = (cluster.broker.pid(), self.connections.get());
        let before_mib = broker.memory_mib()?;
        let kib_each = |now_mib: f64| (now_mib - before_mib) * 1024.0 / f64::from(count);

        let mut connections = Vec::new();
        for queue in queues.iter().cycle().take(count as usize) {
            let mut connection = Connection::open(cluster.generator.broker)?;
            park(&mut connection, queue)?;
            connections.push(connection);
        }
        report.figure("connections with a parked pull", count.into(), "");
        report.judge(
            "memory for each",
            kib_each(broker.peak_memory_mib()?),
            "KiB",
            Target::Under(64.0),
        );

        let start = Instant::now();
        let one_each = Limit::Requests(QUEUES_PER_TOPIC.into());
        fill(
            &cluster,
            &SendPlan::new(&queues, Shape::plain(BODY_BYTES), one_each),
        )?;
        for connection in &mut connections {
            let reply = connection
                .await_reply()?
                .success()
                .context("a parked pull did not wake")?;
            ensure!(
                Record::parse(reply.body()).is_some(),
                "a parked pull woke without a message"
            );
        }
        report.figure(
            "time to wake them all",
            start.elapsed().as_secs_f64() * 1e3,
            "ms",
        );
        report.figure(
            "memory for each, waking included",
            kib_each(broker.peak_memory_mib()?),
            "KiB",
        );
        Ok(())
    }
}

/// A parked pull gets no answer, so a second request shows when the broker has read it.
pub(super) fn park(connection: &mut Connection, queue: &QueueKey) -> Result<()> {
    let topic = queue.topic.as_str();
    PullHeader {
        suspend_timeout_millis: Some(PARK_MILLIS),
        ..PullHeader::new(GROUP, topic, queue.id.0.try_into()?, 0)
    }
    .encode(Envelope::call(PULL), connection.output());
    Request::new(RequestCode::GET_MAX_OFFSET)
        .field("topic", topic)
        .field("queueId", queue.id.0)
        .encode(Envelope::call(FOLLOW_UP), connection.output());
    let reply = connection.await_reply()?;
    ensure!(
        reply.opaque() == FOLLOW_UP,
        "the broker did not park a pull: {reply:?}"
    );
    Ok(())
}
