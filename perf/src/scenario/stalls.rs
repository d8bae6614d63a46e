//! The longest turn of any core while the shards' large tables grow, are sealed, are swept and are woken.
//!
//! The broker measures turns by its threads' CPU time, so the machine need not be quiet.

mod filters;
mod watched;

use std::num::NonZeroU32;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use corestage::protocol::{PullHeader, Request, RequestCode};
use corestage_shards::QueueKey;

use self::watched::{Watched, park};
use super::fill;
use crate::client::{Connection, GROUP};
use crate::clock;
use crate::load::{Limit, SendPlan, Shape};
use crate::report::{Report, Target};
use crate::server::Setup;

const PULLS_PER_CONNECTION: u32 = 10_000;
const FILLER_BYTES: usize = 4096;

#[derive(Args)]
pub struct Stalls {
    /// Queues in all, each with a message.
    #[arg(long, default_value = "100000")]
    queues: NonZeroU32,
    /// Queues in each topic.
    #[arg(long, default_value = "100")]
    queues_per_topic: NonZeroU32,
    /// Groups, each with an offset in every queue.
    #[arg(long, default_value = "10")]
    groups: NonZeroU32,
    /// Pulls that one message wakes.
    #[arg(long, default_value = "100000")]
    pulls: NonZeroU32,
    /// Parked pulls with a long SQL92 filter.
    #[arg(long, default_value = "1600")]
    filtered_pulls: NonZeroU32,
    /// MiB to send once the tables are full. The default ends two segments.
    #[arg(long, default_value = "260")]
    filler_mib: u64,
    /// How long each phase is watched after its last request, for what the broker does in the background.
    #[arg(long, default_value = "2", value_parser = clock::seconds)]
    settle: Duration,
    /// The target for the longest turn, in milliseconds. At the broker's limits it is 20.
    #[arg(long, default_value = "5")]
    target_millis: f64,
    #[command(flatten)]
    setup: Setup,
}

impl Stalls {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let (bench, target) = (self.setup.prepare()?, Target::AtMost(self.target_millis));
        filters::run(
            &Watched::start(&bench, target, Duration::ZERO)?,
            self.filtered_pulls.get(),
            report,
        )?;

        let broker = Watched::start(&bench, target, self.settle)?;
        let (cluster, mut admin) = (&broker.cluster, broker.cluster.generator.admin()?);
        let (total, per_topic) = (self.queues.get(), self.queues_per_topic.get());
        let mut queues = Vec::new();
        for first in (0..total).step_by(per_topic as usize) {
            let count = per_topic.min(total - first);
            queues.extend(admin.create_topic(&format!("stalls-{first}"), count)?);
        }
        let filler = admin.create_topic("filler", 1)?;
        let offsets = queues.len() * self.groups.get() as usize;
        report.figure("queues", queues.len() as f64, "");
        report.figure("offsets", offsets as f64, "");

        broker.phase(report, "the queues begin", || {
            let one_each = Limit::Requests(queues.len() as u64);
            fill(
                cluster,
                &SendPlan::new(&queues, Shape::plain(200), one_each),
            )
            .map(drop)
        })?;
        broker.phase(report, "the offsets begin", || {
            let groups = (0..self.groups.get()).map(|number| format!("stalls-{number}"));
            groups
                .into_iter()
                .try_for_each(|group| broker.call_all(queues.iter().map(|it| commit(&group, it))))
        })?;
        broker.phase(report, "seals", || {
            let count = Limit::Requests((self.filler_mib << 20) / FILLER_BYTES as u64);
            fill(
                cluster,
                &SendPlan::new(&filler, Shape::plain(FILLER_BYTES), count),
            )
            .map(drop)
        })?;
        broker.phase(report, "retention", || {
            let expire = Request::new(RequestCode::UPDATE_BROKER_CONFIG).body("fileReservedTime=0");
            broker.call_all([expire])?;
            // The broker closes a connection that has been silent for two minutes.
            let mut admin = cluster.generator.admin()?;
            // A segment can go only once the snapshot behind it is written.
            for _ in 0..100 {
                broker.call_all([Request::new(RequestCode::DELETE_EXPIRED_COMMITLOG)])?;
                if admin.starts(&queues[..1])? == admin.ends(&queues[..1])? {
                    return Ok(());
                }
                sleep(Duration::from_millis(100));
            }
            anyhow::bail!("retention has not deleted the first segment; raise --filler-mib")
        })?;
        broker.phase(report, "a topic is deleted", || {
            let delete = Request::new(RequestCode::DELETE_TOPIC_IN_BROKER);
            broker.call_all([delete.field("topic", queues[0].topic.as_str())])
        })?;

        let (awaited, mut connections) = (cluster.create_topic("awaited", 1)?, Vec::new());
        broker.phase(report, "pulls are parked", || {
            for first in (0..self.pulls.get()).step_by(PULLS_PER_CONNECTION as usize) {
                let count = PULLS_PER_CONNECTION.min(self.pulls.get() - first);
                let mut connection = Connection::open(cluster.generator.broker)?;
                let pulls = (0..count).map(|_| PullHeader::new(GROUP, "awaited", 0, 0));
                let answered = park(&mut connection, pulls)?;
                ensure!(
                    answered.is_empty(),
                    "a pull was not parked: {:?}",
                    answered[0]
                );
                connections.push((connection, count));
            }
            Ok(())
        })?;
        broker.phase(report, "one message wakes them", || {
            fill(
                cluster,
                &SendPlan::new(&awaited, Shape::plain(200), Limit::Requests(1)),
            )?;
            for (connection, count) in &mut connections {
                for _ in 0..*count {
                    let reply = connection.await_reply()?.success()?;
                    ensure!(!reply.body().is_empty(), "a pull woke without a message");
                }
            }
            Ok(())
        })?;
        report.figure(
            "peak memory",
            cluster.broker.pid().peak_memory_mib()?,
            "MiB",
        );
        Ok(())
    }
}

fn commit(group: &str, queue: &QueueKey) -> Request {
    Request::new(RequestCode::UPDATE_CONSUMER_OFFSET)
        .field("consumerGroup", group)
        .field("topic", queue.topic.as_str())
        .field("queueId", queue.id.0)
        .field("commitOffset", 1)
}
