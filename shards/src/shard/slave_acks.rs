//! A master's slaves, and the answers that wait for one of them.
//!
//! - Only one slave's acknowledgements count at a time. The node picks it for all shards together, so that one slave
//!   has all that was confirmed.
//! - What the log held when it was opened may have been confirmed in an earlier run, and counts as confirmed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use slab::Slab;

use super::{LogPlace, Shard};
use crate::error::Result;
use crate::{Done, LogPosition, Replicated, Role, Stored};

const TIMEOUT_PRECISION: Duration = Duration::from_millis(50);

/// One run of a slave. After a restart it may have less than it acknowledged, so it is then another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SlaveId {
    pub broker_id: i64,
    pub run: u64,
}

/// Whose acknowledgements a `SYNC_MASTER` goes by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Confirmer {
    /// It must have all that was confirmed so far.
    Slave(SlaveId),
    /// Answers wait for the choice, as they would for a slave.
    #[default]
    Undecided,
    /// No slave can be chosen soon, and no answer waits.
    Nobody,
}

/// How far a connected slave has one shard's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlaveProgress {
    pub id: SlaveId,
    pub lag_bytes: u64,
    pub has_all_confirmed: bool,
}

pub(crate) struct SlaveAcks {
    /// How far each connection's slave has the log, as safely as its own flush mode promises.
    pub connected: RefCell<Slab<(SlaveId, LogPosition)>>,
    /// How far the last one that left had it.
    pub departed: Cell<Option<LogPosition>>,
    confirmer: Cell<Confirmer>,
    confirmed: Cell<LogPosition>,
    unconfirmed: RefCell<VecDeque<Unconfirmed>>,
}

struct Unconfirmed {
    end: LogPosition,
    since: Duration,
    stored: Stored,
    done: Done,
}

impl SlaveAcks {
    pub fn new(log_end: LogPosition) -> Self {
        Self {
            connected: RefCell::default(),
            departed: Cell::default(),
            confirmer: Cell::default(),
            confirmed: Cell::new(log_end),
            unconfirmed: RefCell::default(),
        }
    }

    /// The end of the slave that is furthest behind.
    pub fn last(&self) -> Option<LogPosition> {
        self.connected.borrow().iter().map(|(_, it)| it.1).min()
    }

    /// The end of the slave that is furthest ahead, among those that `counts` accepts.
    pub fn best(&self, counts: impl Fn(SlaveId) -> bool) -> Option<LogPosition> {
        let connected = self.connected.borrow();
        let counted = connected.iter().filter(|(_, it)| counts(it.0));
        counted.map(|(_, it)| it.1).max()
    }
}

impl Shard {
    /// One for each connection. A slave that has dialled again may be listed twice for a moment.
    pub fn slave_progress(&self) -> Vec<SlaveProgress> {
        let progress = |&(id, end): &(SlaveId, LogPosition)| SlaveProgress {
            id,
            lag_bytes: self.log.link().end - end,
            has_all_confirmed: end >= self.slaves.confirmed.get(),
        };
        let connected = self.slaves.connected.borrow();
        connected.iter().map(|(_, it)| progress(it)).collect()
    }

    /// How long the oldest answer has waited for a slave.
    pub fn slave_wait(&self) -> Duration {
        let unconfirmed = self.slaves.unconfirmed.borrow();
        let oldest = unconfirmed.front();
        oldest.map_or(Duration::ZERO, |it| self.env.clock.uptime() - it.since)
    }

    /// From here on a slave [has all that was confirmed](SlaveProgress) only if it has the log up to `place`.
    pub fn count_as_confirmed(&self, place: LogPlace) {
        self.slaves.confirmed.update(|end| end.max(place.position));
    }

    pub fn set_confirmer(&self, confirmer: Confirmer) {
        self.slaves.confirmer.set(confirmer);
        self.answer_copied();
    }

    /// Answers an append that is safe here, at once or when a slave has it.
    pub(super) fn answer(&self, end: LogPosition, stored: Stored, done: Done) {
        if !matches!(self.config.role, Role::SyncMaster { .. }) {
            return done.give(Ok(stored));
        }
        self.slaves.unconfirmed.borrow_mut().push_back(Unconfirmed {
            end,
            since: self.env.clock.uptime(),
            stored,
            done,
        });
        self.answer_copied();
    }

    /// Answers the appends that the confirming slave now has, and those that it is not going to get in time.
    pub(crate) fn answer_copied(&self) {
        loop {
            let mut unconfirmed = self.slaves.unconfirmed.borrow_mut();
            let Some(replicated) = unconfirmed.front().and_then(|it| self.outcome_of(it)) else {
                return;
            };
            let first = unconfirmed.pop_front().expect("it was just seen");
            drop(unconfirmed);
            if replicated == Replicated::AsPromised {
                self.slaves.confirmed.update(|end| end.max(first.end));
            }
            first.done.give(Ok(Stored {
                replicated,
                ..first.stored
            }));
        }
    }

    /// `None` while the answer has to wait. It waits for any slave that is near, which may yet be chosen.
    fn outcome_of(&self, append: &Unconfirmed) -> Option<Replicated> {
        let Role::SyncMaster {
            timeout,
            lag_bytes_max,
        } = self.config.role
        else {
            return None;
        };
        let confirmer = self.slaves.confirmer.get();
        if self.slaves.best(|id| confirmer == Confirmer::Slave(id)) >= Some(append.end) {
            return Some(Replicated::AsPromised);
        }
        let nearest = self.slaves.best(|_| confirmer != Confirmer::Nobody);
        if nearest.is_none_or(|end| end < append.end && append.end - end >= lag_bytes_max) {
            return Some(Replicated::NoSlave);
        }
        let is_late = self.env.clock.uptime() - append.since >= timeout;
        (is_late || self.supervisor.refusal().is_some()).then_some(Replicated::SlaveTimeout)
    }

    pub(super) async fn keep_timing_slaves(self: Rc<Self>) -> Result<()> {
        loop {
            self.env.clock.sleep(TIMEOUT_PRECISION).await;
            self.answer_copied();
        }
    }
}
