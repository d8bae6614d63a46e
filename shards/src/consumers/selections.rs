//! What the members of a group take from a topic, as far as a shard needs to know.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use crate::QueueOffset;
use crate::filter::Filter;

/// One connection's time in one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberId(pub u64);

/// Equal for members whose expressions select alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SelectionId(u64);

impl SelectionId {
    /// `canonical` is the same text for expressions that mean the same.
    pub fn of(canonical: &str) -> Self {
        Self(xxh3_64(canonical.as_bytes()))
    }
}

/// The messages of a topic that some members take.
#[derive(Clone, Debug)]
pub struct Selection {
    pub id: SelectionId,
    pub filter: Filter,
    /// For operators.
    pub description: Arc<str>,
}

/// Who pulls or commits.
#[derive(Clone, Debug, Default)]
pub struct Consumer {
    /// `None` for a connection that no heartbeat has subscribed to the topic in clustering mode.
    pub member: Option<(MemberId, SelectionId)>,
    /// Every selection in the group, while its members disagree about the topic.
    pub disagreement: Option<Arc<[Selection]>>,
}

/// A group's place in one queue. Every figure for lag comes from here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueProgress {
    pub stored: Option<QueueOffset>,
    /// The first message that the group has yet to pass and that the queue still has, or `end`.
    pub next: QueueOffset,
    pub end: QueueOffset,
    /// The messages from `next` to `end`. Gaps do not count, nor do messages that were popped and acknowledged.
    pub lag: u64,
    /// The part of the lag that is hidden by leases.
    pub in_flight: u64,
    /// The part that has been popped, is not hidden any more and waits to be popped again.
    pub retrying: u64,
    /// The part of the lag that the queue's reader has passed already.
    pub held_messages: u64,
    pub held: Option<HeldOffset>,
}

/// Why a stored offset is behind the one that was committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldOffset {
    pub committed: QueueOffset,
    /// The description of the selection that wants the message.
    pub wanted_by: Arc<str>,
}
