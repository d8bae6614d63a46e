//! What the clients of one log have been told, and so what every later answer must agree with.
//!
//! The model never predicts where a message goes. It learns that from the first answer that tells, holds
//! the shard to it from then on, and forgets it only where a [restart](Model::restart) is allowed to.
//! Each check is an assertion.

mod gaps;
mod offsets;
mod repair;
mod restart;
mod transactions;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use corestage_shards::record::{self, Record, sys_flag};
use corestage_shards::{
    Content, Deferral, LogPosition, QueueKey, QueueOffset, QueueRange, Resolution, Stored,
    Timestamp,
};

use self::offsets::Commit;
pub use self::restart::Restart;
pub use self::transactions::Transaction;

/// Counts messages in the order they were sent. It travels as a message's flag.
pub type MessageId = usize;
/// Counts the lives of all queues.
pub type LifeId = usize;

#[derive(Default)]
pub struct Model {
    pub messages: Vec<Message>,
    pub lives: Vec<Life>,
    pub current: BTreeMap<QueueKey, LifeId>,
    pub transactions: BTreeMap<MessageId, Transaction>,
    /// The end of the offsets that each queue has shown, in any of its lives.
    given_out: BTreeMap<QueueKey, QueueOffset>,
    /// The furthest that retention has been seen to go.
    pub expired_end: LogPosition,
    /// The furthest that the log has been said to be synced.
    pub synced: LogPosition,
    /// The held messages whose entries were given up since the shard last ran.
    just_repaired: Vec<MessageId>,
}

/// What a run has been through that can change the order of timers.
#[derive(Clone, Copy, Default)]
pub struct Disorder {
    /// A timer, or a segment's list of them, may have been unreadable while others went on.
    pub unreadable: bool,
    pub clock_stepped_back: bool,
    /// Only the snapshot tells when a level last took a timer whose segment has expired.
    pub snapshot_lost: bool,
}

pub struct Message {
    pub life: LifeId,
    pub batch: Range<MessageId>,
    pub content: Content,
    pub deferral: Deferral,
    pub fate: Fate,
    /// The earliest store time that its delivery may have, if that is known.
    pub due: Option<Timestamp>,
    pub place: Option<Place>,
    /// It is a held message, and an entry of it was damaged. That alone excuses no loss.
    pub is_damaged: bool,
    /// A repair has taken it while it was held.
    pub is_lost: bool,
    /// A repair has named its place in the queue as lost.
    pub is_given_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Not answered, or answered with a failure that leaves it open.
    Unknown,
    /// With where it was first stored, and the idle time at the answer.
    Stored(LogPosition, Duration),
    /// Refused, or lost where that is allowed. It must never be seen.
    Absent,
}

/// Where a message is in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub offset: QueueOffset,
    pub position: LogPosition,
    pub store_time: Timestamp,
}

impl Place {
    pub fn of(record: &Record<'_>) -> Self {
        Self {
            offset: record.queue_offset,
            position: record.physical_offset.position(),
            store_time: record.store_time,
        }
    }
}

/// A queue, from its first message to the deletion of its topic.
pub struct Life {
    pub queue: QueueKey,
    pub stage: Stage,
    pub slots: BTreeMap<QueueOffset, MessageId>,
    /// The highest end that has been shown.
    pub end: QueueOffset,
    gaps: Vec<Range<QueueOffset>>,
    /// What a restart may give as the offset of the one group, with the latest last.
    commits: Vec<Commit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Live,
    /// A deletion has been asked for, and its outcome is not known.
    Ending,
    Ended,
}

impl Model {
    pub fn life_of(&mut self, queue: &QueueKey) -> LifeId {
        *self.current.entry(queue.clone()).or_insert_with(|| {
            self.lives.push(Life {
                queue: queue.clone(),
                stage: Stage::Live,
                slots: BTreeMap::new(),
                end: QueueOffset(0),
                gaps: Vec::new(),
                commits: vec![Commit::default()],
            });
            self.lives.len() - 1
        })
    }

    pub fn is_live(&self, life: LifeId) -> bool {
        self.lives[life].stage == Stage::Live
    }

    pub fn is_being_deleted(&self, topic: &str) -> bool {
        let is_ending =
            |life: &Life| life.stage == Stage::Ending && life.queue.topic.as_str() == topic;
        self.lives.iter().any(is_ending)
    }

    pub fn set_stage(&mut self, topic: &str, stage: Stage) {
        self.current.retain(|queue, &mut life| {
            if queue.topic.as_str() == topic {
                self.lives[life].stage = stage;
            }
            self.lives[life].stage != Stage::Ended
        });
    }

    /// The queue's messages whose places are known, in order.
    pub fn placed(&self, life: LifeId) -> impl Iterator<Item = (MessageId, Place)> {
        self.lives[life]
            .slots
            .values()
            .filter(|&&id| !self.messages[id].is_given_up)
            .map(|&id| (id, self.messages[id].place.unwrap()))
    }

    pub fn place_at(&self, life: LifeId, offset: QueueOffset) -> Option<Place> {
        self.messages[*self.lives[life].slots.get(&offset)?]
            .place
            .filter(|_| !self.is_hole(life, offset))
    }

    pub fn send(
        &mut self,
        queue: &QueueKey,
        contents: &[Content],
        deferral: Deferral,
    ) -> Range<MessageId> {
        let (life, first) = (self.life_of(queue), self.messages.len());
        let batch = first..first + contents.len();
        self.messages.extend(contents.iter().map(|content| Message {
            life,
            batch: batch.clone(),
            content: content.clone(),
            deferral,
            fate: Fate::Unknown,
            due: if let Deferral::Until(due) = deferral {
                Some(due)
            } else {
                None
            },
            place: None,
            is_damaged: false,
            is_lost: false,
            is_given_up: false,
        }));
        batch
    }

    pub fn refused(&mut self, batch: Range<MessageId>) {
        for id in batch {
            assert_eq!(
                self.messages[id].place, None,
                "message {id} was served and then refused"
            );
            self.messages[id].fate = Fate::Absent;
        }
    }

    pub fn acknowledged(&mut self, batch: Range<MessageId>, stored: &Stored, idle: Duration) {
        assert_eq!(stored.physical_offsets.len(), batch.len());
        for (number, id) in batch.enumerate() {
            let (physical, store_time) = (stored.physical_offsets[number], stored.store_time);
            let position = physical.position();
            self.messages[id].fate = Fate::Stored(position, idle);
            match self.messages[id].deferral {
                Deferral::None => {
                    let offset = stored.queue_offset + number as u64;
                    self.place(
                        id,
                        Place {
                            offset,
                            position,
                            store_time,
                        },
                    );
                }
                Deferral::Level { delay, .. } => self.messages[id].due = Some(store_time + delay),
                Deferral::Until(_) => {}
                Deferral::Transaction { .. } => {
                    drop(self.transactions.insert(id, Transaction::new(physical)))
                }
            }
        }
    }

    /// Checks that a record is, byte for byte, a message that may exist.
    pub fn identify(&self, record: &Record<'_>) -> MessageId {
        let id = record.flag as MessageId;
        let message = self
            .messages
            .get(id)
            .expect("a message was served that was never sent");
        let is_same = record.body == message.content.body
            && record.properties == message.content.properties
            && record.body_crc == record::body_crc(record.body)
            && record.born_time == Timestamp(message.batch.start as i64)
            && record.queue() == self.lives[message.life].queue;
        assert!(is_same, "message {id} is not as it was sent");
        assert_ne!(
            message.fate,
            Fate::Absent,
            "message {id} was refused or lost, and is served"
        );
        id
    }

    /// Takes a record that was served as part of its queue.
    pub fn served(&mut self, record: &Record<'_>) -> MessageId {
        let id = self.identify(record);
        match self.messages[id].deferral {
            Deferral::Transaction { .. } => {
                let transaction = self.transactions.get(&id);
                let verdict = transaction.and_then(Transaction::verdict);
                assert_eq!(
                    verdict,
                    Some(Resolution::Commit),
                    "half message {id} is in its queue"
                );
                assert_eq!(
                    Some(record.prepared_offset),
                    transaction.map(|known| known.id)
                );
                assert_eq!(
                    record.sys_flag & sys_flag::TRANSACTION,
                    sys_flag::TRANSACTION_COMMIT
                );
            }
            _ => assert_eq!(record.sys_flag & sys_flag::TRANSACTION, 0),
        }
        assert!(
            !self.messages[id].is_given_up,
            "message {id} was named as lost, and is served"
        );
        self.place(id, Place::of(record));
        id
    }

    pub fn place(&mut self, id: MessageId, place: Place) {
        let message = &mut self.messages[id];
        let known = *message.place.get_or_insert(place);
        assert_eq!(
            known, place,
            "message {id} is in its queue twice, or has moved"
        );
        let life = &mut self.lives[message.life];
        let owner = *life.slots.entry(place.offset).or_insert(id);
        assert_eq!(
            owner, id,
            "two messages have offset {} of {}",
            place.offset, life.queue
        );
        life.end = life.end.max(place.offset + 1);
        assert!(
            !life.gaps.iter().any(|gap| gap.contains(&place.offset)),
            "message {id} lies in a gap of {}",
            life.queue
        );
        let given_out = self.given_out.entry(life.queue.clone()).or_default();
        *given_out = life.end.max(*given_out);
    }

    /// Checks a live queue's ends. `log_start` is `None` if its minimum has an excuse to lag.
    pub fn check_range(&mut self, life: LifeId, range: QueueRange, log_start: Option<LogPosition>) {
        let Life { queue, end, .. } = &self.lives[life];
        assert!(
            range.min <= range.max && *end <= range.max,
            "{queue} had reached {end} and is now {range:?}"
        );
        if let Some(before) = self.skip_back(life, range.min).0.checked_sub(1) {
            let expired = self.place_at(life, QueueOffset(before));
            assert!(
                expired.is_some_and(|place| place.position < self.expired_end)
                    || self.is_hole(life, QueueOffset(before)),
                "{queue} is {range:?}, but retention has not taken {expired:?}"
            );
        }
        if let Some((first, log_start)) = self.place_at(life, range.min).zip(log_start) {
            assert!(
                first.position >= log_start,
                "{queue} is {range:?}, but {first:?} has expired"
            );
        }
        self.lives[life].end = range.max;
    }

    /// Checks the whole history, once all has been delivered, settled and read.
    pub fn check_history(&self, disorder: Disorder) {
        for (id, message) in self.messages.iter().enumerate() {
            if let Some((place, due)) = message.place.zip(message.due) {
                assert!(
                    place.store_time >= due,
                    "timer {id} was due at {due}: {place:?}"
                );
            }
            if !self.is_live(message.life) {
                continue;
            }
            let is_owed = match message.deferral {
                Deferral::Transaction { .. } => {
                    self.transactions.get(&id).and_then(Transaction::verdict)
                        == Some(Resolution::Commit)
                }
                _ => matches!(message.fate, Fate::Stored(..)),
            };
            assert!(
                message.place.is_some() || !is_owed || message.is_lost,
                "message {id} ({:?}, {:?}) never reached its queue",
                message.deferral,
                message.fate
            );
            let first = self.messages[message.batch.start].place;
            assert_eq!(
                message.place.map(|place| place.offset),
                first.map(|place| place.offset + (id - message.batch.start) as u64),
                "batch {:?} is not whole",
                message.batch
            );
        }
        for life in &self.lives {
            if life.stage == Stage::Live {
                assert_eq!(
                    life.slots.len() as u64
                        + life.gaps.iter().map(|it| it.end - it.start).sum::<u64>(),
                    life.end.0,
                    "{} has an offset that is neither a message nor in a gap",
                    life.queue
                );
            }
            self.check_order(life, disorder);
        }
    }

    /// Plain messages keep their order, and so do those of one level and delay. Timers of levels fire in
    /// the order of their due times, so none has waited for one with a longer delay.
    fn check_order(&self, life: &Life, disorder: Disorder) {
        let level_of = |message: &Message| match message.deferral {
            Deferral::Level { level, delay } => Some((level, delay)),
            _ => None,
        };
        let delays: BTreeSet<_> = self.messages.iter().filter_map(level_of).collect();
        let was_changed = |level| delays.iter().filter(|known| known.0 == level).count() > 1;
        let (mut last_by_level, mut last_due) = (BTreeMap::new(), None);
        for &id in life.slots.values() {
            let (message, queue) = (&self.messages[id], &life.queue);
            let level = match level_of(message) {
                None if message.deferral == Deferral::None => None,
                None => continue,
                Some(_) if disorder.unreadable => continue,
                Some((level, _))
                    if disorder.clock_stepped_back
                        && (disorder.snapshot_lost || was_changed(level)) =>
                {
                    continue;
                }
                level => level,
            };
            let last = last_by_level.insert(level, id);
            assert!(
                last < Some(id),
                "message {last:?} overtook {id} in {queue} at {level:?}"
            );
            if let Some(due) = message.due.filter(|_| !disorder.clock_stepped_back) {
                let before = last_due.replace(due);
                assert!(
                    before <= Some(due),
                    "timer {id} of {queue} was due at {due}, and waited for one due at {before:?}"
                );
            }
        }
    }
}
