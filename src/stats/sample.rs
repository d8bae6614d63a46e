//! The totals of a broker at one moment, and what happened between two such moments.

use std::time::Duration;

use super::counters::{Totals, Volume};

/// Everything counts from the start, unless it came from [`Sample::since`].
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub uptime: Duration,
    pub sent: Volume,
    pub refused_sends: u64,
    pub pulled: Volume,
    pub empty_pulls: u64,
    /// The time that the executors spent running tasks, up to the last whole second.
    pub busy: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    /// One for each whole second of uptime, without gaps, oldest first.
    pub seconds: Vec<Sample>,
    pub now: Sample,
}

impl Sample {
    pub(super) fn of(totals: &Totals, uptime: Duration, busy: Duration) -> Self {
        Self {
            uptime,
            sent: totals.sends.moved,
            refused_sends: totals.sends.refused.values().sum(),
            pulled: totals.pulls.moved,
            empty_pulls: totals.pulls.empty,
            busy,
        }
    }

    /// What was added after `earlier`. Its `uptime` is the time between the two.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            uptime: self.uptime.saturating_sub(earlier.uptime),
            sent: self.sent.since(earlier.sent),
            refused_sends: self.refused_sends.saturating_sub(earlier.refused_sends),
            pulled: self.pulled.since(earlier.pulled),
            empty_pulls: self.empty_pulls.saturating_sub(earlier.empty_pulls),
            busy: self.busy.saturating_sub(earlier.busy),
        }
    }

    /// `count`, which is one of this sample's, for each second that the sample covers.
    pub fn rate(&self, count: u64) -> f64 {
        per_second(count, self.uptime)
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.uptime = self.uptime.max(other.uptime);
        self.sent += other.sent;
        self.refused_sends += other.refused_sends;
        self.pulled += other.pulled;
        self.empty_pulls += other.empty_pulls;
        self.busy += other.busy;
    }
}

impl History {
    /// What happened in the last `seconds` and the one that has begun, or in as many as there are.
    pub fn last(&self, seconds: usize) -> Sample {
        let first = self.seconds.len().saturating_sub(seconds + 1);
        let start = self.seconds.get(first).filter(|it| !it.uptime.is_zero());
        start.map_or_else(|| self.now.clone(), |start| self.now.since(start))
    }

    /// Keeps the seconds that every core has.
    pub(super) fn sum(cores: &[Self]) -> Self {
        let mut sum = Self::default();
        cores.iter().for_each(|core| sum.now.add(&core.now));
        for second in cores.first().into_iter().flat_map(|core| &core.seconds) {
            let add = |mut sum: Sample, core: &Self| {
                let found = core
                    .seconds
                    .binary_search_by_key(&second.uptime, |it| it.uptime);
                sum.add(&core.seconds[found.ok()?]);
                Some(sum)
            };
            sum.seconds
                .extend(cores.iter().try_fold(Sample::default(), add));
        }
        sum
    }
}

/// Less than a second counts as one, so that the first moments do not show wild rates.
pub(super) fn per_second(count: u64, time: Duration) -> f64 {
    count as f64 / time.as_secs_f64().max(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A core that refuses `rate` sends in each second.
    fn core(seconds: std::ops::RangeInclusive<u64>, rate: u64) -> History {
        let sample = |second| Sample {
            uptime: Duration::from_secs(second),
            refused_sends: second * rate,
            ..Sample::default()
        };
        History {
            now: sample(21),
            seconds: seconds.map(sample).collect(),
        }
    }

    #[test]
    fn cores_add_up_although_one_has_ticked_and_the_other_has_not() {
        let sum = History::sum(&[core(10..=20, 3), core(11..=21, 4)]);
        assert_eq!(sum.seconds.len(), 10);
        for (asked, seconds) in [(2, 3), (600, 10)] {
            let last = sum.last(asked);
            assert_eq!(last.refused_sends, seconds * 7);
            assert_eq!(last.rate(last.refused_sends), 7.0);
        }
    }
}
