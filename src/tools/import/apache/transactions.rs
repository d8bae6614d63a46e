//! Finds the transactions that have no resolution, which is a commit or a rollback.
//!
//! Apache's broker stores a half message again for each check, and a resolution names just one of the copies. Here
//! all copies are one transaction, which any resolution settles, and so does a commit whose resolution a kill has lost.

use std::collections::{BTreeMap, VecDeque};

use corestage_shards::bulk::Place;
use corestage_shards::record::Record;
use corestage_shards::{LogPosition, QueueOffset, Timestamp, properties};
use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::identity;
use crate::broker::deferral::DeliveryOptions;
use crate::model::property;

const RESOLUTION_TAG: &[u8] = b"d";
/// A check can store its copy just after the resolution, so this many settled transactions are remembered.
const SETTLED_MAX: usize = 200_000;

/// An [`identity`], and where the transaction's first copy lies.
type Key = (u64, LogPosition);

#[derive(Default)]
pub(super) struct Transactions {
    open: BTreeMap<Key, Open>,
    by_offset: HashMap<QueueOffset, Key>,
    /// The end of the half topic.
    next: QueueOffset,
    settled: HashSet<u64>,
    settled_in_order: VecDeque<u64>,
}

pub(super) struct Open {
    /// Of the last copy.
    pub at: LogPosition,
    since: Timestamp,
    /// Each copy's offset in the half topic, and its position.
    copies: SmallVec<[(QueueOffset, LogPosition); 1]>,
}

impl Open {
    pub fn place(&self, last_copy: &Record<'_>) -> Place {
        Place::Transaction {
            since: self.since,
            immunity: DeliveryOptions::of(last_copy.properties).immunity(),
            checks: property::number(last_copy.properties, property::CHECK_TIMES).unwrap_or(0),
            expired: false,
        }
    }
}

impl Transactions {
    pub fn half(&mut self, record: &Record<'_>, at: LogPosition) {
        let has = |name| properties::get(record.properties, name).is_some();
        let is_copy = has(property::CHECK_TIMES) || has(property::TRANSACTION_NUMBER);
        let identity = identity(record);
        self.next = record.queue_offset + 1;
        let key = match self.find(identity).filter(|_| is_copy) {
            Some(key) => key,
            None if is_copy && self.settled.contains(&identity) => return,
            None => (identity, at),
        };
        let open = self.open.entry(key).or_insert(Open {
            at,
            since: record.store_time,
            copies: SmallVec::new(),
        });
        open.at = at;
        open.copies.push((record.queue_offset, at));
        self.by_offset.insert(record.queue_offset, key);
    }

    /// Takes a record of the topic of resolutions. 5.x lists many half messages in one.
    pub fn resolved(&mut self, record: &Record<'_>) {
        if properties::get(record.properties, properties::TAGS) != Some(RESOLUTION_TAG) {
            return;
        }
        for offset in String::from_utf8_lossy(record.body).split(',') {
            let offset = offset.parse().ok().map(QueueOffset);
            if let Some(&key) = offset.and_then(|offset| self.by_offset.get(&offset)) {
                self.settle(key);
            }
        }
    }

    /// Takes a record with the commit flag. A retry has that flag too, but never the same identity.
    pub fn committed(&mut self, record: &Record<'_>) {
        let half = LogPosition(record.prepared_offset.0 as u64);
        let has_half = |(_, open): &(&Key, &Open)| open.copies.iter().any(|copy| copy.1 == half);
        let found = self.all_with(identity(record)).find(has_half);
        if let Some((&key, _)) = found {
            self.settle(key);
        }
    }

    /// Takes a record that has run out of checks. An operator may resume it, so it does not count as settled.
    pub fn given_up(&mut self, record: &Record<'_>) {
        if let Some(key) = self.find(identity(record)) {
            self.close(key);
        }
    }

    /// The open ones in the log's order, and how many more the checker had left behind before `checked`.
    pub fn finish(self, checked: QueueOffset) -> (Vec<Open>, u64) {
        let unsettled = self.open.len();
        // A checker that is ahead of the log has stored copies which the log has lost.
        let is_open =
            |it: &Open| checked > self.next || it.copies.iter().any(|copy| copy.0 >= checked);
        let mut open: Vec<_> = self.open.into_values().filter(is_open).collect();
        open.sort_unstable_by_key(|it| it.at);
        let abandoned = (unsettled - open.len()) as u64;
        (open, abandoned)
    }

    fn find(&self, identity: u64) -> Option<Key> {
        self.all_with(identity).next().map(|(&key, _)| key)
    }

    fn all_with(&self, identity: u64) -> impl Iterator<Item = (&Key, &Open)> {
        self.open
            .range((identity, LogPosition(0))..=(identity, LogPosition(u64::MAX)))
    }

    fn settle(&mut self, key: Key) {
        self.close(key);
        if self.settled.insert(key.0) {
            self.settled_in_order.push_back(key.0);
        }
        if self.settled.len() > SETTLED_MAX
            && let Some(oldest) = self.settled_in_order.pop_front()
        {
            self.settled.remove(&oldest);
        }
    }

    fn close(&mut self, key: Key) {
        for (offset, _) in self.open.remove(&key).into_iter().flat_map(|it| it.copies) {
            self.by_offset.remove(&offset);
        }
    }
}
