//! Measures how long a task keeps the core from its sockets: the CPU time of one poll, which is called a turn here.
//!
//! The wall clock would also count the time for which the thread was not run. The thread's CPU clock takes a system
//! call, so it is read only once in [`RESOLUTION`], and at the end of a poll that the wall clock shows to be long.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// A shorter turn is not measured, and a longer one may include this much of the turns before it.
const RESOLUTION: Duration = Duration::from_micros(500);
/// How far back [`longest_turn`] reaches.
pub const TURNS_KEPT: Duration = Duration::from_secs(600);

thread_local! {
    /// The last reading of the CPU clock, and when the next one is due.
    static READING: Cell<Option<(Duration, Instant)>> = const { Cell::new(None) };
    static LONG_TURNS: RefCell<LongTurns> = const { RefCell::new(LongTurns(VecDeque::new())) };
}

/// The longest of this core's turns that have ended in the last `span`. Zero if none was long enough to be measured.
pub fn longest_turn(span: Duration) -> Duration {
    LONG_TURNS.with_borrow(|turns| turns.longest(span, Instant::now()))
}

#[inline]
pub(super) fn begin(now: Instant) {
    if READING.get().is_none_or(|(_, due)| now >= due) {
        read_cpu_clock(now);
    }
}

/// `elapsed` is by the wall clock.
#[inline]
pub(super) fn end(elapsed: Duration) {
    if elapsed >= RESOLUTION {
        let now = Instant::now();
        let time = read_cpu_clock(now).min(elapsed);
        LONG_TURNS.with_borrow_mut(|turns| turns.add(time, now));
    }
}

/// Gives the CPU time since the last reading.
#[cold]
fn read_cpu_clock(now: Instant) -> Duration {
    let time = cpu_time();
    let last = READING.replace(Some((time, now + RESOLUTION)));
    last.map_or(Duration::ZERO, |(last, _)| time.saturating_sub(last))
}

fn cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.try_into().unwrap_or_default()
}

/// The end and the length of each turn that is longer than all later ones, oldest first.
struct LongTurns(VecDeque<(Instant, Duration)>);

impl LongTurns {
    fn add(&mut self, time: Duration, now: Instant) {
        while self.0.pop_back_if(|it| it.1 <= time).is_some() {}
        while self.0.pop_front_if(|it| now - it.0 > TURNS_KEPT).is_some() {}
        self.0.push_back((now, time));
    }

    fn longest(&self, span: Duration, now: Instant) -> Duration {
        let first = self.0.iter().find(|it| now - it.0 <= span.min(TURNS_KEPT));
        first.map_or(Duration::ZERO, |it| it.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::io_backend::on_each_backend;
    use crate::runtime::{block_on, blocking};

    #[test]
    fn each_span_has_its_own_longest_turn() {
        let (mut turns, start) = (LongTurns(VecDeque::new()), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        for (second, millis) in [(0, 90), (650, 3), (660, 9), (670, 2), (680, 4)] {
            turns.add(Duration::from_millis(millis), at(second));
        }
        let longest = |span| turns.longest(Duration::from_secs(span), at(690));
        let millis = [5, 10, 29, 30, 5000].map(|span| longest(span).as_millis());
        assert_eq!(millis, [0, 4, 4, 9, 9]);
        assert_eq!(turns.0.len(), 2);
    }

    #[test]
    fn a_turn_counts_what_its_thread_computes_and_not_what_it_waits() {
        const WORK: Duration = Duration::from_millis(20);
        on_each_backend(|| {
            let (longest, computed) = block_on(async {
                let before = cpu_time();
                blocking(|| ()).await;
                let start = cpu_time();
                while cpu_time() < start + WORK {}
                std::thread::sleep(2 * WORK);
                // The first may be done at once.
                while longest_turn(TURNS_KEPT) < WORK {
                    blocking(|| ()).await;
                }
                (longest_turn(TURNS_KEPT), cpu_time() - before)
            })
            .unwrap();
            assert!(longest < computed + WORK, "{longest:?} of {computed:?}");
        });
    }
}
