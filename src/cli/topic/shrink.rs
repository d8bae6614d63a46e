//! Taking queues from a topic without hiding a message that somebody has yet to read.
//!
//! Producers go on writing to a queue until they next fetch the route, and a broker takes that for as
//! long as the queue can be read. So the queues are counted again once they are closed, and opened
//! again if anything came in between.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use corestage_shards::QueueId;
use smol_str::SmolStr;

use crate::cli::failure::{Done, Exit, Failure};
use crate::cli::output::{counted, joined};
use crate::model::TopicConfig;
use crate::tools::client::{Broker, Cluster, Error, Position, Queue};

/// Replaces `old` with `new`, which has fewer read queues. If that would hide messages, it only stops
/// the writes to the queues that go.
pub(super) fn shrink(
    cluster: &mut Cluster,
    broker: &Broker,
    old: &TopicConfig,
    new: &TopicConfig,
) -> Done {
    let address = broker.master()?;
    let draining = TopicConfig {
        write_queue_nums: new.write_queue_nums.min(old.write_queue_nums),
        ..old.clone()
    };
    cluster.put_topic(address, &draining)?;
    let going = Going::survey(cluster, broker, old, new.read_queue_nums)?;
    going.require_read(cluster)?;
    cluster.put_topic(address, new)?;
    going.require_read(cluster).or_else(|failure| {
        cluster.put_topic(address, &draining)?;
        Err(failure)
    })
}

/// The queues that are to go from one broker.
struct Going<'a> {
    broker: &'a Broker,
    topic: &'a str,
    ids: Range<u32>,
    /// The committed offsets of each group that reads the topic.
    offsets: BTreeMap<SmolStr, BTreeMap<i32, i64>>,
}

impl<'a> Going<'a> {
    fn survey(
        cluster: &mut Cluster,
        broker: &'a Broker,
        old: &'a TopicConfig,
        kept: u32,
    ) -> Result<Self, Error> {
        let (address, topic) = (broker.master()?, old.topic_name.as_str());
        let mut offsets = BTreeMap::new();
        for group in cluster.groups_of(address, topic)? {
            let places = cluster.progress(address, &group, Some(topic))?.into_iter();
            let places = places.map(|(queue, it)| (queue.queue_id, it.consumer_offset));
            offsets.insert(group, places.collect());
        }
        Ok(Self {
            broker,
            topic,
            ids: kept..old.read_queue_nums,
            offsets,
        })
    }

    fn require_read(&self, cluster: &mut Cluster) -> Done {
        // Held messages come first, so that one that is released meanwhile is found in its queue.
        let address = self.broker.master()?;
        let held = cluster.held_messages(address, self.topic, QueueId(self.ids.start))?;
        let (unread, behind) = self.unread(cluster)?;
        let mut hidden = Vec::new();
        if unread > 0 {
            let unread = counted(unread, "message");
            hidden.push(match behind.is_empty() {
                true => format!("{unread} that no group has read"),
                false => format!("{unread} not yet read by {}", joined(behind)),
            });
        }
        if held > 0 {
            hidden.push(counted(held, "delayed or uncommitted message"));
        }
        if hidden.is_empty() {
            return Ok(());
        }
        let problem = format!(
            "going down to {} would hide {}; the other queues of {} stay readable, and producers are told not to write to them",
            counted(self.ids.start, "queue"),
            hidden.join(" and "),
            self.topic,
        );
        Err(Failure::new(Exit::Failed, problem)
            .remedy("repeat this command once they are read, or add --force to hide them"))
    }

    /// How many messages some group has not passed, and those groups. With no group, all count.
    fn unread(&self, cluster: &mut Cluster) -> Result<(u64, BTreeSet<&SmolStr>), Error> {
        let (mut unread, mut behind) = (0, BTreeSet::new());
        for id in self.ids.clone() {
            let queue = Queue {
                broker: self.broker.name().clone(),
                id: QueueId(id),
                address: self.broker.master()?.clone(),
            };
            let start = cluster.locate(self.topic, &queue, Position::Start)?.0;
            let end = cluster.locate(self.topic, &queue, Position::End)?.0;
            let lags = self.offsets.iter().map(|(group, offsets)| {
                let offset = offsets.get(&(id as i32)).map_or(0, |&it| it.max(0) as u64);
                let lag = end.saturating_sub(offset.max(start));
                behind.extend((lag > 0).then_some(group));
                lag
            });
            unread = lags
                .max()
                .unwrap_or(end.saturating_sub(start))
                .saturating_add(unread);
        }
        Ok((unread, behind))
    }
}
