//! The damage that the operator has given up on. A scan passes over these ranges and stops at any other.
//!
//! Segments are never rewritten, so a repair keeps every byte that it gives up. What the lost entries
//! did to queues, timers and transactions is kept here as notes, so that every replay still learns it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Meta, Span, StoredTimer};
use crate::LogPosition;
use crate::checksum::Salt;
use crate::directory::{Directory, REPAIRS};
use crate::error::Result;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Repairs {
    pub ranges: Vec<Range<LogPosition>>,
    /// In order.
    pub notes: Vec<Note>,
}

/// An entry without a record, which is replayed after those that start at or before `at`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Note {
    pub at: LogPosition,
    pub meta: Meta,
}

impl Repairs {
    /// A damaged list counts as empty, so the damage that it listed is reported again.
    pub async fn load(directory: &Directory, salt: Salt) -> Result<Self> {
        let content = directory.read(REPAIRS).await?.unwrap_or_default();
        Ok(Self::parse(salt, &content).unwrap_or_default())
    }

    pub fn parse(salt: Salt, content: &[u8]) -> Option<Self> {
        postcard::from_bytes(salt.unwrap(content)?).ok()
    }

    pub fn encode(&self, salt: Salt) -> Vec<u8> {
        salt.wrap(&postcard::to_stdvec(self).expect("repairs are plain data"))
    }

    pub async fn save(&self, directory: &Directory, salt: Salt) -> Result<()> {
        directory.replace(REPAIRS, &self.encode(salt)).await
    }

    /// Only what was synced counts as damage, so the log was synced this far, whatever became of the checkpoint.
    pub fn synced(&self) -> LogPosition {
        self.ranges
            .iter()
            .map(|range| range.end)
            .max()
            .unwrap_or_default()
    }

    /// A scan that knows less of what was synced reports the same damage in pieces, so ranges add up.
    pub fn cover(&self, damage: &Range<LogPosition>) -> bool {
        let mut at = damage.start;
        while let Some(repaired) = self.ranges.iter().find(|range| range.contains(&at)) {
            if damage.end <= repaired.end {
                return true;
            }
            at = repaired.end;
        }
        false
    }

    /// If `timer` stands in for a later copy that was given up: that copy, as a replica still lists it. Where the
    /// repair could not tell its place, it is taken to lie in the last damage that can have held it.
    pub fn lost_copy(&self, timer: StoredTimer) -> Option<StoredTimer> {
        let is_about_it =
            |note: &&Note| note.meta.sets_aside().is_some_and(|it| it.key == timer.key);
        let noted = self.notes.iter().rfind(is_about_it)?.at;
        let earlier = self.ranges.iter().filter(|range| range.start <= noted);
        let at = earlier
            .map(|range| {
                if range.contains(&noted) {
                    noted
                } else {
                    range.start
                }
            })
            .max()?;
        (timer.at < at).then_some(StoredTimer { at, ..timer })
    }

    /// The first place from `from` on that is given up, or has a note. A frame there cannot be shipped as it is.
    pub fn first_touched(&self, from: LogPosition) -> Option<LogPosition> {
        let ranges = self.ranges.iter().filter(|range| range.end > from);
        let note = self
            .notes
            .get(self.notes.partition_point(|note| note.at < from));
        let starts = ranges.map(|range| range.start.max(from));
        starts.chain(note.map(|note| note.at)).min()
    }

    /// What concerns this part of the log.
    pub fn within(&self, part: &Range<LogPosition>) -> Self {
        let clip = |it: &Range<LogPosition>| it.start.max(part.start)..it.end.min(part.end);
        let notes = self.notes.iter().filter(|note| part.contains(&note.at));
        Self {
            ranges: Vec::from_iter(self.ranges.iter().map(clip).filter(|it| it.start < it.end)),
            notes: notes.cloned().collect(),
        }
    }

    pub fn contain(&self, position: LogPosition) -> bool {
        self.ranges.iter().any(|range| range.contains(&position))
    }

    /// The notes for a replay of the segment at `base`.
    pub fn notes_from(&self, base: LogPosition) -> Notes<'_> {
        let rest = &self.notes[self.notes.partition_point(|note| note.at < base)..];
        Notes { base, rest }
    }
}

impl Note {
    /// It takes no space, at the start of its segment.
    pub fn entry(&self, base: LogPosition) -> Entry<'static> {
        Entry {
            span: Span {
                position: base,
                bytes: 0,
            },
            checksum: 0,
            meta: self.meta.clone(),
            record: None,
        }
    }
}

pub(crate) struct Notes<'a> {
    base: LogPosition,
    rest: &'a [Note],
}

impl Notes<'_> {
    /// Takes those that come before the entry at `position`.
    pub fn before(&mut self, position: LogPosition) -> impl Iterator<Item = Entry<'static>> {
        let Self { base, rest } = *self;
        let due;
        (due, self.rest) = rest.split_at(rest.iter().take_while(|note| note.at < position).count());
        due.iter().map(move |note| note.entry(base))
    }
}
