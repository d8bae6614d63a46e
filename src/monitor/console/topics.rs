//! Topics, their queues, and the dead letters.

use std::collections::BTreeMap;

use corestage_shards::{Group, QueueKey, Topic, runtime};
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::{Json, Query, VISITOR, groups};
use crate::broker::Admin;
use crate::broker::admin::survey::queues_of;
use crate::broker::admin::{PAGE_ROWS, QueueState};
use crate::metadata::{Catalog, is_reserved_topic};
use crate::model::names::{DLQ_PREFIX, RETRY_PREFIX};
use crate::model::{Perm, TopicConfig};
use crate::monitor::Failure;
use crate::monitor::metrics::Monitor;
use crate::stats::Subject;

/// Unless the query has `all`, the broker's own topics are left out.
pub(super) async fn list(admin: &Admin, query: Query<'_>) -> Json {
    let (config, all) = (admin.config(), query.text("all").is_some());
    let wanted = move |name: &str| {
        let is_of_group = name.starts_with(RETRY_PREFIX) || name.starts_with(DLQ_PREFIX);
        all || !(is_of_group || is_reserved_topic(&config, name))
    };
    let page = query.page(admin, table, wanted).await;
    let subjects = page.rows.iter().map(|it| Subject::Sent(Topic::new(&it.0)));
    let topics = page
        .rows
        .iter()
        .zip(admin.periods(&Vec::from_iter(subjects)).await);
    let rows = topics.map(|((name, topic), traffic)| {
        let traffic = traffic.unwrap_or_default();
        json!({
            "name": name,
            "readQueues": topic.read_queue_nums,
            "writeQueues": topic.write_queue_nums,
            "permission": permission(topic.perm),
            "messageRate": traffic.minute.rate(traffic.minute.volume.messages),
            "byteRate": traffic.minute.rate(traffic.minute.volume.bytes),
            "messagesInDay": traffic.day.volume.messages,
        })
    });
    Ok(json!({"rows": Vec::from_iter(rows), "next": page.next}))
}

/// A page of a topic's queues, with the offsets of the query's `group`, and the groups that read it.
pub(super) async fn describe(monitor: &Monitor, query: Query<'_>) -> Json {
    let (topic, config) = named_topic(&monitor.admin, query).await?;
    let count = config.read_queue_nums.max(config.write_queue_nums);
    let after: Option<u32> = query.optional("after")?;
    let first = after.map_or(0, |id| id.saturating_add(1)).min(count);
    let end = count.min(first + PAGE_ROWS as u32);
    let group = query.text("group").map(|name| Group::new(&name));
    let queues = queues_of(&topic, first..end, group);
    let queues = monitor.admin.queue_states(queues).await?.into_iter();

    let (report, mut readers) = (monitor.lag_report().await, Vec::new());
    for (group, topics) in &report.groups {
        readers.extend(topics.get(&topic).map(|it| (group.as_str(), it)));
        runtime::yield_if_needed().await;
    }
    Ok(json!({
        "name": topic,
        "readQueues": config.read_queue_nums,
        "writeQueues": config.write_queue_nums,
        "permission": permission(config.perm),
        "rows": Vec::from_iter(queues.map(|it| queue_row(it, config.read_queue_nums))),
        "next": (end < count).then(|| (end - 1).to_string()),
        "groups": groups::furthest_behind(readers),
    }))
}

/// A dead-letter topic is made with one queue, and the broker writes only to that.
pub(super) async fn dead_letters(admin: &Admin, query: Query<'_>) -> Json {
    let is_dead_letters = |name: &str| name.starts_with(DLQ_PREFIX);
    let page = query.page(admin, table, is_dead_letters).await;
    let queues = page.rows.iter().map(|it| (QueueKey::new(&it.0, 0), None));
    let topics = page.rows.iter().zip(admin.queue_states(queues).await?);
    let rows = topics.map(|((name, _), queue)| {
json!({"topic": name, "group": name.strip_prefix(DLQ_PREFIX), "queue": queue_row(queue, 0)})
});
    Ok(json!({"rows": Vec::from_iter(rows), "next": page.next}))
}

pub(super) async fn named_topic(
    admin: &Admin,
    query: Query<'_>,
) -> Result<(Topic, TopicConfig), Failure> {
    let name: String = query.required("topic")?;
    let absent = |_| Failure::not_found(format_args!("this broker has no topic {name:?}"));
    let config = admin.topic_config(VISITOR, Topic::new(&name)).await;
    Ok((Topic::new(&name), config.map_err(absent)?))
}

/// A group can be behind only in the queues that are read.
fn queue_row(queue: QueueState, read_queues: u32) -> Value {
    let committed = queue.progress.as_ref().and_then(|it| it.stored);
    let progress = queue.progress.filter(|_| queue.id.0 < read_queues);
    json!({
        "id": queue.id,
        "shard": queue.shard,
        "minOffset": queue.range.min.to_string(),
        "maxOffset": queue.range.max.to_string(),
        "messages": queue.messages,
        "lastStoreTime": queue.last_store_time,
        "committedOffset": committed.map(|offset| offset.to_string()),
        "lag": progress.as_ref().map(|it| it.lag),
        "heldFor": progress.and_then(|it| it.held).map(|it| it.wanted_by),
    })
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
