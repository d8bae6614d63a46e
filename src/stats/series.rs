//! One counter over the last minute, hour and day.
//!
//! A series notes the counter's value at the start of each step in which it moved. The value at the
//! start of any step is thus that of the first note from there on, and a quiet name takes no notes.

use std::cell::{Ref, RefCell};
use std::collections::VecDeque;
use std::hash::Hash;
use std::time::Duration;

use super::counters::{ByName, Volume};
use super::sample::per_second;
use crate::steps;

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
pub struct SeriesTable<K>(RefCell<ByName<K, Series>>);

impl<K> Default for SeriesTable<K> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Clone + Eq + Hash> SeriesTable<K> {
    /// It works in steps, and borrows `counts` anew for each name.
    pub async fn close<'a, V: 'a>(
        &self,
        slot: Slot,
        counts: impl Fn() -> Ref<'a, ByName<K, V>>,
        part: fn(&V) -> Volume,
    ) where
        K: 'a,
    {
        let len = || self.0.borrow().len();
        let close_or_forget = |place| {
            let mut table = self.0.borrow_mut();
            let (name, series) = table
                .get_index_mut(place)
                .expect("only this removes a series");
            match counts().get(name).map(part) {
                Some(total) => series.close(slot, total),
                None => drop(table.swap_remove_index(place)),
            }
        };
        steps::each(steps::places(len()), close_or_forget).await;
        let add_if_new = |place| {
            let (mut table, counts) = (self.0.borrow_mut(), counts());
            if let Some((name, total)) = counts.get_index(place).map(|(name, it)| (name, part(it)))
                && total.requests > 0
                && !table.contains_key(name)
            {
                table.entry(name.clone()).or_default().close(slot, total);
            }
        };
        let names = counts().len();
        let places = (0..names).take_while(|_| len() < SERIES_MAX.min(names));
        steps::each(places, add_if_new).await;
    }

    pub fn periods(&self, name: &K, total: Volume, now: Duration) -> Option<Periods> {
        let whole = Period {
            volume: total,
            length: now,
        };
        let table = self.0.borrow();
        (total.requests > 0).then(|| match table.get(name) {
            Some(series) => series.periods(total, now),
            None if table.len() < SERIES_MAX => Series::default().periods(total, now),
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
        let check = async {
            let table = SeriesTable::default();
            let counts = RefCell::new(ByName::from_iter(
                (0..=SERIES_MAX).map(|name| (name, volume(5))),
            ));
            table.close(Slot(0), || counts.borrow(), |it| *it).await;
            assert_eq!(table.0.borrow().len(), SERIES_MAX);
            counts.replace(ByName::from_iter([(7, volume(2))]));
            table.close(Slot(1), || counts.borrow(), |it| *it).await;
            assert_eq!(table.0.borrow().len(), 1);
            assert_eq!(sums(&table.0.borrow()[0], 2, 20), [2, 2, 2]);
        };
        corestage_shards::runtime::block_on(check).unwrap();
    }
}
