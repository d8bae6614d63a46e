//! What a shard knows from its log: queues, timers, transactions and the active segment's index.
//!
//! [`State::apply`] is the only way that an entry changes it, whether the entry is new or replayed. So a
//! replay from a snapshot, or from the oldest retained segment, arrives at the state that was lost.

pub(crate) mod aside;
pub(crate) mod queues;
pub(crate) mod timers;
pub(crate) mod transactions;

use serde::{Deserialize, Serialize};

use self::queues::Queues;
use self::timers::Timers;
use self::transactions::{Transaction, Transactions, producer_group};
use crate::LogPosition;
use crate::checksum::Salt;
use crate::index::memory::MemoryIndex;
use crate::log::entry::{Entry, Held, Meta};
use crate::log::frame::{Frame, Header, Link};
use crate::log::history::History;
use crate::segments::Replay;

pub(crate) struct State {
    pub queues: Queues,
    pub timers: Timers,
    pub transactions: Transactions,
    pub history: History,
    pub index: MemoryIndex,
    /// The last entry was the end of the active segment.
    pub segment_ended: bool,
}

/// What must outlive segments, as of the start of one. Postcard encodes it, so the order of these fields
/// and of theirs is part of the store format. The timers' [supplement](timers::Supplement) may follow.
#[derive(Serialize, Deserialize)]
struct Snapshot<Q, T, X> {
    link: Link,
    history: History,
    queues: Q,
    timers: T,
    transactions: X,
}

impl State {
    /// The state of a log that starts at `base`.
    pub fn new(base: LogPosition) -> Self {
        let index = MemoryIndex::new(base);
        Self {
            queues: Queues::default(),
            timers: Timers::default(),
            transactions: Transactions::default(),
            history: History::default(),
            index,
            segment_ended: false,
        }
    }

    /// The state in a snapshot file, with the link that the log goes on from. `None` if it is damaged.
    pub fn from_snapshot(salt: Salt, content: &[u8]) -> Option<(Self, Link)> {
        let (snapshot, rest) = postcard::take_from_bytes(salt.unwrap(content)?).ok()?;
        let Snapshot::<_, Timers, Transactions> {
            link,
            history,
            queues,
            mut timers,
            transactions,
        } = snapshot;
        if !rest.is_empty() {
            timers.supplement = postcard::from_bytes(rest).ok()?;
        }
        Some((
            Self {
                queues,
                timers,
                transactions: transactions.counted(),
                history,
                ..Self::new(link.end)
            },
            link,
        ))
    }

    /// Ends the active segment at `link`. Gives its index and the content of the next snapshot file.
    pub fn seal(&mut self, salt: Salt, link: Link) -> (MemoryIndex, Vec<u8>) {
        self.timers.seal(&self.index, link.end);
        let mut index = std::mem::replace(&mut self.index, MemoryIndex::new(link.end));
        index.finish(
            self.queues
                .0
                .values()
                .map(|queue| (queue.serial, queue.next)),
        );
        self.segment_ended = false;
        let snapshot = Snapshot {
            link,
            history: self.history.clone(),
            queues: &self.queues,
            timers: &self.timers,
            transactions: &self.transactions,
        };
        let payload = postcard::to_stdvec(&(snapshot, &self.timers.supplement));
        (index, salt.wrap(&payload.expect("the state is plain data")))
    }

    /// [`apply`](Self::apply) for a whole frame.
    #[must_use]
    pub fn apply_frame(&mut self, frame: &Frame<'_>) -> Option<()> {
        self.frame(&frame.header);
        frame.entries.iter().try_for_each(|entry| self.apply(entry))
    }

    /// Takes the next entry of the log. `None` means that no shard can have written it here.
    #[must_use]
    pub fn apply(&mut self, entry: &Entry<'_>) -> Option<()> {
        let position = entry.span.position;
        self.segment_ended |= matches!(entry.meta, Meta::SegmentEnd);
        if let (Some(serial), Some(record)) = (entry.meta.destination(), &entry.record) {
            let queue = self
                .queues
                .enter(record.topic, record.queue_id, serial, position);
            if let Some(queue) = queue.filter(|_| entry.meta.enqueues().is_some()) {
                queue.reach(record.queue_offset, position);
                queue.next = queue.next.max(record.queue_offset + 1);
            }
        }
        match &entry.meta {
            Meta::Message { .. } | Meta::SegmentEnd => {}
            &Meta::Delivery { settles, .. } | &Meta::Discard { settles } => match settles {
                Held::Timer { at, key, level } => match entry.meta.sets_aside() {
                    Some(timer) => self.timers.set_aside(timer, &self.index),
                    None => self.timers.settle(at, key, level, &self.index),
                },
                Held::Transaction { origin } => self.transactions.close(origin),
            },
            &Meta::Timer {
                key,
                level,
                replaces,
                ..
            } => {
                if let Some(at) = replaces {
                    self.timers.settle(at, key, level, &self.index);
                }
                let record = entry.record?;
                self.timers
                    .open(level, record.queue_offset, record.store_time, key.due);
            }
            &Meta::Half {
                origin,
                since,
                immunity,
                checks,
                ..
            } => {
                let (record, span) = (entry.record?, entry.span);
                let group = producer_group(record.properties);
                let deciding = self
                    .transactions
                    .open
                    .get(&origin)
                    .is_some_and(|earlier| earlier.deciding);
                let number = record.queue_offset;
                let transaction = Transaction {
                    span,
                    number,
                    group,
                    since,
                    immunity,
                    checks,
                    deciding,
                };
                self.transactions.insert(origin, transaction);
                self.transactions.next_number = self.transactions.next_number.max(number + 1);
            }
            Meta::Checked { origin, checks } => {
                if let Some(transaction) = self.transactions.open.get_mut(origin) {
                    transaction.checks = *checks;
                }
            }
            Meta::TopicDeleted { topic } => self.queues.0.retain(|key, _| key.topic != *topic),
            Meta::QueueEnd {
                serial,
                queue,
                next,
            } => {
                if let Some(queue) =
                    self.queues
                        .enter(queue.topic.as_str(), queue.id, *serial, position)
                {
                    queue.reach(*next, position);
                }
            }
        }
        self.index.add(entry)
    }
}

impl Replay for State {
    fn frame(&mut self, header: &Header) {
        self.history.note(header.position, header.link());
    }

    fn entry(&mut self, entry: &Entry<'_>) -> Option<()> {
        self.apply(entry)
    }
}
