//! The series that carry a topic's or a group's name.
//!
//! - A family has at most [`NAMED_SERIES_MAX`] of them, and one more that adds up the rest.
//! - A counter keeps its series for as long as its names exist, so that its rate is true.
//! - The lag series go to those who are furthest behind.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::Hash;

use corestage_shards::{Group, Topic};
use foldhash::HashSet;

use super::page::Family;
use super::{Monitor, Pace, Page, Progress, Survey};
use crate::model::names;
use crate::stats::counters::Volume;

pub(super) const NAMED_SERIES_MAX: usize = 1000;
/// No topic or group can have this name.
pub(super) const OTHERS: &str = "(other)";

/// The names that have series of their own: the first that came.
pub(super) struct Roster<K>(RefCell<HashSet<K>>);

impl<K> Default for Roster<K> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Eq + Hash> Roster<K> {
    fn admits(&self, name: K) -> bool {
        let mut names = self.0.borrow_mut();
        names.contains(&name) || (names.len() < NAMED_SERIES_MAX && names.insert(name))
    }

    fn retain(&self, exists: impl FnMut(&K) -> bool) {
        self.0.borrow_mut().retain(exists);
    }
}

/// The rows of one family.
struct Rows<'a, V> {
    named: Vec<([&'a str; 2], V)>,
    others: Option<V>,
}

impl<'a, V: Copy + Default + std::ops::AddAssign> Rows<'a, V> {
    fn new() -> Self {
        Self {
            named: Vec::new(),
            others: None,
        }
    }

    fn add(&mut self, names: Option<[&'a str; 2]>, value: V) {
        match names {
            Some(names) => self.named.push((names, value)),
            None => *self.others.get_or_insert_default() += value,
        }
    }

    /// An empty group's name stands for a family by topic alone.
    async fn write(&self, mut family: Family<'_>, value: impl Fn(&V) -> Option<u64>) {
        let by_group = self.named.iter().any(|([_, group], _)| !group.is_empty());
        let others = self.others.map(|sum| ([OTHERS; 2], sum));
        let mut pace = Pace::default();
        for ([topic, group], row) in self.named.iter().chain(&others) {
            pace.step().await;
            let Some(value) = value(row) else { continue };
            let is_system = names::is_system_topic(topic) || is_system_group(group);
            let is_retry = topic.starts_with(names::RETRY_PREFIX);
            let labels: [(_, &dyn std::fmt::Display); _] = [
                ("topic", topic),
                ("is_system", &is_system),
                ("consumer_group", group),
                ("is_retry", &is_retry),
            ];
            family.put(&labels[..if by_group { 4 } else { 2 }], value as f64);
        }
    }
}

pub(super) fn is_system_group(group: &str) -> bool {
    group.starts_with(names::SYSTEM_GROUP_PREFIX)
}

pub(super) async fn write(page: &mut Page, monitor: &Monitor) {
    let survey = monitor.survey().await;
    write_sent(page, &survey, &monitor.topics).await;
    write_consumed(page, &survey, &monitor.subscriptions).await;
    write_lag(page, &survey).await;
}

async fn write_sent(page: &mut Page, survey: &Survey, roster: &Roster<Topic>) {
    roster.retain(|topic| survey.sent.contains_key(topic));
    let (mut rows, mut pace) = (Rows::<Volume>::new(), Pace::default());
    for (topic, volume) in &survey.sent {
        pace.step().await;
        let is_named = roster.admits(topic.clone());
        rows.add(is_named.then_some([topic.as_str(), ""]), *volume);
    }
    let family = page.counter(
        "rocketmq_messages_in_total",
        "Messages stored for producers.",
    );
    rows.write(family, |it| Some(it.messages)).await;
    let family = page.counter(
        "rocketmq_throughput_in_total",
        "Bytes of the records stored.",
    );
    rows.write(family, |it| Some(it.bytes)).await;
}

async fn write_consumed(page: &mut Page, survey: &Survey, roster: &Roster<(Topic, Group)>) {
    roster.retain(|(topic, group)| {
        let topics = survey.groups.get(group);
        topics.is_some_and(|topics| topics.contains_key(topic))
    });
    let (mut rows, mut pace) = (Rows::<Progress>::new(), Pace::default());
    for (topic, group, progress) in subscriptions(survey) {
        pace.step().await;
        if progress.pulled.messages + progress.sent_back > 0 {
            let is_named = roster.admits((topic.clone(), group.clone()));
            let names = [topic.as_str(), group.as_str()];
            rows.add(is_named.then_some(names), *progress);
        }
    }
    let family = page.counter(
        "rocketmq_messages_out_total",
        "Messages handed to consumers.",
    );
    rows.write(family, |it| Some(it.pulled.messages)).await;
    let family = page.counter(
        "rocketmq_throughput_out_total",
        "Bytes of the records handed out.",
    );
    rows.write(family, |it| Some(it.pulled.bytes)).await;
    let help = "Messages that consumers gave back, for a retry or as dead letters.";
    let family = page.counter("corestage_messages_sent_back_total", help);
    rows.write(family, |it| Some(it.sent_back)).await;
}

async fn write_lag(page: &mut Page, survey: &Survey) {
    let (mut rows, mut pace) = (Rows::<Progress>::new(), Pace::default());
    let mut furthest = BinaryHeap::new();
    for (topic, group, progress) in subscriptions(survey) {
        pace.step().await;
        furthest.push((Reverse(progress.lag), group, topic));
        if furthest.len() > NAMED_SERIES_MAX
            && let Some((_, group, topic)) = furthest.pop()
        {
            rows.add(None, survey.groups[group][topic]);
        }
    }
    for (_, group, topic) in furthest {
        let names = [topic.as_str(), group.as_str()];
        rows.add(Some(names), survey.groups[group][topic]);
    }
    let family = page.gauge(
        "rocketmq_consumer_lag_messages",
        "Retained messages past the stored offsets.",
    );
    rows.write(family, |it| Some(it.lag)).await;
    let help = "The part of the lag that is held for members that subscribe differently.";
    let family = page.gauge("corestage_consumer_held_messages", help);
    rows.write(family, |it| Some(it.held)).await;
    let help = "Age of the oldest message past the committed offsets, in milliseconds.";
    let family = page.gauge("rocketmq_consumer_lag_latency", help);
    rows.write(family, |it| Some(it.age()?.as_millis() as u64))
        .await;
}

fn subscriptions(survey: &Survey) -> impl Iterator<Item = (&Topic, &Group, &Progress)> {
    survey.groups.iter().flat_map(|(group, topics)| {
        let rows = topics.iter();
        rows.map(move |(topic, progress)| (topic, group, progress))
    })
}
