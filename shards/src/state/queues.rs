//! The live queues of a shard.

use foldhash::fast::RandomState;
use indexmap::{Equivalent, IndexMap};
use serde::{Deserialize, Serialize};

use super::gaps::Gaps;
use crate::log::entry::Meta;
use crate::{LogPosition, QueueId, QueueKey, QueueOffset, QueueRange, QueueSerial, Topic};

/// `min <= visible <= next`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Queue {
    pub serial: QueueSerial,
    pub min: QueueOffset,
    /// The offset that the next accepted message gets.
    pub next: QueueOffset,
    /// The last entry from which a replay would learn `next`.
    pub last_entry: LogPosition,
    /// The end of the messages that are safe, and so may be pulled.
    #[serde(skip)]
    pub visible: QueueOffset,
    /// A replay that began within the queue's life has met only held messages of it, which tell no offset.
    #[serde(skip)]
    pub is_unplaced: bool,
}

impl Queue {
    pub fn range(&self) -> QueueRange {
        QueueRange {
            min: self.min,
            max: self.visible,
        }
    }

    /// Takes the word of the entry at `position` that the queue has got as far as `offset`.
    pub fn reach(&mut self, offset: QueueOffset, position: LogPosition, gaps: &mut Gaps) {
        if !std::mem::take(&mut self.is_unplaced) && offset > self.next && self.next.0 > 0 {
            gaps.add(self.serial, self.next..offset);
        }
        self.move_to(offset);
        self.last_entry = position;
    }

    /// Leaves the next `count` offsets out.
    pub fn skip(&mut self, count: u64, gaps: &mut Gaps) {
        if !self.is_unplaced {
            gaps.add(self.serial, self.next..self.next + count);
            self.move_to(self.next + count);
        }
    }

    pub fn restated(&self, key: &QueueKey) -> Meta {
        Meta::QueueEnd {
            serial: self.serial,
            queue: key.clone(),
            next: self.next,
        }
    }

    fn move_to(&mut self, offset: QueueOffset) {
        if self.min == self.next {
            self.min = self.min.max(offset);
            // A replica that started in the middle of the log learns here what has expired.
            self.visible = self.visible.max(self.min);
        }
        self.next = self.next.max(offset);
    }
}

/// In the order they were made, so that nothing depends on the hasher.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Queues(
    #[serde(with = "indexmap::map::serde_seq")] pub IndexMap<QueueKey, Queue, RandomState>,
);

/// Hashes as a [`QueueKey`] does.
#[derive(Hash)]
struct Name<'a>(&'a str, QueueId);

impl Equivalent<QueueKey> for Name<'_> {
    fn equivalent(&self, key: &QueueKey) -> bool {
        self.0 == key.topic.as_str() && self.1 == key.id
    }
}

impl Queues {
    pub fn get(&self, topic: &str, id: QueueId) -> Option<&Queue> {
        self.0.get(&Name(topic, id))
    }

    /// The queue that the entry at `position` names, made if this is the first that is known of it.
    /// `None` if that life of the queue is over.
    pub fn enter(
        &mut self,
        topic: &str,
        id: QueueId,
        serial: QueueSerial,
        position: LogPosition,
        gaps: &mut Gaps,
    ) -> Option<&mut Queue> {
        let zero = QueueOffset(0);
        let index = match self.0.get_full(&Name(topic, id)) {
            Some((index, _, queue)) if queue.serial >= serial => index,
            _ => {
                let queue = Queue {
                    serial,
                    min: zero,
                    next: zero,
                    last_entry: position,
                    visible: zero,
                    is_unplaced: position.0 != serial.0,
                };
                let topic = Topic::new(topic);
                let key = QueueKey { topic, id };
                gaps.deleted.remove(&key);
                let (index, earlier) = self.0.insert_full(key, queue);
                if let Some(earlier) = earlier {
                    gaps.forget(earlier.serial);
                }
                index
            }
        };
        Some(&mut self.0[index]).filter(|queue| queue.serial == serial)
    }
}
