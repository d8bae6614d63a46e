//! A group's place in one queue while its members select different messages.
//!
//! - Each selection has a cursor. Every message before it that the selection wants has gone to a
//!   member that takes it.
//! - The stored offset is the lowest of the cursors and the last commit.
//! - A member starts at the stored offset, so its commit vouches for every message up to there that
//!   its own selection takes. It moves that cursor, and a [`Search`] moves the others as far as it can.
//! - A member that was sent back may go on committing the offset that it had reached, and its pulls do not
//!   say what it has consumed. Its commits count again once it has asked for the stored offset, as a push
//!   consumer then does, or has committed past the offset that it had reached.
//! - Nothing but the stored offset has to be saved: searches find the cursors again.

use std::ops::Range;

use super::selections::{Consumer, HeldOffset, MemberId, Selection, SelectionId};
use crate::QueueOffset;
use crate::filter::Filter;

/// Those that read a queue at about the same time: its owner, and a few that have yet to give it up.
const READERS_MAX: usize = 8;

pub(crate) struct Cursors {
    cursors: Vec<Cursor>,
    committed: Option<QueueOffset>,
    /// The highest commit. A member that gives the queue up may yet repeat it.
    furthest: Option<QueueOffset>,
    /// The last commit came from a connection whose selection is not known.
    is_anonymous: bool,
    reading: Option<Reading>,
    /// The latest first.
    readers: Vec<Reader>,
    /// The selection of the last pull. What it passed over may not have been committed yet.
    pulled_with: Option<SelectionId>,
    /// Where the first cursors start if nothing was ever committed.
    origin: QueueOffset,
}

struct Cursor {
    selection: Selection,
    next: QueueOffset,
    /// The member that passed over the message at `next`, which this selection wants.
    passed_by: Option<MemberId>,
}

/// A member has dealt with what its selection takes before `end`.
#[derive(Clone)]
struct Reading {
    member: MemberId,
    selection: Selection,
    end: QueueOffset,
}

struct Reader {
    member: MemberId,
    selection: SelectionId,
    /// Its commits up to this offset may date from before it was sent back.
    sent_back_from: Option<QueueOffset>,
}

/// Asks for the first message in `range` that `wanted` admits and `taken` does not.
pub(crate) struct Search {
    pub range: Range<QueueOffset>,
    pub wanted: Filter,
    pub taken: Filter,
    cursor: SelectionId,
    reader: (MemberId, SelectionId),
}

pub(crate) enum Found {
    PassedOver(QueueOffset),
    NothingBefore(QueueOffset),
}

impl Cursors {
    pub fn new(stored: Option<QueueOffset>, first_seen: QueueOffset) -> Self {
        Self {
            cursors: Vec::new(),
            committed: stored,
            furthest: stored,
            is_anonymous: false,
            reading: None,
            readers: Vec::new(),
            pulled_with: None,
            origin: first_seen,
        }
    }

    pub fn stored(&self) -> Option<QueueOffset> {
        self.committed.map(|_| self.lowest())
    }

    fn lowest(&self) -> QueueOffset {
        let cursors = self.cursors.iter().map(|cursor| cursor.next);
        cursors.chain(self.committed).min().unwrap_or(self.origin)
    }

    /// Whether a plain offset says as much.
    pub fn is_spent(&self) -> bool {
        let is_rereading = self.readers.iter().any(|it| it.sent_back_from.is_some());
        let has_caught_up = self.stored() == self.furthest
            && !is_rereading
            && self
                .pulled_with
                .is_none_or(|it| self.position(it).is_some());
        self.cursors.is_empty() || (self.cursors.len() == 1 && has_caught_up)
    }

    pub fn held(&self) -> Option<HeldOffset> {
        let committed = self.committed?;
        let passed = self.cursors.iter().filter(|it| it.passed_by.is_some());
        let first = passed.min_by_key(|cursor| cursor.next)?;
        (first.next < committed).then(|| HeldOffset {
            committed,
            wanted_by: first.selection.description.clone(),
        })
    }

    /// Lets go for every selection but these. A new one starts at the stored offset.
    pub fn select(&mut self, online: &[Selection]) {
        let next = self.lowest();
        self.cursors
            .retain(|cursor| online.iter().any(|it| it.id == cursor.selection.id));
        for selection in online {
            if self.position(selection.id).is_none() {
                self.cursors.push(Cursor {
                    selection: selection.clone(),
                    next,
                    passed_by: None,
                });
            }
        }
    }

    pub fn commit(&mut self, consumer: &Consumer, offset: QueueOffset) {
        let member = self.meet(consumer);
        (self.committed, self.is_anonymous) = (Some(offset), member.is_none());
        self.furthest = self.furthest.max(self.committed);
        if let Some((member, own)) = member.filter(|&(it, own)| !self.has_changed(it, own)) {
            self.vouch(member, own, offset);
        }
    }

    /// Notes a pull from `offset`. A member that has changed its selection is the queue's next owner
    /// itself: it is sent back, once, to the offset that this gives.
    pub fn pull(&mut self, consumer: &Consumer, offset: QueueOffset) -> Option<QueueOffset> {
        let (member, own) = self.meet(consumer)?;
        let has_changed = self.has_changed(member, own);
        self.pulled_with = Some(self.cursors[own].selection.id);
        let missed = Some(self.lowest()).filter(|&it| has_changed && it < offset);
        let reader = self.note_reader(member, own);
        reader.sent_back_from = reader.sent_back_from.max(missed.map(|_| offset));
        let offset = missed.unwrap_or(offset);
        for cursor in &mut self.cursors {
            if cursor.passed_by == Some(member) && offset <= cursor.next {
                (cursor.passed_by, self.reading) = (None, None);
            }
        }
        // Under `vipChannelEnabled` a member commits on a second connection.
        if let Some(committed) = self.committed.filter(|_| self.is_anonymous) {
            self.vouch(member, own, committed.min(offset));
        }
        missed
    }

    /// The member has asked for the stored offset, which replaces the one in its memory.
    pub fn restart(&mut self, member: MemberId) {
        if let Some(reader) = self.readers.iter_mut().find(|it| it.member == member) {
            reader.sent_back_from = None;
        }
    }

    /// An operator's move, which nothing holds back.
    pub fn reset(&mut self, offset: QueueOffset) {
        (self.committed, self.is_anonymous, self.reading) = (Some(offset), false, None);
        self.furthest = Some(offset);
        self.readers
            .iter_mut()
            .for_each(|it| it.sent_back_from = None);
        for cursor in &mut self.cursors {
            (cursor.next, cursor.passed_by) = (offset, None);
        }
    }

    /// `min` is the queue's first retained offset: a message that is gone holds nothing.
    pub fn next_search(&self, min: QueueOffset) -> Option<Search> {
        let reading = self.reading.as_ref()?;
        let can_move = |cursor: &&Cursor| {
            cursor.selection.id != reading.selection.id
                && cursor.next < reading.end
                && (cursor.passed_by != Some(reading.member) || cursor.next < min)
        };
        let cursors = self.cursors.iter().filter(can_move);
        let cursor = cursors.min_by_key(|cursor| cursor.next)?;
        Some(Search {
            range: cursor.next..reading.end,
            wanted: cursor.selection.filter.clone(),
            taken: reading.selection.filter.clone(),
            cursor: cursor.selection.id,
            reader: (reading.member, reading.selection.id),
        })
    }

    /// A result is dropped if what it rests on has changed during the search.
    pub fn searched(&mut self, search: &Search, found: Found) {
        let is_current = self.reading.as_ref().is_some_and(|it| {
            (it.member, it.selection.id) == search.reader && it.end >= search.range.end
        });
        let cursor = self.position(search.cursor).map(|it| &mut self.cursors[it]);
        if let Some(cursor) = cursor.filter(|it| is_current && it.next == search.range.start) {
            (cursor.next, cursor.passed_by) = match found {
                Found::PassedOver(offset) => (offset, Some(search.reader.0)),
                Found::NothingBefore(offset) => (offset, None),
            };
        }
    }

    /// Takes up what the consumer knows of its group, and gives its member and the index of its cursor.
    fn meet(&mut self, consumer: &Consumer) -> Option<(MemberId, usize)> {
        match (&consumer.disagreement, consumer.member) {
            (Some(online), _) => self.select(online),
            (None, Some((_, own))) => self.cursors.retain(|it| it.selection.id == own),
            (None, None) => {}
        }
        let (member, own) = consumer.member?;
        Some((member, self.position(own)?))
    }

    /// Whether what the member has read so far went through another filter than its present one.
    fn has_changed(&self, member: MemberId, own: usize) -> bool {
        let now = self.cursors[own].selection.id;
        self.readers
            .iter()
            .any(|it| it.member == member && it.selection != now)
    }

    fn note_reader(&mut self, member: MemberId, own: usize) -> &mut Reader {
        let known = self.readers.iter().position(|it| it.member == member);
        let reader = Reader {
            member,
            selection: self.cursors[own].selection.id,
            sent_back_from: known.and_then(|it| self.readers.remove(it).sent_back_from),
        };
        self.readers.truncate(READERS_MAX - 1);
        self.readers.insert(0, reader);
        &mut self.readers[0]
    }

    fn vouch(&mut self, member: MemberId, own: usize, committed: QueueOffset) {
        let reader = self.note_reader(member, own);
        reader.sent_back_from.take_if(|it| *it < committed);
        let end = match reader.sent_back_from {
            Some(_) => committed.min(self.cursors[own].next),
            None => committed,
        };
        let cursor = &mut self.cursors[own];
        (cursor.next, cursor.passed_by) = (end, None);
        self.reading = Some(Reading {
            member,
            selection: cursor.selection.clone(),
            end,
        });
        let lowest = self.lowest();
        for reader in &mut self.readers {
            reader.sent_back_from.take_if(|it| *it <= lowest);
        }
    }

    fn position(&self, id: SelectionId) -> Option<usize> {
        self.cursors.iter().position(|it| it.selection.id == id)
    }
}
