//! The series that carry a topic's or a group's name.
//!
//! - A family has at most [`NAMED_SERIES_MAX`] of them, and one more that adds up the rest.
//! - A counter keeps its series for as long as its names exist, so that its rate is true.
//! - The lag series go to those who are furthest behind.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::Hash;

use corestage_shards::{Group, Topic, runtime};
use foldhash::HashSet;

use super::families::*;
use super::page::{Labels, Page};
use crate::broker::admin::{LagReport, Progress};
use crate::model::names;
use crate::stats::counters::Volume;

pub(super) const NAMED_SERIES_MAX: usize = 1000;
/// No topic or group can have this name.
pub(super) const OTHERS: &str = "(other)";

/// The names that have counters of their own: the first that came.
#[derive(Default)]
pub(super) struct NamedSeries {
    topics: RefCell<HashSet<Topic>>,
    subscriptions: RefCell<HashSet<(Topic, Group)>>,
}

impl NamedSeries {
    pub async fn write(&self, page: &mut Page, report: &LagReport) {
        self.write_sent(page, report).await;
        self.write_consumed(page, report).await;
        write_lag(page, report).await;
    }

    async fn write_sent(&self, page: &mut Page, report: &LagReport) {
        let mut put = |topic: &str, sent: Volume| {
            let labels: Labels = &[&topic, &names::is_system_topic(topic)];
            page.put(rocketmq_messages_in_total, labels, sent.messages as f64);
            page.put(rocketmq_throughput_in_total, labels, sent.bytes as f64);
        };
        let exists = |topic: &Topic| report.sent.contains_key(topic);
        self.topics.borrow_mut().retain(exists);
        let mut others = None;
        for (topic, &sent) in &report.sent {
            match admit(&self.topics, topic.clone()) {
                true => put(topic.as_str(), sent),
                false => *others.get_or_insert_default() += sent,
            }
            runtime::yield_if_needed().await;
        }
        others.into_iter().for_each(|sum| put(OTHERS, sum));
    }

    async fn write_consumed(&self, page: &mut Page, report: &LagReport) {
        let mut put = |names, it: Progress| {
            let mut put = |family, count| put_by_group(page, family, names, count);
            put(rocketmq_messages_out_total, it.pulled.messages);
            put(rocketmq_throughput_out_total, it.pulled.bytes);
            put(corestage_messages_sent_back_total, it.sent_back);
        };
        self.subscriptions.borrow_mut().retain(|(topic, group)| {
            let topics = report.groups.get(group);
            topics.is_some_and(|topics| topics.contains_key(topic))
        });
        let mut others = None;
        for (topic, group, &progress) in subscriptions(report) {
            if progress.pulled.messages + progress.sent_back > 0 {
                match admit(&self.subscriptions, (topic.clone(), group.clone())) {
                    true => put([topic.as_str(), group.as_str()], progress),
                    false => *others.get_or_insert_default() += progress,
                }
            }
            runtime::yield_if_needed().await;
        }
        others.into_iter().for_each(|sum| put([OTHERS; 2], sum));
    }
}

async fn write_lag(page: &mut Page, report: &LagReport) {
    let mut put = |names, it: Progress| {
        let mut put = |family, count| put_by_group(page, family, names, count);
        put(rocketmq_consumer_lag_messages, it.lag);
        put(corestage_consumer_held_messages, it.held);
        put(rocketmq_consumer_inflight_messages, it.in_flight);
        put(corestage_consumer_retrying_messages, it.retrying);
        if let Some(age) = it.age() {
            put(rocketmq_consumer_lag_latency, age.as_millis() as u64);
        }
    };
    let (mut furthest, mut others) = (BinaryHeap::new(), None);
    for (topic, group, progress) in subscriptions(report) {
        furthest.push((Reverse(progress.lag), group, topic));
        if furthest.len() > NAMED_SERIES_MAX
            && let Some((_, group, topic)) = furthest.pop()
        {
            *others.get_or_insert_default() += report.groups[group][topic];
        }
        runtime::yield_if_needed().await;
    }
    for (_, group, topic) in furthest {
        put(
            [topic.as_str(), group.as_str()],
            report.groups[group][topic],
        );
        runtime::yield_if_needed().await;
    }
    others.into_iter().for_each(|sum| put([OTHERS; 2], sum));
}

fn put_by_group(page: &mut Page, family: Family, [topic, group]: [&str; 2], count: u64) {
    let is_system = names::is_system_topic(topic) || is_system_group(group);
    let is_retry = topic.starts_with(names::RETRY_PREFIX);
    let labels: Labels = &[&topic, &is_system, &group, &is_retry];
    page.put(family, labels, count as f64);
}

fn admit<K: Eq + Hash>(named: &RefCell<HashSet<K>>, name: K) -> bool {
    let mut named = named.borrow_mut();
    named.contains(&name) || (named.len() < NAMED_SERIES_MAX && named.insert(name))
}

pub(super) fn is_system_group(group: &str) -> bool {
    group.starts_with(names::SYSTEM_GROUP_PREFIX)
}

fn subscriptions(report: &LagReport) -> impl Iterator<Item = (&Topic, &Group, &Progress)> {
    report.groups.iter().flat_map(|(group, topics)| {
        let rows = topics.iter();
        rows.map(move |(topic, progress)| (topic, group, progress))
    })
}
