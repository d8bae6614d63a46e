//! `consumerFilter.json`: the SQL92 subscriptions that are in use, and those of the last day.
//!
//! The file is a record for operators and tools. No pull depends on it, because heartbeats bring
//! the expressions again, so a damaged one does not stop the broker.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use corestage_shards::signal::Semaphore;
use corestage_shards::{Group, Timestamp, Topic};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::ClientRegistry;
use crate::metadata::off_executor;
use crate::model::SubscriptionData;
use crate::{durable, json};

const FILE: &str = "consumerFilter.json";
const DEAD_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
/// Past this many, a filter is dropped as soon as it is no longer in use.
const DEAD_FILTERS_MAX: usize = 1000;

pub(super) struct FilterFile {
    path: PathBuf,
    turn: Semaphore,
    saved: RefCell<SavedFilters>,
    /// The consumers' revision at the last look.
    seen: Cell<Option<u64>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedFilters {
    filter_data_by_topic: BTreeMap<Topic, TopicFilters>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TopicFilters {
    group_filter_data: BTreeMap<Group, Entry>,
    topic: Topic,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    born_time: Timestamp,
    client_version: i64,
    consumer_group: Group,
    dead: bool,
    dead_time: Timestamp,
    expression: SmolStr,
    expression_type: SmolStr,
    topic: Topic,
}

impl FilterFile {
    pub fn new(directory: &Path, saved: SavedFilters) -> Self {
        Self {
            path: directory.join(FILE),
            turn: Semaphore::new(1),
            saved: RefCell::new(saved),
            seen: Cell::new(None),
        }
    }
}

/// It blocks.
pub(super) fn load(directory: &Path) -> SavedFilters {
    let path = directory.join(FILE);
    let loaded = durable::load(&path, |content| json::from_slice(content));
    let loaded = loaded.inspect_err(|error| {
        let (path, fault) = (error.path.display(), &error.fault);
        tracing::warn!("{path} {fault}; heartbeats will rebuild it");
    });
    loaded.ok().flatten().unwrap_or_default()
}

impl SavedFilters {
    /// The filters once `live` are the subscriptions in use.
    fn updated<'a>(
        &self,
        live: impl Iterator<Item = (&'a Group, &'a SubscriptionData)>,
        now: Timestamp,
    ) -> Self {
        let mut next = Self::default();
        for (group, data) in live {
            let topic = Topic::new(&data.topic);
            let old = self.entry(&topic, group);
            let same = old.filter(|old| old.expression == data.sub_string);
            next.insert(Entry {
                born_time: same.map_or(now, |same| same.born_time),
                client_version: data.sub_version,
                consumer_group: group.clone(),
                dead: false,
                dead_time: Timestamp(0),
                expression: data.sub_string.clone(),
                expression_type: data.expression_type.clone(),
                topic,
            });
        }
        let topics = self.filter_data_by_topic.values();
        let dead: Vec<_> = topics
            .flat_map(|topic| topic.group_filter_data.values())
            .filter(|old| next.entry(&old.topic, &old.consumer_group).is_none())
            .filter(|old| !old.dead || now.since(old.dead_time) < DEAD_KEPT_FOR)
            .take(DEAD_FILTERS_MAX)
            .collect();
        for old in dead {
            next.insert(Entry {
                dead: true,
                dead_time: if old.dead { old.dead_time } else { now },
                ..old.clone()
            });
        }
        next
    }

    fn entry(&self, topic: &Topic, group: &Group) -> Option<&Entry> {
        let filters = self.filter_data_by_topic.get(topic)?;
        filters.group_filter_data.get(group)
    }

    fn insert(&mut self, entry: Entry) {
        let filters = self.filter_data_by_topic.entry(entry.topic.clone());
        let filters = filters.or_insert_with(|| TopicFilters {
            group_filter_data: BTreeMap::new(),
            topic: entry.topic.clone(),
        });
        let group = entry.consumer_group.clone();
        filters.group_filter_data.insert(group, entry);
    }
}

impl ClientRegistry {
    pub fn saved_filters(&self) -> SavedFilters {
        self.filters.saved.borrow().clone()
    }

    /// Takes the master's filters.
    pub async fn adopt_filters(&self, filters: SavedFilters) {
        let _turn = self.filters.turn.acquire().await;
        self.filters.seen.set(None);
        self.write_filters(filters).await;
    }

    pub(super) async fn save_filters(&self) {
        if !self.router.role.is_master() {
            return;
        }
        let file = &self.filters;
        let _turn = file.turn.acquire().await;
        let revision = self.consumers.borrow().revision();
        if file.seen.replace(Some(revision)) == Some(revision) {
            return;
        }
        self.write_filters(self.next_filters()).await;
    }

    /// The caller holds the turn.
    async fn write_filters(&self, next: SavedFilters) {
        let file = &self.filters;
        if next == *file.saved.borrow() {
            return;
        }
        let path = file.path.clone();
        let save = move || Ok(durable::save(&path, &json::to_vec_pretty(&next)).map(|()| next)?);
        match off_executor(save).await {
            Ok(saved) => *file.saved.borrow_mut() = saved,
            Err(error) => {
                file.seen.set(None);
                tracing::warn!("{error}");
            }
        }
    }

    fn next_filters(&self) -> SavedFilters {
        let consumers = self.consumers.borrow();
        let live = consumers.groups().flat_map(|(name, group)| {
            let subscriptions = group.subscriptions().by_topic.values();
            let sql = subscriptions.filter(|it| !it.data.filters_by_tag() && it.filter.is_ok());
            sql.map(move |subscription| (name, &subscription.data))
        });
        self.filters.saved.borrow().updated(live, Timestamp::now())
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    #[test]
    fn a_filter_is_kept_for_a_day_after_its_last_use() {
        let (group, topic) = (Group::new("g"), Topic::new("T"));
        let data = SubscriptionData {
            topic: "T".into(),
            sub_string: "a > 1".into(),
            ..SubscriptionData::default()
        };
        let times = |filters: &SavedFilters| {
            let entry = filters.entry(&topic, &group);
            entry.map(|it| (it.born_time.0, it.dead, it.dead_time.0))
        };
        let born = SavedFilters::default().updated(iter::once((&group, &data)), Timestamp(1));
        assert_eq!(
            born.updated(iter::once((&group, &data)), Timestamp(2)),
            born
        );

        let dead = born.updated(iter::empty(), Timestamp(3));
        assert_eq!(times(&dead), Some((1, true, 3)));
        let kept = dead.updated(iter::empty(), Timestamp(2) + DEAD_KEPT_FOR);
        assert_eq!(kept, dead);
        let gone = dead.updated(iter::empty(), Timestamp(3) + DEAD_KEPT_FOR);
        assert_eq!(times(&gone), None);
    }
}
