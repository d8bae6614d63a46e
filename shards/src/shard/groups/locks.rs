//! Queue locks. Each change of owner is an entry, so owners survive a restart and a change of leader.

use std::rc::Rc;
use std::time::Duration;

use crate::consumers::locks::{LEASE, TRUST};
use crate::error::Result;
use crate::log::entry::{GroupValue, Meta};
use crate::shard::Shard;
use crate::shard::append::Writer;
use crate::{AppendError, ClientId, Group, LockAnswer, LockError, QUEUE_LOCKS_MAX, QueueKey, Role};

const EXPIRY_PERIOD: Duration = Duration::from_secs(10);

impl Shard {
    /// Grants or renews each lock, unless another client of the group holds it. The answers come once they are as
    /// safe as a send. The `departed` have left the group, and keep their locks only while they may trust them.
    pub async fn lock_queues(
        &self,
        group: &Group,
        queues: &[QueueKey],
        client: &ClientId,
        departed: &[ClientId],
    ) -> Result<Vec<LockAnswer>, LockError> {
        let turn = self.lock_turn.acquire().await;
        self.check_owners_known()?;
        let mut answers = Vec::with_capacity(queues.len());
        for queue in queues {
            let answer = || self.answer_lock(group, queue, client, departed);
            let is_new = || answer() == LockAnswer::Granted && !self.is_owner(group, queue, client);
            self.change_owner(group, queue, Some(client), is_new)
                .await?;
            answers.push(answer());
            if self.is_owner(group, queue, client) {
                let now = self.env.clock.uptime();
                self.leases.borrow_mut().renew(group, queue, now);
            }
            self.env.tasks.yield_if_needed().await;
        }
        // A leader may have been deposed unawares. It was not, if its group commits one more frame.
        if self.config.role == Role::Member {
            self.room(0, Writer::Locks).await?;
        }
        drop(turn);
        self.safe().await?;
        self.check_owners_known().map(|()| answers)
    }

    /// Frees those of the locks that the client holds.
    pub async fn unlock_queues(
        &self,
        group: &Group,
        queues: &[QueueKey],
        client: &ClientId,
    ) -> Result<(), AppendError> {
        if !self.is_leading() {
            return Err(AppendError::NotLeader);
        }
        let turn = self.lock_turn.acquire().await;
        for queue in queues {
            let is_owner = || self.is_owner(group, queue, client);
            self.change_owner(group, queue, None, is_owner).await?;
            self.env.tasks.yield_if_needed().await;
        }
        drop(turn);
        self.safe().await
    }

    fn check_owners_known(&self) -> Result<(), LockError> {
        if !self.is_leading() {
            return Err(AppendError::NotLeader.into());
        }
        let now = self.env.clock.uptime();
        let is_unknown = self.state.borrow().owners_are_unknown
            && self.leases.borrow().overlap_earlier_ones(now);
        match is_unknown || (!self.log.has_all_locks() && now < self.opened + TRUST) {
            true => Err(LockError::OwnersUnknown),
            false => Ok(()),
        }
    }

    fn is_owner(&self, group: &Group, queue: &QueueKey, client: &ClientId) -> bool {
        self.state.borrow().owners.get(group, queue) == Some(client)
    }

    fn lease_age(&self, group: &Group, queue: &QueueKey) -> Duration {
        let now = self.env.clock.uptime();
        self.leases.borrow().age(group, queue, now)
    }

    fn answer_lock(
        &self,
        group: &Group,
        queue: &QueueKey,
        client: &ClientId,
        departed: &[ClientId],
    ) -> LockAnswer {
        let (owners, age) = (&self.state.borrow().owners, self.lease_age(group, queue));
        let lease = |owner| {
            if departed.contains(owner) {
                TRUST
            } else {
                LEASE
            }
        };
        match owners.get(group, queue) {
            Some(owner) if owner != client && age < lease(owner) => LockAnswer::Held {
                owner: owner.clone(),
                trusted_for: TRUST.saturating_sub(age),
            },
            None if owners.len() >= QUEUE_LOCKS_MAX => LockAnswer::TooMany,
            _ => LockAnswer::Granted,
        }
    }

    /// Logs the new owner if `is_due` holds, and still does once there is room.
    async fn change_owner(
        &self,
        group: &Group,
        queue: &QueueKey,
        owner: Option<&ClientId>,
        is_due: impl Fn() -> bool,
    ) -> Result<(), AppendError> {
        if !is_due() {
            return Ok(());
        }
        let meta = Meta::Owner(GroupValue::new(group, queue, owner.cloned()));
        self.room(meta.entry_bytes(), Writer::Locks).await?;
        if is_due() {
            self.write(meta, None);
            self.leases.borrow_mut().end(group, queue);
        }
        Ok(())
    }

    pub(in crate::shard) async fn keep_expiring_locks(self: Rc<Self>) -> Result<()> {
        loop {
            self.env.clock.sleep(EXPIRY_PERIOD).await;
            if !self.log.has_all_locks() && self.env.clock.uptime() >= self.opened + TRUST {
                self.log.note_all_locks_known().await;
            }
            // What a follower or a full disk cannot log now, a later round does.
            self.expire_locks().await.ok();
        }
    }

    async fn expire_locks(&self) -> Result<(), LockError> {
        self.check_owners_known()?;
        if self.state.borrow().owners_are_unknown {
            let meta = Meta::OwnersUnknown(false);
            self.room(meta.entry_bytes(), Writer::Locks).await?;
            self.write(meta, None);
        }
        let mut after = None;
        loop {
            let mut expired = Vec::new();
            after = self.state.borrow().owners.visit_after(after, |row| {
                if self.lease_age(row.group, &row.queue) >= LEASE {
                    expired.push((row.group.clone(), row.queue));
                }
            });
            for (group, queue) in &expired {
                let is_expired = || self.lease_age(group, queue) >= LEASE;
                self.change_owner(group, queue, None, is_expired).await?;
            }
            if after.is_none() {
                return Ok(());
            }
            self.env.tasks.yield_if_needed().await;
        }
    }
}
