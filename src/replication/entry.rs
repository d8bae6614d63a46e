//! What the control log says, and what a run of its entries adds up to. No I/O.
//!
//! - Every entry says how something is afterwards, so reading one again does no harm.
//! - An image is ordinary entries between two marks. Its end deletes what it has not named, so an
//!   image that was broken off, or whose beginning was not read, deletes nothing.
//! - The shards' logs travel apart from this one. An entry that takes a topic's queues to be gone names the place in
//!   each shard's log by which they are.

use corestage_shards::replica::LogPlace;
use corestage_shards::{QueueSerial, ShardId, Topic};
use foldhash::{HashMap, HashSet};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

use crate::clients::{ConsumerNews, OnlineConsumers, SavedFilters};
use crate::metadata::{CatalogUpdate, Change, Subject};

/// The body of one message in the control log. Its JSON form is part of the store format.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Entry {
    /// A deleted topic may still have queues until it is named in `purged`.
    Catalog {
        changes: Vec<Change>,
        purged: Vec<Topic>,
        /// One for each shard, if anything is purged.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        places: Vec<LogPlace>,
    },
    /// Says nothing. A new leader writes one to learn what is committed. In format 1 it carried consumer offsets.
    #[serde(alias = "offsets")]
    Mark(#[serde(deserialize_with = "ignore")] ()),
    Filters(SavedFilters),
    Consumers(OnlineConsumers),
    /// Replaces only the groups that it names.
    ConsumersOfGroups(OnlineConsumers),
    ImageBegins,
    /// The serials of the topics' oldest queues on a shard, in one or more parts. They tell a topic's lives apart.
    ImageQueues(ShardId, Vec<(Topic, QueueSerial)>),
    /// Ends the oldest queues, with the places of `ImagePlaces`. It precedes the image's topics, so a slave that takes over
    /// with only a part of the image has no topic's new life without knowing that the old one has ended.
    ImageQueuePlaces(Vec<LogPlace>),
    /// Where the shards' logs were when the image began. It follows the image's topics.
    ImagePlaces(Vec<LogPlace>),
    ImageEnds,
}

impl Entry {
    /// The places that the shards must have reached before the entry is applied.
    pub(super) fn places(&self, is_taking_over: bool) -> &[LogPlace] {
        match self {
            Self::Catalog { places, .. } | Self::ImagePlaces(places) => places,
            Self::ImageQueuePlaces(places) if is_taking_over => places,
            _ => &[],
        }
    }
}

fn ignore<'de, D: Deserializer<'de>>(value: D) -> Result<(), D::Error> {
    IgnoredAny::deserialize(value).map(drop)
}

#[derive(Default)]
pub(super) struct Summary {
    pub news: News,
    /// What the image that is being read has named so far.
    named: Option<HashSet<Subject>>,
    /// That image's oldest queues, for the shards of which it tells them.
    oldest_queues: HashMap<ShardId, HashMap<Topic, QueueSerial>>,
}

/// What has been read and not yet applied.
#[derive(Default)]
pub(super) struct News {
    pub catalog: CatalogUpdate,
    pub filters: Option<SavedFilters>,
    pub consumers: Option<ConsumerNews>,
}

impl Summary {
    pub fn add(&mut self, entry: Entry) {
        let News {
            catalog,
            filters,
            consumers,
        } = &mut self.news;
        match entry {
            Entry::Catalog {
                changes, purged, ..
            } => {
                if let Some(named) = &mut self.named {
                    named.extend(changes.iter().map(Change::subject));
                }
                changes.into_iter().for_each(|change| catalog.add(change));
                purged
                    .into_iter()
                    .for_each(|topic| catalog.add_purged(topic));
            }
            Entry::Mark(()) => {}
            Entry::Filters(saved) => *filters = Some(saved),
            Entry::Consumers(groups) => {
                let replaces_all = true;
                *consumers = Some(ConsumerNews {
                    groups,
                    replaces_all,
                })
            }
            Entry::ConsumersOfGroups(groups) => {
                consumers.get_or_insert_default().groups.extend(groups)
            }
            Entry::ImageQueuePlaces(_) | Entry::ImagePlaces(_) => {}
            Entry::ImageQueues(shard, queues) => {
                self.oldest_queues.entry(shard).or_default().extend(queues)
            }
            Entry::ImageBegins => {
                self.named = Some(HashSet::default());
                self.oldest_queues.clear();
            }
            Entry::ImageEnds => {
                self.oldest_queues.clear();
                if let Some(named) = self.named.take() {
                    catalog.keep_only(named);
                }
            }
        }
    }

    /// Whether `next` says that this queue of a shard, from before its [places](Entry::places), has been deleted.
    pub fn is_gone_at(
        &self,
        next: &Entry,
        shard: ShardId,
        (topic, serial): &(Topic, QueueSerial),
    ) -> bool {
        let oldest = self.oldest_queues.get(&shard);
        let is_of_earlier_life =
            oldest.is_some_and(|it| it.get(topic).is_none_or(|it| serial < it));
        match (next, &self.named) {
            (Entry::Catalog { purged, .. }, _) => purged.contains(topic),
            (Entry::ImageQueuePlaces(_), Some(_)) => is_of_earlier_life,
            (Entry::ImagePlaces(_), Some(named)) => {
                is_of_earlier_life || !named.contains(&Change::DeleteTopic(topic.clone()).subject())
            }
            _ => false,
        }
    }

    /// The next entry does not follow the last.
    pub fn skip(&mut self) {
        self.named = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(topic: &str) -> Entry {
        let changes = vec![Change::DeleteTopic(Topic::new(topic))];
        let (purged, places) = Default::default();
        Entry::Catalog {
            changes,
            purged,
            places,
        }
    }

    /// The topics that go although no entry deletes them.
    fn dropped(entries: Vec<Entry>) -> Vec<&'static str> {
        let mut summary = Summary::default();
        entries.into_iter().for_each(|entry| summary.add(entry));
        let subject = |topic| Change::DeleteTopic(Topic::new(topic)).subject();
        let topics = ["a", "b", "c"].into_iter();
        Vec::from_iter(topics.filter(|it| summary.news.catalog.drops(&subject(it))))
    }

    #[test]
    fn only_a_whole_image_deletes() {
        use Entry::{ImageBegins, ImageEnds};
        assert_eq!(
            dropped(vec![
                name("a"),
                ImageBegins,
                name("b"),
                ImageEnds,
                name("c")
            ]),
            ["a"]
        );
        assert!(dropped(vec![name("a"), ImageBegins, name("b")]).is_empty());
        assert!(dropped(vec![name("a"), name("b"), ImageEnds]).is_empty());
    }

    #[test]
    fn an_image_tells_a_topics_lives_apart_before_it_names_any_topic() {
        let shard = ShardId::all(1).next().unwrap();
        let queue = |topic, at| (Topic::new(topic), QueueSerial(at));
        let mut summary = Summary::default();
        summary.add(Entry::ImageBegins);
        summary.add(Entry::ImageQueues(shard, vec![queue("a", 500)]));
        let next = Entry::ImageQueuePlaces(Vec::new());
        assert!(summary.is_gone_at(&next, shard, &queue("a", 100)));
        assert!(summary.is_gone_at(&next, shard, &queue("b", 100)));
        assert!(!summary.is_gone_at(&next, shard, &queue("a", 500)));
    }

    #[test]
    fn the_offsets_of_format_1_are_passed_over() {
        let mark = serde_json::to_string(&Entry::Mark(())).unwrap();
        for json in [&mark, r#"{"offsets":[[["g",{"topic":"T","id":0}],1]]}"#] {
            assert!(matches!(serde_json::from_str(json), Ok(Entry::Mark(()))));
        }
    }
}
