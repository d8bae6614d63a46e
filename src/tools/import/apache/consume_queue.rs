//! One consume queue's files: 20 bytes for each message, which are its physical offset, its size and a tag.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use corestage_shards::{LogPosition, QueueOffset};

use super::layout::{half_word, list_numbered, word};
use crate::tools::import::Error;

const ROW_BYTES: usize = 20;
const ROWS_PER_READ: u64 = 2048;
/// The size in the rows before a queue's first message, where that is not at the start of a file.
const FILLER_SIZE: u32 = i32::MAX as u32;

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub offset: QueueOffset,
    pub at: LogPosition,
    /// In the schedule topic, the due time.
    pub tag: i64,
}

/// The rows in order. A file's rows end at its first empty one.
pub(super) struct Rows {
    files: std::vec::IntoIter<(u64, PathBuf)>,
    file: Option<(File, PathBuf)>,
    bytes: Vec<u8>,
    taken: usize,
    next: QueueOffset,
}

impl Rows {
    pub fn open(directory: &Path) -> Result<Self, Error> {
        Ok(Self {
            files: list_numbered(directory)?.into_iter(),
            file: None,
            bytes: Vec::new(),
            taken: 0,
            next: QueueOffset(0),
        })
    }

    pub fn next(&mut self) -> Result<Option<Row>, Error> {
        loop {
            let row = &self.bytes[self.taken..];
            if let (Some(at), Some(size), Some(tag)) =
                (word(row, 0), half_word(row, 8), word(row, 12))
            {
                let offset = self.next;
                (self.taken, self.next) = (self.taken + ROW_BYTES, offset + 1);
                match (u64::try_from(at), size) {
                    (Ok(0), FILLER_SIZE) => {}
                    (Ok(at), 1..) => {
                        let at = LogPosition(at);
                        return Ok(Some(Row { offset, at, tag }));
                    }
                    // What follows a hole was not synced either, and the log gives it again.
                    _ => return Ok(None),
                }
            } else if !self.read_on()? {
                return Ok(None);
            }
        }
    }

    fn read_on(&mut self) -> Result<bool, Error> {
        self.bytes.clear();
        self.taken = 0;
        if let Some((file, path)) = &self.file {
            let mut piece = file.take(ROWS_PER_READ * ROW_BYTES as u64);
            if piece
                .read_to_end(&mut self.bytes)
                .map_err(Error::reading(path))?
                > 0
            {
                return Ok(true);
            }
        }
        let Some((start, path)) = self.files.next() else {
            return Ok(false);
        };
        self.next = QueueOffset(start / ROW_BYTES as u64);
        self.file = Some((File::open(&path).map_err(Error::reading(&path))?, path));
        Ok(true)
    }
}

/// What a consume queue says, in constant space.
#[derive(Default)]
pub(super) struct Listing {
    /// Of the messages that are in the log. If there are none, both are the queue's next offset.
    pub offsets: Range<QueueOffset>,
    /// The positions of its first row, of its first that has not expired, and of its last.
    pub oldest: Option<LogPosition>,
    pub first: Option<LogPosition>,
    pub last: Option<LogPosition>,
    /// Of [`mix`] over the rows that have not expired.
    pub sum: u64,
    /// Rows before the log's start.
    pub expired: u64,
    /// Rows past the log's end, which count nowhere else.
    pub ahead: u64,
}

impl Listing {
    pub fn read(directory: &Path, log: Range<LogPosition>) -> Result<Self, Error> {
        let (mut rows, mut listing) = (Rows::open(directory)?, Self::default());
        while let Some(Row { offset, at, .. }) = rows.next()? {
            if listing.first.is_none() && listing.ahead == 0 {
                let start = offset + u64::from(at < log.start);
                listing.offsets = start..start;
            }
            if at >= log.end {
                listing.ahead += 1;
                continue;
            }
            listing.oldest.get_or_insert(at);
            listing.last = Some(at);
            if at < log.start {
                listing.expired += 1;
            } else {
                listing.first.get_or_insert(at);
                listing.offsets.end = offset + 1;
                listing.sum = listing.sum.wrapping_add(mix(at));
            }
        }
        Ok(listing)
    }
}

/// Spreads a position over all bits, so that a sum tells one set of positions from another.
pub(super) fn mix(at: LogPosition) -> u64 {
    let product = u128::from(at.0 ^ 0x2545_F491_4F6C_DD1D) * 0x9E37_79B9_7F4A_7C15;
    (product >> 64) as u64 ^ product as u64
}
