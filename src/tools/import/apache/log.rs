//! The commit log's files, and what lies at a position in them.
//!
//! | First 8 bytes | Is |
//! |---|---|
//! | size, `DAA320A7` | a record |
//! | size, `DAA320AB` | a 5.x record, whose topic's length takes two bytes |
//! | size, `CBD43194` | filler to the end of the file |
//! | 1, size | a DLedger entry: index, term, position, 12 bytes, the body's size, and a record or nothing |
//! | -1, size | DLedger's filler |
//!
//! A store that was switched to DLedger has the first kinds in its old files and the last in its new ones.

use std::path::PathBuf;

use corestage_shards::record::{self, Record, sys_flag};
use corestage_shards::{LogPosition, PhysicalOffset};

use super::layout::{self, half_word, word};
use super::reader::Reader;
use crate::tools::import::{Error, Result};

const RECORD: u32 = 0xDAA3_20A7;
const RECORD_V2: u32 = 0xDAA3_20AB;
const FILLER: u32 = 0xCBD4_3194;
const ENTRY: u32 = 1;
const ENTRY_FILLER: u32 = u32::MAX;
/// Of a DLedger entry, and enough to tell any other kind.
pub(super) const HEAD_BYTES: usize = 48;
/// Twice what a Corestage store takes. A damaged size must not decide how much memory is used.
const RECORD_BYTES_MAX: usize = 64 << 20;
/// With IPv4 hosts.
const BODY_SIZE_AT: usize = 84;

#[derive(Clone)]
pub(super) struct LogFile {
    pub path: PathBuf,
    pub base: LogPosition,
    pub end: LogPosition,
}

pub(super) struct CommitLog {
    /// In order and without gaps.
    pub files: Vec<LogFile>,
    pub start: LogPosition,
}

impl CommitLog {
    pub fn open(directories: &[PathBuf]) -> Result<Self> {
        let mut files = Vec::new();
        for directory in directories {
            for (base, path) in layout::list_numbered(directory)? {
                let path = path.canonicalize().map_err(Error::reading(&path))?;
                let bytes = path.metadata().map_err(Error::reading(&path))?.len();
                let (base, end) = (LogPosition(base), LogPosition(base) + bytes);
                files.push(LogFile { path, base, end });
            }
        }
        // A kill can leave the next file empty.
        files.retain(|file| file.end > file.base);
        files.sort_by_key(|file| file.base);
        files.dedup_by(|a, b| a.path == b.path);
        if let Some([before, after]) = files.windows(2).find(|pair| pair[0].end != pair[1].base) {
            return Err(Error::LogMissing(format!(
                "{} ends at offset {}, and the next file is {}",
                before.path.display(),
                before.end,
                after.path.display()
            )));
        }
        let start = files.first().map(|file| file.base).unwrap_or_default();
        let mut log = Self { files, start };
        // A DLedger member that joined late starts within its first file.
        if let Step::Filler { next } = Reader::new(&log).step(start)? {
            log.start = next;
        }
        Ok(log)
    }

    pub fn files_end(&self) -> LogPosition {
        self.files.last().map(|file| file.end).unwrap_or_default()
    }

    pub fn file_at(&self, at: LogPosition) -> Option<&LogFile> {
        let index = self.files.partition_point(|file| file.end <= at);
        self.files.get(index).filter(|file| file.base <= at)
    }

    pub fn damaged(&self, at: LogPosition, evidence: &'static str) -> Error {
        match self.file_at(at) {
            Some(file) => Error::Damaged {
                path: file.path.clone(),
                at: at - file.base,
                evidence,
            },
            None => Error::LogMissing(format!("no file holds offset {at}, and {evidence}")),
        }
    }
}

pub(super) enum Step<'a> {
    Record(Found<'a>),
    Filler {
        next: LogPosition,
    },
    /// The log's end, or damage. `next` is where the size that is there says to go on.
    Nothing {
        is_blank: bool,
        next: Option<LogPosition>,
    },
}

pub(super) struct Found<'a> {
    /// Its body matches its CRC. Its topic may be too long to [fit](Record::fits).
    pub record: Record<'a>,
    pub at: LogPosition,
    pub next: LogPosition,
    /// Of its DLedger entry.
    pub index: Option<i64>,
}

pub(super) enum Head {
    /// `size` covers the `skipped` bytes before the record too.
    Record {
        size: usize,
        skipped: usize,
        index: Option<i64>,
    },
    Filler(u64),
    Unknown,
}

impl Head {
    /// `room` is what the file has from `at` on.
    pub fn parse(bytes: &[u8], at: LogPosition, room: u64) -> Self {
        let (Some(first), Some(second)) = (half_word(bytes, 0), half_word(bytes, 4)) else {
            return Self::Unknown;
        };
        let record = |size: u32, skipped, index| match size as usize {
            size if size < skipped + record::FIXED_BYTES => Self::Unknown,
            size if size > RECORD_BYTES_MAX || size as u64 > room => Self::Unknown,
            size => Self::Record {
                size,
                skipped,
                index,
            },
        };
        match (first, second) {
            (size, RECORD | RECORD_V2) => record(size, 0, None),
            (size, FILLER) if u64::from(size) == room => Self::Filler(room),
            (ENTRY_FILLER, size) if (8..=room).contains(&size.into()) => Self::Filler(size.into()),
            (ENTRY, size) if word(bytes, 24) == Some(at.0 as i64) => match half_word(bytes, 44) {
                Some(0) if size as usize == HEAD_BYTES => Self::Filler(size.into()),
                _ => record(size, HEAD_BYTES, word(bytes, 8)),
            },
            _ => Self::Unknown,
        }
    }
}

/// The record that fills `bytes`, if it is intact and was written at `at`.
pub(super) fn parse_record<'a>(
    bytes: &'a [u8],
    at: LogPosition,
    scratch: &'a mut Vec<u8>,
) -> Option<Record<'a>> {
    let record = match half_word(bytes, 4)? {
        RECORD_V2 => parse_v2(bytes, scratch)?,
        _ => Record::parse(bytes)?,
    };
    let is_intact = half_word(bytes, 0)? as usize == bytes.len()
        && record.physical_offset == PhysicalOffset(at.0 as i64)
        && record.queue_offset.0 < i64::MAX as u64
        && !record.topic.is_empty()
        && record.body_crc == record::body_crc(record.body);
    is_intact.then_some(record)
}

/// Parses a copy in the first layout that has no topic.
fn parse_v2<'a>(bytes: &'a [u8], scratch: &'a mut Vec<u8>) -> Option<Record<'a>> {
    let wide = half_word(bytes, 36)? as i32 & (sys_flag::BORN_HOST_V6 | sys_flag::STORE_HOST_V6);
    let body_size_at = BODY_SIZE_AT + 12 * wide.count_ones() as usize;
    let body_end = body_size_at + 4 + half_word(bytes, body_size_at)? as usize;
    let (topic_size, rest) = bytes.get(body_end..)?.split_first_chunk()?;
    let (topic, rest) = rest.split_at_checked(u16::from_be_bytes(*topic_size).into())?;
    scratch.clear();
    scratch.extend(((body_end + 1 + rest.len()) as u32).to_be_bytes());
    scratch.extend(RECORD.to_be_bytes());
    scratch.extend_from_slice(&bytes[8..body_end]);
    scratch.push(0);
    scratch.extend_from_slice(rest);
    Some(Record {
        topic: str::from_utf8(topic).ok()?,
        ..Record::parse(scratch)?
    })
}
