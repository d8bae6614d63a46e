//! Queue locks for ordered consumers. They belong to a client id and outlive its connection.

use std::collections::{BTreeMap, BTreeSet};

use corestage_shards::{ClientId, Group, QueueKey, Shard, ShardId};
use futures_util::future::join_all;

use crate::broker::{Answer, Call};
use crate::control::limits::{self, LOCK_QUEUES_MAX, Limit};
use crate::protocol::body::{LockBatchBody, LockedQueues, MessageQueue};
use crate::protocol::{Refusal, Response, names};

type Action = fn(&Shard, &Group, &QueueKey, &ClientId) -> bool;

pub async fn lock_queues(call: Call) -> Answer {
    let locked = for_each_queue(&call, Shard::lock_queue).await?;
    Ok(Response::success().json_body(&LockedQueues { locked }))
}

pub async fn unlock_queues(call: Call) -> Answer {
    for_each_queue(&call, |shard, group, queue, client| {
        shard.unlock_queue(group, queue, client);
        true
    })
    .await?;
    Ok(Response::success())
}

/// The queues for which `action` held. One that no broker could have is left out.
async fn for_each_queue(call: &Call, action: Action) -> Result<Vec<MessageQueue>, Refusal> {
    let body: LockBatchBody = call.frame.json_body()?;
    limits::check_client_id(&body.client_id)?;
    if call.core.view.group(&body.consumer_group).is_none() {
        names::check_group(&body.consumer_group)?;
    }
    Limit::LockQueues.check(body.mq_set.len() <= LOCK_QUEUES_MAX)?;

    let mut by_shard: BTreeMap<ShardId, Vec<_>> = BTreeMap::new();
    for queue in BTreeSet::from_iter(body.mq_set) {
        if let (Ok(id), true) = (
            queue.queue_id.try_into(),
            queue.topic.len() <= names::TOPIC_BYTES_MAX,
        ) {
            let key = QueueKey::new(&queue.topic, id);
            let share = by_shard.entry(call.core.shard_of(&key)).or_default();
            share.push((key, queue));
        }
    }
    let ask = |(shard, share): (_, Vec<(QueueKey, MessageQueue)>)| {
        let group = Group::new(&body.consumer_group);
        let client = ClientId::new(&body.client_id);
        call.core.ask_shard(shard, move |shard| {
            let share = share.into_iter();
            let held = share.filter(|(key, _)| action(shard, &group, key, &client));
            held.map(|(_, queue)| queue).collect::<Vec<_>>()
        })
    };
    Ok(join_all(by_shard.into_iter().map(ask)).await.concat())
}
