//! Keeps a core awake for a moment after a request, since the next one often comes sooner than the
//! core could fall asleep and be woken.
//!
//! - Only a socket or another core starts that, so an idle broker never polls.
//! - Any task that runs meanwhile, such as one that the disk has answered, starts the wait anew.
//! - Where polling finds nothing it is tried less and less often.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_lite::future::{or, poll_fn};

use super::readiness::SocketSet;
use super::{slices, socket};

/// After this many vain polls in a row, one chance in 64 is taken.
const MISSES_MAX: u32 = 7;

/// The disk's answer is sure to come, so it is worth this many times the wait.
const DISK_PATIENCE: u32 = 3;

thread_local! {
    static DISK_REQUESTS: Cell<usize> = const { Cell::new(0) };
    static WORK_CAME: Cell<bool> = const { Cell::new(false) };
    static SLEEPER: Cell<Option<Waker>> = const { Cell::new(None) };
}

/// Says that work has come from another core.
pub(crate) fn expect_more() {
    WORK_CAME.set(true);
    if let Some(sleeper) = SLEEPER.take() {
        sleeper.wake();
    }
}

/// Runs a write or a sync, for which a core that is polling waits longer.
pub(super) async fn awaiting_disk<T>(request: impl Future<Output = T>) -> T {
    struct Awaited;
    impl Drop for Awaited {
        fn drop(&mut self) {
            DISK_REQUESTS.set(DISK_REQUESTS.get() - 1);
        }
    }
    DISK_REQUESTS.set(DISK_REQUESTS.get() + 1);
    let _awaited = Awaited;
    request.await
}

/// Call this before the executor goes, since no waker may outlive it.
pub(super) fn forget_sleeper() {
    SLEEPER.take();
}

/// The task that hands out the sockets' events. With no `patience` it never polls.
pub(super) async fn watch(sockets: Rc<SocketSet>, patience: Duration) {
    let mut record = Record::default();
    loop {
        // This cannot be cancelled, so it stays on the ring through any polling that the mesh starts.
        let (mut readable, mut was_readable) = (pin!(socket::readable(sockets.as_fd())), false);
        while !was_readable {
            let reported = async {
                readable.as_mut().await;
                true
            };
            let told = async {
                work_came().await;
                false
            };
            was_readable = or(reported, told).await;
            if was_readable {
                slices::note_turn();
            }
            let has_work = WORK_CAME.take() | (was_readable && sockets.hand_out_events());
            if has_work && !patience.is_zero() && record.takes_chance() {
                poll(&sockets, patience, &mut record).await;
                WORK_CAME.set(false);
            }
        }
    }
}

async fn work_came() {
    poll_fn(|context| match WORK_CAME.get() {
        true => Poll::Ready(()),
        false => {
            SLEEPER.set(Some(context.waker().clone()));
            Poll::Pending
        }
    })
    .await
}

/// Turns the reactor until nothing has happened for `patience`. The caller's own time must not be
/// [counted](slices::Counted), or it would pass for work.
async fn poll(sockets: &SocketSet, patience: Duration, record: &mut Record) {
    let (mut idle_since, mut busy) = (None, slices::busy_time());
    loop {
        slices::next_turn().await;
        let has_worked = std::mem::replace(&mut busy, slices::busy_time()) != busy;
        if sockets.hand_out_events() || has_worked {
            if idle_since.take().is_some() {
                record.misses = 0;
            }
            continue;
        }
        if has_run_out(patience, &mut idle_since) {
            return record.miss();
        }
    }
}

fn has_run_out(patience: Duration, idle_since: &mut Option<Instant>) -> bool {
    let patience = match DISK_REQUESTS.get() {
        0 => patience,
        _ => patience.saturating_mul(DISK_PATIENCE),
    };
    idle_since.get_or_insert_with(Instant::now).elapsed() >= patience
}

/// What [`watch`] decides, for an executor that fetches the sockets' events itself.
#[derive(Default)]
pub(super) struct Poller {
    patience: Duration,
    record: Record,
    is_polling: bool,
    idle_since: Option<Instant>,
    busy: Duration,
}

impl Poller {
    pub fn new(patience: Duration) -> Self {
        Self {
            patience,
            ..Self::default()
        }
    }

    /// Call this after each turn. It says whether the next one must not sleep.
    pub fn goes_on(&mut self, sockets_had_news: bool) -> bool {
        let has_work = WORK_CAME.take() | sockets_had_news;
        let has_worked = std::mem::replace(&mut self.busy, slices::busy_time()) != self.busy;
        if !self.is_polling {
            self.is_polling = has_work && !self.patience.is_zero() && self.record.takes_chance();
        } else if has_work || has_worked {
            if self.idle_since.take().is_some() {
                self.record.misses = 0;
            }
        } else if has_run_out(self.patience, &mut self.idle_since) {
            self.record.miss();
            (self.is_polling, self.idle_since) = (false, None);
        }
        self.is_polling
    }
}

/// How polling has fared.
#[derive(Default)]
struct Record {
    /// In a row.
    misses: u32,
    chances_to_skip: u32,
}

impl Record {
    fn takes_chance(&mut self) -> bool {
        let skips = self.chances_to_skip;
        self.chances_to_skip = skips.saturating_sub(1);
        skips == 0
    }

    fn miss(&mut self) {
        self.misses = MISSES_MAX.min(self.misses + 1);
        self.chances_to_skip = (1 << (self.misses - 1)) - 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::IoBackend;
    use crate::runtime::io_backend::{on_backend, on_each_backend};
    use crate::runtime::{block_on, blocking, launch_polling, sleep, spawn};
    use crate::signal::completion;

    /// Of 640 chances, each of which ends in a miss.
    fn chances_taken(record: &mut Record) -> usize {
        (0..640)
            .filter(|_| record.takes_chance().then(|| record.miss()).is_some())
            .count()
    }

    #[test]
    fn polling_that_finds_nothing_becomes_rare_and_one_find_brings_it_back() {
        let mut record = Record::default();
        assert_eq!(chances_taken(&mut record), 16);
        assert_eq!(chances_taken(&mut record), 10);
        record.misses = 0;
        record.miss();
        assert!(record.takes_chance());
    }

    #[test]
    fn polling_ends_when_nothing_comes() {
        on_backend(IoBackend::Uring, || {
            let polling = async {
                let (sockets, mut record) = (SocketSet::new().unwrap(), Record::default());
                poll(&sockets, Duration::from_micros(100), &mut record).await;
                record.misses
            };
            let misses = block_on(async { glommio::spawn_local(polling).await });
            assert_eq!(misses.unwrap(), 1);
        });
    }

    #[test]
    fn a_core_that_polls_for_ever_still_runs_everything_else() {
        on_each_backend(|| {
            let core = launch_polling("test", None, Duration::MAX, || async {
                expect_more();
                sleep(Duration::from_millis(1)).await;
                assert!(SLEEPER.take().is_none(), "the core is not polling");
                let (report, reported) = completion();
                crate::runtime::spawn_background(async {
                    spawn(async { report(blocking(|| 7).await) })
                });
                reported.await
            });
            assert_eq!(core.unwrap().join(), 7);
        });
    }

    #[test]
    fn a_poller_starts_only_after_a_request_and_ends_when_nothing_comes() {
        assert!(!Poller::new(Duration::ZERO).goes_on(true));
        let mut poller = Poller::new(Duration::from_micros(100));
        assert!(!poller.goes_on(false));
        expect_more();
        assert!(poller.goes_on(false));
        while poller.goes_on(false) {}
        assert_eq!(poller.record.misses, 1);
        assert!(poller.goes_on(true));
    }
}
