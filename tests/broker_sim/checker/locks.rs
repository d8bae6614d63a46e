//! Which client trusts the lock of each queue, and until when.

use std::collections::BTreeMap;
use std::time::Duration;

/// `rocketmq.client.rebalance.lockMaxLiveTime`, from the answer that granted or renewed the lock.
pub const LOCK_TRUST: Duration = Duration::from_secs(30);

/// By group and queue.
#[derive(Default)]
pub struct Locks(BTreeMap<(&'static str, usize), (String, Duration)>);

impl Locks {
    pub fn trust(
        &mut self,
        lock: (&'static str, usize),
        client: &str,
        granted: Duration,
        now: Duration,
    ) {
        let before = self
            .0
            .insert(lock, (client.to_owned(), granted + LOCK_TRUST));
        if let Some((other, until)) = before {
            assert!(
                other == client || until <= now,
                "two owners: {client} got the lock of {} on queue {}, which {other} trusts for {:?} more",
                lock.0,
                lock.1,
                until - now,
            );
        }
    }

    pub fn give_up(&mut self, lock: (&'static str, usize), client: &str) {
        self.0.retain(|key, it| *key != lock || it.0 != client);
    }

    pub fn client_ended(&mut self, client: &str) {
        self.0.retain(|_, it| it.0 != client);
    }
}
