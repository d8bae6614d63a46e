//! Whether a shard writes its own entries or takes another's, and what its replicas mean for its answers.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use slab::Slab;

use super::Shard;
use super::append::Done;
use crate::consumers::locks::Leases;
use crate::error::Result;
use crate::log::frame::Term;
use crate::{AppendError, LogPosition, Replicated, Role, Stored};

const SLAVE_TIMEOUT_PRECISION: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Leadership {
    Leading,
    /// Appends wait while leadership passes to another.
    HandingOver,
    Following,
}

/// A master's slaves, and the answers that wait for one of them.
#[derive(Default)]
pub(crate) struct Slaves {
    /// How far each has the log, as safely as its own flush mode promises.
    pub ends: RefCell<Slab<LogPosition>>,
    /// How far the last one that left had it.
    pub departed: Cell<Option<LogPosition>>,
    uncopied: RefCell<VecDeque<Uncopied>>,
}

struct Uncopied {
    end: LogPosition,
    deadline: Duration,
    stored: Stored,
    done: Done,
}

impl Slaves {
    pub fn best(&self) -> Option<LogPosition> {
        self.ends.borrow().iter().map(|(_, &end)| end).max()
    }

    pub fn last(&self) -> Option<LogPosition> {
        self.ends.borrow().iter().map(|(_, &end)| end).min()
    }
}

impl Shard {
    /// Whether the shard takes writes. It may hold them back for a moment, while it hands that right over.
    pub fn is_leading(&self) -> bool {
        self.leadership.get() != Leadership::Following
    }

    /// Writes the empty frame with which a leader starts its term.
    pub(crate) fn begin_term(&self, term: Term) {
        let position = self.log.accepted();
        let link = self.log.begin_term(term);
        self.state.borrow_mut().history.note(position, link);
    }

    /// A member must have no frame open when it stops leading.
    pub(crate) fn set_leadership(&self, leadership: Leadership) {
        let before = self.leadership.replace(leadership);
        if before == leadership {
            return;
        }
        if before == Leadership::Following {
            self.leases.replace(Leases::since(self.env.clock.uptime()));
            self.timer_added.notify();
        }
        if leadership == Leadership::Following {
            assert!(!self.log.has_open_frame(), "a follower has an open frame");
            self.abandon_answers(AppendError::NotLeader);
        }
        self.log.progress.notify();
    }

    /// Answers an append that is safe here, at once or when a slave has it.
    pub(super) fn answer(&self, end: LogPosition, stored: Stored, done: Done) {
        let Role::SyncMaster { timeout, .. } = self.config.role else {
            return done(Ok(stored));
        };
        let deadline = self.env.clock.uptime().saturating_add(timeout);
        self.slaves.uncopied.borrow_mut().push_back(Uncopied {
            end,
            deadline,
            stored,
            done,
        });
        self.answer_copied();
    }

    /// Answers the appends that a slave now has, and those that none is going to get in time.
    pub(crate) fn answer_copied(&self) {
        let Role::SyncMaster { lag_bytes_max, .. } = self.config.role else {
            return;
        };
        loop {
            let mut uncopied = self.slaves.uncopied.borrow_mut();
            let Some(first) = uncopied.front() else {
                return;
            };
            let replicated = match self.slaves.best() {
                Some(copied) if copied >= first.end => Replicated::AsPromised,
                Some(copied) if first.end - copied >= lag_bytes_max => Replicated::NoSlave,
                None => Replicated::NoSlave,
                Some(_)
                    if self.env.clock.uptime() >= first.deadline
                        || self.supervisor.refusal().is_some() =>
                {
                    Replicated::SlaveTimeout
                }
                Some(_) => return,
            };
            let Uncopied { stored, done, .. } = uncopied.pop_front().expect("it was just seen");
            drop(uncopied);
            done(Ok(Stored {
                replicated,
                ..stored
            }));
        }
    }

    pub(super) async fn keep_timing_slaves(self: Rc<Self>) -> Result<()> {
        loop {
            self.env.clock.sleep(SLAVE_TIMEOUT_PRECISION).await;
            self.answer_copied();
        }
    }
}
