//! Keeps a warning that repeats from flooding the log.

use std::cell::RefCell;
use std::time::{Duration, Instant};

/// Admits a few warnings of each key in each period, and counts the rest.
pub struct Limiter<K = ()> {
    per_period: u32,
    period: Duration,
    /// Past this many keys in a period, warnings of further ones are dropped.
    keys_max: usize,
    recent: RefCell<Vec<Usage<K>>>,
}

struct Usage<K> {
    key: K,
    since: Instant,
    admitted: u32,
    dropped: u64,
}

impl<K: PartialEq> Limiter<K> {
    pub const fn new(per_period: u32, period: Duration, keys_max: usize) -> Self {
        Self {
            per_period,
            period,
            keys_max,
            recent: RefCell::new(Vec::new()),
        }
    }

    /// If this warning may be written, how many of its key were dropped since the last one.
    pub fn admit(&self, key: K, now: Instant) -> Option<u64> {
        let mut recent = self.recent.borrow_mut();
        let is_over = |usage: &Usage<K>| now - usage.since >= self.period;
        let Some(usage) = recent.iter_mut().find(|usage| usage.key == key) else {
            if recent.len() == self.keys_max {
                recent.retain(|usage| !is_over(usage));
            }
            if recent.len() == self.keys_max {
                return None;
            }
            recent.push(Usage {
                key,
                since: now,
                admitted: 1,
                dropped: 0,
            });
            return Some(0);
        };
        if is_over(usage) {
            (usage.since, usage.admitted) = (now, 0);
        }
        if usage.admitted == self.per_period {
            usage.dropped += 1;
            return None;
        }
        usage.admitted += 1;
        Some(std::mem::take(&mut usage.dropped))
    }
}

impl Limiter {
    /// For the warnings of one place, whatever they say.
    pub const fn once_in(period: Duration) -> Self {
        Self::new(1, period, 1)
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.admit((), now).is_some()
    }
}

/// Warnings about something that is tried again and again. Each text is logged once a minute.
pub type RepeatedWarnings = Limiter<String>;

impl Default for RepeatedWarnings {
    fn default() -> Self {
        Self::new(1, Duration::from_secs(60), 16)
    }
}

impl RepeatedWarnings {
    pub fn warn(&self, text: String) {
        if self.admit(text.clone(), Instant::now()).is_some() {
            tracing::warn!("{text}");
        }
    }

    /// The trouble is over, so its return is news.
    pub fn forget(&self) {
        self.recent.borrow_mut().clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_dropped_and_then_counted_and_keys_are_bounded() {
        let (start, period) = (Instant::now(), Duration::from_secs(60));
        let limiter = Limiter::new(10, period, 2);
        assert_eq!(
            (0..100).filter_map(|_| limiter.admit('a', start)).count(),
            10
        );
        assert_eq!(
            ['b', 'c'].map(|key| limiter.admit(key, start)),
            [Some(0), None]
        );
        let later = ['a', 'a', 'c'].map(|key| limiter.admit(key, start + period));
        assert_eq!(later, [Some(90), Some(0), Some(0)]);
    }
}
