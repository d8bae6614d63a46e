//! Keeps a core's sleeps in one ordered table, and gives glommio only the next deadline.
//!
//! glommio looks at every one of its timers in each turn, so one for each parked pull would slow all
//! requests. It also adds an entry whenever a pending timer is polled again, and cannot cancel a timer
//! once it has made 2³² of them. So each of its timers here is polled once, and left to run out.
//!
//! The epoll executor needs none of that, and looks at the table itself in each turn.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use glommio::timer::Timer;

use super::epoll;

/// An `Instant` can overflow.
const SLEEP_MAX: Duration = Duration::from_secs(365 * 24 * 3600);
/// Far less than the time in which glommio's ids can come round again.
const ALARM_MAX: Duration = Duration::from_secs(60);
const ALARMS_MAX: usize = 8;
/// After a pause of the machine, every parked pull can be due.
const WOKEN_AT_ONCE: usize = 1024;
/// Once glommio has held 256 timers it keeps them in a wheel, which fires up to this much early.
const EARLY_MAX: Duration = Duration::from_millis(1);

thread_local! {
    static TABLE: RefCell<Option<Table>> = const { RefCell::new(None) };
}

/// The number tells apart sleeps with the same deadline.
type Key = (Instant, u64);

struct Table {
    sleepers: BTreeMap<Key, Waker>,
    next_number: u64,
    /// glommio's timers, soonest first. The first is due no later than the first sleeper.
    alarms: VecDeque<(Instant, Timer)>,
    /// Of the task that wakes the sleepers.
    driver: Waker,
}

/// Takes the table off its executor while that still exists, since no waker may outlive it.
pub(super) struct Installed(());

/// Gives this executor its table. Call it before anything sleeps.
pub(super) fn install() -> Installed {
    TABLE.set(Some(Table {
        sleepers: BTreeMap::new(),
        next_number: 0,
        alarms: VecDeque::new(),
        driver: Waker::noop().clone(),
    }));
    if !epoll::is_running() {
        glommio::spawn_local(poll_fn(drive)).detach();
    }
    Installed(())
}

impl Drop for Installed {
    fn drop(&mut self) {
        TABLE.take();
    }
}

/// Wakers are woken and dropped only outside this, because either can drop a task and with it a sleep.
fn with_table<T>(change: impl FnOnce(&mut Table) -> T) -> Option<T> {
    let changed = TABLE.try_with(|table| table.borrow_mut().as_mut().map(change));
    changed.ok().flatten()
}

/// Until the first sleep ends, if there is one.
pub(super) fn time_to_first() -> Option<Duration> {
    let (deadline, _) = with_table(|table| table.sleepers.keys().next().copied())??;
    Some(deadline.saturating_duration_since(Instant::now()))
}

/// Wakes the first of those that are due now, and gives that time.
pub(super) fn wake_due() -> Instant {
    let now = Instant::now();
    let due = std::iter::from_fn(|| with_table(|table| table.take_due(now))?);
    due.take(WOKEN_AT_ONCE).for_each(Waker::wake);
    now
}

fn drive(context: &mut Context<'_>) -> Poll<()> {
    let now = wake_due();
    with_table(|table| {
        if !table.driver.will_wake(context.waker()) {
            table.driver = context.waker().clone();
            table.alarms.clear();
        }
        // A nearer one may be what has just fired, so it is set again.
        table.alarms.retain(|(at, _)| *at > now + EARLY_MAX);
        table.set_alarm();
    });
    Poll::Pending
}

impl Table {
    fn take_due(&mut self, now: Instant) -> Option<Waker> {
        let first = self.sleepers.first_entry()?;
        (first.key().0 <= now).then(|| first.remove())
    }

    fn set_alarm(&mut self) {
        let Some((&(deadline, _), _)) = self.sleepers.first_key_value() else {
            return;
        };
        if self.alarms.front().is_some_and(|(at, _)| *at <= deadline) {
            return;
        }
        let now = Instant::now();
        let wait = deadline.saturating_duration_since(now).min(ALARM_MAX);
        if self.alarms.front().is_some_and(|(at, _)| *at <= now + wait) {
            return;
        }
        let mut timer = Timer::new(wait);
        let polled = Pin::new(&mut timer).poll(&mut Context::from_waker(&self.driver));
        if polled.is_ready() {
            self.driver.wake_by_ref();
        }
        self.alarms.push_front((now + wait, timer));
        self.alarms.truncate(ALARMS_MAX);
    }
}

pub(super) struct Sleep {
    deadline: Instant,
    /// Set while it is in the table.
    number: Option<u64>,
}

impl Sleep {
    pub fn new(time: Duration) -> Self {
        Self {
            deadline: Instant::now() + time.min(SLEEP_MAX),
            number: None,
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if Instant::now() >= self.deadline {
            return Poll::Ready(());
        }
        let _replaced = with_table(|table| {
            let number = *self.number.get_or_insert_with(|| {
                table.next_number += 1;
                table.next_number
            });
            let waker = context.waker().clone();
            let replaced = table.sleepers.insert((self.deadline, number), waker);
            if !epoll::is_running() {
                table.set_alarm();
            }
            replaced
        });
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            with_table(|table| table.sleepers.remove(&(self.deadline, number)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::rc::Rc;

    use futures_lite::future::poll_once;

    use super::*;
    use crate::runtime::IoBackend;
    use crate::runtime::io_backend::{on_backend, on_each_backend};
    use crate::runtime::sleep;
    use crate::runtime::{block_on, spawn};
    use crate::signal::Signal;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Of sleepers, and of glommio's timers.
    fn counts() -> (usize, usize) {
        with_table(|table| (table.sleepers.len(), table.alarms.len())).unwrap()
    }

    #[test]
    fn many_sleeps_hold_few_of_glommios_timers_and_leave_nothing_behind() {
        on_backend(IoBackend::Uring, || {
            block_on(async {
                let ever_sooner = (0..10_000).map(|it| Duration::from_millis(59_000 - it));
                let mut sleeps: Vec<_> = ever_sooner.map(|time| Box::pin(sleep(time))).collect();
                for sleep in &mut sleeps {
                    assert!(poll_once(sleep).await.is_none());
                }
                assert_eq!(counts(), (10_000, ALARMS_MAX));
                drop(sleeps);
                assert_eq!(counts().0, 0);
            })
            .unwrap();
        });
    }

    #[test]
    fn a_sleep_that_is_polled_again_and_again_is_listed_once() {
        on_backend(IoBackend::Uring, || {
            block_on(async {
                let mut sleep = pin!(sleep(HOUR));
                for _ in 0..100_000 {
                    assert!(poll_once(&mut sleep).await.is_none());
                }
                assert_eq!(counts(), (1, 1));
            })
            .unwrap();
        });
    }

    #[test]
    fn an_alarm_that_fires_early_is_followed_by_another() {
        on_backend(IoBackend::Uring, || {
            block_on(async {
                let mut sleep = pin!(sleep(HOUR));
                assert!(poll_once(&mut sleep).await.is_none());
                let spent = Instant::now() + EARLY_MAX;
                let driver = with_table(|table| {
                    table.alarms[0].0 = spent;
                    table.driver.clone()
                });
                assert!(drive(&mut Context::from_waker(&driver.unwrap())).is_pending());
                assert!(with_table(|table| table.alarms[0].0 > spent).unwrap());
            })
            .unwrap();
        });
    }

    /// The sleepers are tasks of their own, which the watchdog does not wake.
    #[test]
    fn every_sleeper_is_woken_and_none_early() {
        on_each_backend(|| {
            block_on(async {
                spawn(sleep(HOUR));
                let (slept, grown) = (
                    Rc::new(RefCell::new(Vec::new())),
                    Rc::new(Signal::default()),
                );
                let ever_sooner = (1..=3 * ALARMS_MAX as u64).rev().map(Duration::from_millis);
                for time in ever_sooner {
                    let (slept, grown) = (slept.clone(), grown.clone());
                    spawn(async move {
                        let start = Instant::now();
                        sleep(2 * time).await;
                        slept.borrow_mut().push(start.elapsed() >= 2 * time);
                        grown.notify();
                    });
                }
                grown.until(|| slept.borrow().len() == 3 * ALARMS_MAX).await;
                assert!(slept.borrow().iter().all(|long_enough| *long_enough));
                assert_eq!(counts().0, 1);
            })
            .unwrap();
        });
    }
}
