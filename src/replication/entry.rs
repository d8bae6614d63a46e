//! What the control log says, and what a run of its entries adds up to. No I/O.
//!
//! - Every entry says how something is afterwards, so reading one again does no harm.
//! - An image is ordinary entries between two marks. Its end deletes what it has not named, so an
//!   image that was broken off, or whose beginning was not read, deletes nothing.

use corestage_shards::{Group, QueueKey, QueueOffset, Topic};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use crate::clients::SavedFilters;
use crate::metadata::{CatalogUpdate, Change, Subject};

pub(super) type OffsetKey = (Group, QueueKey);

/// The body of one message in the control log. Its JSON form is part of the store format.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Entry {
    /// A deleted topic may still have queues until it is named in `purged`.
    Catalog {
        changes: Vec<Change>,
        purged: Vec<Topic>,
    },
    /// `None` is an offset that was dropped.
    Offsets(Vec<(OffsetKey, Option<QueueOffset>)>),
    Filters(SavedFilters),
    ImageBegins,
    ImageEnds,
}

#[derive(Default)]
pub(super) struct Digest {
    pub news: News,
    /// What the image that is being read has named so far.
    named: Option<Names>,
}

/// What has been read and not yet applied.
#[derive(Default)]
pub(super) struct News {
    pub catalog: CatalogUpdate,
    pub offsets: OffsetUpdate,
    pub filters: Option<SavedFilters>,
}

#[derive(Default)]
pub(super) struct OffsetUpdate {
    pub changes: HashMap<OffsetKey, Option<QueueOffset>>,
    /// After an image: whatever is neither here nor in `changes` is gone.
    pub survivors: Option<HashSet<OffsetKey>>,
}

#[derive(Default)]
struct Names {
    subjects: HashSet<Subject>,
    offsets: HashSet<OffsetKey>,
}

impl Digest {
    pub fn add(&mut self, entry: Entry) {
        let News {
            catalog,
            offsets,
            filters,
        } = &mut self.news;
        match entry {
            Entry::Catalog { changes, purged } => {
                if let Some(named) = &mut self.named {
                    named.subjects.extend(changes.iter().map(Change::subject));
                }
                changes.into_iter().for_each(|change| catalog.add(change));
                purged
                    .into_iter()
                    .for_each(|topic| catalog.add_purged(topic));
            }
            Entry::Offsets(changes) => {
                if let Some(named) = &mut self.named {
                    named
                        .offsets
                        .extend(changes.iter().map(|(key, _)| key.clone()));
                }
                offsets.changes.extend(changes);
            }
            Entry::Filters(saved) => *filters = Some(saved),
            Entry::ImageBegins => self.named = Some(Names::default()),
            Entry::ImageEnds => {
                if let Some(named) = self.named.take() {
                    catalog.keep_only(named.subjects);
                    offsets.changes.retain(|key, _| named.offsets.contains(key));
                    offsets.survivors = Some(named.offsets);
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

    fn commit(group: &str) -> Entry {
        let key = (Group::new(group), QueueKey::new("T", 0));
        Entry::Offsets(vec![(key, Some(QueueOffset(1)))])
    }

    /// The groups that are named, and whether all others go.
    fn outcome(entries: Vec<Entry>) -> (Vec<String>, bool) {
        let mut digest = Digest::default();
        entries.into_iter().for_each(|entry| digest.add(entry));
        let offsets = digest.news.offsets;
        let mut groups: Vec<_> = offsets
            .changes
            .keys()
            .map(|key| key.0.to_string())
            .collect();
        groups.sort();
        (groups, offsets.survivors.is_some())
    }

    #[test]
    fn only_a_whole_image_deletes() {
        use Entry::{ImageBegins, ImageEnds};
        let whole = vec![
            commit("a"),
            ImageBegins,
            commit("b"),
            ImageEnds,
            commit("c"),
        ];
        assert_eq!(outcome(whole), (vec!["b".into(), "c".into()], true));
        let both = (vec!["a".into(), "b".into()], false);
        assert_eq!(outcome(vec![commit("a"), ImageBegins, commit("b")]), both);
        assert_eq!(outcome(vec![commit("a"), commit("b"), ImageEnds]), both);
    }

    #[test]
    fn the_stored_form_stays_as_it_is() {
        let json = serde_json::to_string(&commit("g")).unwrap();
        assert_eq!(json, r#"{"offsets":[[["g",{"topic":"T","id":0}],1]]}"#);
    }
}
