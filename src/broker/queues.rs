//! Questions about one queue's offsets and times. A queue that was never written is empty.

use std::rc::Rc;

use corestage_shards::{
    QueueKey, QueueOffset, QueueRange, Shard, ShardError, TimeSearch, Timestamp,
};

use super::Broker;
use super::admin::survey::store_time;
use crate::auth::Principal;
use crate::model::{MessageQueue, Result};

impl Broker {
    /// The queue as clients name it.
    pub(super) fn message_queue(&self, queue: &QueueKey) -> MessageQueue {
        MessageQueue {
            broker_name: self.config().broker_name.as_str().into(),
            queue_id: queue.id.0 as i32,
            topic: queue.topic.as_str().into(),
        }
    }

    pub async fn queue_range(&self, who: &Principal, queue: QueueKey) -> Result<QueueRange> {
        self.ask_queue(who, queue, async |shard, queue| Ok(shard.range(&queue)))
            .await
    }

    pub async fn offset_by_time(
        &self,
        who: &Principal,
        queue: QueueKey,
        time: Timestamp,
        search: TimeSearch,
    ) -> Result<QueueOffset> {
        let find =
            async move |shard: Rc<Shard>, queue| shard.offset_by_time(&queue, time, search).await;
        self.ask_queue(who, queue, find).await
    }

    /// `None` for an empty queue.
    pub async fn earliest_store_time(
        &self,
        who: &Principal,
        queue: QueueKey,
    ) -> Result<Option<Timestamp>> {
        let first = async |shard: Rc<Shard>, queue| {
            store_time(&shard, &queue, Some(shard.range(&queue).min)).await
        };
        self.ask_queue(who, queue, first).await
    }

    async fn ask_queue<T: Send + 'static>(
        &self,
        who: &Principal,
        queue: QueueKey,
        question: impl AsyncFnOnce(Rc<Shard>, QueueKey) -> Result<T, ShardError> + Send + 'static,
    ) -> Result<T> {
        self.require_inspector(who, queue.topic.as_str())?;
        self.known().await?;
        let shard = self.router.shard_of(&queue);
        let ask = async move |shard| question(shard, queue).await;
        Ok(self.router.call_shard(shard, ask).await?)
    }
}
