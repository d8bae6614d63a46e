//! The count of the bytes that are on their way to clients. Shards add to it from any core.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// A [`Reader`] with this much on its way gets no more. One reply may pass it.
pub const READER_BYTES_MAX: usize = 4 << 20;
/// What a pull asks for at most with RocketMQ's default settings, unless it is one message.
pub const SMALL_REPLY_BYTES: usize = 256 << 10;

/// What may be on its way to several [`Reader`]s together. One reply from each shard may pass it.
///
/// The last quarter is for the small replies of readers that have taken all earlier ones. Consumers that keep up
/// therefore go on while others have stopped reading.
#[derive(Debug)]
pub struct ReplyBudget {
    charged_bytes: AtomicUsize,
    bytes_max: usize,
}

impl ReplyBudget {
    pub fn new(bytes_max: usize) -> Arc<Self> {
        Arc::new(Self {
            charged_bytes: AtomicUsize::new(0),
            bytes_max,
        })
    }

    pub fn charged_bytes(&self) -> usize {
        self.charged_bytes.load(Ordering::Relaxed)
    }

    /// Whether only the last quarter is left.
    pub fn is_short(&self) -> bool {
        self.charged_bytes() >= self.bytes_max / 4 * 3
    }
}

/// Whoever the pulls of one connection are for. It bounds the memory that a consumer who stops
/// reading can hold, however many of its pulls are woken at once.
#[derive(Debug)]
pub struct Reader {
    charged_bytes: AtomicUsize,
    budget: Arc<ReplyBudget>,
    gone: AtomicBool,
}

/// One that shares no budget with others.
impl Default for Reader {
    fn default() -> Self {
        Self::new(ReplyBudget::new(usize::MAX))
    }
}

impl Reader {
    pub fn new(budget: Arc<ReplyBudget>) -> Self {
        Self {
            charged_bytes: AtomicUsize::new(0),
            budget,
            gone: AtomicBool::new(false),
        }
    }

    pub fn charged_bytes(&self) -> usize {
        self.charged_bytes.load(Ordering::Relaxed)
    }

    /// Keeps this reader's pulls from waiting. Those already parked end within a second or two.
    pub fn leave(&self) {
        self.gone.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Relaxed)
    }

    pub fn has_room_for(&self, bytes: usize) -> bool {
        match self.charged_bytes() {
            0 if bytes <= SMALL_REPLY_BYTES => self.budget.charged_bytes() < self.budget.bytes_max,
            own => own < READER_BYTES_MAX && !self.budget.is_short(),
        }
    }

    /// `None` if there is no room for a reply of this size.
    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        self.has_room_for(bytes).then(|| self.charge_anyway(bytes))
    }

    /// For bytes that are in memory already.
    pub fn charge_anyway(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge {
            reader: self.clone(),
            bytes: 0,
        };
        charge.resize(bytes);
        charge
    }
}

/// Bytes on their way to a [`Reader`], until this is dropped.
#[derive(Debug)]
pub struct Charge {
    reader: Arc<Reader>,
    bytes: usize,
}

impl Charge {
    pub fn resize(&mut self, bytes: usize) {
        // The additions wrap too, so this also subtracts.
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        if change != 0 {
            let Reader { budget, .. } = &*self.reader;
            for count in [&self.reader.charged_bytes, &budget.charged_bytes] {
                count.fetch_add(change, Ordering::Relaxed);
            }
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_of_a_budget_is_for_small_replies_to_readers_that_keep_up() {
        let budget = ReplyBudget::new(1 << 20);
        let [stuck, large, small, late] = [0; 4].map(|_| Arc::new(Reader::new(budget.clone())));
        let held = stuck.charge(768 << 10).unwrap();
        assert!(stuck.charge(1).is_none() && large.charge(SMALL_REPLY_BYTES + 1).is_none());
        let last = small.charge(SMALL_REPLY_BYTES).unwrap();
        assert!(late.charge(1).is_none());
        drop((held, last));
        assert_eq!((budget.charged_bytes(), stuck.charged_bytes()), (0, 0));
        assert!(large.charge(16 << 20).is_some());
    }
}
