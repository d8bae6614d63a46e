//! Reads the end of a log: the last segment that was listed, and what the staging ring had beyond it.
//!
//! A frame leaves the ring only once it is in its segment. So one that was acknowledged is found by looking in the segment,
//! then in the ring, and then in the segment again.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::FrameId;
use super::segment::SegmentFile;
use super::source::{Source, failed};
use crate::bulk::Blocks;
use crate::directory::{RING, SEGMENT, name_at};
use crate::error::Result;
use crate::log::frame::{Frame, HEADER_BYTES, Header, Link};
use crate::log::scan::Synced;
use crate::{LogPosition, ShardError};

const PIECE_BYTES: usize = 4 << 20;

pub struct Tail {
    source: Source,
    /// Of the segment that is being read. The ring may have its frames before it has a file.
    base: LogPosition,
    file: Option<SegmentFile>,
    ring: Option<(File, u64)>,
    link: Link,
    has_segment_ended: bool,
    /// Where a repaired segment's frames end. What lies before that is copied as it is.
    repaired: Option<(Link, bool)>,
    /// What lies beyond was written after the listing, and following it might never end.
    limit: Option<LogPosition>,
    /// Before the listing. A log that ends earlier has lost a segment.
    synced: LogPosition,
}

/// The next bytes of the segment at `base`.
pub struct Piece {
    pub base: LogPosition,
    pub start: LogPosition,
    pub bytes: Vec<u8>,
    /// The frame that ends it, if that is known.
    pub last: Option<FrameId>,
}

impl Tail {
    pub(super) fn new(
        source: Source,
        base: LogPosition,
        file: Option<SegmentFile>,
        synced: LogPosition,
    ) -> Result<Self> {
        let sized = |file: File| Ok((file.metadata()?.len(), file));
        let ring = source.open_file(RING)?.map(sized).transpose();
        let ring = ring.map_err(failed("read", source.path.join(RING)))?;
        let mut tail = Self {
            ring: ring.filter(|it| it.0 > 0).map(|(size, file)| (file, size)),
            source,
            base,
            file,
            link: Link::unknown(base),
            has_segment_ended: false,
            repaired: None,
            limit: None,
            synced,
        };
        if let (Some(file), Some(_)) = (&tail.file, tail.source.repairs.first_touched(base)) {
            let synced = synced.max(tail.source.repairs.synced());
            tail.repaired = Some(file.check_repaired(Synced::AtLeast(synced))?);
        }
        Ok(tail)
    }

    pub fn base(&self) -> LogPosition {
        self.base
    }

    /// How much there is to read, as far as the checkpoint tells.
    pub fn bytes_left(&self) -> Result<u64> {
        Ok(self.source.synced()? - self.link.end)
    }

    /// The first frame of the segment that is being read.
    pub fn first(&self) -> Result<Option<FrameId>> {
        let header = self.file.as_ref().map(|it| it.header_at(self.base));
        Ok(header.transpose()?.flatten().as_ref().map(FrameId::from))
    }

    /// Goes on behind that frame, if the segment has it. Call it before the first read.
    pub fn skip_past(&mut self, frame: FrameId) -> Result<bool> {
        if self.repaired.is_some() || frame.position < self.base {
            return Ok(false);
        }
        let (start, mut blocks) = (Link::unknown(frame.position), Blocks::default());
        let mut bytes = self.in_ring(frame.position)?;
        if let Some(file) = &self.file
            && let Some(header) = file.header_at(frame.position)?
        {
            bytes = file
                .read(&mut blocks, frame.position, header.bytes as usize)?
                .to_vec();
        }
        let found = Frame::verify(self.source.salt, start, &bytes);
        let Some(found) = found.filter(|it| FrameId::from(&it.header) == frame) else {
            return Ok(false);
        };
        (self.link, self.has_segment_ended) = (found.header.link(), found.ends_segment());
        Ok(true)
    }

    /// `None` at the end of the log.
    pub fn next_piece(&mut self, blocks: &mut Blocks) -> Result<Option<Piece>> {
        if self.has_segment_ended {
            (self.base, self.has_segment_ended) = (self.link.end, false);
            self.file = SegmentFile::open(&self.source, self.base)?;
            let ring_bytes = self.ring.as_ref().map_or(0, |it| it.1);
            self.limit.get_or_insert(self.base + ring_bytes);
        }
        let mut piece = Piece {
            base: self.base,
            start: self.link.end,
            bytes: Vec::new(),
            last: None,
        };
        if let (Some(file), Some((end, has_ended))) = (&self.file, self.repaired) {
            piece.bytes = file.raw(blocks, self.link.end..end.end)?;
            self.link.end = self.link.end + piece.bytes.len() as u64;
            if self.link.end == end.end {
                (self.link, self.has_segment_ended, self.repaired) = (end, has_ended, None);
            }
            return Ok(Some(piece));
        }
        while piece.bytes.len() < PIECE_BYTES
            && !self.has_segment_ended
            && self.limit.is_none_or(|it| self.link.end < it)
        {
            if !self.extend(&mut piece, blocks)? {
                self.limit = Some(self.link.end);
            }
        }
        if piece.last.is_none() && self.link.end < self.synced {
            let path = self.source.path.join(name_at(self.base, SEGMENT));
            return Err(match self.link.end < self.source.synced()? {
                true => ShardError::Corrupt {
                    path,
                    at: self.link.end - self.base,
                },
                false => ShardError::Rewritten(path),
            });
        }
        Ok(piece.last.map(|_| piece))
    }

    fn extend(&mut self, piece: &mut Piece, blocks: &mut Blocks) -> Result<bool> {
        if self.extend_from_file(piece, blocks)? {
            return Ok(true);
        }
        let start = self.link.end;
        while piece.bytes.len() < PIECE_BYTES && !self.has_segment_ended {
            let bytes = self.in_ring(self.link.end)?;
            let Some(frame) = Frame::verify(self.source.salt, self.link, &bytes) else {
                break;
            };
            self.take(piece, frame.bytes, &frame.header, frame.ends_segment());
        }
        if self.link.end > start {
            return Ok(true);
        }
        let synced = self.source.synced()?;
        if self.file.is_none() {
            self.file = SegmentFile::open(&self.source, self.base)?;
        }
        match (self.extend_from_file(piece, blocks)?, &self.file) {
            (false, Some(file)) if self.link.end < synced => Err(file.corrupt(self.link.end)),
            (has_more, _) => Ok(has_more),
        }
    }

    fn extend_from_file(&mut self, piece: &mut Piece, blocks: &mut Blocks) -> Result<bool> {
        let run = self.file.as_ref().map(|it| it.frames(blocks, self.link));
        let Some(run) = run.transpose()?.flatten() else {
            return Ok(false);
        };
        self.take(piece, run.bytes, &run.last, run.ends_segment);
        Ok(true)
    }

    fn take(&mut self, piece: &mut Piece, bytes: &[u8], last: &Header, ends_segment: bool) {
        piece.bytes.extend_from_slice(bytes);
        (piece.last, self.link, self.has_segment_ended) =
            (Some(last.into()), last.link(), ends_segment);
    }

    /// What the ring has for the frame at `position`, unchecked.
    fn in_ring(&self, position: LogPosition) -> Result<Vec<u8>> {
        let Some((ring, size)) = &self.ring else {
            return Ok(Vec::new());
        };
        let read = |count: usize| {
            let (offset, mut bytes) = (position.0 % size, vec![0; count.min(*size as usize)]);
            let before_end = bytes.len().min((size - offset) as usize);
            let (first, wrapped) = bytes.split_at_mut(before_end);
            let read = ring
                .read_exact_at(first, offset)
                .and_then(|()| ring.read_exact_at(wrapped, 0));
            read.map(|()| bytes)
                .map_err(failed("read", self.source.path.join(RING)))
        };
        match Header::verify(self.source.salt, position, &read(HEADER_BYTES)?) {
            Some(header) => read(header.bytes as usize),
            None => Ok(Vec::new()),
        }
    }
}
