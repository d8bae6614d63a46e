//! The leases that let one client of a group consume a queue in order.
//!
//! The log says who owns a queue. Only the time of each renewal is kept here, and a shard that begins to lead counts
//! every lease as just renewed. A lease belongs to a client id and outlives its connection, and even its topic:
//! the client goes on trusting it for a while.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{AppendError, ClientId, Group, QueueKey};

/// As in RocketMQ. It leaves a consumer that is slow to renew the time to finish its message.
pub(crate) const LEASE: Duration = Duration::from_secs(60);
/// A client trusts a lock for 30 s from the answer, and waits 1 s for that answer.
pub(crate) const TRUST: Duration = Duration::from_secs(32);
/// The most queue locks on one shard. Past it, a new lock is not granted.
pub const QUEUE_LOCKS_MAX: usize = 500_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LockAnswer {
    Granted,
    /// Another client has it, and may act on it for this much longer unless it renews it.
    Held {
        owner: ClientId,
        trusted_for: Duration,
    },
    /// The shard has [`QUEUE_LOCKS_MAX`] locks.
    TooMany,
}

/// Why a shard cannot say who holds a lock.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LockError {
    #[error(
        "this broker may have lost track of its queue locks, and grants none until its clients have stopped trusting theirs"
    )]
    OwnersUnknown,
    #[error(transparent)]
    Refused(#[from] AppendError),
}

/// All times are uptimes.
#[derive(Default)]
pub(crate) struct Leases {
    leading_since: Duration,
    renewals: BTreeMap<(Group, QueueKey), Duration>,
}

impl Leases {
    pub fn since(now: Duration) -> Self {
        Self {
            leading_since: now,
            renewals: BTreeMap::default(),
        }
    }

    /// Whether a client may still trust a lock from an earlier leader or run.
    pub fn overlap_earlier_ones(&self, now: Duration) -> bool {
        now < self.leading_since + TRUST
    }

    /// The time since the lease was last renewed.
    pub fn age(&self, group: &Group, queue: &QueueKey, now: Duration) -> Duration {
        let renewed = self.renewals.get(&(group.clone(), queue.clone()));
        now.saturating_sub(*renewed.unwrap_or(&self.leading_since))
    }

    pub fn renew(&mut self, group: &Group, queue: &QueueKey, now: Duration) {
        self.renewals.insert((group.clone(), queue.clone()), now);
    }

    pub fn end(&mut self, group: &Group, queue: &QueueKey) {
        self.renewals.remove(&(group.clone(), queue.clone()));
    }
}
