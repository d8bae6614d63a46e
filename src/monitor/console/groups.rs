//! Consumer groups: their lag, their members, and whether those agree.

use std::cmp::Reverse;

use corestage_shards::{Group, runtime};
use serde_json::{Value, json};

use super::{Json, Query, listing};
use crate::broker::Broker;
use crate::clients::members::{ConsumerGroup, Mismatch};
use crate::clients::{ClientRegistry, Peer};
use crate::metadata::Catalog;
use crate::model::MessageModel;
use crate::model::names::BUILTIN_GROUPS;
use crate::monitor::Failure;
use crate::monitor::metrics::{self, Monitor, Pace, Progress};

/// The longest list in the description of one group or topic.
const ROWS_MAX: usize = 200;
/// Names and expressions in heartbeats are cut to this length.
const TEXT_CHARS_MAX: usize = 1024;

/// Unless the query has `all`, the broker's own groups are left out.
pub(super) async fn list(monitor: &Monitor, query: Query<'_>) -> Value {
    let (broker, all) = (&monitor.broker, query.text("all").is_some());
    let wanted = |name: &str| all || !BUILTIN_GROUPS.contains(&name);
    let page = listing::page(
        broker,
        query,
        |it: &Catalog| &it.group_table().subscription_group_table,
        wanted,
    )
    .await;
    let (survey, mut pace) = (monitor.survey().await, Pace::default());
    let mut rows = Vec::new();
    for (name, config) in &page.rows {
        let mut sum = Progress::default();
        for progress in survey
            .groups
            .get(name.as_str())
            .into_iter()
            .flat_map(|it| it.values())
        {
            pace.step().await;
            sum += *progress;
        }
        let registry = broker.router.service::<ClientRegistry>();
        let consumers = registry.consumers.borrow();
        let online = consumers.group(name);
        let mut row = progress_row(name, &sum);
        row["members"] = online.map_or(0, |it| it.members().len()).into();
        row["isMismatched"] = online.is_some_and(ConsumerGroup::is_mismatched).into();
        row["mayConsume"] = config.consume_enable.into();
        rows.push(row);
    }
    json!({"rows": rows, "next": page.next})
}

pub(super) async fn describe(monitor: &Monitor, query: Query<'_>) -> Json {
    let (broker, survey) = (&monitor.broker, monitor.survey().await);
    let name = Group::new(&query.required::<String>("group")?);
    let registry = broker.router.service::<ClientRegistry>();
    let consumers = registry.consumers.borrow();
    let (config, online) = (
        broker.metadata.group(name.as_str()),
        consumers.group(name.as_str()),
    );
    let topics = survey.groups.get(&name);
    if config.is_none() && online.is_none() && topics.is_none() {
        let name = name.as_str();
        return Err(Failure::not_found(format_args!(
            "this broker has no group {name:?}"
        )));
    }
    let topics = topics
        .into_iter()
        .flatten()
        .map(|(topic, it)| (topic.as_str(), it));
    Ok(json!({
        "name": name,
        "mayConsume": config.is_some_and(|it| it.consume_enable),
        "topics": furthest_behind(topics.collect()),
        "online": online.map(membership),
        "mismatch": online.and_then(|it| it.mismatch(&name)).map(mismatch_row),
    }))
}

pub(super) async fn mismatches(broker: &Broker) -> Value {
    let registry = broker.router.service::<ClientRegistry>();
    let consumers = &registry.consumers;
    let mut names = Vec::from_iter(
        (consumers.borrow().groups())
            .filter(|(_, group)| group.is_mismatched())
            .map(|(name, _)| name.clone()),
    );
    names.sort_unstable();
    let mut rows = Vec::new();
    for name in names.iter().take(ROWS_MAX) {
        let found = consumers
            .borrow()
            .group(name.as_str())
            .and_then(|it| it.mismatch(name));
        rows.extend(found.map(mismatch_row));
        runtime::yield_if_needed().await;
    }
    json!({"rows": rows, "total": names.len()})
}

/// The rows of those with the most lag, and how many there are in all.
pub(super) fn furthest_behind(mut all: Vec<(&str, &Progress)>) -> Value {
    let total = all.len();
    if total > ROWS_MAX {
        all.select_nth_unstable_by_key(ROWS_MAX, |(name, it)| (Reverse(it.lag), *name));
        all.truncate(ROWS_MAX);
        all.sort_unstable_by_key(|(name, _)| *name);
    }
    let rows = all.into_iter().map(|(name, it)| progress_row(name, it));
    json!({"rows": Vec::from_iter(rows), "total": total})
}

fn progress_row(name: &str, progress: &Progress) -> Value {
    json!({
        "name": name,
        "lag": progress.lag,
        "held": progress.held,
        "ageSeconds": progress.age().map(|age| age.as_secs_f64()),
        "pulled": progress.pulled.messages,
        "sentBack": progress.sent_back,
    })
}

fn membership(group: &ConsumerGroup<Peer>) -> Value {
    let members = group.members().take(ROWS_MAX).map(|(_, member)| {
        let client = &member.client;
        json!({
            "clientId": client.id,
            "address": client.address,
            "language": metrics::language_name(client.language),
            "version": metrics::version_name(client.version),
            "silentSeconds": member.last_heartbeat.elapsed().as_secs_f64(),
        })
    });
    let table = group.subscriptions();
    let subscriptions = table.by_topic.iter().take(ROWS_MAX).map(|(topic, it)| {
        json!({
            "topic": cut(topic.as_str()),
            "kind": if it.data.filters_by_tag() { "tags" } else { "SQL92" },
            "expression": cut(&it.data.sub_string),
            "error": it.filter.as_ref().err(),
        })
    });
    json!({
        "mode": metrics::consume_mode(group.consume_type),
        "isBroadcasting": table.model == Some(MessageModel::Broadcasting),
        "sharedIds": Vec::from_iter(group.shared_ids().take(ROWS_MAX)),
        "members": {"rows": Vec::from_iter(members), "total": group.members().len()},
        "subscriptions": {"rows": Vec::from_iter(subscriptions), "total": table.by_topic.len()},
    })
}

fn mismatch_row(mismatch: Mismatch) -> Value {
    json!({"group": mismatch.group, "clients": mismatch.clients, "difference": mismatch.difference})
}

fn cut(text: &str) -> String {
    match text.char_indices().nth(TEXT_CHARS_MAX) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
