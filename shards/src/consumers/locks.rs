//! The leases that let one client of a group consume a queue in order.
//!
//! A lease belongs to a client id and outlives its connection: the client goes on trusting it for a while.

use std::time::Duration;

use foldhash::HashMap;

use crate::{ClientId, Group, QueueKey, Topic};

const LEASE: Duration = Duration::from_secs(60);
/// The most queue locks on one shard. Past it, a new lock is not granted.
pub const QUEUE_LOCKS_MAX: usize = 500_000;

#[derive(Default)]
pub(crate) struct Locks(HashMap<(Group, QueueKey), Lease>);

struct Lease {
    owner: ClientId,
    expires: Duration,
}

impl Locks {
    /// Grants or renews the lock, unless another client holds it.
    pub fn lock(
        &mut self,
        group: &Group,
        queue: &QueueKey,
        client: &ClientId,
        now: Duration,
    ) -> bool {
        let key = (group.clone(), queue.clone());
        let granted = match self.0.get(&key) {
            Some(lease) => lease.owner == *client || lease.expires <= now,
            None => self.0.len() < QUEUE_LOCKS_MAX,
        };
        if granted {
            self.0.insert(
                key,
                Lease {
                    owner: client.clone(),
                    expires: now + LEASE,
                },
            );
        }
        granted
    }

    pub fn unlock(&mut self, group: &Group, queue: &QueueKey, client: &ClientId) {
        let key = (group.clone(), queue.clone());
        if self.0.get(&key).is_some_and(|lease| lease.owner == *client) {
            self.0.remove(&key);
        }
    }

    pub fn forget_topic(&mut self, topic: &Topic) {
        self.0.retain(|(_, queue), _| queue.topic != *topic);
    }

    pub fn drop_expired(&mut self, now: Duration) {
        self.0.retain(|_, lease| lease.expires > now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_passes_on_only_when_its_owner_frees_it_or_stops_renewing() {
        let (mut locks, group, queue) = (Locks::default(), Group::new("g"), QueueKey::new("T", 0));
        let (first, second, at) = (
            ClientId::new("first"),
            ClientId::new("second"),
            Duration::from_secs,
        );
        assert!(locks.lock(&group, &queue, &first, at(0)));
        assert!(locks.lock(&Group::new("other"), &queue, &second, at(0)));
        assert!(locks.lock(&group, &queue, &first, at(20)));
        locks.unlock(&group, &queue, &second);
        assert!(!locks.lock(&group, &queue, &second, at(79)));
        assert!(locks.lock(&group, &queue, &second, at(80)));
        locks.unlock(&group, &queue, &second);
        assert!(locks.lock(&group, &queue, &first, at(81)));
    }
}
