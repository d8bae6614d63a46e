//! Where a group starts on a queue in which it has no offset.
//!
//! A group that has offsets in the topic must miss nothing in a queue that was added later. But a new
//! group has such offsets too, as soon as its first member commits, and it asked to leave out what was
//! there before. So the time at which a group first asks about a topic is kept, in memory. Without it
//! the group reads too much rather than too little.

use corestage_shards::{Group, QueueOffset, QueueRange, Timestamp, Topic};
use indexmap::IndexMap;

use crate::model::ConsumeFromWhere;

/// Past it, the older half is forgotten.
const STARTS_MAX: usize = 100_000;

#[derive(Default)]
pub struct Starts(IndexMap<(Group, Topic), Timestamp>);

impl Starts {
    /// Notes that a group with no offset in the topic has asked for one.
    pub fn begin(&mut self, group: Group, topic: Topic, now: Timestamp) {
        if self.0.len() >= STARTS_MAX {
            self.0.drain(..STARTS_MAX / 2);
        }
        self.0.insert((group, topic), now);
    }

    pub fn began(&self, group: Group, topic: Topic) -> Option<Timestamp> {
        self.0.get(&(group, topic)).copied()
    }
}

/// For a group with offsets in other queues of the topic. `first_since_began` is the queue's first
/// offset from the time when the group began, if that is known. `None` leaves it to the client.
pub fn start_of_known_group(
    range: QueueRange,
    first_since_began: Option<QueueOffset>,
    from_where: Option<ConsumeFromWhere>,
) -> Option<QueueOffset> {
    use ConsumeFromWhere::{ConsumeFromFirstOffset, ConsumeFromTimestamp};
    match (first_since_began.filter(|&it| it > range.min), from_where) {
        (None, _) => Some(range.min),
        // Those two reach further back by themselves.
        (_, None | Some(ConsumeFromFirstOffset | ConsumeFromTimestamp)) => None,
        (first, Some(_)) => first,
    }
}
