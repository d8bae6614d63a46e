//! Requests about what queues hold and how far groups have come, and those that move a group.

use corestage_shards::{Group, QueueId, QueueOffset, Topic};
use smol_str::SmolStr;

use super::answers::{listing, listing_as};
use super::{Answer, Call};
use crate::broker::admin::Reset;
use crate::protocol::Response;
use crate::protocol::body::TopicList;

pub async fn topic_stats(call: Call) -> Answer {
    let Call { broker, who, .. } = &call;
    let table = broker.topic_stats(who, call.topic()?).await?;
    // Ours alone: `topic create` asks this before it takes queues away.
    let held = match call.frame.optional("heldFromQueueId")? {
        Some(first) => Some(broker.count_held(who, call.topic()?, first).await?),
        None => None,
    };
    let response = listing_as("offsetTable", table.row_count(), table).await?;
    Ok(response.optional_field("heldMessages", held))
}

pub async fn queue_index(call: Call) -> Answer {
    let group: Option<SmolStr> = call.frame.optional("consumerGroup")?;
    let (queue, group) = (call.queue()?, group.as_deref().map(Group::new));
    let (from, count) = (call.frame.required("index")?, call.frame.required("count")?);
    let page = call
        .broker
        .queue_index(&call.who, queue, from, count, group)
        .await?;
    listing(page.queue_data.len(), page).await
}

/// A queue has no files of its own to clean: its index goes with each segment.
pub async fn clean_expired_queues(_: Call) -> Answer {
    Ok(Response::success())
}

pub async fn consume_stats(call: Call) -> Answer {
    let group = call.group("consumerGroup")?;
    let named = call
        .name_if_any("topicList")?
        .or(call.name_if_any("topic")?);
    let is_named = |name: &&str| !name.trim().is_empty();
    let topics = named
        .as_deref()
        .map(|list| list.split(';').filter(is_named));
    let stats = call.broker.consume_stats(&call.who, group, topics).await?;
    listing(stats.offset_table.row_count(), stats).await
}

pub async fn broker_consume_stats(call: Call) -> Answer {
    let stats = call
        .admin()?
        .all_consume_stats(call.is_set("isOrder")?)
        .await?;
    listing(stats.rows, stats).await
}

pub async fn time_spans(call: Call) -> Answer {
    let spans = call
        .broker
        .time_spans(&call.who, call.group("group")?, call.topic()?)
        .await?;
    listing_as("consumeTimeSpanSet", spans.len(), spans).await
}

pub async fn groups_of_topic(call: Call) -> Answer {
    let groups = call
        .broker
        .groups_of_topic(&call.who, call.topic()?)
        .await?;
    listing_as("groupList", groups.len(), groups).await
}

pub async fn topics_of_group(call: Call) -> Answer {
    let topics = call
        .broker
        .topics_of_group(&call.who, call.group("group")?)
        .await?;
    let list = TopicList {
        broker_addr: Some(call.broker.config().advertised_addr().into()),
        topic_list: topics.iter().map(|it| it.as_str().into()).collect(),
    };
    listing(topics.len(), list).await
}

pub async fn correction_offsets(call: Call) -> Answer {
    let (topic, compared) = (call.topic()?, call.group("compareGroup")?);
    let excluded = call.name_if_any("filterGroups")?.unwrap_or_default();
    let excluded = excluded.split(',').map(Group::new).collect();
    let offsets = call
        .admin()?
        .correction_offsets(topic, compared, excluded)
        .await;
    listing_as("correctionOffsets", offsets.len(), offsets).await
}

pub async fn clone_offsets(call: Call) -> Answer {
    let (source, target) = (call.group("srcGroup")?, call.group("destGroup")?);
    let only = call.name_if_any("topic")?.as_deref().map(Topic::new);
    call.admin()?
        .clone_offsets(source, target, only, call.is_set("offline")?)
        .await?;
    Ok(Response::success())
}

pub async fn reset_offsets(call: Call) -> Answer {
    let only_queue = call.frame.optional::<i32>("queueId")?;
    let only_queue = only_queue.and_then(|id| id.try_into().ok()).map(QueueId);
    let offset = call.frame.optional::<i64>("offset")?;
    let offset = offset.and_then(|it| it.try_into().ok()).map(QueueOffset);
    let reset = Reset {
        group: call.group("group")?,
        topic: call.topic()?,
        time: call.frame.required("timestamp")?,
        // Tools leave `isForce` unset when they name a queue.
        may_skip: only_queue.is_some() || call.is_set("isForce")?,
        only_queue,
        offset: offset.filter(|_| only_queue.is_some()),
    };
    Ok(Response::success().body(call.broker.reset_offsets(&call.who, reset).await?))
}
