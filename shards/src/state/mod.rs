//! What a shard knows from its log: queues, timers, transactions, offsets, leases, lock owners and the active segment's index.
//!
//! [`State::apply`] is the only way that an entry changes it, whether the entry is new or replayed. So a
//! replay from a snapshot, or from the oldest retained segment, arrives at the state that was lost.

pub(crate) mod aside;
pub(crate) mod gaps;
pub(crate) mod group_table;
pub(crate) mod pops;
pub(crate) mod queues;
pub(crate) mod snapshot;
pub(crate) mod timers;
pub(crate) mod transactions;

use self::gaps::{Gaps, Start};
use self::group_table::GroupTable;
use self::pops::Pops;
use self::queues::Queues;
use self::snapshot::Snapshot;
use self::timers::Timers;
use self::transactions::{Transaction, Transactions, producer_group};
use crate::index::memory::MemoryIndex;
use crate::log::entry::{Entry, GroupValue, Held, Meta};
use crate::log::frame::{Frame, Header, Link};
use crate::log::history::History;
use crate::members::Members;
use crate::segments::Replay;
use crate::{ClientId, LogPosition, QueueKey, QueueOffset, QueueRange, Topic};

pub(crate) struct State {
    pub queues: Queues,
    pub timers: Timers,
    pub transactions: Transactions,
    pub gaps: Gaps,
    pub offsets: GroupTable<QueueOffset>,
    pub pops: Pops,
    pub owners: GroupTable<ClientId>,
    /// Clients may trust locks that are not in `owners`.
    pub owners_are_unknown: bool,
    /// The last entry about the Raft group, with its position.
    pub members: Option<(LogPosition, Members)>,
    pub history: History,
    pub index: MemoryIndex,
    /// The last entry was the end of the active segment.
    pub segment_ended: bool,
}

impl State {
    /// The state of a log that starts at `base`.
    pub fn new(base: LogPosition) -> Self {
        let index = MemoryIndex::new(base);
        Self {
            queues: Queues::default(),
            timers: Timers::default(),
            transactions: Transactions::default(),
            gaps: Gaps::default(),
            offsets: GroupTable::default(),
            pops: Pops::default(),
            owners: GroupTable::default(),
            owners_are_unknown: false,
            members: None,
            history: History::default(),
            index,
            segment_ended: false,
        }
    }

    pub fn range(&self, queue: &QueueKey) -> QueueRange {
        match self.queues.get(queue) {
            Some(queue) => queue.range(),
            None => {
                let start = self.gaps.start(queue);
                QueueRange {
                    min: start,
                    max: start,
                }
            }
        }
    }

    /// Ends the active segment at `link`. Gives its index and the next snapshot.
    pub fn seal(&mut self, link: Link) -> (MemoryIndex, Snapshot) {
        self.timers.seal(&self.index, link.end);
        let mut index = std::mem::replace(&mut self.index, MemoryIndex::new(link.end));
        index.finish_with(self.queues.share());
        self.segment_ended = false;
        (index, Snapshot::of(self, link))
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
            let queue = self.queues.enter(
                record.topic,
                record.queue_id,
                serial,
                position,
                &mut self.gaps,
            );
            if let Some(queue) = queue.filter(|_| entry.meta.enqueues().is_some()) {
                queue.reach(record.queue_offset, position, &mut self.gaps);
                queue.next = queue.next.max(record.queue_offset + 1);
            }
        }
        match &entry.meta {
            Meta::Message { .. } | Meta::SegmentEnd => {}
            &Meta::Delivery { settles, .. } | &Meta::Discard { settles } => match settles {
                Held::Timer { at, key, level } => match entry.meta.sets_aside() {
                    Some(timer) => self.timers.set_aside(timer, &self.index),
                    None => {
                        self.timers.recalled.remove(&key);
                        self.timers.settle(at, key, level, &self.index)
                    }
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
            Meta::TopicDeleted { topic } => self.delete_topic(topic),
            Meta::QueueEnd {
                serial,
                queue,
                next,
            }
            | Meta::QueueStart {
                serial,
                queue,
                first: next,
            } => {
                let (topic, gaps) = (queue.topic.as_str(), &mut self.gaps);
                if let Some(queue) = self.queues.enter(topic, queue.id, *serial, position, gaps) {
                    if matches!(entry.meta, Meta::QueueStart { .. }) {
                        gaps.add(*serial, queue.next..*next);
                    }
                    queue.reach(*next, position, gaps);
                }
            }
            Meta::QueueDeleted { queue, next } => {
                let end = Start {
                    offset: *next,
                    last_entry: position,
                };
                self.gaps.note_deleted(queue.clone(), end);
            }
            &Meta::Gap { count, floor, time } => {
                let floor = Start {
                    offset: floor,
                    last_entry: position,
                };
                self.gaps.move_starts(count, floor, time);
                if count > 0 {
                    for queue in self.queues.values_mut() {
                        queue.skip(count, &mut self.gaps);
                    }
                    (self.owners, self.owners_are_unknown) = (GroupTable::default(), true);
                }
            }
            Meta::Offset(offset) => {
                let before = self.offsets.get(&offset.group, &offset.queue).copied();
                self.pops.follow_commit(offset, before);
                self.offsets.set(offset, position);
            }
            Meta::Window(change) => {
                let may_lack_entries = self.timers.given_up.iter().any(|it| it.start < position);
                self.pops.apply(change, position, may_lack_entries);
                let offset = GroupValue::new(&change.group, &change.queue, Some(change.offset));
                self.offsets.set(&offset, position);
            }
            &Meta::Recall { key } => _ = self.timers.recalled.insert(key, ()),
            Meta::Members(members) => self.members = Some((position, (**members).clone())),
            Meta::Owner(owner) => self.owners.set(owner, position),
            &Meta::OwnersUnknown(are_unknown) => self.owners_are_unknown = are_unknown,
        }
        self.index.add(entry)
    }

    fn delete_topic(&mut self, topic: &Topic) {
        self.queues.remove_topic(topic, |key, queue| {
            let end = Start {
                offset: queue.next,
                last_entry: queue.last_entry,
            };
            self.gaps.forget(queue.serial);
            self.gaps.note_deleted(key, end);
        });
        self.offsets.forget_topic(topic);
        self.pops.forget_topic(topic);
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
