//! Bounds the sends that one core has on their way to one shard.
//!
//! A send that finds the budget spent still goes ahead, as it is in memory already, and then its
//! connection waits. So the budget is passed by at most one send for each connection, and however
//! hard others flood the shard, every connection keeps a place in its queue.

use std::cell::Cell;

use corestage_shards::signal::Signal;

/// Enough to keep a disk busy while one sync is under way.
pub const SENDS_MAX: usize = 4096;
/// For one shard, from all cores together.
const SHARD_BYTES_MAX: usize = 16 << 20;

pub struct Budget {
    sends: Cell<usize>,
    bytes: Cell<usize>,
    bytes_max: usize,
    eased: Signal,
}

impl Budget {
    pub fn new(cores: usize) -> Self {
        Self {
            sends: Cell::new(0),
            bytes: Cell::new(0),
            bytes_max: SHARD_BYTES_MAX / cores,
            eased: Signal::default(),
        }
    }

    /// Tells whether there is room for more.
    pub fn spend(&self, bytes: usize) -> bool {
        self.sends.update(|sends| sends + 1);
        self.bytes.update(|spent| spent + bytes);
        self.sends.get() < SENDS_MAX && self.bytes.get() < self.bytes_max
    }

    pub fn refund(&self, bytes: usize) {
        self.sends.update(|sends| sends - 1);
        self.bytes.update(|spent| spent - bytes);
        if self.is_half_free() {
            self.eased.notify();
        }
    }

    /// Waits for half of the budget, so that a connection resumes with room for a run of sends.
    pub async fn eased(&self) {
        self.eased.until(|| self.is_half_free()).await;
    }

    fn is_half_free(&self) -> bool {
        self.sends.get() <= SENDS_MAX / 2 && self.bytes.get() <= self.bytes_max / 2
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn many_small_sends_spend_the_budget_as_a_few_large_ones_do() {
        let budget = Budget::new(1);
        assert!((1..SENDS_MAX).all(|_| budget.spend(1)));
        assert!(!budget.spend(1));

        let (budget, quarter) = (Budget::new(2), SHARD_BYTES_MAX / 8);
        assert_eq!(
            [0; 4].map(|_| budget.spend(quarter)),
            [true, true, true, false]
        );
        let mut eased = pin!(budget.eased());
        budget.refund(quarter);
        assert!(block_on(poll_once(&mut eased)).is_none());
        budget.refund(quarter);
        assert!(block_on(poll_once(&mut eased)).is_some());
    }
}
