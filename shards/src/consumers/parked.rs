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
//!
//! Only so many are woken at a time, and each that goes wakes the next. So a message for 100,000 waiters neither
//! makes a long turn, nor puts 100,000 tasks ahead of the next request.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use crate::pace::Pace;
use crate::tables::SplitMap;
use crate::{PARKED_PULLS_MAX, QueueId, QueueKey, Reader, Topic};

const WOKEN_MAX: usize = 128;

/// The keys in the table that a message in each queue of a topic would wake. No set is empty.
type ByQueue = BTreeMap<QueueId, BTreeSet<usize>>;

#[derive(Default)]
pub(crate) struct ParkedPulls {
    waiters: RefCell<Slab<Waiter>>,
    by_topic: RefCell<SplitMap<Topic, ByQueue>>,
    /// The keys of those that are yet to be woken. One may have passed to a later waiter, which then looks in vain.
    due: RefCell<VecDeque<Box<dyn Iterator<Item = usize>>>>,
    woken: Cell<usize>,
    is_waking: Cell<bool>,
    is_released: Cell<bool>,
    /// A pull that finds this changed when it wakes waits no longer.
    pub interruptions: Cell<u64>,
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
        let mut by_topic = self.by_topic.borrow_mut();
        for queue in queues {
            let by_queue = by_topic.get_or_insert_with(queue.topic.clone(), ByQueue::new);
            by_queue.entry(queue.id).or_default().insert(key);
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
        if self.len() > 0
            && let Some(keys) = self.change_topic(&queue.topic, |it| it.remove(&queue.id))
        {
            self.wake_all(keys.into_iter());
        }
    }

    pub fn wake_topic(&self, topic: &Topic) {
        let by_queue = self.by_topic.borrow_mut().remove(topic);
        self.wake_all(by_queue.unwrap_or_default().into_values().flatten());
    }

    pub async fn wake_gone_readers(&self, pace: &mut Pace<'_>) {
        let (mut gone, end) = (Vec::new(), self.waiters.borrow().capacity());
        let is_gone = |key: &usize| {
            let waiters = self.waiters.borrow();
            waiters.get(*key).is_some_and(|it| it.reader.is_gone())
        };
        for first in (0..end).step_by(16).take_while(|_| self.len() > 0) {
            gone.extend((first..first + 16).filter(is_gone));
            pace.step().await;
        }
        self.wake_all(gone.into_iter());
    }

    /// Wakes every waiter, and parks no more.
    pub fn release(&self) {
        self.is_released.set(true);
        self.interrupt();
    }

    pub fn interrupt(&self) {
        self.interruptions.update(|count| count + 1);
        let end = self.waiters.borrow().capacity();
        self.wake_all(0..end);
    }

    /// Drops the topic if that leaves it no queue.
    fn change_topic<T>(
        &self,
        topic: &Topic,
        change: impl FnOnce(&mut ByQueue) -> Option<T>,
    ) -> Option<T> {
        let mut by_topic = self.by_topic.borrow_mut();
        let by_queue = by_topic.get_mut(topic)?;
        let result = change(by_queue);
        if by_queue.is_empty() {
            by_topic.remove(topic);
        }
        result
    }

    fn wake_all(&self, keys: impl Iterator<Item = usize> + 'static) {
        self.due.borrow_mut().push_back(Box::new(keys));
        self.wake_due();
    }

    fn wake_due(&self) {
        // A waker may drop its task, and so a slot, which comes back here.
        if self.is_waking.replace(true) {
            return;
        }
        while self.woken.get() < WOKEN_MAX
            && let Some(key) = self.next_due()
        {
            let wake = |waiter: &mut Waiter| std::mem::replace(&mut waiter.state, State::Woken);
            let before = self.waiters.borrow_mut().get_mut(key).map(wake);
            if let Some(State::Waiting(waker)) = before {
                self.woken.update(|count| count + 1);
                waker.into_iter().for_each(Waker::wake);
            }
        }
        self.is_waking.set(false);
    }

    fn next_due(&self) -> Option<usize> {
        let mut due = self.due.borrow_mut();
        loop {
            match due.front_mut()?.next() {
                None => due.pop_front(),
                key => return key,
            };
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
        let waiter = self.table.waiters.borrow_mut().remove(self.key);
        for queue in self.queues {
            self.table.change_topic(&queue.topic, |by_queue| {
                let keys = by_queue.get_mut(&queue.id)?;
                (keys.remove(&self.key) && keys.is_empty()).then(|| by_queue.remove(&queue.id))
            });
        }
        if let State::Woken = waiter.state {
            self.table.woken.update(|count| count - 1);
            self.table.wake_due();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;
    use crate::bulk::blocking::Inline;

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
        assert_eq!(
            (table.len(), table.by_topic.borrow().iter().count()),
            (0, 0)
        );
    }

    #[test]
    fn a_crowd_is_woken_a_few_at_a_time_and_to_the_last() {
        let (table, queues, reader) = (ParkedPulls::default(), queues(), Arc::default());
        let park = |_| table.park(&queues[..1], &reader).unwrap();
        let mut slots = Vec::from_iter((0..10 * WOKEN_MAX).map(park));
        table.wake(&queues[0]);
        // Some leave before their turn.
        slots.drain(2 * WOKEN_MAX..3 * WOKEN_MAX);
        while !slots.is_empty() {
            let woken = slots.iter_mut().map(is_woken).filter(|&it| it).count();
            assert_eq!(woken, WOKEN_MAX);
            slots.drain(..WOKEN_MAX);
        }
        assert_eq!((table.woken.get(), table.due.borrow().len()), (0, 0));
    }

    #[test]
    fn nobody_waits_for_a_reader_that_has_left_or_after_a_release() {
        let (table, queues) = (ParkedPulls::default(), queues());
        let readers = [(); 2].map(|()| Arc::<Reader>::default());
        let park = |reader| table.park(&queues, reader);
        let mut slots = readers.each_ref().map(|it| park(it).unwrap());
        readers[0].leave();
        block_on(table.wake_gone_readers(&mut Pace::new(&Inline)));
        assert_eq!(slots.each_mut().map(is_woken), [true, false]);
        assert_eq!(park(&readers[0]).err(), Some(NotParked::Released));
        table.release();
        assert!(is_woken(&mut slots[1]));
        assert_eq!(park(&readers[1]).err(), Some(NotParked::Released));
    }
}
