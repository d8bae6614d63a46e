//! One consume queue's files: 20 bytes for each message, which are its physical offset, its size and a tag.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Buf;
use corestage_shards::{LogPosition, QueueOffset};

use super::layout::list_numbered;
use crate::tools::import::{Error, Result};

const ROW_BYTES: usize = 20;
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
    file: Option<(BufReader<File>, PathBuf)>,
    next: QueueOffset,
}

impl Rows {
    pub fn open(directory: &Path) -> Result<Self> {
        Ok(Self {
            files: list_numbered(directory)?.into_iter(),
            file: None,
            next: QueueOffset(0),
        })
    }

    pub fn next(&mut self) -> Result<Option<Row>> {
        while let Some(bytes) = self.read()? {
            let (mut row, offset) = (&bytes[..], self.next);
            self.next = offset + 1;
            match (row.get_i64(), row.get_u32(), row.get_i64()) {
                (0, FILLER_SIZE, _) => {}
                (at @ 0.., 1.., tag) => {
                    let at = LogPosition(at as u64);
                    return Ok(Some(Row { offset, at, tag }));
                }
                // What follows a hole was not synced either, and the log gives it again.
                _ => break,
            }
        }
        Ok(None)
    }

    fn read(&mut self) -> Result<Option<[u8; ROW_BYTES]>> {
        let mut row = [0; ROW_BYTES];
        loop {
            if let Some((file, path)) = &mut self.file {
                match file.read_exact(&mut row) {
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                    read => return read.map(|()| Some(row)).map_err(Error::reading(path)),
                }
            }
            let Some((start, path)) = self.files.next() else {
                return Ok(None);
            };
            self.next = QueueOffset(start / ROW_BYTES as u64);
            let file = File::open(&path).map_err(Error::reading(&path))?;
            self.file = Some((BufReader::new(file), path));
        }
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
    pub fn read(directory: &Path, log: Range<LogPosition>) -> Result<Self> {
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
