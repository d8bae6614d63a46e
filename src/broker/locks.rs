//! Queue locks for ordered consumers. They belong to a client id and outlive its connection.

use std::collections::{BTreeMap, BTreeSet};

use corestage_shards::{ClientId, Group, QueueKey, Shard, ShardId};
use futures_util::future::join_all;

use super::Broker;
use crate::auth::Principal;
use crate::model::limits::{self, LOCK_QUEUES_MAX, Limit};
use crate::model::{MessageQueue, QueueLocks, Result, names};

type Action = fn(&Shard, &Group, &QueueKey, &ClientId) -> bool;

impl Broker {
    /// Gives the queues that the client now holds.
    pub async fn lock_queues(
        &self,
        who: &Principal,
        locks: QueueLocks,
    ) -> Result<Vec<MessageQueue>> {
        for_each_queue(self, who, locks, Shard::lock_queue).await
    }

    pub async fn unlock_queues(&self, who: &Principal, locks: QueueLocks) -> Result<()> {
        let unlock: Action = |shard, group, queue, client| {
            shard.unlock_queue(group, queue, client);
            true
        };
        for_each_queue(self, who, locks, unlock).await.map(drop)
    }
}

/// The queues for which `action` held. One that no broker could have is left out.
async fn for_each_queue(
    broker: &Broker,
    who: &Principal,
    locks: QueueLocks,
    action: Action,
) -> Result<Vec<MessageQueue>> {
    broker.require_consumer(
        who,
        &locks.consumer_group,
        locks.mq_set.iter().map(|it| &it.topic),
    )?;
    limits::check_client_id(&locks.client_id)?;
    if broker.metadata.group(&locks.consumer_group).is_none() {
        names::check_group(&locks.consumer_group)?;
    }
    Limit::LockQueues.check(locks.mq_set.len() <= LOCK_QUEUES_MAX)?;

    let mut by_shard: BTreeMap<ShardId, Vec<_>> = BTreeMap::new();
    for queue in BTreeSet::from_iter(locks.mq_set) {
        if let (Ok(id), true) = (
            queue.queue_id.try_into(),
            queue.topic.len() <= names::TOPIC_BYTES_MAX,
        ) {
            let key = QueueKey::new(&queue.topic, id);
            let share = by_shard.entry(broker.router.shard_of(&key)).or_default();
            share.push((key, queue));
        }
    }
    let ask = |(shard, share): (_, Vec<(QueueKey, MessageQueue)>)| {
        let group = Group::new(&locks.consumer_group);
        let client = ClientId::new(&locks.client_id);
        broker.router.ask_shard(shard, move |shard| {
            let share = share.into_iter();
            let held = share.filter(|(key, _)| action(shard, &group, key, &client));
            held.map(|(_, queue)| queue).collect::<Vec<_>>()
        })
    };
    Ok(join_all(by_shard.into_iter().map(ask)).await.concat())
}
