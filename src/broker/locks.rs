//! Queue locks for ordered consumers. They belong to a client id and outlive its connection.
//!
//! A broker that cannot know who holds a lock fails the request. An empty answer would make the owner stop consuming.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::{ClientId, Group, LockAnswer, LockError, QueueKey, Shard, ShardId};
use futures_util::future::join_all;

use super::{Broker, Session};
use crate::auth::{Access, Principal};
use crate::clients::Notice;
use crate::model::limits::{self, LOCK_QUEUES_MAX, Limit};
use crate::model::{ErrorKind, MessageQueue, QueueLocks, Result, names};
use crate::steps;

/// The most groups for which one connection waits to be reminded.
const REMINDERS_MAX: usize = 256;

/// The queues of a request, by their shard. One that no broker could have is left out.
type Shares = BTreeMap<ShardId, (Vec<QueueKey>, Vec<MessageQueue>)>;

impl Broker {
    /// Gives the queues that the client now holds.
    pub async fn lock_queues(
        &self,
        who: &Principal,
        session: &Rc<Session>,
        locks: QueueLocks,
    ) -> Result<Vec<MessageQueue>> {
        let (group, client, shares) = self.admit_locks(who, locks).await?;
        self.known().await?;
        let mut answers = self.try_locks(&group, &client, &shares, Vec::new()).await?;
        let mut departed = BTreeSet::new();
        steps::each(holders(&answers), |(owner, _)| {
            _ = departed.insert(owner.clone())
        })
        .await;
        if !departed.is_empty() {
            let members = self.clients.member_ids(session.peer, group.clone()).await;
            let members = members.unwrap_or_default();
            departed.retain(|owner| members.binary_search(owner).is_err());
        }
        if !departed.is_empty() {
            answers = self
                .try_locks(&group, &client, &shares, departed.iter().cloned().collect())
                .await?;
            let awaited = holders(&answers).filter(|(owner, _)| departed.contains(*owner));
            if let Some(wait) = awaited.map(|(_, trusted_for)| trusted_for).max() {
                self.remind_to_lock(session, group, wait);
            }
        }
        let queues = shares.into_values().flat_map(|(_, queues)| queues);
        let if_granted = |(answer, queue)| (answer == LockAnswer::Granted).then_some(queue);
        Ok(steps::filter_map(answers.into_iter().zip(queues), if_granted).await)
    }

    pub async fn unlock_queues(&self, who: &Principal, locks: QueueLocks) -> Result<()> {
        let (group, client, shares) = self.admit_locks(who, locks).await?;
        let unlock = async move |shard: Rc<Shard>, queues: Vec<QueueKey>| {
            Ok(shard.unlock_queues(&group, &queues, &client).await?)
        };
        self.on_shards(&shares, unlock).await.map(drop)
    }

    async fn admit_locks(
        &self,
        who: &Principal,
        locks: QueueLocks,
    ) -> Result<(Group, ClientId, Shares)> {
        self.authorizer
            .require(who, Access::Join(&locks.consumer_group))?;
        let require =
            |it: &MessageQueue| self.authorizer.require(who, Access::Subscribe(&it.topic));
        steps::try_each(&locks.mq_set, require).await?;
        limits::check_client_id(&locks.client_id)?;
        if self.metadata.group(&locks.consumer_group).is_none() {
            names::check_group(&locks.consumer_group)?;
        }
        Limit::LockQueues.check(locks.mq_set.len() <= LOCK_QUEUES_MAX)?;
        let (mut distinct, mut shares) = (BTreeSet::new(), Shares::new());
        steps::each(locks.mq_set, |it| _ = distinct.insert(it)).await;
        let assign = |queue: MessageQueue| {
            if let Ok(id) = queue.queue_id.try_into()
                && queue.topic.len() <= names::TOPIC_BYTES_MAX
            {
                let key = QueueKey::new(&queue.topic, id);
                let (keys, queues) = shares.entry(self.router.shard_of(&key)).or_default();
                keys.push(key);
                queues.push(queue);
            }
        };
        steps::each(distinct, assign).await;
        let (group, client) = (&locks.consumer_group, &locks.client_id);
        Ok((Group::new(group), ClientId::new(client), shares))
    }

    async fn try_locks(
        &self,
        group: &Group,
        client: &ClientId,
        shares: &Shares,
        departed: Vec<ClientId>,
    ) -> Result<Vec<LockAnswer>> {
        let (group, client) = (group.clone(), client.clone());
        let lock = async move |shard: Rc<Shard>, queues: Vec<QueueKey>| {
            shard.lock_queues(&group, &queues, &client, &departed).await
        };
        Ok(self.on_shards(shares, lock).await?.concat())
    }

    async fn on_shards<T: Send + 'static>(
        &self,
        shares: &Shares,
        job: impl AsyncFnOnce(Rc<Shard>, Vec<QueueKey>) -> Result<T, LockError> + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let calls = shares.iter().map(|(&id, (queues, _))| {
            let (job, queues) = (job.clone(), queues.clone());
            self.router
                .call_shard(id, async move |shard| job(shard, queues).await)
        });
        let results: Result<_, _> = join_all(calls).await.into_iter().collect();
        results.map_err(|error| ErrorKind::Unavailable.because(error))
    }

    /// A client asks for a lock again only when it rebalances, which by itself it does every 20 s.
    fn remind_to_lock(&self, session: &Rc<Session>, group: Group, wait: Duration) {
        let mut reminders = session.lock_reminders.borrow_mut();
        if reminders.len() >= REMINDERS_MAX || !reminders.insert(group.clone()) {
            return;
        }
        drop(reminders);
        let (session, tasks) = (session.clone(), self.tasks.clone());
        self.tasks.spawn(async move {
            if tasks.sleep(wait).await {
                session.lock_reminders.borrow_mut().remove(&group);
                session.channel.offer(&Notice::MembersChanged(group));
            }
        });
    }
}

fn holders(answers: &[LockAnswer]) -> impl Iterator<Item = (&ClientId, Duration)> {
    answers.iter().filter_map(|answer| match answer {
        LockAnswer::Held { owner, trusted_for } => Some((owner, *trusted_for)),
        LockAnswer::Granted | LockAnswer::TooMany => None,
    })
}
