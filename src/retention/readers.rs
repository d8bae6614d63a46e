//! Which groups read each topic, and when they last did. No I/O: time and sightings come in as arguments.
//!
//! - A topic is listed from its first reader until it is deleted, even if no reader is left.
//! - A group is active on a topic while it subscribes to it, and whenever its offsets there move.
//! - Whatever is not known counts towards keeping messages: a group that is seen for the first time is active.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use corestage_shards::{Group, Timestamp, Topic, TopicReader};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

/// Times are rounded up to this, so that groups which go on reading change the file only so often.
const TIME_STEP_MILLIS: i64 = 600_000;
/// Past this many readers, one that has committed no offset is not remembered.
const READERS_MAX: usize = 1_000_000;

/// Its JSON form is the file `topicReaders.json`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Readers {
    topics: BTreeMap<Topic, BTreeMap<Group, Reader>>,
    #[serde(skip)]
    pub is_unsaved: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reader {
    state: State,
    last_active: Timestamp,
    /// The sum of its offsets at the last look.
    #[serde(skip)]
    progress: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Clustering,
    /// Its members keep their own offsets, so the broker cannot tell what they await.
    Broadcasting,
    /// The group was deleted and its offsets were kept.
    Deleted,
}

/// What one look at the broker shows of a group on a topic.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sighting {
    /// The sum of its committed offsets, if it has any.
    pub progress: Option<u64>,
    /// How it reads, if it is online.
    pub online: Option<State>,
}

pub type Sightings = HashMap<(Topic, Group), Sighting>;

impl Readers {
    /// Takes in all that one look has shown.
    pub fn observe(&mut self, mut sightings: Sightings, now: Timestamp, retention: Duration) {
        let rounded = Timestamp((now.0.div_euclid(TIME_STEP_MILLIS) + 1) * TIME_STEP_MILLIS);
        let (mut count, mut has_changed) = (0, false);
        for (topic, groups) in &mut self.topics {
            groups.retain(|group, reader| {
                let before = (reader.state, reader.last_active);
                let seen = sightings.remove(&(topic.clone(), group.clone()));
                reader.update(seen.unwrap_or_default(), rounded);
                let stays = seen.is_some()
                    || (reader.state != State::Deleted && reader.is_active(now, retention));
                has_changed |= !stays || before != (reader.state, reader.last_active);
                count += usize::from(stays);
                stays
            });
        }
        for ((topic, group), seen) in sightings {
            has_changed |= !self.topics.contains_key(&topic);
            let groups = self.topics.entry(topic).or_default();
            if seen.progress.is_some() || count < READERS_MAX {
                let reader = Reader {
                    state: seen.online.unwrap_or(State::Clustering),
                    last_active: rounded,
                    progress: Some(seen.progress.unwrap_or(0)),
                };
                groups.insert(group, reader);
                (count, has_changed) = (count + 1, true);
            }
        }
        self.is_unsaved |= has_changed;
    }

    /// The topic's clustering groups, or `None` if nobody has begun to read it.
    pub fn of(&self, topic: &str, now: Timestamp, retention: Duration) -> Option<Vec<TopicReader>> {
        let groups = self.topics.get(topic)?.iter();
        let clustering = groups.filter(|(_, reader)| reader.state == State::Clustering);
        let reader = |(group, reader): (&Group, &Reader)| TopicReader {
            group: group.clone(),
            is_active: reader.is_active(now, retention),
        };
        Some(clustering.map(reader).collect())
    }

    /// Counts the topic as one that somebody has begun to read.
    pub fn needs_no_reader(&mut self, topic: Topic) {
        self.is_unsaved |= !self.topics.contains_key(&topic);
        self.topics.entry(topic).or_default();
    }

    pub fn retain_topics(&mut self, exists: impl Fn(&Topic) -> bool) {
        let before = self.topics.len();
        self.topics.retain(|topic, _| exists(topic));
        self.is_unsaved |= self.topics.len() < before;
    }

    pub fn topic_deleted(&mut self, topic: &Topic) {
        self.is_unsaved |= self.topics.remove(topic).is_some();
    }

    pub fn groups_deleted(&mut self, groups: &BTreeSet<Group>) {
        let readers = self.topics.values_mut().flatten();
        for (_, reader) in readers.filter(|it| groups.contains(it.0)) {
            reader.state = State::Deleted;
            // What it committed before its deletion is no sign of a new life.
            reader.progress = None;
            self.is_unsaved = true;
        }
    }
}

impl Reader {
    fn update(&mut self, seen: Sighting, now: Timestamp) {
        let has_moved = self
            .progress
            .zip(seen.progress)
            .is_some_and(|(a, b)| a != b);
        self.progress = Some(seen.progress.unwrap_or(0));
        // One process that broadcasts under the group's name must not give up the group's backlog.
        let has_offsets = self.state == State::Clustering && seen.progress.is_some();
        let online = seen
            .online
            .filter(|&it| it == State::Clustering || !has_offsets);
        self.state = match (online, self.state) {
            (Some(state), _) => state,
            (None, State::Deleted) if has_moved => State::Clustering,
            (None, state) => state,
        };
        // A time in the future was left by a clock that has stepped back since.
        if online.is_some() || has_moved || self.last_active > now {
            self.last_active = now;
        }
    }

    fn is_active(&self, now: Timestamp, retention: Duration) -> bool {
        now < self.last_active + retention
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RETENTION: Duration = Duration::from_secs(72 * 3600);

    fn hour(count: i64) -> Timestamp {
        Timestamp(count * 3_600_000)
    }

    /// Whether `G` is an active reader of `T` after this look, if it is a reader.
    fn look(
        readers: &mut Readers,
        at: i64,
        progress: Option<u64>,
        online: Option<State>,
    ) -> Option<bool> {
        let mut sightings = Sightings::default();
        if progress.is_some() || online.is_some() {
            sightings.insert(
                (Topic::new("T"), Group::new("G")),
                Sighting { progress, online },
            );
        }
        readers.observe(sightings, hour(at), RETENTION);
        let found = readers.of("T", hour(at), RETENTION).unwrap();
        found.first().map(|reader| reader.is_active)
    }

    fn restarted(readers: &Readers) -> Readers {
        serde_json::from_slice(&serde_json::to_vec(readers).unwrap()).unwrap()
    }

    #[test]
    fn a_group_is_abandoned_once_it_has_been_away_for_the_retention_time() {
        let readers = &mut Readers::default();
        assert_eq!(readers.of("T", hour(0), RETENTION), None);
        assert_eq!(look(readers, 0, Some(5), None), Some(true));
        assert_eq!(look(readers, 72, Some(5), None), Some(true));
        let readers = &mut restarted(readers);
        assert_eq!(look(readers, 73, Some(5), None), Some(false));
        assert_eq!(look(readers, 74, Some(6), None), Some(true));
        assert_eq!(
            look(readers, 200, Some(6), Some(State::Clustering)),
            Some(true)
        );
    }

    #[test]
    fn a_topic_stays_read_when_its_last_reader_is_forgotten() {
        let readers = &mut Readers::default();
        assert_eq!(look(readers, 0, None, Some(State::Clustering)), Some(true));
        assert_eq!(look(readers, 72, None, None), Some(true));
        assert_eq!(look(readers, 73, None, None), None);
        readers.topic_deleted(&Topic::new("T"));
        assert_eq!(readers.of("T", hour(73), RETENTION), None);
    }

    #[test]
    fn a_broadcast_group_awaits_nothing_even_with_offsets() {
        let readers = &mut Readers::default();
        assert_eq!(look(readers, 0, None, Some(State::Broadcasting)), None);
        assert_eq!(look(&mut restarted(readers), 1, Some(7), None), None);
    }

    #[test]
    fn a_group_that_turns_to_broadcasting_keeps_its_backlog_until_it_is_abandoned() {
        let (readers, broadcasting) = (&mut Readers::default(), Some(State::Broadcasting));
        look(readers, 0, Some(5), None);
        assert_eq!(look(readers, 1, Some(5), broadcasting), Some(true));
        assert_eq!(look(readers, 73, Some(5), broadcasting), Some(false));
    }

    #[test]
    fn a_deleted_group_lets_go_until_it_reads_again() {
        let readers = &mut Readers::default();
        look(readers, 0, Some(1), None);
        readers.groups_deleted(&[Group::new("G")].into());
        assert_eq!(look(readers, 1, Some(2), None), None);
        assert_eq!(look(readers, 2, Some(3), None), Some(true));
    }

    #[test]
    fn steady_reading_changes_the_file_only_now_and_then() {
        let readers = &mut Readers::default();
        look(readers, 0, Some(1), None);
        readers.is_unsaved = false;
        look(readers, 0, Some(2), Some(State::Clustering));
        assert!(!readers.is_unsaved);
        look(readers, 1, Some(3), None);
        assert!(readers.is_unsaved);
    }
}
