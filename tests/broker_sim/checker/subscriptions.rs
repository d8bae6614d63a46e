//! Which tags a group takes, while its members change their subscription one after another.

use std::rc::{Rc, Weak};

/// Every subscription takes the first.
pub const TAGS: [&str; 3] = ["A", "B", "C"];

/// One bit for each of [`TAGS`]. It is in use for as long as a member, or a pull on its way, holds it.
#[derive(Debug)]
pub struct Subscription(pub u8);

impl Subscription {
    pub fn takes(&self, tag: usize) -> bool {
        self.0 >> tag & 1 == 1
    }

    pub fn expression(&self) -> String {
        let taken = Vec::from_iter(
            (0..TAGS.len())
                .filter(|&it| self.takes(it))
                .map(|it| TAGS[it]),
        );
        match taken.len() == TAGS.len() {
            true => "*".to_owned(),
            false => taken.join(" || "),
        }
    }
}

/// What a group is owed of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    None,
    /// Only some members take it. The others may pass it, and the broker holds it while those stay connected.
    HeldBack,
    Firm,
}

/// Those of one group, oldest first.
#[derive(Default)]
pub struct Subscriptions {
    all: Vec<Weak<Subscription>>,
    /// A member has told the master of the newest one, and no fault can have kept any from the master.
    pub is_newest_online: bool,
    /// Retention may have taken a queue's first message before the group had an offset, so it may start anywhere.
    pub(super) may_start_late: bool,
}

impl Subscriptions {
    pub(super) fn add(&mut self, subscription: &Rc<Subscription>) {
        self.all.push(Rc::downgrade(subscription));
        self.is_newest_online = false;
    }

    pub(super) fn claim(&self, tag: usize) -> Claim {
        let mut in_use = self.all.iter().rev().filter_map(Weak::upgrade);
        if self.may_start_late || !in_use.next().is_some_and(|newest| newest.takes(tag)) {
            Claim::None
        } else if in_use.all(|older| older.takes(tag)) {
            Claim::Firm
        } else if self.is_newest_online {
            Claim::HeldBack
        } else {
            Claim::None
        }
    }
}
