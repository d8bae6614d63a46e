//! The commands that only look at groups.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use smol_str::SmolStr;

use super::find;
use super::progress::{Place, Places};
use crate::cli::create::Settings;
use crate::cli::failure::Done;
use crate::cli::output::{joined, or_dash, row, tell};
use crate::cli::session::Session;
use crate::cli::time;
use crate::model::{ConsumeType, MessageModel, SubscriptionData, names};
use crate::tools::client::{Cluster, Error, Member};

/// What a group's brokers know of it, put together.
#[derive(Default)]
struct Activity {
    /// By client id, and by number among one broker's connections with that id.
    members: BTreeMap<(SmolStr, usize), Member>,
    /// By topic.
    subscriptions: BTreeMap<SmolStr, SubscriptionData>,
    consume_type: Option<&'static str>,
    model: Option<&'static str>,
    progress: Places,
}

impl Activity {
    fn add(&mut self, cluster: &mut Cluster, address: &str, group: &str) -> Result<(), Error> {
        self.progress.fetch(cluster, address, group, None)?;
        let Some(online) = cluster.members(address, group)? else {
            return Ok(());
        };
        let mut seen = BTreeMap::<_, usize>::new();
        for member in online.connection_set {
            let number = seen.entry(member.client_id.clone()).or_default();
            self.members
                .insert((member.client_id.clone(), *number), member);
            *number += 1;
        }
        self.subscriptions.extend(online.subscription_table);
        self.consume_type = online.consume_type.map(|it| match it {
            ConsumeType::ConsumeActively => "pull",
            ConsumeType::ConsumePassively => "push",
        });
        self.model = online.message_model.map(|it| match it {
            MessageModel::Broadcasting => "broadcasting",
            MessageModel::Clustering => "clustering",
        });
        Ok(())
    }

    fn topics(&self) -> BTreeSet<&SmolStr> {
        let with_offsets = self.progress.offset_table.keys().map(|queue| &queue.topic);
        with_offsets.chain(self.subscriptions.keys()).collect()
    }
}

pub(super) fn is_internal(group: &str) -> bool {
    crate::model::names::BUILTIN_GROUPS.contains(&group)
        || group.starts_with(names::SYSTEM_GROUP_PREFIX)
}

pub(super) fn list(session: &mut Session, all: bool) -> Done {
    let brokers = session.brokers()?;
    let mut groups: BTreeMap<SmolStr, Activity> = BTreeMap::new();
    session.on_each(&brokers, |cluster, broker| {
        let address = broker.reader()?;
        let names = cluster.groups(address)?.into_keys();
        for group in names.filter(|group| all || !is_internal(group)) {
            let activity = groups.entry(group.clone()).or_default();
            activity.add(cluster, address, &group)?;
        }
        Ok(())
    })?;
    let summaries = groups.iter().map(|(group, activity)| {
        let mut topics = activity.topics();
        topics.remove(&names::retry_topic(group));
        (
            group,
            activity.members.len(),
            activity.progress.lag(),
            topics,
        )
    });
    let json = summaries.clone().map(|(group, members, lag, topics)| {
        json!({"group": group, "members": members, "lag": lag, "topics": topics})
    });
    session.out.result(json.collect(), |out| {
        if groups.is_empty() {
            tell("There are no consumer groups.");
            return Ok(());
        }
        let rows = summaries.map(|(group, members, lag, it)| row![group, members, lag, joined(it)]);
        out.table(["GROUP", ">MEMBERS", ">LAG", "TOPICS"], rows)
    })
}

pub(super) fn describe(session: &mut Session, group: &str) -> Done {
    let brokers = session.brokers()?;
    let found = find(session, group, &brokers)?;
    let mut activity = Activity::default();
    session.on_each(&found.answering, |cluster, broker| {
        Ok(activity.add(cluster, broker.reader()?, group)?)
    })?;
    let topics = activity.topics();
    let topics = topics.iter().map(|&topic| {
        let subscription = activity.subscriptions.get(topic);
        (topic, activity.progress.lag_in(topic), subscription)
    });
    let (lag, holds) = (activity.progress.lag(), activity.progress.holds());
    let json = json!({
        "group": group,
        "lag": lag,
        "consumeType": activity.consume_type,
        "messageModel": activity.model,
        "brokers": found.configs.iter().map(|(broker, it)| json!({
            "broker": broker, "enabled": it.consume_enable, "retries": it.retry_max_times,
        })).collect::<Value>(),
        "members": activity.members.values().map(|it| json!({
            "clientId": it.client_id, "address": it.client_addr, "language": it.language,
        })).collect::<Value>(),
        "topics": topics.clone().map(|(topic, lag, subscription)| json!({
            "topic": topic,
            "lag": lag,
            "heldFor": holds.keys().filter(|it| it.0 == topic).map(|it| it.1).collect::<Vec<_>>(),
            "filterType": subscription.map(|it| &it.expression_type),
            "filter": subscription.map(|it| &it.sub_string),
        })).collect::<Value>(),
    });
    session.out.result(json, |out| {
        let state = match activity.members.len() {
            0 => "none online".to_owned(),
            count => {
                let kinds = [activity.consume_type, activity.model];
                format!("{count} online ({})", joined(kinds.into_iter().flatten()))
            }
        };
        out.line(format_args!("Group:     {group}"))?;
        out.line(format_args!("Members:   {state}"))?;
        out.line(format_args!("Lag:       {lag}"))?;
        for (broker, config) in &found.configs {
            out.line(format_args!("Settings:  {} on {broker}", config.summary()))?;
        }
        if topics.len() > 0 {
            out.line("")?;
            let rows = topics.map(|(topic, lag, subscription)| {
                row![
                    topic,
                    or_dash(lag),
                    or_dash(subscription.map(|it| &it.sub_string))
                ]
            });
            out.table(["TOPIC", ">LAG", "FILTER"], rows)?;
        }
        if !activity.members.is_empty() {
            out.line("")?;
            let members = activity.members.values();
            let rows = members.map(|it| row![it.client_id, it.client_addr, it.language]);
            out.table(["CLIENT", "ADDRESS", "LANGUAGE"], rows)?;
        }
        for (id, _) in activity.members.keys().filter(|(_, number)| *number == 1) {
            out.line("")?;
            out.line(format_args!(
                "Several connections have the client id {id:?}. Unless it has just reconnected, \
                 give each consumer an instanceName of its own."
            ))?;
        }
        activity.progress.explain_holds(out)
    })
}

pub(super) fn lag(session: &mut Session, group: &str, topic: Option<&str>) -> Done {
    let brokers = match topic {
        Some(topic) => session.cluster.existing_route(topic)?.brokers(),
        None => session.brokers()?,
    };
    let found = find(session, group, &brokers)?;
    let mut progress = Places::default();
    session.on_each(&found.answering, |cluster, broker| {
        Ok(progress.fetch(cluster, broker.reader()?, group, topic)?)
    })?;
    let lag = progress.lag();
    let mut queues: Vec<_> = progress.offset_table.iter().collect();
    queues.sort_by_key(|(queue, _)| (queue.topic.starts_with('%'), &queue.topic));
    let json = json!({
        "group": group,
        "lag": lag,
        "queues": queues.iter().map(|(queue, Place { progress: it, held_for })| json!({
            "topic": queue.topic,
            "broker": queue.broker_name,
            "queueId": queue.queue_id,
            "committedOffset": it.consumer_offset,
            "maxOffset": it.broker_offset,
            "lag": it.lag(),
            "heldFor": held_for,
            "lastConsumedStoreTime": time::known(it.last_timestamp),
        })).collect::<Value>(),
    });
    session.out.result(json, |out| {
        if queues.is_empty() {
            tell(format_args!("The group {group} has no offsets to show."));
            return Ok(());
        }
        let rows = queues.iter().map(|(queue, Place { progress: it, .. })| {
            let reached = or_dash(time::known(it.last_timestamp).map(time::to_second));
            let (topic, broker, id) = (&queue.topic, &queue.broker_name, queue.queue_id);
            row![
                topic,
                broker,
                id,
                it.consumer_offset,
                it.broker_offset,
                it.lag(),
                reached
            ]
        });
        let total = row!["Total", "", "", "", "", lag, ""];
        let headings = [
            "TOPIC",
            "BROKER",
            ">QUEUE",
            ">COMMITTED",
            ">END",
            ">LAG",
            "CONSUMED UP TO",
        ];
        out.table(headings, rows.chain([total]))?;
        progress.explain_holds(out)
    })
}
