//! The timers whose message could not be read. They have left their segments' lists, and are still owed.

use std::collections::BTreeMap;
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use crate::log::entry::{StoredTimer, TimerKey};
use crate::{DelayLevel, LogPosition};

/// Beyond this many on one shard the disk is at fault as a whole, and delivery waits for it.
pub(crate) const SET_ASIDE_MAX: usize = 100_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Aside(BTreeMap<TimerKey, (LogPosition, DelayLevel)>);

impl Aside {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, key: TimerKey) -> Option<StoredTimer> {
        self.0.get_key_value(&key).map(timer)
    }

    pub fn iter(&self) -> impl Iterator<Item = StoredTimer> {
        self.0.iter().map(timer)
    }

    /// The first that lies before `end`, of those that fire after `after`.
    pub fn first_before(&self, end: LogPosition, after: Option<TimerKey>) -> Option<StoredTimer> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let mut rest = self.0.range((start, Bound::Unbounded)).map(timer);
        rest.find(|timer| timer.at < end)
    }

    /// One that is here already stays as it is: only a repair names it again, for a later copy that is lost.
    pub(super) fn add(&mut self, timer: StoredTimer) {
        self.0.entry(timer.key).or_insert((timer.at, timer.level));
    }

    pub(super) fn remove(&mut self, key: TimerKey) -> bool {
        self.0.remove(&key).is_some()
    }
}

fn timer((&key, &(at, level)): (&TimerKey, &(LogPosition, DelayLevel))) -> StoredTimer {
    StoredTimer { at, key, level }
}
