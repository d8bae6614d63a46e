//! The pulls that wait at the end of a queue.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use crate::signal::Signal;
use crate::{PARKED_PULLS_MAX, QueueKey, Reader, Topic};

#[derive(Default)]
pub(crate) struct Parked {
    /// Only queues that somebody waits for.
    queues: RefCell<HashMap<QueueKey, Rc<Signal>>>,
    pulls: RefCell<Slab<(Arc<Reader>, Rc<Signal>)>>,
}

impl Parked {
    pub fn len(&self) -> usize {
        self.pulls.borrow().len()
    }

    /// `None` if too many already wait.
    pub fn park<'a>(&'a self, queue: &'a QueueKey, reader: &Arc<Reader>) -> Option<Place<'a>> {
        (self.len() < PARKED_PULLS_MAX).then(|| {
            let news = self
                .queues
                .borrow_mut()
                .entry(queue.clone())
                .or_default()
                .clone();
            let key = self
                .pulls
                .borrow_mut()
                .insert((reader.clone(), news.clone()));
            Place {
                parked: self,
                queue,
                key,
                news,
            }
        })
    }

    pub fn wake(&self, queue: &QueueKey) {
        if let Some(news) = self.queues.borrow().get(queue) {
            news.notify();
        }
    }

    pub fn wake_topic(&self, topic: &Topic) {
        let queues = self.queues.borrow();
        let mut of_topic: Vec<_> = queues
            .iter()
            .filter(|(queue, _)| queue.topic == *topic)
            .collect();
        // In an order that does not depend on the hasher.
        of_topic.sort_unstable_by_key(|(queue, _)| queue.id);
        of_topic.into_iter().for_each(|(_, news)| news.notify());
    }

    /// Wakes the pulls of these readers, and with them the others on the same queues.
    pub fn wake_readers(&self, chosen: impl Fn(&Reader) -> bool) {
        self.pulls
            .borrow()
            .iter()
            .filter(|(_, pull)| chosen(&pull.0))
            .for_each(|(_, pull)| pull.1.notify());
    }
}

/// A pull's place among the parked, until this is dropped.
pub(crate) struct Place<'a> {
    parked: &'a Parked,
    queue: &'a QueueKey,
    key: usize,
    pub news: Rc<Signal>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.parked.pulls.borrow_mut().remove(self.key);
        // The table's reference and this one.
        if Rc::strong_count(&self.news) == 2 {
            self.parked.queues.borrow_mut().remove(self.queue);
        }
    }
}
