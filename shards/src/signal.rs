//! Waiting for another task of the same thread. Nothing here is atomic or needs an executor.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use slab::Slab;

/// Wakes the tasks that wait for some state to change. It remembers nothing: waiters recheck the state.
#[derive(Default)]
pub struct Signal {
    waiters: RefCell<Slab<Option<Waker>>>,
    unwoken: Cell<bool>,
}

impl Signal {
    /// Wakes every current waiter. They run later, so the caller may hold borrows.
    #[inline]
    pub fn notify(&self) {
        if self.unwoken.get() {
            self.wake_all();
        }
    }

    fn wake_all(&self) {
        self.unwoken.set(false);
        for (_, waker) in self.waiters.borrow_mut().iter_mut() {
            if let Some(waker) = waker.take() {
                waker.wake();
            }
        }
    }

    /// Resolves at the first `notify` after its first poll.
    pub fn notified(&self) -> Notified<'_> {
        Notified {
            signal: self,
            key: None,
        }
    }

    /// Resolves once `condition` holds, checking it now and after each `notify`.
    pub async fn until(&self, mut condition: impl FnMut() -> bool) {
        while !condition() {
            self.notified().await;
        }
    }
}

pub struct Notified<'a> {
    signal: &'a Signal,
    key: Option<usize>,
}

impl Future for Notified<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let signal = self.signal;
        let mut waiters = signal.waiters.borrow_mut();
        match self.key {
            None => {
                self.key = Some(waiters.insert(Some(context.waker().clone())));
                signal.unwoken.set(true);
            }
            Some(key) => match &mut waiters[key] {
                Some(waker) => waker.clone_from(context.waker()),
                None => return Poll::Ready(()),
            },
        }
        Poll::Pending
    }
}

impl Drop for Notified<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.signal.waiters.borrow_mut().remove(key);
        }
    }
}

/// Admits a fixed number of tasks at a time, in the order in which they came. With one permit it is a
/// lock that may be held across `.await`. A wait may be dropped at any time, and a release wakes one waiter.
pub struct Semaphore {
    /// Nobody waits while this is above 0: a released permit goes straight to the first waiter.
    free: Cell<usize>,
    /// By ticket. A waiter that is no longer here has been given a permit.
    waiters: RefCell<BTreeMap<u64, Option<Waker>>>,
    next_ticket: Cell<u64>,
}

impl Semaphore {
    pub fn new(permits: usize) -> Self {
        Self {
            free: Cell::new(permits),
            waiters: RefCell::default(),
            next_ticket: Cell::new(0),
        }
    }

    pub fn waiting(&self) -> usize {
        self.waiters.borrow().len()
    }

    pub async fn acquire(&self) -> Permit<'_> {
        let permit = Permit(self, self.next_ticket.replace(self.next_ticket.get() + 1));
        match self.free.get().checked_sub(1) {
            Some(free) => self.free.set(free),
            None => drop(self.waiters.borrow_mut().insert(permit.1, None)),
        }
        poll_fn(
            |context| match self.waiters.borrow_mut().get_mut(&permit.1) {
                Some(waker) => {
                    *waker = Some(context.waker().clone());
                    Poll::Pending
                }
                None => Poll::Ready(()),
            },
        )
        .await;
        permit
    }
}

/// Holds its ticket from the start of the wait, so that dropping the wait gives up the place or the permit.
pub struct Permit<'a>(&'a Semaphore, u64);

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let Self(semaphore, ticket) = *self;
        let mut waiters = semaphore.waiters.borrow_mut();
        if waiters.remove(&ticket).is_none() {
            match waiters.pop_first() {
                Some((_, waker)) => waker.into_iter().for_each(Waker::wake),
                None => semaphore.free.update(|free| free + 1),
            }
        }
    }
}

/// Turns a callback into a future. The future stays pending if the callback is dropped uncalled.
pub fn completion<T: 'static>() -> (impl FnOnce(T) + 'static, impl Future<Output = T> + 'static) {
    let slot = Rc::new((Cell::new(None), Cell::new(None::<Waker>)));
    let filled = slot.clone();
    let complete = move |value| {
        filled.0.set(Some(value));
        if let Some(waker) = filled.1.take() {
            waker.wake();
        }
    };
    let completed = poll_fn(move |context| match slot.0.take() {
        Some(value) => Poll::Ready(value),
        None => {
            slot.1.set(Some(context.waker().clone()));
            Poll::Pending
        }
    });
    (complete, completed)
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_notice_reaches_only_those_already_waiting() {
        let signal = Signal::default();
        signal.notify();
        let mut waiter = pin!(signal.notified());
        assert_eq!(block_on(poll_once(&mut waiter)), None);
        signal.notify();
        assert_eq!(block_on(poll_once(&mut waiter)), Some(()));
    }

    #[test]
    fn an_abandoned_wait_leaves_nothing_behind() {
        let signal = Signal::default();
        block_on(poll_once(signal.notified()));
        assert!(signal.waiters.borrow().is_empty());
    }

    #[test]
    fn a_permit_is_free_again_once_dropped() {
        let permits = Semaphore::new(1);
        let held = block_on(permits.acquire());
        let mut second = pin!(permits.acquire());
        assert!(block_on(poll_once(&mut second)).is_none());
        drop(held);
        assert!(block_on(poll_once(&mut second)).is_some());
    }

    #[test]
    fn nobody_passes_a_waiter_until_it_gives_up() {
        let permits = Semaphore::new(1);
        let held = block_on(permits.acquire());
        let [mut first, mut second, mut late] = [(); 3].map(|()| Box::pin(permits.acquire()));
        assert!(block_on(poll_once(&mut first)).is_none());
        assert!(block_on(poll_once(&mut second)).is_none());
        drop(held);
        assert!(block_on(poll_once(&mut late)).is_none());
        assert!(block_on(poll_once(&mut second)).is_none());
        drop(first);
        assert!(block_on(poll_once(&mut late)).is_none());
        assert!(block_on(poll_once(&mut second)).is_some());
        assert!(block_on(poll_once(&mut late)).is_some());
    }
}
