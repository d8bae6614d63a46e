//! What one name server still has to be told. No I/O happens here.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use corestage_shards::signal::Signal;
use smol_str::SmolStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The first attempt is under way.
    Starting,
    Registered,
    Down,
    Ended,
}

pub(super) struct Link {
    pub address: String,
    phase: Cell<Phase>,
    /// Changed topics, each once. `None` without a connection, as a new one starts with all topics.
    /// The set is emptied in every round trip, and one that times out ends the connection.
    changed: RefCell<Option<BTreeSet<SmolStr>>>,
    wants_everything: Cell<bool>,
    wants_reminder: Cell<bool>,
    acknowledged: Cell<u64>,
    prompt: Cell<bool>,
    retired: Cell<bool>,
    work: Signal,
}

impl Link {
    pub fn new(address: String) -> Self {
        Self {
            address,
            phase: Cell::new(Phase::Starting),
            changed: RefCell::new(None),
            wants_everything: Cell::new(false),
            wants_reminder: Cell::new(false),
            acknowledged: Cell::new(0),
            prompt: Cell::new(false),
            retired: Cell::new(false),
            work: Signal::default(),
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    /// Returns the phase before.
    pub fn enter(&self, phase: Phase) -> Phase {
        if matches!(phase, Phase::Down | Phase::Ended) {
            self.changed.replace(None);
            self.prompt.set(false);
        }
        self.phase.replace(phase)
    }

    pub fn connected(&self) {
        self.changed.replace(Some(BTreeSet::new()));
    }

    pub fn queue(&self, topic: &str) {
        if let Some(changed) = self.changed.borrow_mut().as_mut() {
            changed.insert(topic.into());
            self.work.notify();
        }
    }

    pub fn take_changed(&self) -> Vec<SmolStr> {
        let changed = self.changed.borrow_mut().as_mut().map(std::mem::take);
        changed.into_iter().flatten().collect()
    }

    pub fn queue_everything(&self) {
        self.wants_everything.set(true);
        self.work.notify();
    }

    pub fn take_wants_everything(&self) -> bool {
        self.wants_everything.take()
    }

    pub fn queue_reminder(&self) {
        self.wants_reminder.set(true);
        self.work.notify();
    }

    pub fn take_wants_reminder(&self) -> bool {
        self.wants_reminder.take()
    }

    pub async fn work_arrives(&self) {
        let has_changes = || self.changed.borrow().iter().any(|set| !set.is_empty());
        let has_work = || self.wants_everything.get() || self.wants_reminder.get() || has_changes();
        self.work.until(has_work).await;
    }

    /// How many of the broker's changes the name server is known to have.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged.get()
    }

    pub fn acknowledge(&self, changes: u64) {
        self.acknowledged.set(changes);
    }

    /// Whether the name server is worth waiting for.
    pub fn is_prompt(&self) -> bool {
        self.prompt.get()
    }

    pub fn set_prompt(&self, prompt: bool) {
        self.prompt.set(prompt);
    }

    pub fn retire(&self) {
        self.retired.set(true);
        self.work.notify();
    }

    pub async fn retirement(&self) {
        self.work.until(|| self.retired.get()).await;
    }
}
