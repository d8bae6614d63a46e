//! How far a log that may have lost its end moves its queues on, so that no offset is given out twice.

use std::time::Duration;

use crate::Timestamp;
use crate::log::entry::Meta;
use crate::log::frame::Term;
use crate::state::State;

/// More than one core can store.
const MESSAGES_PER_MILLISECOND_MAX: u64 = 10_000;
/// For a slave whose clock is behind its master's.
const CLOCK_MARGIN: Duration = Duration::from_secs(10);
/// Twelve days of a million messages a second in one queue.
const UNDATED_MESSAGES_MAX: u64 = 1 << 40;
/// A master's term is the time of its start. Those of elections count from 1, and stay far below this.
const DATED_TERM_MIN: u64 = 1 << 40;

/// The most messages that a slave's master can have stored past the slave's log.
///
/// A master goes on without its slaves, so nothing bounds that but the time since the newest entry. Going by the time
/// also keeps two slaves that take over one after the other apart.
pub(super) fn unreplicated_messages_max(state: &State, term: Term, now: Timestamp) -> u64 {
    let started = Some(term.0).filter(|&term| term >= DATED_TERM_MIN);
    let started = started.and_then(|term| term.try_into().ok()).map(Timestamp);
    let stored = state.index.times.map(|times| times.last);
    let skipped = Some(state.gaps.time).filter(|&time| time > Timestamp(0));
    started
        .max(stored)
        .max(skipped)
        .map_or(UNDATED_MESSAGES_MAX, |newest| {
            let millis = (now.since(newest) + CLOCK_MARGIN).as_millis() as u64;
            millis.saturating_mul(MESSAGES_PER_MILLISECOND_MAX)
        })
}

/// The entry that moves every queue on by `count`.
pub(super) fn gap(state: &State, count: u64, time: Timestamp) -> Option<Meta> {
    let floor = state.gaps.floor.offset + count;
    (count > 0).then_some(Meta::Gap { count, floor, time })
}
