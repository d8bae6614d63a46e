//! The transactions that have no resolution yet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::log::entry::{Checks, Span};
use crate::tables::ChunkedMap;
use crate::{Group, LogPosition, OPEN_TRANSACTIONS_MAX, QueueOffset, Timestamp};

/// A producer group may hold this many transactions for each place that is still free. So one that never
/// answers stops at four fifths of the shard's places, and the next at four fifths of the rest.
const HELD_PER_FREE: usize = 4;

#[derive(Default, Deserialize)]
pub(crate) struct Transactions {
    /// By origin: where the half message was first stored.
    pub open: ChunkedMap<LogPosition, Transaction>,
    pub next_number: QueueOffset,
    /// Those of `open` whose half message failed to be read when that was last tried.
    #[serde(skip)]
    pub unreadable: BTreeSet<LogPosition>,
    /// How many of `open` each producer group has, if any.
    #[serde(skip)]
    held: BTreeMap<Group, usize>,
}

impl Transactions {
    pub fn has_room_for(&self, group: &Group) -> bool {
        let free = OPEN_TRANSACTIONS_MAX.saturating_sub(self.open.len());
        self.held.get(group).copied().unwrap_or(0) < free * HELD_PER_FREE
    }

    /// Opens a transaction, or replaces it with a later copy.
    pub(super) fn insert(&mut self, origin: LogPosition, transaction: Transaction) {
        *self.held.entry(transaction.group.clone()).or_default() += 1;
        if let Some(earlier) = self.open.insert(origin, transaction) {
            self.release(&earlier.group);
        }
    }

    pub(super) fn close(&mut self, origin: LogPosition) {
        self.unreadable.remove(&origin);
        if let Some(closed) = self.open.remove(&origin) {
            self.release(&closed.group);
        }
    }

    /// Works out what a snapshot leaves out.
    pub(super) fn counted(mut self) -> Self {
        for transaction in self.open.values() {
            *self.held.entry(transaction.group.clone()).or_default() += 1;
        }
        self
    }

    fn release(&mut self, group: &Group) {
        match self.held.get_mut(group) {
            Some(held) if *held > 1 => *held -= 1,
            _ => drop(self.held.remove(group)),
        }
    }
}

/// The producer group of a half message with these properties.
pub(crate) fn producer_group(properties: &[u8]) -> Group {
    Group::new(
        crate::properties::get_str(properties, crate::properties::PRODUCER_GROUP).unwrap_or(""),
    )
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Transaction {
    /// The newest copy of the half message.
    pub span: Span,
    pub number: QueueOffset,
    pub group: Group,
    pub since: Timestamp,
    pub immunity: Option<Duration>,
    pub checks: Checks,
    /// A resolution has arrived and is on its way into the log, so any other comes too late.
    #[serde(skip)]
    pub deciding: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn half(group: &Group) -> Transaction {
        Transaction {
            span: Span {
                position: LogPosition(0),
                bytes: 0,
            },
            number: QueueOffset(0),
            group: group.clone(),
            since: Timestamp(0),
            immunity: None,
            checks: Checks::default(),
            deciding: false,
        }
    }

    /// Opens as many as the group may.
    fn fill(transactions: &mut Transactions, group: &Group) -> usize {
        let before = transactions.open.len();
        while transactions.has_room_for(group) {
            transactions.insert(LogPosition(transactions.open.len() as u64), half(group));
        }
        transactions.open.len() - before
    }

    #[test]
    fn a_group_that_never_answers_leaves_room_for_the_others() {
        let (gone, other) = (Group::new("gone"), Group::new("other"));
        let mut transactions = Transactions::default();
        assert_eq!(fill(&mut transactions, &gone), 400_000);
        assert_eq!(fill(&mut transactions, &other), 80_000);
        assert!(transactions.has_room_for(&Group::new("third")));
    }

    #[test]
    fn a_transaction_counts_once_across_copies_and_snapshots() {
        let (group, mut transactions) = (Group::new("payers"), Transactions::default());
        for origin in [1, 2, 1] {
            transactions.insert(LogPosition(origin), half(&group));
        }
        assert_eq!(transactions.held[&group], 2);
        let parts = (
            Vec::from_iter(transactions.open.iter()),
            transactions.next_number,
        );
        let snapshot = postcard::to_stdvec(&parts).unwrap();
        let mut transactions = postcard::from_bytes::<Transactions>(&snapshot)
            .unwrap()
            .counted();
        for origin in [1, 1] {
            transactions.close(LogPosition(origin));
            assert_eq!(transactions.held[&group], 1);
        }
        transactions.close(LogPosition(2));
        assert!(transactions.held.is_empty());
    }
}
