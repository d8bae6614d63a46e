//! Whether this broker takes writes. Replication sets it, and every layer above reads it.

use std::cell::Cell;

use crate::config::Part;

/// One core's copy.
pub struct Role {
    pub part: Part,
    is_master: Cell<bool>,
    /// On the control core, until a former slave has replayed its control log.
    is_taking_over: Cell<bool>,
}

impl Role {
    pub(super) fn new(part: Part) -> Self {
        Self {
            part,
            is_master: Cell::new(part == Part::Master),
            is_taking_over: Cell::new(false),
        }
    }

    /// Whether this broker takes writes now. In a Raft group that changes while the broker runs.
    pub fn is_master(&self) -> bool {
        self.is_master.get()
    }

    /// On the control core: this is the master, and its catalog lacks nothing that its control log has.
    pub fn owns_catalog(&self) -> bool {
        self.is_master() && !self.is_taking_over.get()
    }

    /// A slave makes the groups that its consumers need, for itself alone, so that they can go on
    /// while the master is down. A member cannot: its catalog may become the group's.
    pub fn may_change_catalog(&self) -> bool {
        self.is_master() || self.part == Part::Slave
    }

    pub fn set_master(&self, is_master: bool) {
        self.is_master.set(is_master);
    }

    pub fn set_taking_over(&self, is_taking_over: bool) {
        self.is_taking_over.set(is_taking_over);
    }
}
