//! How long the preferred member must keep up before it is handed the lead.
//!
//! Each try by one that cannot be the master is an outage, so each makes the next wait longer. Every member
//! counts for itself, from who leads the control log, since any of them may be the next master.

use std::time::{Duration, Instant};

const LENGTH_MIN: Duration = Duration::from_secs(2);
const GROWTH: u32 = 4;
const FAILURES_MAX: u32 = 5;
/// Longer than a leader may go without becoming the master.
const STABLE_LEADERSHIP: Duration = Duration::from_secs(60);

/// What the preferred member is seen to do.
#[derive(Clone, Copy)]
pub(super) enum PreferredState {
    Leads,
    Follows,
    /// There is no connection. A restart may cure it, unless it went down with the lead in its hands.
    Gone,
}

#[derive(Default)]
pub(super) struct PreferredBackoff {
    failures: u32,
    leading_since: Option<Instant>,
    /// It has not been seen since it went away as the leader.
    has_crashed: bool,
}

impl PreferredBackoff {
    pub fn length(&self) -> Duration {
        LENGTH_MIN * GROWTH.pow(self.failures)
    }

    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }

    /// Says whether a try has just failed.
    pub fn note(&mut self, state: PreferredState, now: Instant) -> bool {
        let is_gone = match state {
            PreferredState::Leads => {
                self.leading_since.get_or_insert(now);
                return false;
            }
            PreferredState::Follows => false,
            PreferredState::Gone => true,
        };
        let led_for = self.leading_since.take().map(|since| now - since);
        let has_failed = led_for.is_some_and(|led_for| led_for < STABLE_LEADERSHIP);
        self.has_crashed = is_gone && (self.has_crashed || has_failed);
        if has_failed {
            self.failures = FAILURES_MAX.min(self.failures + 1);
        } else if led_for.is_some() || (is_gone && !self.has_crashed) {
            self.failures = 0;
        }
        has_failed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The backoff in seconds, after the preferred member has led for this many.
    fn after_leading(backoff: &mut PreferredBackoff, seconds: u64) -> u64 {
        let start = Instant::now();
        let end = start + Duration::from_secs(seconds);
        backoff.note(PreferredState::Leads, start);
        backoff.note(PreferredState::Leads, end);
        backoff.note(PreferredState::Follows, end);
        assert!(!backoff.note(PreferredState::Follows, end));
        backoff.length().as_secs()
    }

    #[test]
    fn each_failed_try_lengthens_the_wait_up_to_a_bound() {
        let mut backoff = PreferredBackoff::default();
        let waits = [0, 5, 31, 5, 5, 5].map(|seconds| after_leading(&mut backoff, seconds));
        assert_eq!(waits, [8, 32, 128, 512, 2048, 2048]);
    }

    #[test]
    fn a_long_lead_or_a_restart_clears_the_record() {
        let mut backoff = PreferredBackoff::default();
        let waits = [5, 5, 60, 5].map(|seconds| after_leading(&mut backoff, seconds));
        assert_eq!(waits, [8, 32, 2, 8]);
        for state in [PreferredState::Gone, PreferredState::Follows] {
            assert!(!backoff.note(state, Instant::now()));
        }
        assert_eq!(backoff.length(), LENGTH_MIN);
    }

    #[test]
    fn a_member_that_crashes_whenever_it_leads_waits_ever_longer() {
        use PreferredState::*;
        let mut backoff = PreferredBackoff::default();
        let waits = [(); 3].map(|()| {
            for state in [Leads, Gone, Gone, Follows] {
                backoff.note(state, Instant::now());
            }
            backoff.length().as_secs()
        });
        assert_eq!(waits, [8, 32, 128]);
    }
}
