//! What is known of a transaction whose half message was stored.

use corestage_shards::{LogPosition, OpenTransaction, PhysicalOffset, Resolution};

use super::{MessageId, Model};

#[derive(Debug)]
pub struct Transaction {
    pub id: PhysicalOffset,
    /// The first verdict, while its outcome is not known.
    pub claim: Option<Resolution>,
    /// The verdict that stands, and a position by which it was in the log.
    pub settled: Option<(Resolution, LogPosition)>,
    pub checks_asked: u16,
    /// For each check that was counted, a position by which it was in the log.
    pub checks_counted: Vec<LogPosition>,
    pub may_be_expired: bool,
    pub is_expired: bool,
}

impl Transaction {
    pub fn new(id: PhysicalOffset) -> Self {
        Self {
            id,
            claim: None,
            settled: None,
            checks_asked: 0,
            checks_counted: Vec::new(),
            may_be_expired: false,
            is_expired: false,
        }
    }

    pub fn verdict(&self) -> Option<Resolution> {
        self.settled.map(|settled| settled.0).or(self.claim)
    }
}

impl Model {
    /// Whether the shard may drop the transaction of its own accord.
    pub fn may_discard(&self, id: MessageId) -> bool {
        self.messages[id].is_lost || !self.is_live(self.messages[id].life)
    }

    /// Checks what the shard says of a transaction.
    pub fn check_transaction(&self, id: MessageId, open: Option<&OpenTransaction>) {
        let known = &self.transactions[&id];
        let is_right = match open {
            None => known.verdict().is_some() || self.may_discard(id),
            Some(open) => {
                known.settled.is_none()
                    && (known.checks_counted.len() as u16..=known.checks_asked)
                        .contains(&open.checks)
                    && (known.is_expired..=known.may_be_expired).contains(&open.expired)
            }
        };
        assert!(
            is_right,
            "transaction {id} should be {known:?} and is {open:?}"
        );
    }
}
