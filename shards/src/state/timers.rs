//! Which timers are pending. The timers themselves stay in the segments' indexes.
//!
//! - The active segment's index lists exactly its pending timers.
//! - A sealed segment's timers are settled strictly in the order of its list, so one cursor says which
//!   are left. [`Timers::is_next`] is the check that keeps it so.
//! - A timer that cannot be read when its turn comes leaves its list for [`Aside`].

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::aside::Aside;
use crate::index::memory::MemoryIndex;
use crate::index::rows::TimerRow;
use crate::log::entry::{StoredTimer, TimerKey};
use crate::tables::ChunkedMap;
use crate::{DelayLevel, LevelProgress, LogPosition, QueueOffset, Timestamp};

/// The level of a timer that has a time instead.
pub(crate) const NO_LEVEL: DelayLevel = DelayLevel(0);
/// How many rows of a list are in memory at a time.
pub(crate) const ROWS_AHEAD: usize = 128;
/// To keep a level in order after the clock steps back, a timer waits this much longer at most. Beyond
/// it, being on time counts for more.
const ORDER_WAIT_MAX: Duration = Duration::from_secs(600);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timers {
    /// By the base of the segment. Only segments with pending timers have one.
    cursors: BTreeMap<LogPosition, Cursor>,
    levels: BTreeMap<DelayLevel, Level>,
    #[serde(skip)]
    pub(super) supplement: Supplement,
    /// Those of the pending timers that are to be discarded.
    #[serde(skip)]
    pub recalled: ChunkedMap<TimerKey, ()>,
    /// What repairs have given up. No replay has met the timers in there, so none is counted as pending.
    #[serde(skip)]
    pub given_up: Vec<Range<LogPosition>>,
}

/// What a snapshot holds of timers behind its other fields, where it may also end. Postcard encodes it.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Supplement {
    aside: Aside,
    /// The latest time at which each level took a timer.
    last_stored: BTreeMap<DelayLevel, Timestamp>,
}

#[derive(Serialize, Deserialize)]
struct Cursor {
    segment_end: LogPosition,
    /// The last timer that was settled, and the last of the list.
    after: Option<TimerKey>,
    last: TimerKey,
    /// The rows that follow `after`.
    #[serde(skip)]
    ahead: VecDeque<TimerRow>,
}

#[derive(Default, Serialize, Deserialize)]
struct Level {
    scheduled: QueueOffset,
    /// Without those that are set aside.
    pending: u64,
    last_due: Timestamp,
}

impl Timers {
    /// The number of a new timer that is wanted at `due`, and the first time at which it would follow
    /// all that are pending at its level.
    pub fn plan(&self, level: DelayLevel, due: Timestamp) -> (QueueOffset, Timestamp) {
        match self.levels.get(&level) {
            Some(known) if known.pending > 0 => (known.scheduled, due.max(known.last_due)),
            Some(known) => (known.scheduled, due),
            None => (QueueOffset(0), due),
        }
    }

    /// The number and the due time of a new timer that is stored `now` and wanted at `due`. It waits for
    /// earlier ones of its level only as far as the clock has stepped back, never for their longer delay.
    pub fn schedule(
        &self,
        level: DelayLevel,
        now: Timestamp,
        due: Timestamp,
    ) -> (QueueOffset, Timestamp) {
        let (number, in_order) = self.plan(level, due);
        (number, in_order.min(due + self.step_back(level, now)))
    }

    /// How far `now` is behind the level's earlier timers, unless that is too far to keep their order.
    fn step_back(&self, level: DelayLevel, now: Timestamp) -> Duration {
        let last = self.supplement.last_stored.get(&level);
        last.map(|last| last.since(now))
            .filter(|&step| step <= ORDER_WAIT_MAX)
            .unwrap_or_default()
    }

    pub fn open(
        &mut self,
        level: DelayLevel,
        number: QueueOffset,
        stored: Timestamp,
        due: Timestamp,
    ) {
        let last_stored = stored + self.step_back(level, stored);
        let known = self.levels.entry(level).or_default();
        known.pending = known.pending.saturating_add(1);
        if number >= known.scheduled {
            (known.scheduled, known.last_due) = (number + 1, due);
            if level != NO_LEVEL {
                self.supplement.last_stored.insert(level, last_stored);
            }
        }
    }

    /// Notes that the timer stored at `at` is settled. `active` must not have heard of that yet.
    pub fn settle(
        &mut self,
        at: LogPosition,
        key: TimerKey,
        level: DelayLevel,
        active: &MemoryIndex,
    ) {
        if self.supplement.aside.remove(key) {
            return;
        }
        self.unlist(StoredTimer { at, key, level }, active);
    }

    /// `active` must not have heard of that yet.
    pub fn set_aside(&mut self, timer: StoredTimer, active: &MemoryIndex) {
        self.unlist(timer, active);
        self.supplement.aside.add(timer);
    }

    pub fn is_recalled(&self, key: TimerKey) -> bool {
        self.recalled.contains_key(&key)
    }

    pub fn aside(&self) -> &Aside {
        &self.supplement.aside
    }

    fn unlist(&mut self, StoredTimer { at, key, level }: StoredTimer, active: &MemoryIndex) {
        let was_pending = if at >= active.base {
            active.has_timer(key)
        } else {
            self.pass(at, key)
        };
        if let Some(level) = self.levels.get_mut(&level).filter(|_| was_pending) {
            level.pending = level.pending.saturating_sub(1);
        }
    }

    /// Moves the cursor past a timer of a sealed segment. Says whether that was counted as pending.
    fn pass(&mut self, at: LogPosition, key: TimerKey) -> bool {
        let found = self.cursors.range_mut(..=at).next_back();
        let Some((&base, cursor)) =
            found.filter(|(_, cursor)| at < cursor.segment_end && cursor.after < Some(key))
        else {
            return false;
        };
        // A snapshot from before the repair still lists and counts it.
        let was_counted = !self.given_up.iter().any(|range| range.contains(&at))
            || cursor.ahead.front().is_some_and(|row| row.key == key);
        cursor.after = Some(key);
        while cursor.ahead.front().is_some_and(|row| row.key <= key) {
            cursor.ahead.pop_front();
        }
        if key >= cursor.last {
            self.cursors.remove(&base);
        }
        was_counted
    }

    /// Whether the cursor of the sealed segment that holds `at` has yet to pass `key`.
    pub fn is_ahead(&self, at: LogPosition, key: TimerKey) -> bool {
        let found = self.cursors.range(..=at).next_back();
        found.is_some_and(|(_, cursor)| at < cursor.segment_end && cursor.after < Some(key))
    }

    /// Starts a cursor for the active segment, which ends at `segment_end`.
    pub fn seal(&mut self, active: &MemoryIndex, segment_end: LogPosition) {
        if let Some(last) = active.timers_after(None).next_back() {
            let ahead = active.timers_after(None).take(ROWS_AHEAD).collect();
            self.cursors.insert(
                active.base,
                Cursor {
                    segment_end,
                    after: None,
                    last: last.key,
                    ahead,
                },
            );
        }
    }

    /// The segments whose next rows have to be read, each with the key that they follow.
    pub fn unread(&self) -> Vec<(LogPosition, Option<TimerKey>)> {
        let unread = self
            .cursors
            .iter()
            .filter(|(_, cursor)| cursor.ahead.is_empty());
        unread.map(|(&base, cursor)| (base, cursor.after)).collect()
    }

    /// Takes the rows that were read for an [unread](Self::unread) segment. None means that it has no more.
    pub fn take_rows(&mut self, base: LogPosition, mut rows: Vec<TimerRow>) {
        // Settling a row that this cursor does not cover would not move it, and the row would fire for ever.
        rows.retain(|&TimerRow { span, .. }| {
            let owner = self.cursors.range(..=span.position).next_back();
            owner.is_some_and(|(&at, cursor)| at == base && span.position < cursor.segment_end)
        });
        if rows.is_empty() {
            self.cursors.remove(&base);
        } else if let Some(cursor) = self.cursors.get_mut(&base) {
            cursor.ahead = rows.into();
        }
    }

    /// The last timer of a sealed segment that was settled, if it has pending ones.
    pub fn settled_through(&self, base: LogPosition) -> Option<Option<TimerKey>> {
        self.cursors.get(&base).map(|cursor| cursor.after)
    }

    /// The next rows of one sealed segment, or `None` if it has no pending timer.
    pub fn ahead(&self, base: LogPosition) -> Option<Vec<TimerRow>> {
        self.cursors
            .get(&base)
            .map(|cursor| cursor.ahead.iter().copied().collect())
    }

    /// The first timers whose due time is before `now`, in order. Unread segments are passed over.
    pub fn due(&self, active: &MemoryIndex, now: Timestamp) -> Vec<TimerRow> {
        let is_due = |row: &TimerRow| row.key.due < now;
        let mut due: Vec<TimerRow> = active
            .timers_after(None)
            .take(ROWS_AHEAD)
            .take_while(is_due)
            .collect();
        // Past the last row in memory of a list that goes on, the order is not known.
        let mut horizon = due.get(ROWS_AHEAD - 1).map(|row| row.key);
        for cursor in self.cursors.values() {
            due.extend(cursor.ahead.iter().copied().take_while(is_due));
            if let Some(end) = cursor
                .ahead
                .back()
                .map(|row| row.key)
                .filter(|&end| end < cursor.last)
            {
                horizon = Some(horizon.map_or(end, |horizon| horizon.min(end)));
            }
        }
        due.retain(|row| horizon.is_none_or(|horizon| row.key <= horizon));
        due.sort_unstable_by_key(|row| row.key);
        due
    }

    pub fn next_due(&self, active: &MemoryIndex) -> Option<Timestamp> {
        let heads = self
            .cursors
            .values()
            .filter_map(|cursor| cursor.ahead.front().copied());
        heads
            .chain(active.timers_after(None).next())
            .map(|row| row.key.due)
            .min()
    }

    /// Whether `row` may be settled now. A seal since it was picked can have put another before it.
    pub fn is_next(&self, row: &TimerRow, active: &MemoryIndex) -> bool {
        if row.span.position >= active.base {
            return active.has_timer(row.key);
        }
        let cursor = self.cursors.range(..=row.span.position).next_back();
        cursor.is_some_and(|(_, cursor)| cursor.ahead.front() == Some(row))
    }

    /// Drops the cursors of segments that start before `start`, and gives their bases.
    pub fn drop_before(&mut self, start: LogPosition) -> Vec<LogPosition> {
        let kept = self.cursors.split_off(&start);
        std::mem::replace(&mut self.cursors, kept)
            .into_keys()
            .collect()
    }

    /// With those that are recalled.
    pub fn pending(&self) -> u64 {
        let listed = self.levels.values().map(|level| level.pending);
        listed.fold(self.aside().len() as u64, u64::saturating_add)
    }

    pub fn progress(&self) -> Vec<LevelProgress> {
        let levels = self.levels.iter().filter(|&(&level, _)| level != NO_LEVEL);
        let progress = |(&level, known): (&DelayLevel, &Level)| {
            let aside = self.aside().iter().filter(|timer| timer.level == level);
            let owed = known.pending.saturating_add(aside.count() as u64);
            LevelProgress {
                level,
                delivered: QueueOffset(known.scheduled.0.saturating_sub(owed)),
                scheduled: known.scheduled,
            }
        };
        levels.map(progress).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEVEL: DelayLevel = DelayLevel(3);

    /// The due times of timers of one level, each stored at a time and with a delay, in seconds.
    fn due_times(sends: &[(i64, i64)]) -> Vec<i64> {
        let mut timers = Timers::default();
        let send = |&(now, delay): &(i64, i64)| {
            let [now, wanted] = [now, now + delay].map(|seconds| Timestamp(seconds * 1000));
            let (number, due) = timers.schedule(LEVEL, now, wanted);
            timers.open(LEVEL, number, now, due);
            due.0 / 1000
        };
        sends.iter().map(send).collect()
    }

    #[test]
    fn a_level_keeps_its_order_across_a_small_clock_step_but_not_a_large_one() {
        assert_eq!(
            due_times(&[(1000, 10), (990, 10), (995, 10), (1001, 10)]),
            [1010, 1010, 1010, 1011]
        );
        assert_eq!(due_times(&[(1000, 10), (1, 10), (2, 10)]), [1010, 11, 12]);
    }

    #[test]
    fn a_shortened_level_holds_no_new_timer_behind_an_old_one() {
        assert_eq!(
            due_times(&[(1000, 300), (1001, 2), (1002, 2)]),
            [1300, 1003, 1004]
        );
        assert_eq!(due_times(&[(1000, 300), (990, 2)]), [1300, 1002]);
    }
}
