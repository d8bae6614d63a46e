//! All that a group has acknowledged and served, and the checks that it is one story.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use corestage_shards::record::Record;
use corestage_shards::{
    Deferral, LogPosition, PhysicalOffset, QueueKey, QueueOffset, Shard, Stored, Timestamp,
};

use crate::world::World;

/// A calm group shows the same log this many times running.
const QUIET_LOOKS: u32 = 8;

pub struct History {
    world: Rc<World>,
    messages: RefCell<Vec<Message>>,
    served: RefCell<BTreeMap<(QueueKey, QueueOffset), usize>>,
    /// The last position that a master promised to be on a slave.
    copied: Cell<Option<LogPosition>>,
    /// The node that was last chosen to confirm.
    pub confirmer: Cell<Option<usize>>,
    /// Retention on a leader may have deleted what lies before this, and a slave may then drop it too.
    expired: Cell<LogPosition>,
    quiet: Cell<(Option<LogPosition>, u32)>,
}

struct Message {
    queue: QueueKey,
    deferral: Deferral,
    body_bytes: usize,
    stored: Option<Stored>,
    place: Option<(QueueOffset, PhysicalOffset)>,
    may_be_committed: bool,
    is_rolled_back: bool,
}

impl History {
    pub fn new(world: &Rc<World>) -> Self {
        let (messages, served, copied, confirmer, expired, quiet) = Default::default();
        Self {
            world: world.clone(),
            messages,
            served,
            copied,
            confirmer,
            expired,
            quiet,
        }
    }

    /// Gives the new message's number and body.
    pub fn invent(
        &self,
        queue: &QueueKey,
        deferral: Deferral,
        body_bytes: usize,
    ) -> (usize, Vec<u8>) {
        let mut messages = self.messages.borrow_mut();
        let queue = queue.clone();
        messages.push(Message {
            queue,
            deferral,
            body_bytes,
            stored: None,
            place: None,
            may_be_committed: false,
            is_rolled_back: false,
        });
        (messages.len() - 1, body(messages.len() - 1, body_bytes))
    }

    pub fn acknowledged(&self, id: usize, stored: Stored) {
        self.world.count("sends: acknowledged");
        if self.messages.borrow()[id].deferral == Deferral::None {
            self.place(id, &stored);
        }
        self.messages.borrow_mut()[id].stored = Some(stored);
    }

    pub fn promised_on_a_slave(&self, stored: &Stored) {
        self.copied.set(
            self.copied
                .get()
                .max(Some(stored.physical_offsets[0].position())),
        );
    }

    pub fn may_expire(&self, before: LogPosition) {
        self.expired.set(self.expired.get().max(before));
    }

    /// No copy may have deleted what no leader has.
    pub fn check_log_start(&self, start: LogPosition) {
        let expired = self.expired.get();
        assert!(
            start <= expired,
            "a log starts at {start}, and leaders have deleted only up to {expired}"
        );
    }

    pub fn may_be_committed(&self, id: usize) {
        self.messages.borrow_mut()[id].may_be_committed = true;
    }

    pub fn rolled_back(&self, id: usize) {
        let message = &mut self.messages.borrow_mut()[id];
        assert_eq!(
            message.place, None,
            "message {id} is rolled back after its commit"
        );
        message.is_rolled_back = true;
    }

    pub fn place(&self, id: usize, stored: &Stored) {
        self.place_at(
            id,
            stored.queue_offset,
            stored.physical_offsets[0],
            stored.store_time,
        );
    }

    pub fn served(&self, queue: &QueueKey, record: &Record<'_>) {
        let id = id_of(record);
        let known = self
            .messages
            .borrow()
            .get(id)
            .map(|message| (message.queue.clone(), body(id, message.body_bytes)));
        assert!(
            known == Some((queue.clone(), record.body.to_vec())),
            "{queue} serves a message {id} that was never sent"
        );
        self.place_at(
            id,
            record.queue_offset,
            record.physical_offset,
            record.store_time,
        );
    }

    fn place_at(&self, id: usize, offset: QueueOffset, physical: PhysicalOffset, time: Timestamp) {
        let message = &mut self.messages.borrow_mut()[id];
        let there = *self
            .served
            .borrow_mut()
            .entry((message.queue.clone(), offset))
            .or_insert(id);
        assert_eq!(
            there, id,
            "two messages at offset {offset} of {}",
            message.queue
        );
        if message.place.is_none() {
            match message.deferral {
                Deferral::Until(due) => {
                    assert!(time > due, "message {id} is early");
                    self.world.count("timers fired");
                }
                Deferral::Transaction { .. } => self.world.count("transactions: committed"),
                _ => {}
            }
        }
        assert_eq!(
            *message.place.get_or_insert((offset, physical)),
            (offset, physical),
            "message {id} is in two places"
        );
        let is_half = matches!(message.deferral, Deferral::Transaction { .. });
        assert!(
            !is_half || (message.may_be_committed && !message.is_rolled_back),
            "half message {id} is delivered"
        );
    }

    pub fn check_copied(&self, slave_end: LogPosition) {
        assert!(
            self.copied.get() < Some(slave_end.max(self.expired.get())),
            "{:?} was promised and the confirming slave did not get past {slave_end}",
            self.copied
        );
    }

    /// Takes one look at a group: where its log ends, if it seems calm. Says whether that has lasted.
    pub fn has_been_quiet(&self, end: Option<LogPosition>) -> bool {
        let (before, looks) = self.quiet.get();
        let looks = if end.is_some() && end == before {
            looks + 1
        } else {
            0
        };
        self.quiet.set((end, looks % QUIET_LOOKS));
        looks == QUIET_LOOKS
    }

    /// For a replica that has settled and been read to its end: nothing is lost, and no queue has a gap.
    pub fn check_complete(&self, shard: &Shard) {
        for queue in super::work::queues() {
            let served = self.served.borrow();
            let offsets: Vec<u64> = served
                .keys()
                .filter(|key| key.0 == queue)
                .map(|key| key.1.0)
                .collect();
            assert_eq!(
                offsets,
                (0..shard.range(&queue).max.0).collect::<Vec<_>>(),
                "what was seen of {queue}"
            );
        }
        for (id, message) in self.messages.borrow().iter().enumerate() {
            // A half message can have had a rollback whose answer was lost.
            let is_owed = message.stored.is_some()
                && !matches!(message.deferral, Deferral::Transaction { .. });
            assert!(!is_owed || message.place.is_some(), "message {id} is lost");
        }
    }
}

pub fn id_of(record: &Record<'_>) -> usize {
    u64::from_be_bytes(
        *record
            .body
            .first_chunk()
            .expect("a body starts with its number"),
    ) as usize
}

fn body(id: usize, bytes: usize) -> Vec<u8> {
    let mut body = (id as u64).to_be_bytes().to_vec();
    body.resize(8 + bytes, id as u8);
    body
}
