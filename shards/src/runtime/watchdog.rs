//! Wakes every executor from outside, because glommio can go to sleep for good with tasks runnable
//! (glommio/glommio#53). A timer inside the executor would sleep with it.

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::task::{Poll, Waker};
use std::thread;
use std::time::Duration;

use slab::Slab;

const PERIOD: Duration = Duration::from_millis(10);

static EXECUTORS: Mutex<Slab<Waker>> = Mutex::new(Slab::new());

/// Runs an executor's main future, which is woken every [`PERIOD`] until it ends.
pub(super) async fn guard<T>(main: impl Future<Output = T>) -> T {
    static START: Once = Once::new();
    START.call_once(|| {
        if let Err(error) = thread::Builder::new()
            .name("watchdog".to_owned())
            .spawn(patrol)
        {
            tracing::warn!("could not start the executors' watchdog: {error}");
        }
    });
    let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let _watched = Watched(executors().insert(waker));
    pin!(main).await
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
        executors()
            .iter()
            .for_each(|(_, waker)| waker.wake_by_ref());
    }
}

fn executors() -> MutexGuard<'static, Slab<Waker>> {
    EXECUTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_executor_that_nothing_wakes_is_polled_again() {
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
    }
}
