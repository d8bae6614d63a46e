//! A frame: the entries of one turn of a shard's loop, under a header that chains it to the frame before.
//!
//! - A frame counts whole or not at all.
//! - A header holds nothing local, so every replica derives the same bytes.

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Meta};
use crate::checksum::Salt;
use crate::cursor::{Cursor, put};
use crate::{APPEND_BYTES_MAX, LogPosition};

/// Larger than any entry's size, which is the first field of an entry.
const MAGIC: u32 = 0xC05E_57A6;
const POSITION_AT: usize = 8;
pub(crate) const HEADER_BYTES: usize = 44;
pub(crate) const FRAME_BYTES_MAX: usize = HEADER_BYTES + APPEND_BYTES_MAX;

/// Rises with each new writer of the log: each start of a master, and each election.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Term(pub u64);

/// Counts a shard's frames, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sequence(pub u64);

/// The end of the log, as the next frame must continue it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub end: LogPosition,
    pub term: Term,
    pub sequence: Sequence,
    /// `None` when the frame before is not known: it has expired or is damaged.
    pub checksum: Option<u32>,
}

impl Link {
    pub fn unknown(end: LogPosition) -> Self {
        Self {
            end,
            term: Term(0),
            sequence: Sequence(0),
            checksum: None,
        }
    }

    pub fn is_continued_by(&self, header: &Header) -> bool {
        let chained = |checksum| {
            header.previous == checksum && header.sequence.0 == self.sequence.0.wrapping_add(1)
        };
        header.position == self.end && header.term >= self.term && self.checksum.is_none_or(chained)
    }
}

/// Sums up a frame's entries by their checksums, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Digest(u32);

impl Digest {
    pub fn add(&mut self, entry_checksum: u32) {
        self.0 = (self.0.rotate_left(5) ^ entry_checksum).wrapping_mul(0x9E37_79B1);
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    /// Of the whole frame.
    pub bytes: u32,
    pub position: LogPosition,
    term: Term,
    sequence: Sequence,
    previous: u32,
    digest: Digest,
    checksum: u32,
}

impl Header {
    /// The header of the frame that follows `link`.
    pub fn after(link: Link, salt: Salt, term: Term, bytes: u32, digest: Digest) -> Self {
        let sequence = Sequence(link.sequence.0.wrapping_add(1));
        let previous = link.checksum.unwrap_or(0);
        let mut header = Self {
            bytes,
            position: link.end,
            term,
            sequence,
            previous,
            digest,
            checksum: 0,
        };
        header.checksum = salt.checksum(&header.encode()[..HEADER_BYTES - 4]);
        header
    }

    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let mut out = smallvec::SmallVec::<[u8; 64]>::new();
        put!(
            out,
            MAGIC,
            self.bytes,
            self.position.0,
            self.term.0,
            self.sequence.0
        );
        put!(out, self.previous, self.digest.0, self.checksum);
        *out.first_chunk().expect("the fields fill a header")
    }

    /// The header at the start of `bytes`, if it is intact and was written at `position`.
    pub fn verify(salt: Salt, position: LogPosition, bytes: &[u8]) -> Option<Self> {
        let mut input = Cursor(bytes);
        if input.u32()? != MAGIC {
            return None;
        }
        let header = Self {
            bytes: input.u32()?,
            position: LogPosition(input.u64()?),
            term: Term(input.u64()?),
            sequence: Sequence(input.u64()?),
            previous: input.u32()?,
            digest: Digest(input.u32()?),
            checksum: input.u32()?,
        };
        let sane = header.position == position
            && (HEADER_BYTES..=FRAME_BYTES_MAX).contains(&(header.bytes as usize));
        (sane && salt.checksum(&bytes[..HEADER_BYTES - 4]) == header.checksum).then_some(header)
    }

    /// The places in `bytes` where a header may start.
    pub fn candidates_from_end(bytes: &[u8]) -> impl Iterator<Item = usize> {
        const START: [u8; 4] = MAGIC.to_be_bytes();
        memchr::memmem::rfind_iter(bytes, &START)
    }

    /// Whether `bytes` start with what was the header at `position`, however damaged it is otherwise.
    pub fn is_recognisable(position: LogPosition, bytes: &[u8]) -> bool {
        bytes.len() >= HEADER_BYTES
            && (bytes[..4] == MAGIC.to_be_bytes() || bytes[8..16] == position.0.to_be_bytes())
    }

    pub fn sequence_before(&self) -> Sequence {
        Sequence(self.sequence.0.saturating_sub(1))
    }

    /// The log's end before this frame, given the term of the frame before.
    pub fn link_before(&self, term: Term) -> Link {
        let sequence = self.sequence_before();
        Link {
            end: self.position,
            term,
            sequence,
            checksum: (sequence.0 > 0).then_some(self.previous),
        }
    }

    /// The log's end once this frame is in it.
    pub fn link(&self) -> Link {
        let end = self.position + self.bytes.into();
        Link {
            end,
            term: self.term,
            sequence: self.sequence,
            checksum: Some(self.checksum),
        }
    }
}

/// A frame that is whole and continues the log.
pub(crate) struct Frame<'a> {
    pub header: Header,
    pub entries: Vec<Entry<'a>>,
    pub bytes: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes`, if every byte of it is intact and it follows `link`.
    pub fn verify(salt: Salt, link: Link, bytes: &'a [u8]) -> Option<Self> {
        let header =
            Header::verify(salt, link.end, bytes).filter(|header| link.is_continued_by(header))?;
        let bytes = bytes.get(..header.bytes as usize)?;
        let (mut at, mut digest, mut entries) = (HEADER_BYTES, Digest::default(), Vec::new());
        while at < bytes.len() {
            let entry = Entry::verify(salt, link.end + at as u64, &bytes[at..])?;
            digest.add(entry.checksum);
            at += entry.span.bytes as usize;
            entries.push(entry);
        }
        (digest == header.digest).then_some(Self {
            header,
            entries,
            bytes,
        })
    }

    /// The frames that `bytes` consists of, if they are intact, follow each other and lie in one segment.
    pub fn verify_all(salt: Salt, mut bytes: &'a [u8]) -> Option<Vec<Self>> {
        let mut frames: Vec<Self> = Vec::new();
        while !bytes.is_empty() {
            let link = match frames.last() {
                Some(last) if last.ends_segment() => return None,
                Some(last) => last.header.link(),
                None => Link::unknown(LogPosition(Cursor(bytes.get(POSITION_AT..)?).u64()?)),
            };
            let frame = Self::verify(salt, link, bytes)?;
            bytes = &bytes[frame.bytes.len()..];
            frames.push(frame);
        }
        Some(frames)
    }

    pub fn ends_segment(&self) -> bool {
        self.entries
            .last()
            .is_some_and(|last| last.meta == Meta::SegmentEnd)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ShardId;
    use crate::store::StoreId;

    #[test]
    fn a_frame_left_over_from_another_run_does_not_continue_the_log() {
        let salt = Salt::new(StoreId(1), ShardId(0));
        let empty = |link, term| {
            Header::after(
                link,
                salt,
                Term(term),
                HEADER_BYTES as u32,
                Digest::default(),
            )
        };
        let (old, new) = (
            empty(Link::unknown(LogPosition(0)), 1),
            empty(Link::unknown(LogPosition(0)), 2),
        );
        let leftover = empty(old.link(), 2).encode();
        assert!(Frame::verify(salt, old.link(), &leftover).is_some());
        assert!(Frame::verify(salt, new.link(), &leftover).is_none());
    }
}
