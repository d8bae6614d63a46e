//! The transactions that have no verdict yet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::log::entry::{Checks, Span};
use crate::{Group, LogPosition, QueueOffset, Timestamp};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Transactions {
    /// By origin: where the half message was first stored.
    pub open: BTreeMap<LogPosition, Transaction>,
    pub next_number: QueueOffset,
    /// Those of `open` whose half message failed to be read when that was last tried.
    #[serde(skip)]
    pub unreadable: BTreeSet<LogPosition>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Transaction {
    /// The newest copy of the half message.
    pub span: Span,
    pub number: QueueOffset,
    pub group: Group,
    pub since: Timestamp,
    pub immunity: Option<Duration>,
    pub checks: Checks,
    /// A verdict has arrived and is on its way into the log, so any other comes too late.
    #[serde(skip)]
    pub deciding: bool,
}
