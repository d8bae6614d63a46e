//! Waiting for another task of the same thread. Nothing here is atomic or needs an executor.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::Future;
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
    pub fn notify(&self) {
        if !self.unwoken.replace(false) {
            return;
        }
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
/// lock that may be held across `.await`.
pub struct Permits {
    free: Cell<usize>,
    /// The numbers of the waiting tickets.
    line: RefCell<BTreeSet<u64>>,
    moved: Signal,
}

impl Permits {
    pub fn new(count: usize) -> Self {
        Self {
            free: Cell::new(count),
            line: RefCell::default(),
            moved: Signal::default(),
        }
    }

    pub async fn acquire(&self) -> Permit<'_> {
        if self.free.get() <= self.line.borrow().len() {
            let ticket = Ticket::draw(self);
            self.moved.until(|| ticket.is_up()).await;
        }
        self.free.set(self.free.get() - 1);
        Permit(self)
    }
}

struct Ticket<'a>(&'a Permits, u64);

impl<'a> Ticket<'a> {
    fn draw(permits: &'a Permits) -> Self {
        let mut line = permits.line.borrow_mut();
        let number = line.last().map_or(0, |last| last + 1);
        line.insert(number);
        Self(permits, number)
    }

    fn is_up(&self) -> bool {
        let line = self.0.line.borrow();
        line.iter().take(self.0.free.get()).any(|&it| it == self.1)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.0.line.borrow_mut().remove(&self.1);
        self.0.moved.notify();
    }
}

pub struct Permit<'a>(&'a Permits);

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.free.set(self.0.free.get() + 1);
        self.0.moved.notify();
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
    let completed = std::future::poll_fn(move |context| match slot.0.take() {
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
        let permits = Permits::new(1);
        let held = block_on(permits.acquire());
        let mut second = pin!(permits.acquire());
        assert!(block_on(poll_once(&mut second)).is_none());
        drop(held);
        assert!(block_on(poll_once(&mut second)).is_some());
    }

    #[test]
    fn nobody_passes_a_waiter_until_it_gives_up() {
        let permits = Permits::new(1);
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
