//! A fair queue for work of which only so much may run at once.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use corestage_shards::signal::completion;

/// A turn that ends wakes one waiter, so a long queue costs no more for each than a short one.
pub struct Turns {
    free: Cell<usize>,
    waiting: RefCell<VecDeque<Grant>>,
}

pub struct Turn<'a>(&'a Turns);

type Grant = Box<dyn FnOnce(())>;

impl Turns {
    pub fn new(count: usize) -> Self {
        Self {
            free: Cell::new(count),
            waiting: RefCell::default(),
        }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.borrow().len()
    }

    /// Must be awaited to its end: a wait that is abandoned loses a turn for good.
    pub async fn take(&self) -> Turn<'_> {
        if let Some(free) = self.free.get().checked_sub(1) {
            self.free.set(free);
        } else {
            let (grant, granted) = completion();
            self.waiting.borrow_mut().push_back(Box::new(grant));
            granted.await;
        }
        Turn(self)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let next = self.0.waiting.borrow_mut().pop_front();
        match next {
            Some(grant) => grant(()),
            None => self.0.free.set(self.0.free.get() + 1),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_newcomer_does_not_overtake_one_who_waits() {
        let turns = Turns::new(1);
        let first = block_on(turns.take());
        let (mut second, mut third) = (pin!(turns.take()), pin!(turns.take()));
        assert!(block_on(poll_once(&mut second)).is_none());
        drop(first);
        assert!(block_on(poll_once(&mut third)).is_none());
        assert!(block_on(poll_once(&mut second)).is_some());
        assert!(block_on(poll_once(&mut third)).is_some());
    }
}
