//! Reads a segment from its start and tells intact entries from damage.
//!
//! | A frame fails to verify | It is | The scan |
//! |---|---|---|
//! | at or past the end of what was synced | the log's end, or a torn tail | stops |
//! | before that | corruption | reports the bytes that are no entry, and goes on behind them |
//!
//! What was synced is the furthest of what the caller knows and what the [marks](super::mark) behind the bad
//! frame prove. Either finding needs a second read to fail too, since the fault may have been in the reading.

use std::ops::Range;

use super::entry::{Entry, HEAD_BYTES};
use super::frame::{FRAME_BYTES_MAX, Frame, HEADER_BYTES, Header, Link};
use super::mark::{self, MARK_BYTES};
use crate::LogPosition;
use crate::checksum::Salt;
use crate::cursor::Cursor;
use crate::directory::{NamedFile, TRANSFER_BYTES, block_start};
use crate::env::BLOCK_BYTES;
use crate::error::Result;

pub(crate) enum Found<'a, 'b> {
    /// An intact header, before the entries of its frame.
    Frame(Header),
    Entry(&'b Entry<'a>),
    Damage(Range<LogPosition>),
}

/// How much of a segment is known to have been synced.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Synced {
    /// It is sealed and ends here.
    Whole(LogPosition),
    /// It is the last one, and may go on past this.
    AtLeast(LogPosition),
    /// The same, and it was closed here. If its frames end here too, nothing behind them is looked at.
    Closed(LogPosition),
}

impl Synced {
    pub fn end(self) -> LogPosition {
        let (Self::Whole(end) | Self::AtLeast(end) | Self::Closed(end)) = self;
        end
    }
}

/// Where a scan ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scanned {
    /// The end of the frames.
    pub link: Link,
    /// From here on the last segment holds only zeros and marks.
    used_end: LogPosition,
}

impl Scanned {
    /// Frames with nothing behind them.
    pub fn clean(link: Link) -> Self {
        let used_end = link.end;
        Self { link, used_end }
    }

    /// The bytes of the segment that follow the log, once the ring has taken that on to `log_end`.
    pub fn torn_tail(&self, log_end: LogPosition) -> Option<Range<LogPosition>> {
        (log_end < self.used_end).then_some(log_end..self.used_end)
    }
}

/// What follows the first bad frame that is not known to have been synced.
#[derive(Clone, Copy)]
struct Rest {
    proved_synced: LogPosition,
    used_end: LogPosition,
}

/// Scans the segment in `file`, which starts at `start.end`. An error from `visit` ends the scan.
pub(crate) async fn scan(
    file: &NamedFile,
    salt: Salt,
    start: Link,
    synced: Synced,
    mut visit: impl FnMut(Found<'_, '_>) -> Result<()>,
) -> Result<Scanned> {
    let mut window = Window {
        file,
        start: start.end,
        base: start.end,
        bytes: Vec::new(),
        at_end: false,
    };
    let (mut synced_end, end_max) = match synced {
        Synced::Whole(end) => (end, end),
        Synced::AtLeast(end) | Synced::Closed(end) => (end, LogPosition(u64::MAX)),
    };
    let (mut link, mut reread_at, mut used_end) = (start, None, None);
    while link.end < end_max {
        let header = Header::verify(salt, link.end, window.at(link.end, HEADER_BYTES).await?);
        let bytes = window
            .at(link.end, header.map_or(0, |header| header.bytes as usize))
            .await?;
        match Frame::verify(salt, link, bytes).filter(|frame| frame.header.link().end <= end_max) {
            Some(frame) => {
                visit(Found::Frame(frame.header))?;
                frame
                    .entries
                    .iter()
                    .try_for_each(|entry| visit(Found::Entry(entry)))?;
                link = frame.header.link();
            }
            None if reread_at.replace(link.end) != Some(link.end) => window.forget_from(link.end),
            None if link.end >= synced_end => {
                if used_end.is_some() || matches!(synced, Synced::Closed(end) if end == link.end) {
                    break;
                }
                let rest = read_rest(file, salt, start.end, link.end).await?;
                (synced_end, used_end) = (rest.proved_synced, Some(rest.used_end));
            }
            None => {
                header.map_or(Ok(()), |header| visit(Found::Frame(header)))?;
                let end = salvage(
                    &mut window,
                    salt,
                    link.end..synced_end,
                    header.is_some(),
                    &mut visit,
                )
                .await?;
                link = Link {
                    end,
                    checksum: None,
                    ..header.map_or(link, |header| header.link())
                };
            }
        }
    }
    let used_end = used_end.unwrap_or(link.end);
    Ok(Scanned { link, used_end })
}

/// Reads the segment at `base` from `from` to the end of its file.
async fn read_rest(
    file: &NamedFile,
    salt: Salt,
    base: LogPosition,
    from: LogPosition,
) -> Result<Rest> {
    let mut start = base + block_start(from - base);
    let mut rest = Rest {
        proved_synced: from,
        used_end: from,
    };
    loop {
        let piece = file.read_at(start - base, TRANSFER_BYTES).await?;
        for block in piece.chunks(BLOCK_BYTES) {
            // Comparing whole blocks is many times faster, and most of a new segment is zeros.
            if block != [0; BLOCK_BYTES] {
                let mut used = block;
                if let Some(synced) = mark::ending(salt, start, block) {
                    rest.proved_synced = rest.proved_synced.max(synced);
                    used = &block[..block.len() - MARK_BYTES];
                }
                if let Some(last) = used.iter().rposition(|&byte| byte != 0) {
                    rest.used_end = rest.used_end.max(start + last as u64 + 1);
                }
            }
            start = start + block.len() as u64;
        }
        if piece.len() < TRANSFER_BYTES {
            return Ok(rest);
        }
    }
}

/// Picks the intact entries out of the bad frame at the start of `range`, up to the next frame's header.
async fn salvage(
    window: &mut Window<'_>,
    salt: Salt,
    range: Range<LogPosition>,
    has_header: bool,
    visit: &mut impl FnMut(Found<'_, '_>) -> Result<()>,
) -> Result<LogPosition> {
    let header_end = (range.start + HEADER_BYTES as u64).min(range.end);
    let (mut at, mut intact_end) = (
        header_end,
        if has_header { header_end } else { range.start },
    );
    let mut reported = false;
    while at < range.end {
        let head = window.at(at, HEADER_BYTES).await?;
        if head.len() < HEAD_BYTES {
            at = range.end;
            break;
        }
        if Header::verify(salt, at, head).is_some() {
            break;
        }
        let size = Cursor(head).u32().map_or(0, |size| size as usize);
        if (HEAD_BYTES..FRAME_BYTES_MAX).contains(&size)
            && at + size as u64 <= range.end
            && let Some(entry) = Entry::verify(salt, at, window.at(at, size).await?)
        {
            if intact_end < at {
                reported = true;
                visit(Found::Damage(intact_end..at))?;
            }
            visit(Found::Entry(&entry))?;
            at = entry.span.end();
            intact_end = at;
        } else {
            at = at + 1;
        }
    }
    if intact_end < at {
        visit(Found::Damage(intact_end..at))?;
    } else if !reported {
        // Every piece is intact, so the frame does not belong in this chain.
        visit(Found::Damage(range.start..header_end))?;
    }
    // Where only a repair tells that this frame was synced, the range ends inside it.
    while let Some(size) = Cursor(window.at(at, HEAD_BYTES).await?)
        .u32()
        .map(|size| size as usize)
        && size < FRAME_BYTES_MAX
        && let Some(entry) = Entry::verify(salt, at, window.at(at, size).await?)
    {
        visit(Found::Entry(&entry))?;
        at = entry.span.end();
    }
    Ok(at)
}

/// A view that slides forward over a file.
struct Window<'a> {
    file: &'a NamedFile,
    base: LogPosition,
    start: LogPosition,
    bytes: Vec<u8>,
    at_end: bool,
}

impl Window<'_> {
    /// Makes the next look at `position` read the file again.
    fn forget_from(&mut self, position: LogPosition) {
        self.start = self.base + block_start(position - self.base);
        self.bytes.clear();
        self.at_end = false;
    }

    /// At least `count` bytes from `position`, unless the file ends first. `position` never falls.
    async fn at(&mut self, position: LogPosition, count: usize) -> Result<&[u8]> {
        while !self.at_end && self.start + (self.bytes.len() as u64) < position + count as u64 {
            // Moving the rest down is worth it only once it is the smaller part.
            let passed = ((position - self.start) as usize).min(self.bytes.len());
            if passed >= self.bytes.len() / 2 {
                self.bytes.drain(..passed);
                self.start = self.start + passed as u64;
            }
            let piece = self
                .file
                .read_at(
                    self.start - self.base + self.bytes.len() as u64,
                    TRANSFER_BYTES,
                )
                .await?;
            self.bytes.extend_from_slice(&piece);
            self.at_end = piece.len() < TRANSFER_BYTES;
        }
        Ok(self
            .bytes
            .get((position - self.start) as usize..)
            .unwrap_or_default())
    }
}
