//! What a topic's queues hold.

use corestage_shards::filter::Filter;
use corestage_shards::{
    Location, PhysicalOffset, QueueId, QueueKey, QueueOffset, QueueRange, Shard, ShardError,
    Timestamp, Topic, runtime,
};
use serde::Serialize;
use smol_str::SmolStr;

use super::survey::{ByQueue, OffsetTable, listing, store_time, survey_topic};
use super::{known_topic, subscription_of};
use crate::broker::{Answer, Call, Core};
use crate::protocol::body::SubscriptionData;
use crate::protocol::{Refusal, Response, excerpt, names};

/// The most index entries in one answer. An SQL92 filter reads the message of each.
const ENTRIES_MAX: usize = 10_000;

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Extent {
    last_update_timestamp: Timestamp,
    pub max_offset: QueueOffset,
    pub min_offset: QueueOffset,
}

pub async fn topic_stats(call: Call) -> Answer {
    let core = &call.core;
    let (topic, view) = known_topic(&call)?;
    let rows = match topic.as_str() {
        names::SCHEDULE_TOPIC => {
            let mut levels = delay_levels(core).await;
            levels.resize(
                levels.len().max(view.write_queues as usize),
                Extent::default(),
            );
            levels
        }
        names::TRANSACTION_HALF_TOPIC => vec![transactions(core).await],
        _ => survey_topic(core, &topic, view.write_queues, (), extent).await?,
    };
    // Ours alone: `topic create` asks this before it takes queues away.
    let held = match call.frame.optional("heldFromQueueId")? {
        Some(first) => Some(count_held(core, topic.clone(), first).await?),
        None => None,
    };
    let offset_table = ByQueue::of_topic(core, topic, rows);
    let response = listing(offset_table.row_count(), OffsetTable { offset_table }).await?;
    Ok(response.optional_field("heldMessages", held))
}

async fn count_held(core: &Core, topic: Topic, first: QueueId) -> Result<u64, ShardError> {
    let shares = core.call_shards(async move |shard| shard.count_held(&topic, first).await);
    shares.await.into_iter().sum()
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
pub async fn delay_levels(core: &Core) -> Vec<Extent> {
    let mut levels: Vec<Extent> = Vec::new();
    for share in core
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
async fn transactions(core: &Core) -> Extent {
    let shards = core.ask_shards(|shard| shard.stats()).await;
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
struct IndexPage {
    filter_data: Option<String>,
    max_queue_index: QueueOffset,
    min_queue_index: QueueOffset,
    queue_data: Vec<IndexEntry>,
    subscription_data: Option<SubscriptionData>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct IndexEntry {
    /// Whether the group's subscription admits the message.
    eval: bool,
    physic_offset: PhysicalOffset,
    physic_size: u32,
    tags_code: i32,
}

pub async fn queue_index(call: Call) -> Answer {
    let Call { core, frame, .. } = &call;
    let (topic, _) = known_topic(&call)?;
    let queue = QueueKey {
        topic,
        id: frame.required("queueId")?,
    };
    let from: QueueOffset = frame.required("index")?;
    let count = frame.required::<usize>("count")?.min(ENTRIES_MAX);
    let group: Option<SmolStr> = frame.optional("consumerGroup")?;
    let subscription = group
        .as_ref()
        .and_then(|it| subscription_of(core, it, &queue.topic));
    let filter_data = group.map(|group| match subscription.as_ref().map(|it| &it.filter) {
        None => offline(&group, &queue.topic),
        Some(Err(problem)) => problem.to_string(),
        // What tools print when there is no bloom filter.
        Some(Ok(_)) => "null".to_owned(),
    });
    let filter = subscription.as_ref().and_then(|it| it.filter.clone().ok());
    let read = core.call_shard(core.shard_of(&queue), async move |shard| {
        let range = shard.range(&queue);
        if !(range.min..range.max).contains(&from) {
            return Err(Refusal::system_error(format_args!(
                "{queue} has no message at offset {from}: it holds those from {} to before {}",
                range.min, range.max
            )));
        }
        let mut entries = Vec::new();
        for location in shard.locations(&queue, from, count).await? {
            entries.push(index_entry(&shard, location, filter.as_ref()).await?);
            runtime::breathe().await;
        }
        Ok((range, entries))
    });
    let (range, queue_data) = read.await?;
    let page = IndexPage {
        filter_data,
        max_queue_index: range.max,
        min_queue_index: range.min,
        queue_data,
        subscription_data: subscription.map(|it| it.data),
    };
    listing(page.queue_data.len(), page).await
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

/// A queue has no files of its own to clean: its index goes with each segment.
pub async fn clean_expired_queues(_: Call) -> Answer {
    Ok(Response::success())
}
