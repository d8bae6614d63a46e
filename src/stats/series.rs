//! One counter over the last minute, hour and day.
//!
//! A series notes the counter's value at the start of each step in which it moved. The value at the
//! start of any step is thus that of the first note from there on, and a quiet name takes no notes.

use std::collections::VecDeque;
use std::hash::Hash;
use std::time::Duration;

use foldhash::HashMap;

use super::counters::Volume;
use super::sample::per_second;

/// The most names with a series in each table of one core. A name takes 150 bytes, and 1.6 KiB after
/// a day of steady traffic. One that finds no room reports its traffic since the start.
const SERIES_MAX: usize = 32_768;
const SLOT_SECONDS: u64 = 10;

/// For the minute, the hour and the day: the slots in a step, and the whole steps in a period, which also has
/// the step that has begun.
const SCALES: [(u64, u64); 3] = [(1, 6), (60, 6), (360, 24)];

/// Counts the shortest steps from the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(u64);

impl Slot {
    pub fn at(uptime: Duration) -> Self {
        Self(uptime.as_secs() / SLOT_SECONDS)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Periods {
    pub minute: Period,
    pub hour: Period,
    pub day: Period,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Period {
    pub volume: Volume,
    pub length: Duration,
}

impl Period {
    /// `count`, which is one of this period's, for each of its seconds.
    pub fn rate(&self, count: u64) -> f64 {
        per_second(count, self.length)
    }

    fn add(&mut self, other: Self) {
        self.volume += other.volume;
        self.length = self.length.max(other.length);
    }
}

impl Periods {
    pub(super) fn add(&mut self, other: Self) {
        self.minute.add(other.minute);
        self.hour.add(other.hour);
        self.day.add(other.day);
    }
}

#[derive(Default)]
pub struct Series {
    /// At the end of the last slot.
    closed: Volume,
    /// For each scale: a step, and the value at its start.
    notes: [VecDeque<(u64, Volume)>; 3],
}

impl Series {
    pub fn close(&mut self, slot: Slot, total: Volume) {
        if total == self.closed {
            return;
        }
        // The name was deleted and made again.
        if total.requests < self.closed.requests {
            *self = Self::default();
        }
        for (notes, (step_slots, steps)) in self.notes.iter_mut().zip(SCALES) {
            let step = slot.0 / step_slots;
            if notes.back().is_none_or(|last| last.0 != step) {
                notes.retain(|note| note.0 + steps >= step);
                notes.push_back((step, self.closed));
            }
        }
        self.closed = total;
    }

    pub fn periods(&self, total: Volume, now: Duration) -> Periods {
        let [minute, hour, day] = std::array::from_fn(|index| {
            let (step_slots, steps) = SCALES[index];
            let first = (Slot::at(now).0 / step_slots).saturating_sub(steps);
            let note = self.notes[index].iter().find(|note| note.0 >= first);
            let start = note.map_or(self.closed, |note| note.1);
            Period {
                volume: total.since(start),
                length: now - Duration::from_secs(first * step_slots * SLOT_SECONDS),
            }
        });
        Periods { minute, hour, day }
    }
}

/// A series for each name of a table of counters.
pub struct SeriesTable<K>(HashMap<K, Series>);

impl<K> Default for SeriesTable<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Clone + Eq + Hash> SeriesTable<K> {
    pub fn close<V>(&mut self, slot: Slot, counts: &HashMap<K, V>, part: fn(&V) -> Volume) {
        let mut known = 0;
        self.0.retain(|name, series| {
            let total = counts.get(name).map(part);
            known += usize::from(total.is_some());
            total.map(|total| series.close(slot, total)).is_some()
        });
        if known == counts.len() {
            return;
        }
        for (name, total) in counts.iter().map(|(name, counts)| (name, part(counts))) {
            if self.0.len() == SERIES_MAX {
                return;
            }
            if total.requests > 0 && !self.0.contains_key(name) {
                self.0.entry(name.clone()).or_default().close(slot, total);
            }
        }
    }

    pub fn periods(&self, name: &K, total: Volume, now: Duration) -> Option<Periods> {
        let whole = Period {
            volume: total,
            length: now,
        };
        (total.requests > 0).then(|| match self.0.get(name) {
            Some(series) => series.periods(total, now),
            None if self.0.len() < SERIES_MAX => Series::default().periods(total, now),
            None => Periods {
                minute: whole,
                hour: whole,
                day: whole,
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn volume(count: u64) -> Volume {
        Volume {
            requests: count,
            messages: count,
            bytes: count,
        }
    }

    fn sums(series: &Series, total: u64, second: u64) -> [u64; 3] {
        let Periods { minute, hour, day } =
            series.periods(volume(total), Duration::from_secs(second));
        [minute, hour, day].map(|period| period.volume.messages)
    }

    #[test]
    fn steady_traffic_has_one_rate_in_every_period_and_bounded_notes() {
        let mut series = Series::default();
        for slot in 0..20_000 {
            series.close(Slot(slot), volume((slot + 1) * 30));
        }
        let periods = series.periods(volume(200_005 * 3), Duration::from_secs(200_005));
        assert_eq!(periods.minute.volume.messages, 65 * 3);
        for period in [periods.minute, periods.hour, periods.day] {
            assert_eq!(period.rate(period.volume.messages), 3.0);
        }
        assert_eq!(series.notes.each_ref().map(VecDeque::len), [7, 7, 25]);
    }

    #[test]
    fn a_burst_shows_at_once_and_leaves_each_period_in_turn() {
        let mut series = Series::default();
        assert_eq!(sums(&series, 9, 15), [9, 9, 9]);
        series.close(Slot(1), volume(9));
        assert_eq!(sums(&series, 9, 79), [9, 9, 9]);
        assert_eq!(sums(&series, 9, 80), [0, 9, 9]);
        assert_eq!(sums(&series, 9, 4200), [0, 0, 9]);
        assert_eq!(sums(&series, 11, 90_000), [2, 2, 2]);
    }

    #[test]
    fn a_table_forgets_the_names_that_are_gone_and_has_a_bound() {
        let mut table = SeriesTable::default();
        let many = HashMap::from_iter((0..=SERIES_MAX).map(|name| (name, volume(5))));
        table.close(Slot(0), &many, |it| *it);
        assert_eq!(table.0.len(), SERIES_MAX);
        table.close(Slot(1), &HashMap::from_iter([(7, volume(2))]), |it| *it);
        assert_eq!(table.0.len(), 1);
        assert_eq!(sums(&table.0[&7], 2, 20), [2, 2, 2]);
    }
}
