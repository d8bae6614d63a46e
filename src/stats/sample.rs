//! The totals of a broker at one moment, and what happened between two such moments.

use std::time::Duration;

use corestage_shards::LatencyHistogram;

use super::counters::{Totals, Volume};

/// Everything counts from the start, unless it came from [`Sample::since`].
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub uptime: Duration,
    pub sent: Volume,
    pub refused_sends: u64,
    pub send_latency: LatencyHistogram,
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
            send_latency: totals.send_latency.clone(),
            pulled: totals.pulls.moved,
            empty_pulls: totals.pulls.empty,
            busy,
        }
    }

    /// What was added after `earlier`. Its `uptime` is the time between the two.
    pub fn since(&self, earlier: &Self) -> Self {
        let uptime = self.uptime.saturating_sub(earlier.uptime);
        self.combine(
            earlier,
            uptime,
            u64::saturating_sub,
            Duration::saturating_sub,
        )
    }

    /// `count`, which is one of this sample's, for each second that the sample covers.
    pub fn rate(&self, count: u64) -> f64 {
        per_second(count, self.uptime)
    }

    pub(super) fn add(&mut self, other: &Self) {
        let uptime = self.uptime.max(other.uptime);
        *self = self.combine(other, uptime, u64::saturating_add, Duration::saturating_add);
    }

    fn combine(
        &self,
        other: &Self,
        uptime: Duration,
        counts: fn(u64, u64) -> u64,
        times: fn(Duration, Duration) -> Duration,
    ) -> Self {
        let (ours, theirs) = (&self.send_latency, &other.send_latency);
        Self {
            uptime,
            sent: combine(self.sent, other.sent, counts),
            refused_sends: counts(self.refused_sends, other.refused_sends),
            send_latency: LatencyHistogram {
                counts: std::array::from_fn(|at| counts(ours.counts[at], theirs.counts[at])),
                total: times(ours.total, theirs.total),
            },
            pulled: combine(self.pulled, other.pulled, counts),
            empty_pulls: counts(self.empty_pulls, other.empty_pulls),
            busy: times(self.busy, other.busy),
        }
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

/// The time within which this share of the requests ended, taken to be spread evenly in each bucket.
pub fn quantile(histogram: &LatencyHistogram, share: f64) -> Duration {
    let mut left = histogram.counts.iter().sum::<u64>() as f64 * share;
    let mut low = Duration::ZERO;
    for (bucket, &count) in histogram.counts.iter().enumerate() {
        let high = LatencyHistogram::bound(bucket);
        if count > 0 && left <= count as f64 {
            return low + (high - low).mul_f64(left / count as f64);
        }
        (left, low) = (left - count as f64, high);
    }
    Duration::ZERO
}

/// Less than a second counts as one, so that the first moments do not show wild rates.
pub(super) fn per_second(count: u64, time: Duration) -> f64 {
    count as f64 / time.as_secs_f64().max(1.0)
}

pub(super) fn combine(a: Volume, b: Volume, counts: fn(u64, u64) -> u64) -> Volume {
    Volume {
        requests: counts(a.requests, b.requests),
        messages: counts(a.messages, b.messages),
        bytes: counts(a.bytes, b.bytes),
    }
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

    #[test]
    fn a_quantile_lies_in_the_bucket_that_holds_it() {
        let mut histogram = LatencyHistogram::default();
        assert_eq!(quantile(&histogram, 0.99), Duration::ZERO);
        (0..98).for_each(|_| histogram.record(Duration::from_micros(10)));
        (0..2).for_each(|_| histogram.record(Duration::from_micros(1000)));
        assert_eq!(quantile(&histogram, 0.49), Duration::from_micros(16));
        assert_eq!(quantile(&histogram, 0.99), Duration::from_micros(768));
        assert_eq!(quantile(&histogram, 1.0), Duration::from_micros(1024));
    }
}
