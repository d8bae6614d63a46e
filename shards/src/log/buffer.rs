//! Turns entries into frames and stages them in the ring. There is no I/O here.
//!
//! - `staged <= framed <= accepted`; the first two are ends of frames.
//! - Every byte below `staged` is in the ring or written. Ring space is used again only once it is written,
//!   so a frame larger than the ring counts as staged only when it is written.

use std::collections::VecDeque;

use super::entry::{Entry, Meta};
use super::exposure::Witness;
use super::frame::{Digest, Frame, HEADER_BYTES, Header, Link, Sequence, Term};
use super::ring::Ring;
use super::tail::Tail;
use crate::LogPosition;
use crate::checksum::Salt;
use crate::record::Record;

/// How many frames can be found by their sequence without reading the log.
const RECENT_MAX: usize = 16_384;

pub(super) struct Buffer {
    salt: Salt,
    pub tail: Tail,
    /// Of the frames that are made here.
    pub term: Term,
    /// The last closed frame, and those just before it.
    link: Link,
    recent: VecDeque<Link>,
    /// Of the open frame, which starts at `link.end`.
    open: Option<Digest>,
    staging: Option<Staging>,
}

struct Staging {
    ring: Ring,
    /// On a master.
    witness: Option<Witness>,
    staged: LogPosition,
    unstaged_frame_ends: VecDeque<LogPosition>,
}

impl Buffer {
    pub fn new(salt: Salt, tail: Tail, link: Link) -> Self {
        assert_eq!(tail.end(), link.end);
        Self {
            salt,
            tail,
            term: link.term,
            link,
            recent: VecDeque::new(),
            open: None,
            staging: None,
        }
    }

    /// Starts to use `ring`. Everything so far must be written.
    pub fn stage_in(&mut self, ring: Ring, witness: Option<Witness>) {
        self.staging = Some(Staging {
            ring,
            witness,
            staged: self.link.end,
            unstaged_frame_ends: VecDeque::new(),
        });
    }

    pub fn link(&self) -> Link {
        self.link
    }

    pub fn recent_link(&self, sequence: Sequence) -> Option<Link> {
        match self.link.sequence.0.checked_sub(sequence.0)? as usize {
            0 => Some(self.link),
            back => self
                .recent
                .get(self.recent.len().checked_sub(back)?)
                .copied(),
        }
    }

    /// The last end of a recent frame that is not past `position`.
    pub fn frame_end_within(&self, position: LogPosition) -> Option<LogPosition> {
        if self.link.end <= position {
            return Some(self.link.end);
        }
        let within = self.recent.partition_point(|link| link.end <= position);
        Some(self.recent[within.checked_sub(1)?].end)
    }

    pub fn has_open_frame(&self) -> bool {
        self.open.is_some()
    }

    /// `None` without a ring.
    pub fn staged(&self) -> Option<LogPosition> {
        self.staging.as_ref().map(|staging| staging.staged)
    }

    /// Makes sure that a frame is open and that `bytes` more fit in it.
    pub fn reserve(&mut self, bytes: usize, written: LogPosition) {
        if self.open.is_some() && self.tail.room() >= bytes {
            return;
        }
        self.close_frame();
        if self.tail.room() < HEADER_BYTES + bytes {
            self.tail.start_chunk(HEADER_BYTES + bytes, written);
        }
        self.tail.buffer().extend_from_slice(&[0; HEADER_BYTES]);
        self.open = Some(Digest::default());
    }

    /// Adds an entry in the space that was [reserved](Self::reserve).
    pub fn append<'a>(&mut self, meta: Meta, record: Option<Record<'a>>) -> Entry<'a> {
        let (position, room) = (self.tail.end(), self.tail.room());
        let entry = Entry::encode(self.tail.buffer(), self.salt, position, meta, record);
        assert!(
            entry.span.bytes as usize <= room,
            "an entry of {} bytes in {room} reserved",
            entry.span.bytes
        );
        self.open
            .as_mut()
            .expect("reserving opens a frame")
            .add(entry.checksum);
        self.tail.expect(entry.span.bytes as usize);
        entry
    }

    /// Adds a frame that was made elsewhere. None may be open.
    pub fn append_frame(&mut self, frame: &Frame<'_>, written: LogPosition) {
        assert!(
            self.open.is_none() && self.link.is_continued_by(&frame.header),
            "{:?} after {:?}",
            frame.header,
            self.link
        );
        if self.tail.room() < frame.bytes.len() {
            self.tail.start_chunk(frame.bytes.len(), written);
        }
        self.tail.buffer().extend_from_slice(frame.bytes);
        self.advance(frame.header.link());
    }

    pub fn close_frame(&mut self) {
        let Some(digest) = self.open.take() else {
            return;
        };
        let bytes = (self.tail.end() - self.link.end) as usize;
        let header = Header::after(self.link, self.salt, self.term, bytes as u32, digest);
        let buffer = self.tail.buffer();
        let start = buffer.len() - bytes;
        buffer[start..start + HEADER_BYTES].copy_from_slice(&header.encode());
        self.advance(header.link());
    }

    fn advance(&mut self, link: Link) {
        if self.recent.len() == RECENT_MAX {
            self.recent.pop_front();
        }
        self.recent
            .push_back(std::mem::replace(&mut self.link, link));
        if let Some(staging) = &mut self.staging {
            staging.unstaged_frame_ends.push_back(self.link.end);
        }
    }

    /// Copies closed frames into the ring for as long as they overwrite nothing unwritten.
    pub fn stage(&mut self, written: LogPosition) {
        let Some(Staging {
            ring,
            witness,
            staged,
            unstaged_frame_ends,
        }) = &mut self.staging
        else {
            return;
        };
        let before = std::mem::replace(staged, written.max(*staged));
        while let Some(end) = unstaged_frame_ends
            .front()
            .copied()
            .filter(|&end| end - written <= ring.size() as u64)
        {
            unstaged_frame_ends.pop_front();
            if end > *staged {
                for slice in self.tail.slices(*staged..end) {
                    ring.write(*staged, slice);
                    *staged = *staged + slice.len() as u64;
                }
            }
        }
        if let Some(witness) = witness.as_mut().filter(|_| *staged > before) {
            witness.note(*staged);
        }
    }
}
