//! Reading a queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use super::QueueRange;
use crate::filter::Filter;
use crate::{QueueKey, QueueOffset};

/// The most pulls that wait on one shard.
pub const PARKED_PULLS_MAX: usize = 200_000;
/// A [`Reader`] with this much on its way gets no more. One reply may pass it.
pub const READER_BYTES_MAX: usize = 4 << 20;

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
    /// Counts `records` against the reader. Keep it until they have left for the socket.
    pub charge: Option<Charge>,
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
    /// There are messages, but the reader has too much on its way. Ask again when it [has room](Reader::has_room).
    Throttled,
    /// The pull would wait, but [`PARKED_PULLS_MAX`] already do.
    TooManyParked,
}

/// Whoever the pulls of one connection are for. It bounds the memory that a consumer who stops
/// reading can hold, however many of its pulls are woken at once.
#[derive(Debug, Default)]
pub struct Reader {
    charged_bytes: AtomicUsize,
    gone: AtomicBool,
}

impl Reader {
    pub fn has_room(&self) -> bool {
        self.charged_bytes.load(Ordering::Relaxed) < READER_BYTES_MAX
    }

    /// Keeps this reader's pulls from waiting. Those already parked end within a second or two.
    pub fn leave(&self) {
        self.gone.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Relaxed)
    }

    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        self.has_room().then(|| {
            self.charged_bytes.fetch_add(bytes, Ordering::Relaxed);
            Charge {
                reader: self.clone(),
                bytes,
            }
        })
    }
}

/// Bytes on their way to a [`Reader`], until this is dropped.
#[derive(Debug)]
pub struct Charge {
    reader: Arc<Reader>,
    bytes: usize,
}

impl Charge {
    pub(crate) fn resize(&mut self, bytes: usize) {
        self.reader
            .charged_bytes
            .fetch_add(bytes, Ordering::Relaxed);
        self.reader
            .charged_bytes
            .fetch_sub(std::mem::replace(&mut self.bytes, bytes), Ordering::Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.reader
            .charged_bytes
            .fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
