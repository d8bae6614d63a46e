//! Which timers are pending. The timers themselves stay in the segments' indexes.
//!
//! - The active segment's index lists exactly its pending timers.
//! - A sealed segment's timers are settled strictly in the order of its list, so one cursor says which
//!   are left. [`Timers::is_next`] is the check that keeps it so.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::index::memory::MemoryIndex;
use crate::index::rows::TimerRow;
use crate::log::entry::TimerKey;
use crate::{DelayLevel, LevelProgress, LogPosition, QueueOffset, Timestamp};

/// The level of a timer that has a time instead.
pub(crate) const NO_LEVEL: DelayLevel = DelayLevel(0);
/// How many rows of a list are in memory at a time.
pub(crate) const ROWS_AHEAD: usize = 128;
/// To keep a level in order after the clock steps back or its delay is shortened, a timer waits this
/// much longer at most. Beyond it, being on time counts for more.
const ORDER_WAIT_MAX: Duration = Duration::from_secs(600);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timers {
    /// By the base of the segment. Only segments with pending timers have one.
    cursors: BTreeMap<LogPosition, Cursor>,
    levels: BTreeMap<DelayLevel, Level>,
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
    pending: u64,
    last_due: Timestamp,
}

impl Timers {
    /// The number and the due time of a new timer that is wanted at `due`.
    pub fn plan(&self, level: DelayLevel, due: Timestamp) -> (QueueOffset, Timestamp) {
        let Some(known) = self.levels.get(&level) else {
            return (QueueOffset(0), due);
        };
        let keeps_order =
            level != NO_LEVEL && known.pending > 0 && known.last_due.since(due) <= ORDER_WAIT_MAX;
        (
            known.scheduled,
            if keeps_order {
                due.max(known.last_due)
            } else {
                due
            },
        )
    }

    pub fn open(&mut self, level: DelayLevel, number: QueueOffset, due: Timestamp) {
        let level = self.levels.entry(level).or_default();
        level.pending = level.pending.saturating_add(1);
        if number >= level.scheduled {
            (level.scheduled, level.last_due) = (number + 1, due);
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
        let was_pending = if at >= active.base {
            active.has_timer(key)
        } else {
            self.pass(at, key)
        };
        if let Some(level) = self.levels.get_mut(&level).filter(|_| was_pending) {
            level.pending = level.pending.saturating_sub(1);
        }
    }

    fn pass(&mut self, at: LogPosition, key: TimerKey) -> bool {
        let found = self.cursors.range_mut(..=at).next_back();
        let Some((&base, cursor)) =
            found.filter(|(_, cursor)| at < cursor.segment_end && cursor.after < Some(key))
        else {
            return false;
        };
        cursor.after = Some(key);
        while cursor.ahead.front().is_some_and(|row| row.key <= key) {
            cursor.ahead.pop_front();
        }
        if key >= cursor.last {
            self.cursors.remove(&base);
        }
        true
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
    pub fn take_rows(&mut self, base: LogPosition, rows: Vec<TimerRow>) {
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

    pub fn pending(&self) -> u64 {
        self.levels
            .values()
            .fold(0, |sum, level| sum.saturating_add(level.pending))
    }

    pub fn progress(&self) -> Vec<LevelProgress> {
        let levels = self.levels.iter().filter(|&(&level, _)| level != NO_LEVEL);
        let progress = |(&level, known): (&DelayLevel, &Level)| LevelProgress {
            level,
            delivered: QueueOffset(known.scheduled.0.saturating_sub(known.pending)),
            scheduled: known.scheduled,
        };
        levels.map(progress).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_keeps_its_order_across_a_small_clock_step_but_not_a_large_one() {
        let (mut timers, level) = (Timers::default(), DelayLevel(3));
        timers.open(level, QueueOffset(0), Timestamp(1_000_000));
        assert_eq!(
            timers.plan(level, Timestamp(990_000)),
            (QueueOffset(1), Timestamp(1_000_000))
        );
        assert_eq!(
            timers.plan(level, Timestamp(1_000)),
            (QueueOffset(1), Timestamp(1_000))
        );
        assert_eq!(
            timers.plan(DelayLevel(4), Timestamp(990_000)),
            (QueueOffset(0), Timestamp(990_000))
        );
    }
}
