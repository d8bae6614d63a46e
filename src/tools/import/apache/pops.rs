//! Finds the messages that POP consumers have yet to acknowledge, and copies them to `%RETRY%group`.
//!
//! A group's offset has passed what it has popped. Apache's broker notes each pop in a checkpoint, and each acknowledgement
//! beside it. Once the invisible time is over, it copies what is left to a retry topic for that group and topic. So a message
//! is owed if a checkpoint that is still open names it with no acknowledgement, or if it is unread in such a retry topic.

use std::collections::{BTreeMap, BTreeSet};

use corestage_shards::bulk::Place;
use corestage_shards::record::Record;
use corestage_shards::{
    Group, LogPosition, QueueId, QueueKey, QueueOffset, Timestamp, Topic, properties,
};
use foldhash::HashMap;
use serde::Deserialize;

use super::log::CommitLog;
use super::metadata::Metadata;
use super::queues::Queues;
use super::reader::Reader;
use crate::json;
use crate::model::{names, property};
use crate::tools::import::{Error, Result, Target};

/// The body of a checkpoint, of an acknowledgement, or of a batch of those.
#[derive(Deserialize)]
struct Note {
    #[serde(rename = "c", alias = "consumerGroup")]
    group: Group,
    #[serde(rename = "t", alias = "topic")]
    topic: Topic,
    #[serde(rename = "q", alias = "queueId")]
    queue: QueueId,
    #[serde(rename = "so", alias = "startOffset")]
    start: QueueOffset,
    #[serde(rename = "pt", alias = "popTime")]
    pop_time: Timestamp,
    #[serde(rename = "n", default)]
    count: u8,
    /// How far each message is from `start`. Without them, the messages follow each other.
    #[serde(rename = "d", default)]
    distances: Vec<u32>,
    /// A bit for each message that was acknowledged before the checkpoint was written.
    #[serde(rename = "bm", default)]
    acked_bits: i32,
    #[serde(rename = "ao", alias = "ackOffset", default)]
    acked: QueueOffset,
    #[serde(rename = "aol", alias = "ackOffsetList", default)]
    batch: Vec<QueueOffset>,
}

/// A message's offset, and the first offset and the time of the pop that took it.
type Delivery = (QueueOffset, QueueOffset, Timestamp);

#[derive(Default)]
struct Deliveries {
    popped: BTreeSet<Delivery>,
    acked: BTreeSet<Delivery>,
}

#[derive(Default)]
pub(super) struct Pops {
    open: BTreeMap<(Group, QueueKey), Deliveries>,
    /// Each message with its group, and whether its last delivery is yet to be counted in its record.
    owed: BTreeMap<(LogPosition, Group), bool>,
}

impl Pops {
    /// Takes a record of the revive topic that Apache's broker has not dealt with, or one that is on its way there.
    pub fn note(&mut self, record: &Record<'_>, at: LogPosition, log: &CommitLog) -> Result<()> {
        let tag = properties::get_str(record.properties, properties::TAGS);
        let Some(tag @ ("ck" | "ack" | "bAck")) = tag else {
            return Ok(());
        };
        let note: Note = json::from_slice(record.body).map_err(|_| {
            log.damaged(
                at,
                "a checkpoint or an acknowledgement of POP is unreadable",
            )
        })?;
        let queue = QueueKey::new(note.topic.as_str(), note.queue.0);
        let known = self.open.entry((note.group, queue)).or_default();
        let delivery = |offset| (offset, note.start, note.pop_time);
        match tag {
            "ack" => _ = known.acked.insert(delivery(note.acked)),
            "bAck" => known.acked.extend(note.batch.into_iter().map(delivery)),
            _ => {
                let is_open = |&it: &u32| note.acked_bits.checked_shr(it).unwrap_or(0) & 1 == 0;
                for index in (0..note.count.into()).filter(is_open) {
                    let distance = note.distances.get(index as usize).unwrap_or(&index);
                    known
                        .popped
                        .insert(delivery(note.start + u64::from(*distance)));
                }
            }
        }
        Ok(())
    }

    /// Takes each message that is carried over.
    pub fn queued(&mut self, record: &Record<'_>, at: LogPosition, metadata: &Metadata) {
        if let Some((group, _)) = metadata.pop_retry(record.topic)
            && metadata.offset(record.topic, group, record.queue_id) <= Some(record.queue_offset)
        {
            self.owed.insert((at, Group::new(group)), false);
        }
    }

    /// Call it after the last record. The copies get `store_time`.
    pub fn copy(
        mut self,
        (queues, metadata): (&Queues, &mut Metadata),
        store_time: Timestamp,
        reader: &mut Reader<'_>,
        to: &mut Target<'_>,
    ) -> Result<()> {
        for ((group, queue), Deliveries { popped, acked }) in std::mem::take(&mut self.open) {
            // After a kill the offset is an older one, and what lies past it comes again anyway.
            let next = metadata.offset(queue.topic.as_str(), group.as_str(), queue.id);
            let unacked = popped.difference(&acked).map(|it| it.0);
            let unacked =
                BTreeSet::from_iter(unacked.filter(|&it| next.is_none_or(|next| it < next)));
            for at in queues.positions(&queue, unacked)? {
                self.owed.insert((at, group.clone()), true);
            }
        }
        let mut ends = HashMap::default();
        for ((at, group), is_uncounted) in self.owed {
            let record = reader.record(at)?;
            let origin = metadata
                .pop_retry(record.topic)
                .map_or(record.topic, |it| it.1);
            let properties = property::replace(record.properties, property::RETRY_TOPIC, origin);
            if properties.len() > properties::BYTES_MAX {
                let what = format!(
                    "the group {group} has yet to acknowledge a message of {origin} whose properties are too long to be retried"
                );
                return Err(Error::Unsupported(
                    what,
                    "let its consumers finish, and import again",
                ));
            }
            let queue = QueueKey::new(&names::retry_topic(group.as_str()), 0);
            let first = metadata.ensure_retries(group.as_str());
            let end = ends
                .entry(queue.topic.clone())
                .or_insert(queues.end(&queue));
            let queue_offset = first.max(*end);
            *end = queue_offset + 1;
            let copy = Record {
                topic: queue.topic.as_str(),
                queue_id: queue.id,
                queue_offset,
                store_time,
                reconsume_times: record.reconsume_times.saturating_add(is_uncounted.into()),
                properties: &properties,
                ..record
            };
            super::add(copy, Place::Queue, to)?;
            to.report.unacknowledged += 1;
        }
        Ok(())
    }
}
