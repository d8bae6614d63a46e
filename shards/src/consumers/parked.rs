//! The pulls that wait for a message. This table is the only count of them.
//!
//! A waiter names any number of queues, and goes through these states:
//!
//! | State | Entered by | Its [`ParkedSlot`] |
//! |---|---|---|
//! | Waiting | [`ParkedPulls::park`] | is pending |
//! | Woken | a message in one of its queues, a deleted topic, its reader's leaving, or a release | is ready |
//! | Gone | dropping the slot, in either state | |
//!
//! A woken waiter is not told why. It looks at its queues again, and parks anew if they have nothing for it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;
use slab::Slab;

use crate::{PARKED_PULLS_MAX, QueueKey, Reader, Topic};

#[derive(Default)]
pub(crate) struct ParkedPulls {
    waiters: RefCell<Slab<Waiter>>,
    /// The keys in `waiters` that a message in each queue would wake. No set is empty.
    by_queue: RefCell<HashMap<QueueKey, BTreeSet<usize>>>,
    is_released: Cell<bool>,
}

struct Waiter {
    reader: Arc<Reader>,
    state: State,
}

enum State {
    /// It has a waker from its first poll on.
    Waiting(Option<Waker>),
    Woken,
}

/// Why a pull may not wait.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum NotParked {
    /// The shard is about to close, or the reader has left.
    Released,
    Full,
}

impl ParkedPulls {
    pub fn len(&self) -> usize {
        self.waiters.borrow().len()
    }

    /// Adds one waiter for all of `queues`. It misses nothing from here on, even before its first poll.
    pub fn park<'a>(
        &'a self,
        queues: &'a [QueueKey],
        reader: &Arc<Reader>,
    ) -> Result<ParkedSlot<'a>, NotParked> {
        if self.is_released.get() || reader.is_gone() {
            return Err(NotParked::Released);
        }
        if self.len() >= PARKED_PULLS_MAX {
            return Err(NotParked::Full);
        }
        let key = self.waiters.borrow_mut().insert(Waiter {
            reader: reader.clone(),
            state: State::Waiting(None),
        });
        let mut by_queue = self.by_queue.borrow_mut();
        for queue in queues {
            by_queue.entry(queue.clone()).or_default().insert(key);
        }
        Ok(ParkedSlot {
            table: self,
            queues,
            key,
        })
    }

    /// Further messages cost nothing until somebody parks on the queue again.
    #[inline]
    pub fn wake(&self, queue: &QueueKey) {
        let mut by_queue = self.by_queue.borrow_mut();
        if !by_queue.is_empty()
            && let Some(keys) = by_queue.remove(queue)
        {
            let mut waiters = self.waiters.borrow_mut();
            keys.into_iter().for_each(|key| waiters[key].wake());
        }
    }

    pub fn wake_topic(&self, topic: &Topic) {
        let mut by_queue = self.by_queue.borrow_mut();
        let of_topic = by_queue.extract_if(|queue, _| queue.topic == *topic);
        // In an order that does not depend on the hasher.
        for key in BTreeSet::from_iter(of_topic.flat_map(|(_, keys)| keys)) {
            self.waiters.borrow_mut()[key].wake();
        }
    }

    pub fn wake_readers(&self, chosen: impl Fn(&Reader) -> bool) {
        for (_, waiter) in self.waiters.borrow_mut().iter_mut() {
            if chosen(&waiter.reader) {
                waiter.wake();
            }
        }
    }

    /// Wakes every waiter, and parks no more.
    pub fn release(&self) {
        self.is_released.set(true);
        self.wake_readers(|_| true);
    }
}

impl Waiter {
    fn wake(&mut self) {
        if let State::Waiting(Some(waker)) = std::mem::replace(&mut self.state, State::Woken) {
            waker.wake();
        }
    }
}

/// A waiter's entry in the table, until this is dropped. It resolves once the waiter is woken.
pub(crate) struct ParkedSlot<'a> {
    table: &'a ParkedPulls,
    queues: &'a [QueueKey],
    key: usize,
}

impl Future for ParkedSlot<'_> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        match &mut self.table.waiters.borrow_mut()[self.key].state {
            State::Woken => Poll::Ready(()),
            State::Waiting(waker) => {
                *waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for ParkedSlot<'_> {
    fn drop(&mut self) {
        self.table.waiters.borrow_mut().remove(self.key);
        let mut by_queue = self.table.by_queue.borrow_mut();
        for queue in self.queues {
            if let Some(keys) = by_queue.get_mut(queue)
                && keys.remove(&self.key)
                && keys.is_empty()
            {
                by_queue.remove(queue);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    fn is_woken(slot: &mut ParkedSlot<'_>) -> bool {
        block_on(poll_once(slot)).is_some()
    }

    fn queues() -> [QueueKey; 3] {
        [("T", 0), ("T", 1), ("U", 0)].map(|(topic, id)| QueueKey::new(topic, id))
    }

    #[test]
    fn a_waiter_on_many_queues_counts_once_and_any_of_them_wakes_it() {
        let (table, queues, reader) = (ParkedPulls::default(), queues(), Arc::default());
        for queue in &queues[..2] {
            let mut slot = table.park(&queues[..2], &reader).unwrap();
            assert_eq!(table.len(), 1);
            table.wake(&queues[2]);
            table.wake_topic(&queues[2].topic);
            assert!(!is_woken(&mut slot));
            table.wake(queue);
            assert!(is_woken(&mut slot));
        }
    }

    #[test]
    fn a_slot_that_is_dropped_in_any_state_leaves_only_the_others() {
        let (table, queues, reader) = (ParkedPulls::default(), queues(), Arc::default());
        let park = || table.park(&queues, &reader).unwrap();
        let woken = park();
        table.wake(&queues[0]);
        let (unpolled, mut waiting, mut other) = (park(), park(), park());
        assert!(!is_woken(&mut waiting));
        drop((woken, unpolled, waiting));
        assert_eq!(table.len(), 1);
        assert!(!is_woken(&mut other));
        table.wake_topic(&queues[0].topic);
        assert!(is_woken(&mut other));
        drop(other);
        assert_eq!((table.len(), table.by_queue.borrow().len()), (0, 0));
    }

    #[test]
    fn nobody_waits_for_a_reader_that_has_left_or_after_a_release() {
        let (table, queues) = (ParkedPulls::default(), queues());
        let readers = [(); 2].map(|()| Arc::<Reader>::default());
        let park = |reader| table.park(&queues, reader);
        let mut slots = readers.each_ref().map(|it| park(it).unwrap());
        readers[0].leave();
        table.wake_readers(Reader::is_gone);
        assert_eq!(slots.each_mut().map(is_woken), [true, false]);
        assert_eq!(park(&readers[0]).err(), Some(NotParked::Released));
        table.release();
        assert!(is_woken(&mut slots[1]));
        assert_eq!(park(&readers[1]).err(), Some(NotParked::Released));
    }
}
