//! The back end that needs no io_uring: an executor that sleeps in the core's set of sockets.
//!
//! - It works in turns. A turn fetches the sockets' events, the due timers and what other threads
//!   have woken, and then runs tasks until none is left or the slice is used up.
//! - As on glommio, a normal task that a normal one spawns starts at once, the others run in the order
//!   in which they were woken, and a task that nothing can wake any more is dropped.
//! - The kernel counts this sleep in milliseconds, so on an idle core a timer fires up to 1 ms late.

mod aligned;
mod file;
mod inbox;
mod pool;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use async_task::Runnable;

pub(super) use self::file::PooledFile;
use self::inbox::Inbox;
use self::pool::Pools;
use super::polling::Poller;
use super::readiness::SocketSet;
use super::slices::{self, Counted};
use super::{BACKGROUND_SHARES, NORMAL_SHARES, timers};
use crate::env::Priority;
use crate::signal::Signal;

/// A longer one would not fit the call that older kernels have.
const SLEEP_MAX: Duration = Duration::from_secs(3600);

thread_local! {
    /// Whether there is a [`CORE`]. It needs no destructor, so glommio's threads ask it at the least cost.
    static IS_RUNNING: Cell<bool> = const { Cell::new(false) };
    static CORE: RefCell<Option<Rc<Core>>> = const { RefCell::new(None) };
}

/// Whether this thread runs on this back end. The other functions are only for one that does.
#[inline]
pub(super) fn is_running() -> bool {
    IS_RUNNING.get()
}

pub(super) fn spawn(priority: Priority, task: impl Future<Output = ()> + 'static) {
    let core = this_core();
    let runnable = core.make_task(priority, Counted { task });
    match (priority, core.running.get()) {
        (Priority::Normal, Priority::Normal) => _ = runnable.run(),
        _ => core.enqueue(priority, runnable),
    }
}

/// The work starts now, and runs to its end even if nobody waits for it.
pub(super) fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> {
    this_core().pools.helpers.run(work)
}

/// No other task runs before the next turn.
#[cold]
pub(super) fn end_slice() {
    this_core().is_slice_over.set(true);
}

#[inline(never)]
pub(super) fn is_slice_over() -> bool {
    this_core().is_slice_over.get()
}

/// The core does not sleep in that turn.
pub(super) async fn next_turn() {
    let core = this_core();
    core.is_turn_awaited.set(true);
    core.turned.notified().await;
}

fn this_core() -> Rc<Core> {
    let core = CORE.with_borrow(Option::clone);
    core.expect("tasks and files are used only on an executor")
}

struct Core {
    normal: RefCell<VecDeque<Runnable>>,
    background: RefCell<VecDeque<Runnable>>,
    running: Cell<Priority>,
    /// For how long normal tasks may keep the core before a background task gets it again.
    owed_to_normal: Cell<Duration>,
    is_slice_over: Cell<bool>,
    is_turn_awaited: Cell<bool>,
    turned: Signal,
    inbox: Arc<Inbox>,
    pools: Rc<Pools>,
}

impl Core {
    fn make_task(&self, priority: Priority, task: impl Future<Output = ()> + 'static) -> Runnable {
        let inbox = self.inbox.clone();
        let schedule = move |runnable| schedule(&inbox, priority, runnable);
        let (runnable, handle) = async_task::spawn_local(task, schedule);
        handle.detach();
        runnable
    }

    fn queue(&self, priority: Priority) -> &RefCell<VecDeque<Runnable>> {
        match priority {
            Priority::Normal => &self.normal,
            Priority::Background => &self.background,
        }
    }

    fn enqueue(&self, priority: Priority, runnable: Runnable) {
        self.queue(priority).borrow_mut().push_back(runnable);
    }

    /// The task to run now, whose priority becomes the running one.
    fn dequeue(&self) -> Option<Runnable> {
        let order = match self.owed_to_normal.get().is_zero() {
            true => [Priority::Background, Priority::Normal],
            false => [Priority::Normal, Priority::Background],
        };
        order.into_iter().find_map(|priority| {
            self.running.set(priority);
            self.queue(priority).borrow_mut().pop_front()
        })
    }

    /// Notes how long the running task has taken.
    fn charge(&self, time: Duration) {
        let owed = self.owed_to_normal.get();
        self.owed_to_normal.set(match self.running.get() {
            Priority::Normal => owed.saturating_sub(time),
            // It does not add up, or a long time in the background would be repaid for as long.
            Priority::Background => owed.max(time * (NORMAL_SHARES / BACKGROUND_SHARES) as u32),
        });
    }

    /// Makes runnable whatever has something to do, and says whether any socket had news.
    fn begin_turn(&self, sockets: &SocketSet, may_sleep: bool) -> bool {
        let has_work = self.is_turn_awaited.take()
            || !self.normal.borrow().is_empty()
            || !self.background.borrow().is_empty();
        let had_news = match may_sleep && !has_work {
            true => self.inbox.sleep_if_empty(|| {
                let time = timers::time_to_first().map_or(SLEEP_MAX, |it| it.min(SLEEP_MAX));
                sockets.wait_for_events(time)
            }),
            false => None,
        };
        let had_news = had_news.unwrap_or_else(|| sockets.hand_out_events());
        self.take_inbox();
        timers::wake_due();
        self.turned.notify();
        self.is_slice_over.set(false);
        slices::note_turn();
        had_news
    }

    fn take_inbox(&self) {
        while let Some((priority, runnable)) = self.inbox.pop() {
            self.enqueue(priority, runnable);
        }
    }
}

/// A task that is woken after its core has ended stays in the inbox, since no other thread may drop it.
fn schedule(inbox: &Arc<Inbox>, priority: Priority, runnable: Runnable) {
    let core = CORE.try_with(|core| core.borrow().clone()).ok().flatten();
    match core.filter(|core| Arc::ptr_eq(&core.inbox, inbox)) {
        Some(core) => core.enqueue(priority, runnable),
        None => inbox.push(priority, runnable),
    }
}

pub(super) struct Executor {
    core: Rc<Core>,
    sockets: Rc<SocketSet>,
}

impl Executor {
    /// Its threads get the CPUs that this one has now.
    pub fn new() -> io::Result<Self> {
        let (sockets, inbox) = (SocketSet::new()?, Inbox::new()?);
        sockets.add_interrupt(inbox.as_fd())?;
        let core = Core {
            normal: RefCell::default(),
            background: RefCell::default(),
            running: Cell::new(Priority::Normal),
            owed_to_normal: Cell::default(),
            is_slice_over: Cell::new(false),
            is_turn_awaited: Cell::new(false),
            turned: Signal::default(),
            inbox: Arc::new(inbox),
            pools: Rc::new(Pools::new()?),
        };
        Ok(Self {
            core: Rc::new(core),
            sockets: sockets.install(),
        })
    }

    pub fn run<T>(self, busy_poll: Duration, main: impl Future<Output = T>) -> T {
        let core = &self.core;
        CORE.set(Some(core.clone()));
        IS_RUNNING.set(true);
        let _timers = timers::install();
        let mut main = pin!(Counted { task: main });

        // `main` may borrow, so it cannot be a task. This one takes its place in the queue, and lends it a waker.
        let lent: Rc<Cell<Option<Waker>>> = Rc::default();
        let lender = lent.clone();
        let lend = poll_fn(move |context| {
            lender.set(Some(context.waker().clone()));
            Poll::Pending
        });
        core.enqueue(Priority::Normal, core.make_task(Priority::Normal, lend));

        let (mut poller, mut may_sleep) = (Poller::new(busy_poll), false);
        loop {
            let had_news = core.begin_turn(&self.sockets, may_sleep);
            while !core.is_slice_over.get()
                && let Some(runnable) = core.dequeue()
            {
                let before = slices::busy_time();
                runnable.run();
                if let Some(waker) = lent.take()
                    && let Poll::Ready(result) =
                        main.as_mut().poll(&mut Context::from_waker(&waker))
                {
                    return result;
                }
                core.charge(slices::busy_time() - before);
            }
            may_sleep = !poller.goes_on(had_news);
        }
    }
}

/// Drops the tasks that are runnable, and those that only they or a timer could have woken.
impl Drop for Executor {
    fn drop(&mut self) {
        self.core.take_inbox();
        while let Some(runnable) = self.core.dequeue() {
            // So that whatever it spawns as it goes does not start.
            self.core.running.set(Priority::Background);
            drop(runnable);
        }
        IS_RUNNING.set(false);
        CORE.take();
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::yield_now;

    use super::*;
    use crate::runtime::io_backend::on_backend;
    use crate::runtime::{IoBackend, block_on, sleep};
    use crate::signal::completion;

    fn on_epoll(test: impl AsyncFnOnce() + Send) {
        on_backend(IoBackend::Epoll, || block_on(test()).unwrap());
    }

    #[test]
    fn a_background_task_can_start_a_normal_one() {
        on_epoll(async || {
            let (report, reported) = completion();
            spawn(Priority::Background, async {
                spawn(Priority::Normal, async {
                    report(this_core().running.get())
                })
            });
            assert_eq!(reported.await, Priority::Normal);
        });
    }

    #[test]
    fn background_tasks_get_a_fifth_of_a_full_core() {
        let core = &Executor::new().unwrap().core;
        for priority in [Priority::Normal, Priority::Background] {
            core.enqueue(priority, core.make_task(priority, async {}));
        }
        let mut background_runs = 0;
        for _ in 0..100 {
            let runnable = core.dequeue().unwrap();
            core.charge(Duration::from_micros(100));
            background_runs += usize::from(core.running.get() == Priority::Background);
            core.enqueue(core.running.get(), runnable);
        }
        assert_eq!(background_runs, 20);
    }

    #[test]
    fn a_task_that_nothing_can_wake_is_dropped() {
        on_epoll(async || {
            let shared = Rc::new(());
            let held = shared.clone();
            spawn(Priority::Normal, async move {
                let _held = held;
                std::future::pending().await
            });
            yield_now().await;
            assert_eq!(Rc::strong_count(&shared), 1);
        });
    }

    #[test]
    fn sleeping_tasks_end_with_the_main_one() {
        on_backend(IoBackend::Epoll, || {
            let shared = Rc::new(());
            let held = shared.clone();
            let sleeper = async move {
                let _held = held;
                sleep(Duration::MAX).await
            };
            block_on(async { spawn(Priority::Normal, sleeper) }).unwrap();
            assert_eq!(Rc::strong_count(&shared), 1);
        });
    }

    /// No watchdog would end a sleep that missed its wake.
    #[test]
    fn no_wake_from_another_thread_is_lost() {
        on_epoll(async || {
            for round in 0..2000 {
                assert_eq!(blocking(move || round).await, round);
            }
        });
    }
}
