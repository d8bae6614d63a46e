//! What the control log says, and what a run of its entries adds up to. No I/O.
//!
//! - Every entry says how something is afterwards, so reading one again does no harm.
//! - An image is ordinary entries between two marks. Its end deletes what it has not named, so an
//!   image that was broken off, or whose beginning was not read, deletes nothing.

use corestage_shards::Topic;
use foldhash::HashSet;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

use crate::clients::SavedFilters;
use crate::metadata::{CatalogUpdate, Change, Subject};

/// The body of one message in the control log. Its JSON form is part of the store format.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Entry {
    /// A deleted topic may still have queues until it is named in `purged`.
    Catalog {
        changes: Vec<Change>,
        purged: Vec<Topic>,
    },
    /// Says nothing. A new leader writes one to learn what is committed. In format 1 it carried consumer offsets.
    #[serde(alias = "offsets")]
    Mark(#[serde(deserialize_with = "ignore")] ()),
    Filters(SavedFilters),
    ImageBegins,
    ImageEnds,
}

fn ignore<'de, D: Deserializer<'de>>(value: D) -> Result<(), D::Error> {
    IgnoredAny::deserialize(value).map(drop)
}

#[derive(Default)]
pub(super) struct Digest {
    pub news: News,
    /// What the image that is being read has named so far.
    named: Option<HashSet<Subject>>,
}

/// What has been read and not yet applied.
#[derive(Default)]
pub(super) struct News {
    pub catalog: CatalogUpdate,
    pub filters: Option<SavedFilters>,
}

impl Digest {
    pub fn add(&mut self, entry: Entry) {
        let News { catalog, filters } = &mut self.news;
        match entry {
            Entry::Catalog { changes, purged } => {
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
            Entry::ImageBegins => self.named = Some(HashSet::default()),
            Entry::ImageEnds => {
                if let Some(named) = self.named.take() {
                    catalog.keep_only(named);
                }
            }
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
        let purged = Vec::new();
        Entry::Catalog { changes, purged }
    }

    /// The topics that go although no entry deletes them.
    fn dropped(entries: Vec<Entry>) -> Vec<&'static str> {
        let mut digest = Digest::default();
        entries.into_iter().for_each(|entry| digest.add(entry));
        let subject = |topic| Change::DeleteTopic(Topic::new(topic)).subject();
        let topics = ["a", "b", "c"].into_iter();
        Vec::from_iter(topics.filter(|it| digest.news.catalog.drops(&subject(it))))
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
    fn the_offsets_of_format_1_are_passed_over() {
        let mark = serde_json::to_string(&Entry::Mark(())).unwrap();
        for json in [&mark, r#"{"offsets":[[["g",{"topic":"T","id":0}],1]]}"#] {
            assert!(matches!(serde_json::from_str(json), Ok(Entry::Mark(()))));
        }
    }
}
