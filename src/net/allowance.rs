//! An amount that one core's connections take shares of, and wait for when it is used up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

/// It serves the oldest waiter and the newest by turns. None waits for ever, and a client that has just come does not
/// wait behind a crowd of stuck ones. A share that is larger than the whole is given out alone.
pub(super) struct Allowance {
    amount: usize,
    taken: Cell<usize>,
    /// By ticket. A waiter that is no longer here has its share.
    waiters: RefCell<BTreeMap<u64, (usize, Option<Waker>)>>,
    next_ticket: Cell<u64>,
    is_newest_next: Cell<bool>,
}

/// Exists from the start of the wait, so that dropping the wait gives up the place or the share.
pub struct Share {
    allowance: Rc<Allowance>,
    ticket: u64,
    amount: usize,
}

impl Allowance {
    pub fn new(amount: usize) -> Rc<Self> {
        Rc::new(Self {
            amount,
            taken: Cell::new(0),
            waiters: RefCell::default(),
            next_ticket: Cell::new(0),
            is_newest_next: Cell::new(false),
        })
    }

    pub fn taken(&self) -> usize {
        self.taken.get()
    }

    pub fn is_awaited(&self) -> bool {
        !self.waiters.borrow().is_empty()
    }

    pub async fn take(self: &Rc<Self>, amount: usize) -> Share {
        let share = self.new_share(amount);
        let ticket = share.ticket;
        self.waiters.borrow_mut().insert(ticket, (amount, None));
        self.serve();
        poll_fn(|context| match self.waiters.borrow_mut().get_mut(&ticket) {
            Some((_, waker)) => {
                *waker = Some(context.waker().clone());
                Poll::Pending
            }
            None => Poll::Ready(()),
        })
        .await;
        share
    }

    /// A share that takes no wait and is within the whole.
    pub fn try_take(self: &Rc<Self>, amount: usize) -> Option<Share> {
        (self.taken() + amount <= self.amount && !self.is_awaited()).then(|| {
            self.taken.update(|taken| taken + amount);
            self.new_share(amount)
        })
    }

    fn new_share(self: &Rc<Self>, amount: usize) -> Share {
        Share {
            allowance: self.clone(),
            ticket: self.next_ticket.replace(self.next_ticket.get() + 1),
            amount,
        }
    }

    fn serve(&self) {
        let mut waiters = self.waiters.borrow_mut();
        loop {
            let next = match self.is_newest_next.get() {
                true => waiters.last_entry(),
                false => waiters.first_entry(),
            };
            let fits = |amount| self.taken() == 0 || self.taken() + amount <= self.amount;
            let Some(next) = next.filter(|it| fits(it.get().0)) else {
                return;
            };
            let (amount, waker) = next.remove();
            self.taken.update(|taken| taken + amount);
            self.is_newest_next.update(|it| !it);
            waker.into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let allowance = &self.allowance;
        let waited = allowance.waiters.borrow_mut().remove(&self.ticket);
        if waited.is_none() {
            allowance.taken.update(|taken| taken - self.amount);
        }
        allowance.serve();
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn the_newest_and_the_oldest_take_turns_and_a_dropped_wait_takes_nothing() {
        let allowance = Allowance::new(10);
        let mut held = block_on(allowance.take(25));
        let mut waits = Vec::from_iter((0..5).map(|it| (it, Box::pin(allowance.take(6)))));
        for (_, wait) in &mut waits {
            assert!(block_on(poll_once(wait)).is_none());
        }
        drop(waits.remove(2));
        for expected in [4, 0, 3, 1] {
            drop(held);
            let place = waits.iter().position(|it| it.0 == expected).unwrap();
            held = block_on(poll_once(waits.remove(place).1)).unwrap();
            assert_eq!(allowance.taken(), 6);
        }
        drop(held);
        assert!(allowance.taken() == 0 && !allowance.is_awaited());
    }
}
