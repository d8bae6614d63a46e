//! What one name server still has to be told. No I/O happens here.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Instant;

use corestage_shards::signal::Signal;
use smol_str::SmolStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// The first attempt is under way.
    #[default]
    Starting,
    Registered,
    Down,
    Ended,
}

#[derive(Default)]
pub(super) struct Link {
    pub address: String,
    pub phase: Cell<Phase>,
    /// Changed topics, each once. `None` without a connection, as a new one starts with all topics.
    /// The set is emptied in every round trip, and one that times out ends the connection.
    pub changed: RefCell<Option<BTreeSet<SmolStr>>>,
    pub wants_everything: Cell<bool>,
    /// This broker was the master, and keeps that place until another takes it.
    pub awaits_successor_until: Cell<Option<Instant>>,
    /// A registration without any topic is due.
    pub wants_reminder: Cell<bool>,
    /// How many of the broker's changes the name server is known to have.
    pub acknowledged: Cell<u64>,
    /// Whether the name server is worth waiting for.
    pub is_prompt: Cell<bool>,
    /// When the name server counts as silent, unless it answers before.
    pub silent_from: Cell<Option<Instant>>,
    pub is_closing: Cell<bool>,
    /// Notified when the session has something new to do.
    pub work: Signal,
}

impl Link {
    pub fn queue(&self, topic: &str) {
        if let Some(changed) = self.changed.borrow_mut().as_mut() {
            changed.insert(topic.into());
            self.work.notify();
        }
    }

    pub fn take_changed(&self) -> BTreeSet<SmolStr> {
        let changed = self.changed.borrow_mut().as_mut().map(std::mem::take);
        changed.unwrap_or_default()
    }

    pub fn has_work(&self) -> bool {
        let has_changes = self.changed.borrow().iter().any(|set| !set.is_empty());
        self.wants_everything.get() || self.wants_reminder.get() || has_changes
    }

    /// Has the session unregister and end.
    pub fn close(&self) {
        self.is_closing.set(true);
        self.work.notify();
    }
}
