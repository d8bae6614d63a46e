//! Makes a busy executor look at its rings, its timers and the other cores twice in a millisecond.
//!
//! glommio's own timer could do that, but it is set and cancelled in every turn. One that is due
//! before the kernel's next tick reprograms the hardware both times, and on a virtual machine that
//! costs more than a send. So that timer is only a [backstop](BACKSTOP), and tasks count their time.
//!
//! glommio ends a slice as soon as its latency ring has a completion. A peek at a socket pair is
//! always waiting there, and a byte written to the pair completes it. The epoll executor is simply told.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use glommio::timer::Timer;
use rustix::net::{RecvFlags, SendFlags};

use super::{epoll, socket, turns};
use crate::env::LocalBoxFuture;

const SLICE: Duration = Duration::from_micros(500);
/// Longer than the kernel's tick, which is 10 ms at most.
pub(super) const BACKSTOP: Duration = Duration::from_millis(20);

thread_local! {
    /// By the polls that have ended, since the last turn that is known of. An unknown one ends a slice early.
    static USED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// By all tasks, ever.
    static BUSY: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// Since when the running task has not been counted.
    static RUNNING_SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
    static PREEMPTOR: RefCell<Option<Armed>> = const { RefCell::new(None) };
}

pin_project_lite::pin_project! {
    /// A task whose time counts towards the slice.
    pub(super) struct Counted<F> {
        #[pin]
        pub task: F,
    }
}

impl<F: Future> Future for Counted<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let task = self.project().task;
        // A new task is first polled within the one that spawns it.
        if RUNNING_SINCE.get().is_some() {
            return task.poll(context);
        }
        let (now, busy) = (Instant::now(), BUSY.get());
        RUNNING_SINCE.set(Some(now));
        turns::begin(now);
        let poll = task.poll(context);
        count();
        turns::end(BUSY.get() - busy);
        RUNNING_SINCE.set(None);
        poll
    }
}

/// Counts the running task's time so far, and ends the slice if that has used it up.
pub(super) fn count() {
    let now = Instant::now();
    let since = RUNNING_SINCE.replace(Some(now)).unwrap_or(now);
    USED.set(USED.get() + (now - since));
    BUSY.set(BUSY.get() + (now - since));
    if USED.get() >= SLICE {
        note_turn();
        if epoll::is_running() {
            epoll::end_slice();
        } else if !glommio::executor().need_preempt() {
            PREEMPTOR.with_borrow_mut(|preemptor| preemptor.as_mut().map(Armed::end_slice));
        }
    }
}

/// When the running task last looked at the clock, which it does at least once in each poll.
#[inline]
pub fn recent_time() -> Instant {
    RUNNING_SINCE.get().unwrap_or_else(Instant::now)
}

/// The time that this core has spent running tasks. Polling for work is not in it.
pub fn busy_time() -> Duration {
    BUSY.get()
}

/// Resolves once the executor has run out of tasks or ended the slice, and has looked at its rings.
pub(super) async fn next_turn() {
    if epoll::is_running() {
        return epoll::next_turn().await;
    }
    // Timers fire only in a turn. This one should be due by then, and must not be when it is first polled.
    let mut delay = Duration::from_nanos(300);
    loop {
        let (mut timer, mut polls) = (Timer::new(delay), 0);
        poll_fn(|context| {
            polls += 1;
            Pin::new(&mut timer).poll(context)
        })
        .await;
        if polls > 1 {
            return note_turn();
        }
        delay *= 2;
    }
}

/// Starts a new slice, since the executor has just looked at its rings.
pub(super) fn note_turn() {
    USED.set(Duration::ZERO);
}

pub(super) struct Preemptor(UnixStream, UnixStream);

struct Armed {
    writer: UnixStream,
    reader: Rc<glommio::net::TcpStream>,
    /// The waiting peek, and the one before it. Dropping that before its turn would cancel it.
    peeks: [Option<LocalBoxFuture<'static, ()>>; 2],
}

/// Removes the preemptor from its executor while that still exists.
pub(super) struct Installed(());

impl Preemptor {
    pub fn new() -> io::Result<Self> {
        UnixStream::pair().map(|(writer, reader)| Self(writer, reader))
    }

    /// Call this on the executor.
    pub fn install(self) -> Installed {
        let mut preemptor = Armed {
            writer: self.0,
            reader: Rc::new(socket::on_ring(self.1.into())),
            peeks: [None, None],
        };
        preemptor.listen();
        PREEMPTOR.set(Some(preemptor));
        Installed(())
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        PREEMPTOR.take();
    }
}

impl Armed {
    /// If any of this fails, the slice ends at the backstop.
    fn end_slice(&mut self) {
        let _ = rustix::net::send(&self.writer, &[0], SendFlags::DONTWAIT);
        let _ = rustix::net::recv(
            socket::descriptor(&self.reader),
            &mut [0; 8],
            RecvFlags::DONTWAIT,
        );
        self.listen();
    }

    /// The peek reaches the kernel in the next turn.
    fn listen(&mut self) {
        let reader = self.reader.clone();
        self.peeks.reverse();
        let peek = self.peeks[0].insert(Box::pin(async move { drop(reader.peek(&mut [0]).await) }));
        let _ = peek.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::io_backend::on_each_backend;
    use crate::runtime::{block_on, blocking};

    #[test]
    fn each_slice_that_is_used_up_brings_a_turn() {
        on_each_backend(|| {
            block_on(async {
                for _ in 0..100 {
                    blocking(|| ()).await;
                    USED.set(SLICE);
                    count();
                    assert!(match epoll::is_running() {
                        true => epoll::is_slice_over(),
                        false => glommio::executor().need_preempt(),
                    });
                    assert_eq!(USED.get(), Duration::ZERO);
                }
            })
            .unwrap();
        });
    }

    #[test]
    fn a_task_that_wakes_itself_is_counted() {
        on_each_backend(|| {
            let polls = block_on(async {
                let (mut polls, mut used) = (0, USED.get());
                while used <= USED.get() && polls < 1_000_000 {
                    (polls, used) = (polls + 1, USED.get());
                    futures_lite::future::yield_now().await;
                }
                polls
            });
            assert!(polls.unwrap() < 1_000_000, "no slice has ended");
        });
    }
}
