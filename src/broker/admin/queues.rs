//! What a topic's queues hold.

use corestage_shards::filter::Filter;
use corestage_shards::{
    Group, Location, PhysicalOffset, QueueId, QueueKey, QueueOffset, QueueRange, Shard, ShardError,
    Timestamp, Topic, runtime,
};
use serde::Serialize;

use super::survey::{ByQueue, store_time, survey_topic};
use super::{known_topic, subscription_of};
use crate::auth::{Access, Principal};
use crate::broker::Broker;
use crate::model::{ErrorKind, Result, SubscriptionData, excerpt, names};

/// The most index entries in one answer. An SQL92 filter reads the message of each.
const ENTRIES_MAX: usize = 10_000;

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Extent {
    last_update_timestamp: Timestamp,
    pub max_offset: QueueOffset,
    pub min_offset: QueueOffset,
}

impl Broker {
    pub async fn topic_stats(&self, who: &Principal, topic: Topic) -> Result<ByQueue<Extent>> {
        self.require_inspector(who, topic.as_str())?;
        let queues = known_topic(self, &topic)?.write_queues;
        let rows = match topic.as_str() {
            names::SCHEDULE_TOPIC => {
                let mut levels = delay_levels(self).await;
                levels.resize(levels.len().max(queues as usize), Extent::default());
                levels
            }
            names::TRANSACTION_HALF_TOPIC => vec![transactions(self).await],
            _ => survey_topic(self, &topic, queues, (), extent).await?,
        };
        Ok(ByQueue::of_topic(self, topic, rows))
    }

    /// How many delayed and half messages are bound for the topic's queues from `first` on.
    pub async fn count_held(&self, who: &Principal, topic: Topic, first: QueueId) -> Result<u64> {
        self.require_inspector(who, topic.as_str())?;
        let shares = self
            .router
            .call_shards(async move |shard| shard.count_held(&topic, first).await);
        Ok(shares.await.into_iter().sum::<Result<u64, ShardError>>()?)
    }
}

async fn extent(shard: &Shard, queue: &QueueKey, (): &()) -> Result<Extent, ShardError> {
    let QueueRange { min, max } = shard.range(queue);
    let last = store_time(shard, queue, max.0.checked_sub(1)).await?;
    Ok(Extent {
        last_update_timestamp: last.unwrap_or_default(),
        max_offset: max,
        min_offset: min,
    })
}

/// Each level, from the first to the last that was ever used, as a queue of what is still pending.
pub async fn delay_levels(broker: &Broker) -> Vec<Extent> {
    let mut levels: Vec<Extent> = Vec::new();
    for share in broker
        .router
        .ask_shards(|shard| shard.delay_progress())
        .await
        .concat()
    {
        let count = usize::from(share.level.0);
        levels.resize(levels.len().max(count), Extent::default());
        if let Some(level) = levels[..count].last_mut() {
            level.min_offset.0 += share.delivered.0;
            level.max_offset.0 += share.scheduled.0;
        }
    }
    levels
}

/// All transactions as one queue, in which the open ones are left.
async fn transactions(broker: &Broker) -> Extent {
    let shards = broker.router.ask_shards(|shard| shard.stats()).await;
    let begun: u64 = shards.iter().map(|it| it.begun_transactions).sum();
    let open: usize = shards.iter().map(|it| it.open_transactions).sum();
    Extent {
        max_offset: QueueOffset(begun),
        min_offset: QueueOffset(begun.saturating_sub(open as u64)),
        ..Extent::default()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct IndexPage {
    filter_data: Option<String>,
    max_queue_index: QueueOffset,
    min_queue_index: QueueOffset,
    pub queue_data: Vec<IndexEntry>,
    subscription_data: Option<SubscriptionData>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct IndexEntry {
    /// Whether the group's subscription admits the message.
    eval: bool,
    physic_offset: PhysicalOffset,
    physic_size: u32,
    tags_code: i32,
}

impl Broker {
    /// The index entries of a queue, and what `group` would make of each.
    pub async fn queue_index(
        &self,
        who: &Principal,
        queue: QueueKey,
        from: QueueOffset,
        count: usize,
        group: Option<Group>,
    ) -> Result<IndexPage> {
        if let Some(group) = group.as_ref().filter(|it| !it.as_str().is_empty()) {
            self.require_manager(who, group.as_str(), [])?;
        }
        self.authorizer
            .require_or_admin(who, Access::Subscribe(queue.topic.as_str()))?;
        known_topic(self, &queue.topic)?;
        let count = count.min(ENTRIES_MAX);
        let subscription = group
            .as_ref()
            .and_then(|it| subscription_of(self, it, &queue.topic));
        let filter_data = group.map(|group| match subscription.as_ref().map(|it| &it.filter) {
            None => offline(group.as_str(), &queue.topic),
            Some(Err(problem)) => problem.to_string(),
            // What tools print when there is no bloom filter.
            Some(Ok(_)) => "null".to_owned(),
        });
        let filter = subscription.as_ref().and_then(|it| it.filter.clone().ok());
        let read = self
            .router
            .call_shard(self.router.shard_of(&queue), async move |shard| {
                let range = shard.range(&queue);
                if !(range.min..range.max).contains(&from) {
                    return Err(ErrorKind::InvalidArgument.because(format_args!(
                    "{queue} has no message at offset {from}: it holds those from {} to before {}",
                    range.min, range.max
                )));
                }
                let mut entries = Vec::new();
                for location in shard.locations(&queue, from, count).await? {
                    entries.push(index_entry(&shard, location, filter.as_ref()).await?);
                    runtime::yield_if_needed().await;
                }
                Ok((range, entries))
            });
        let (range, queue_data) = read.await?;
        Ok(IndexPage {
            filter_data,
            max_queue_index: range.max,
            min_queue_index: range.min,
            queue_data,
            subscription_data: subscription.map(|it| it.data),
        })
    }
}

fn offline(group: &str, topic: &Topic) -> String {
    format!("no consumer of {:?} is online for {topic}", excerpt(group))
}

async fn index_entry(
    shard: &Shard,
    location: Location,
    filter: Option<&Filter>,
) -> Result<IndexEntry, ShardError> {
    let eval = match filter {
        None => false,
        Some(filter @ Filter::Sql(_)) => {
            let message = shard.message_at(location.physical_offset).await?;
            message.is_some_and(|it| filter.admits_properties(it.record().properties))
        }
        Some(filter) => filter.admits_tag(location.tag),
    };
    Ok(IndexEntry {
        eval,
        physic_offset: location.physical_offset,
        physic_size: location.record_bytes,
        tags_code: location.tag.0,
    })
}
