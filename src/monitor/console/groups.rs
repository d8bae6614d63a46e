//! Consumer groups: their lag, their members, and whether those agree.

use std::cmp::Reverse;

use corestage_shards::{Group, runtime};
use serde_json::{Value, json};

use super::{Json, Query, VISITOR};
use crate::broker::Admin;
use crate::broker::admin::Progress;
use crate::clients::OnlineGroup;
use crate::clients::members::Mismatch;
use crate::model::names::BUILTIN_GROUPS;
use crate::monitor::Failure;
use crate::monitor::metrics::{self, Monitor};
use crate::steps;

/// The longest list in the description of one group or topic.
const ROWS_MAX: usize = 200;
/// Names and expressions in heartbeats are cut to this length.
const TEXT_CHARS_MAX: usize = 1024;

/// Unless the query has `all`, the broker's own groups are left out.
pub(super) async fn list(monitor: &Monitor, query: Query<'_>) -> Value {
    let (admin, all) = (&monitor.admin, query.text("all").is_some());
    let wanted = move |name: &str| all || !BUILTIN_GROUPS.contains(&name);
    let page = query.page(
        admin,
        |it| &it.group_table().subscription_group_table,
        wanted,
    );
    let (page, report, mut rows) = (page.await, monitor.lag_report().await, Vec::new());
    for (name, config) in &page.rows {
        let mut sum = Progress::default();
        for (_, &progress) in report.groups.get(name.as_str()).into_iter().flatten() {
            sum += progress;
            runtime::yield_if_needed().await;
        }
        let online = admin.online_group(&Group::new(name)).await;
        let mut row = progress_row(name, &sum);
        row["members"] = online.as_ref().map_or(0, |it| it.members.len()).into();
        row["isMismatched"] = online.is_some_and(|it| it.mismatch.is_some()).into();
        row["mayConsume"] = config.consume_enable.into();
        rows.push(row);
    }
    json!({"rows": rows, "next": page.next})
}

pub(super) async fn describe(monitor: &Monitor, query: Query<'_>) -> Json {
    let (name, report) = (
        query.required::<String>("group")?,
        monitor.lag_report().await,
    );
    let config = monitor.admin.group_config(VISITOR, &name).ok();
    let online = monitor.admin.online_group(&Group::new(&name)).await;
    let topics = report.groups.get(name.as_str());
    if config.is_none() && online.is_none() && topics.is_none() {
        return Err(Failure::not_found(format!(
            "this broker has no group {name:?}"
        )));
    }
    let topics = topics.into_iter().flatten();
    let topics = steps::collect(topics.map(|(topic, it)| (topic.as_str(), it))).await;
    Ok(json!({
        "name": name,
        "mayConsume": config.is_some_and(|it| it.consume_enable),
        "topics": furthest_behind(topics),
        "online": online.as_ref().map(membership),
        "mismatch": online.and_then(|it| it.mismatch).map(mismatch_row),
    }))
}

pub(super) async fn mismatches(admin: &Admin) -> Value {
    let (mut total, mut rows) = (0, Vec::new());
    for group in admin.online_groups().await.into_values() {
        total += usize::from(group.mismatch.is_some());
        rows.extend(
            group
                .mismatch
                .filter(|_| total <= ROWS_MAX)
                .map(mismatch_row),
        );
        runtime::yield_if_needed().await;
    }
    json!({"rows": rows, "total": total})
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
        "inFlight": progress.in_flight,
        "retrying": progress.retrying,
        "ageSeconds": progress.age().map(|age| age.as_secs_f64()),
        "pulled": progress.pulled.messages,
        "sentBack": progress.sent_back,
    })
}

fn membership(group: &OnlineGroup) -> Value {
    let members = group.members.values().take(ROWS_MAX).map(|member| {
        let client = &member.client;
        json!({
            "clientId": client.id,
            "address": client.address,
            "language": metrics::language_name(client.language),
            "version": metrics::version_name(client.version),
            "silentSeconds": member.last_heartbeat.elapsed().as_secs_f64(),
        })
    });
    let table = &group.subscriptions;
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
        "isBroadcasting": table.is_broadcasting(),
        "sharedIds": Vec::from_iter(group.shared_ids.iter().take(ROWS_MAX)),
        "members": {"rows": Vec::from_iter(members), "total": group.members.len()},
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
