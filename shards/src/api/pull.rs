//! Reading a queue.

use std::sync::Arc;
use std::time::Duration;

use super::{Charge, QueueRange, Reader};
use crate::filter::Filter;
use crate::{QueueKey, QueueOffset};

/// The most pulls that wait on one shard.
pub const PARKED_PULLS_MAX: usize = 200_000;

#[derive(Clone, Debug)]
pub struct Pull {
    pub queue: QueueKey,
    pub offset: QueueOffset,
    pub filter: Filter,
    pub hot: PullLimit,
    /// Applies instead of `hot` when the first message is cold.
    pub cold: PullLimit,
    /// How long to wait at the queue's end for a matching message. Zero answers at once.
    pub wait: Duration,
    pub reader: Arc<Reader>,
}

/// The first message is returned whatever its size.
#[derive(Clone, Copy, Debug)]
pub struct PullLimit {
    pub messages: usize,
    pub bytes: usize,
}

#[derive(Debug)]
pub struct Pulled {
    pub status: PullStatus,
    pub next_offset: QueueOffset,
    pub range: QueueRange,
    /// Records in the wire layout, one after another.
    pub records: Vec<u8>,
    pub message_count: usize,
    /// How far the last message looked at lies behind the log's end.
    pub behind_bytes: u64,
    /// Counts `records` against the reader. Keep it until the connection counts them.
    pub charge: Option<Charge>,
    /// The room that a throttled pull lacked.
    pub wanted_bytes: usize,
}

impl Pulled {
    pub fn nothing(status: PullStatus, next_offset: QueueOffset, range: QueueRange) -> Self {
        Self {
            status,
            next_offset,
            range,
            records: Vec::new(),
            message_count: 0,
            behind_bytes: 0,
            charge: None,
            wanted_bytes: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PullStatus {
    Found,
    /// Messages were passed over and none matched. Go on from `next_offset`.
    NoMatch,
    /// The offset is the queue's end, and nothing came in time.
    AtEnd,
    /// `next_offset` is the queue's minimum.
    OffsetTooSmall,
    /// `next_offset` is the queue's end.
    OffsetTooLarge,
    /// The reader has come to want a message that it passed over. `next_offset` is its group's stored offset.
    SentBack,
    /// There are messages, but the reader or its budget has too much on its way. Ask again when it has less.
    Throttled,
    /// The pull would wait, but [`PARKED_PULLS_MAX`] already do.
    TooManyParked,
}
