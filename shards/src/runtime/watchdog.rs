//! Wakes each of glommio's executors from outside, because glommio can go to sleep for good with tasks runnable
//! (glommio/glommio#53). A timer inside the executor would sleep with it.
//!
//! That can happen before the first task has run, when there is no waker yet. Until then the
//! executor's thread is woken by a signal.

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::task::{Poll, Waker};
use std::thread;
use std::time::Duration;

use rustix::thread::{Pid, gettid};
use slab::Slab;

/// The longest that such a sleep lasts. Each wake costs an idle core 100 to 200 µs.
const PERIOD: Duration = Duration::from_millis(50);

static EXECUTORS: Mutex<Slab<Executor>> = Mutex::new(Slab::new());

enum Executor {
    Starting(Pid),
    Running(Waker),
}

/// Wraps the main future of this thread's executor, which is woken every [`PERIOD`] until it ends.
pub(super) fn guard<T>(main: impl Future<Output = T>) -> impl Future<Output = T> {
    static START: Once = Once::new();
    START.call_once(|| {
        interrupt::enable();
        if let Err(error) = thread::Builder::new()
            .name("watchdog".to_owned())
            .spawn(patrol)
        {
            tracing::warn!("could not start the executors' watchdog: {error}");
        }
    });
    let key = executors().insert(Executor::Starting(gettid()));
    let watched = Watched(key);
    async move {
        let watched = watched;
        let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        executors()[watched.0] = Executor::Running(waker);
        pin!(main).await
    }
}

struct Watched(usize);

impl Drop for Watched {
    fn drop(&mut self) {
        executors().remove(self.0);
    }
}

fn patrol() {
    loop {
        thread::sleep(PERIOD);
        for (_, executor) in executors().iter() {
            match executor {
                Executor::Starting(thread) => interrupt::send(*thread),
                Executor::Running(waker) => waker.wake_by_ref(),
            }
        }
    }
}

/// Ends a thread's sleep in the kernel with a signal that nothing else here uses.
#[allow(unsafe_code)]
mod interrupt {
    pub fn enable() {
        extern "C" fn do_nothing(_: libc::c_int) {}
        // SAFETY: a handler that does nothing is safe wherever it runs.
        unsafe { libc::signal(libc::SIGURG, do_nothing as *const () as libc::sighandler_t) };
    }

    /// The thread need not exist any more.
    pub fn send(thread: super::Pid) {
        let process = rustix::process::getpid().as_raw_nonzero().get();
        let [process, thread, signal] =
            [process, thread.as_raw_nonzero().get(), libc::SIGURG].map(libc::c_long::from);
        // SAFETY: the call takes only numbers. It reaches no thread but this process's own, where the
        // signal does nothing.
        unsafe { libc::syscall(libc::SYS_tgkill, process, thread, signal) };
    }
}

fn executors() -> MutexGuard<'static, Slab<Executor>> {
    EXECUTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::IoBackend;
    use crate::runtime::io_backend::on_backend;

    #[test]
    fn an_executor_that_nothing_wakes_is_polled_again() {
        on_backend(IoBackend::Uring, || {
            let mut polls = 0;
            let forgetful = poll_fn(|_| {
                polls += 1;
                if polls < 3 {
                    Poll::Pending
                } else {
                    Poll::Ready(polls)
                }
            });
            assert_eq!(crate::runtime::block_on(forgetful).unwrap(), 3);
        });
    }

    #[test]
    fn a_thread_that_sleeps_before_its_first_poll_is_woken() {
        use rustix::thread::{NanosleepRelativeResult, Timespec, nanosleep};

        let _unpolled = guard(async {});
        let slept = nanosleep(&Timespec {
            tv_sec: 120,
            tv_nsec: 0,
        });
        assert!(matches!(slept, NanosleepRelativeResult::Interrupted(_)));
    }
}
