//! Reads a segment past the page cache, and gives only bytes that it has checked.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;

use futures_lite::future::block_on;

use super::FrameId;
use super::source::{Source, failed};
use crate::bulk::blocking::read_only;
use crate::bulk::{Blocks, open_uncached};
use crate::directory::{INDEX, SEGMENT, name_at};
use crate::env::{Access, BLOCK_BYTES};
use crate::error::Result;
use crate::log::entry::Meta;
use crate::log::frame::{FRAME_BYTES_MAX, Frame, HEADER_BYTES, Header, Link};
use crate::log::scan::{Found, Synced, scan};
use crate::{LogPosition, ShardError};

const READ_BYTES: usize = 4 << 20;

pub(super) struct SegmentFile {
    source: Source,
    base: LogPosition,
    file: File,
}

/// Frames that follow each other.
pub(super) struct Run<'a> {
    pub bytes: &'a [u8],
    pub last: Header,
    pub ends_segment: bool,
}

impl SegmentFile {
    pub fn open(source: &Source, base: LogPosition) -> Result<Option<Self>> {
        let name = name_at(base, SEGMENT);
        let opened = open_uncached(File::options().read(true), &source.path.join(&name));
        let source = source.clone();
        Ok(source
            .if_present(&name, opened)?
            .map(|file| Self { source, base, file }))
    }

    fn path(&self) -> PathBuf {
        self.source.path.join(name_at(self.base, SEGMENT))
    }

    pub fn corrupt(&self, at: LogPosition) -> ShardError {
        ShardError::Corrupt {
            path: self.path(),
            at: at - self.base,
        }
    }

    /// Short where the file ends.
    pub fn read<'a>(
        &self,
        blocks: &'a mut Blocks,
        from: LogPosition,
        count: usize,
    ) -> Result<&'a [u8]> {
        let start = from - self.base;
        let read = blocks.read(&self.file, start..start + count as u64);
        read.map_err(failed("read", self.path()))?;
        let bytes = blocks.from(start);
        Ok(&bytes[..count.min(bytes.len())])
    }

    pub fn header_at(&self, position: LogPosition) -> Result<Option<Header>> {
        let mut blocks = Blocks::default();
        let bytes = self.read(&mut blocks, position, HEADER_BYTES)?;
        Ok(Header::verify(self.source.salt, position, bytes))
    }

    /// About one read of frames. `None` if the file has no intact one that continues `link`.
    pub fn frames<'a>(&self, blocks: &'a mut Blocks, link: Link) -> Result<Option<Run<'a>>> {
        let (salt, start) = (self.source.salt, link.end);
        let Some(first) = self.header_at(start)? else {
            return Ok(None);
        };
        let bytes = self.read(blocks, start, READ_BYTES.max(first.bytes as usize))?;
        let (mut link, mut run) = (link, None::<Run<'_>>);
        while !run.as_ref().is_some_and(|it| it.ends_segment)
            && let Some(frame) = Frame::verify(salt, link, &bytes[(link.end - start) as usize..])
        {
            link = frame.header.link();
            run = Some(Run {
                bytes: &bytes[..(link.end - start) as usize],
                last: frame.header,
                ends_segment: frame.ends_segment(),
            });
        }
        Ok(run)
    }

    /// For a segment that has been repaired: where its frames end, and whether the last ends it. Any other damage is an error.
    pub fn check_repaired(&self, synced: Synced) -> Result<(Link, bool)> {
        let Source {
            path,
            salt,
            repairs,
        } = &self.source;
        let mut has_ended = false;
        let check = |found: Found<'_, '_>| {
            match found {
                Found::Damage(range) if !repairs.cover(&range) => {
                    return Err(self.corrupt(range.start));
                }
                Found::Entry(entry) => has_ended = entry.meta == Meta::SegmentEnd,
                _ => {}
            }
            Ok(())
        };
        let file = block_on(read_only(path).open(&name_at(self.base, SEGMENT), Access::Read))?;
        let scanned = block_on(scan(&file, *salt, Link::unknown(self.base), synced, check))?;
        Ok((scanned.link, has_ended))
    }

    /// The next bytes of `range`, unchecked. A repair may have given up the end of the file, which then reads as zeros.
    pub fn raw(&self, blocks: &mut Blocks, range: Range<LogPosition>) -> Result<Vec<u8>> {
        let count = READ_BYTES.min((range.end - range.start) as usize);
        let mut bytes = self.read(blocks, range.start, count)?.to_vec();
        bytes.resize(count, 0);
        Ok(bytes)
    }

    fn header_ending_at(&self, end: LogPosition) -> Result<Option<Header>> {
        let mut blocks = Blocks::default();
        for count in [BLOCK_BYTES, 256 << 10, READ_BYTES, FRAME_BYTES_MAX] {
            let start = self
                .base
                .max(LogPosition(end.0.saturating_sub(count as u64)));
            let bytes = self.read(&mut blocks, start, (end - start) as usize)?;
            let header_at =
                |at: usize| Header::verify(self.source.salt, start + at as u64, &bytes[at..]);
            let mut headers = Header::candidates_from_end(bytes).filter_map(header_at);
            if let Some(last) = headers.next() {
                return Ok(Some(last).filter(|it| it.link().end == end));
            }
        }
        Ok(None)
    }
}

/// A segment that has a successor.
pub struct Sealed {
    pub base: LogPosition,
    pub end: LogPosition,
    /// Either is missing if its header is damaged.
    pub first: Option<FrameId>,
    pub last: Option<FrameId>,
    source: Source,
    file: Option<SegmentFile>,
}

impl Sealed {
    pub(super) fn open(source: &Source, range: Range<LogPosition>) -> Result<Option<Self>> {
        let Some(file) = SegmentFile::open(source, range.start)? else {
            return Ok(None);
        };
        Ok(Some(Self {
            base: range.start,
            end: range.end,
            first: file.header_at(range.start)?.as_ref().map(FrameId::from),
            last: file
                .header_ending_at(range.end)?
                .as_ref()
                .map(FrameId::from),
            source: source.clone(),
            file: Some(file),
        }))
    }

    pub(super) fn closed(self) -> Self {
        Self { file: None, ..self }
    }

    /// Tells this segment from any other at its base: from before a restore, a new leader's cut, or a repair.
    pub fn fingerprint(&self) -> u64 {
        let repairs = self.source.repairs.within(&(self.base..self.end));
        let known = postcard::to_stdvec(&(self.end, self.first, self.last, repairs));
        xxhash_rust::xxh3::xxh3_64(&known.expect("that is plain data"))
    }

    /// `None` if it is not written yet, or no longer there.
    pub fn index(&self) -> Result<Option<File>> {
        self.source.open_file(&name_at(self.base, INDEX))
    }

    /// Gives `write` all its bytes. False, with none given, if retention has deleted it.
    pub fn copy<E: From<ShardError>>(
        &self,
        mut write: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<bool, E> {
        let opened = match self.file {
            Some(_) => None,
            None => SegmentFile::open(&self.source, self.base)?,
        };
        let Some(file) = self.file.as_ref().or(opened.as_ref()) else {
            return Ok(false);
        };
        let (mut blocks, mut link, mut last) = (Blocks::default(), Link::unknown(self.base), None);
        if self
            .source
            .repairs
            .first_touched(self.base)
            .is_some_and(|it| it < self.end)
        {
            file.check_repaired(Synced::Whole(self.end))?;
            while link.end < self.end {
                let bytes = file.raw(&mut blocks, link.end..self.end)?;
                link.end = link.end + bytes.len() as u64;
                write(&bytes)?;
            }
            return Ok(true);
        }
        while link.end < self.end {
            let run = file.frames(&mut blocks, link)?;
            let run = run.ok_or_else(|| file.corrupt(link.end))?;
            (link, last) = (run.last.link(), Some(FrameId::from(&run.last)));
            write(run.bytes)?;
        }
        match (link.end, last) == (self.end, self.last) {
            true => Ok(true),
            false => Err(ShardError::Rewritten(file.path()).into()),
        }
    }
}
