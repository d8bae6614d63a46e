//! Whether this broker takes writes. Replication sets it, and every layer above reads it.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use corestage_shards::replica::MemberId;
use corestage_shards::signal::Signal;

use crate::config::Part;

/// Where a client's next request belongs. Only in a Raft group is that ever elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serving {
    Here,
    Leader(MemberId),
    /// An election or a hand-over has been under way since then.
    Nowhere(Instant),
}

/// One core's copy.
pub struct Role {
    pub part: Part,
    is_master: Cell<bool>,
    serving: Cell<Serving>,
    serving_changed: Signal,
    /// Each tells whether a front end has requests in progress that were begun as the master.
    front_ends: RefCell<Vec<Box<dyn Fn() -> bool>>>,
    /// On the control core, until a former slave has replayed its control log.
    is_taking_over: Cell<bool>,
}

impl Role {
    pub(super) fn new(part: Part) -> Self {
        Self {
            part,
            is_master: Cell::new(part == Part::Master),
            serving: Cell::new(match part {
                Part::Member => Serving::Nowhere(Instant::now()),
                Part::Master | Part::Slave => Serving::Here,
            }),
            serving_changed: Signal::default(),
            front_ends: RefCell::default(),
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

    #[inline]
    pub fn serving(&self) -> Serving {
        self.serving.get()
    }

    pub async fn serving_leaves(&self, known: Serving) {
        self.serving_changed.until(|| self.serving() != known).await;
    }

    pub fn set_serving(&self, serving: Serving) {
        self.serving.set(serving);
        self.serving_changed.notify();
    }

    /// A master lets such requests end before it hands over.
    pub fn watch_front_end(&self, is_busy: impl Fn() -> bool + 'static) {
        self.front_ends.borrow_mut().push(Box::new(is_busy));
    }

    pub fn is_any_front_end_busy(&self) -> bool {
        self.front_ends.borrow().iter().any(|is_busy| is_busy())
    }

    pub fn is_taking_over(&self) -> bool {
        self.is_taking_over.get()
    }

    pub fn set_master(&self, is_master: bool) {
        self.is_master.set(is_master);
    }

    pub fn set_taking_over(&self, is_taking_over: bool) {
        self.is_taking_over.set(is_taking_over);
    }
}
