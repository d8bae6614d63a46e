//! Topics, their queues, and the dead letters.

use std::collections::BTreeMap;

use corestage_shards::{Group, QueueKey, QueueProgress, Shard, ShardError, Topic};
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::listing::{self, PAGE_ROWS};
use super::{Json, Query, groups};
use crate::broker::Broker;
use crate::broker::admin::survey::{Span, store_time, survey};
use crate::metadata::{Catalog, TopicView, is_reserved_topic};
use crate::model::names::{DLQ_PREFIX, RETRY_PREFIX};
use crate::model::{Perm, TopicConfig};
use crate::monitor::Failure;
use crate::monitor::metrics::{Monitor, Pace};
use crate::stats::Subject;

/// Unless the query has `all`, the broker's own topics are left out.
pub(super) async fn list(broker: &Broker, query: Query<'_>) -> Json {
    let (config, all) = (broker.config(), query.text("all").is_some());
    let is_users = |name: &str| {
        !is_reserved_topic(&config, name)
            && !name.starts_with(RETRY_PREFIX)
            && !name.starts_with(DLQ_PREFIX)
    };
    let page = listing::page(broker, query, table, |name| all || is_users(name)).await;
    let subjects = page
        .rows
        .iter()
        .map(|(name, _)| Subject::Sent(Topic::new(name)));
    let traffic = broker.stats.periods(&Vec::from_iter(subjects)).await;
    let rows = page
        .rows
        .iter()
        .zip(traffic)
        .map(|((name, topic), traffic)| {
            let minute = traffic.map(|it| it.minute);
            json!({
                "name": name,
                "readQueues": topic.read_queue_nums,
                "writeQueues": topic.write_queue_nums,
                "permission": permission(topic.perm),
                "messageRate": minute.map_or(0.0, |it| it.rate(it.volume.messages)),
                "byteRate": minute.map_or(0.0, |it| it.rate(it.volume.bytes)),
                "messagesInDay": traffic.map_or(0, |it| it.day.volume.messages),
            })
        });
    Ok(json!({"rows": Vec::from_iter(rows), "next": page.next}))
}

/// A page of a topic's queues, with the offsets of the query's `group`, and the groups that read it.
pub(super) async fn describe(monitor: &Monitor, query: Query<'_>) -> Json {
    let broker = &monitor.broker;
    let (topic, view) = known_topic(broker, query)?;
    let count = view.read_queues.max(view.write_queues);
    let first = query
        .optional("after")?
        .map_or(0, |id: u32| id.saturating_add(1))
        .min(count);
    let end = count.min(first + PAGE_ROWS as u32);
    let span = Span {
        topic: topic.clone(),
        ids: first..end,
        question: (query.text("group")).map(|name| (Group::new(&name), view.lag_queues())),
    };
    let queues = survey(broker, &[span], queue_row).await?.concat();

    let (everyone, mut pace) = (monitor.survey().await, Pace::default());
    let mut readers = Vec::new();
    for (group, topics) in &everyone.groups {
        pace.step().await;
        readers.extend(topics.get(&topic).map(|it| (group.as_str(), it)));
    }
    Ok(json!({
        "name": topic,
        "readQueues": view.read_queues,
        "writeQueues": view.write_queues,
        "permission": permission(view.perm),
        "rows": queues,
        "next": (end < count).then(|| (end - 1).to_string()),
        "groups": groups::furthest_behind(readers),
    }))
}

/// A dead-letter topic is made with one queue, and the broker writes only to that.
pub(super) async fn dead_letters(broker: &Broker, query: Query<'_>) -> Json {
    let page = listing::page(broker, query, table, |name| name.starts_with(DLQ_PREFIX)).await;
    let spans = page.rows.iter().map(|(name, _)| Span {
        topic: Topic::new(name),
        ids: 0..1,
        question: None,
    });
    let spans = Vec::from_iter(spans);
    let queues = survey(broker, &spans, queue_row);
    let rows = page.rows.iter().zip(queues.await?.concat()).map(|((name, _), queue)| {
        json!({"topic": name, "group": name.strip_prefix(DLQ_PREFIX), "queue": queue})
    });
    Ok(json!({"rows": Vec::from_iter(rows), "next": page.next}))
}

/// The topic that the query names.
pub(super) fn known_topic(
    broker: &Broker,
    query: Query<'_>,
) -> Result<(Topic, TopicView), Failure> {
    let name: String = query.required("topic")?;
    let absent = || Failure::not_found(format_args!("this broker has no topic {name:?}"));
    let view = broker.metadata.topic(&name).ok_or_else(absent)?;
    Ok((Topic::new(&name), view))
}

/// `reader` is a group, with the number of queues in which it can be behind.
async fn queue_row(
    shard: &Shard,
    queue: &QueueKey,
    reader: &Option<(Group, u32)>,
) -> Result<Value, ShardError> {
    let range = shard.range(queue);
    let progress = (reader.as_ref()).map(|(group, _)| shard.progress(group, queue));
    let committed = progress.as_ref().and_then(|it| it.stored);
    let counts = reader
        .as_ref()
        .is_some_and(|&(_, count)| queue.id.0 < count);
    let progress = progress.filter(|_| counts);
    let last_store_time = store_time(shard, queue, range.max.0.checked_sub(1)).await?;
    Ok(json!({
        "id": queue.id,
        "shard": shard.id(),
        "minOffset": range.min.to_string(),
        "maxOffset": range.max.to_string(),
        "messages": range.max - range.min,
        "lastStoreTime": last_store_time,
        "committedOffset": committed.map(|offset| offset.to_string()),
        "lag": progress.as_ref().map(QueueProgress::lag),
        "heldFor": progress.and_then(|it| it.held).map(|it| it.wanted_by),
    }))
}

fn table(catalog: &Catalog) -> &BTreeMap<SmolStr, TopicConfig> {
    &catalog.topic_table().topic_config_table
}

fn permission(perm: Perm) -> &'static str {
    match (perm.contains(Perm::READ), perm.contains(Perm::WRITE)) {
        (true, true) => "read and write",
        (true, false) => "read",
        (false, true) => "write",
        (false, false) => "none",
    }
}
