//! `consumerFilter.json`: the SQL92 subscriptions that are in use, and those of the last day.
//!
//! The file is a record for operators and tools. No pull depends on it, because heartbeats bring
//! the expressions again, so a damaged one does not stop the broker.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use corestage_shards::{Group, Timestamp, Topic};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::ClientRegistry;
use super::members::ConsumerGroup;
use crate::model::SubscriptionData;

const DEAD_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
/// Past this many, a filter is dropped as soon as it is no longer in use.
const DEAD_FILTERS_MAX: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedFilters {
    /// Shared, so that a copy is made, and found unchanged, at no cost.
    filter_data_by_topic: Arc<BTreeMap<Topic, TopicFilters>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TopicFilters {
    group_filter_data: BTreeMap<Group, Entry>,
    topic: Topic,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
        let filters = Arc::make_mut(&mut self.filter_data_by_topic).entry(entry.topic.clone());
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
        SavedFilters::clone(&self.filters.content.borrow())
    }

    /// Takes the master's filters.
    pub async fn adopt_filters(&self, filters: SavedFilters) {
        self.filters_revision.set(None);
        self.write_filters(|_| filters).await;
    }

    pub(super) async fn save_filters(&self) {
        let revision = Some(self.consumers.borrow().revision());
        if !self.router.role.is_master() || self.filters_revision.replace(revision) == revision {
            return;
        }
        let mut tables = BTreeMap::new();
        let keep = |name: &Group, group: &ConsumerGroup| {
            tables.insert(name.clone(), group.subscriptions().clone());
        };
        self.visit_groups(keep).await;
        let next = move |saved: &SavedFilters| {
            let live = tables.iter().flat_map(|(name, table)| {
                let subscriptions = table.by_topic.values();
                let sql = subscriptions.filter(|it| !it.data.filters_by_tag() && it.filter.is_ok());
                sql.map(move |subscription| (name, &subscription.data))
            });
            saved.updated(live, Timestamp::now())
        };
        self.write_filters(next).await;
    }

    async fn write_filters(
        &self,
        next: impl FnOnce(&SavedFilters) -> SavedFilters + Send + 'static,
    ) {
        if let Err(error) = self.filters.save(next).await {
            self.filters_revision.set(None);
            tracing::warn!("{error}");
        }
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
