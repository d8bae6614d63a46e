//! The changes that the JSON files do not hold yet.
//!
//! After a first line that names the format, each line is one group commit: the CRC-32 of the rest
//! of the line in 8 hex digits, a space, and a JSON array of [`Record`]s.
//!
//! - A line is synced before the next is written, so only the last can be torn, and a torn one was
//!   never acknowledged. A bad line with a good one after it is damage, and is never cut.
//! - The file comes into being, and is shortened, by a rename. A bad first line is damage too.
//!
//! All of this blocks.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use corestage_shards::Topic;
use serde::{Deserialize, Serialize};

use super::Change;
use crate::model::DataVersion;

const HEADER: &[u8] = b"corestage metadata journal 1\n";
const CRC_DIGITS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(clippy::large_enum_variant, reason = "nearly every record is a change")]
pub(super) enum Record {
    Changed {
        change: Change,
        /// Of the change's table, afterwards.
        version: DataVersion,
    },
    /// A deleted topic may still have queues in the shards.
    Purging(Topic),
    /// It no longer has, and may be made again.
    Purged(Topic),
}

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("cannot use {}: {source}; check the disk's free space and the directory's permissions", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error(
        "{} is damaged at byte {at}; restore it from a backup, or remove it to start without the latest changes to topics and groups",
        path.display()
    )]
    Damaged { path: PathBuf, at: usize },
}

impl JournalError {
    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { source, .. } if matches!(source.kind(), StorageFull | QuotaExceeded))
    }
}

/// A place between two lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mark(u64);

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    end: Mark,
    /// A failure left bytes past `end`, or a rename that may not be on disk.
    needs_mending: bool,
}

impl Journal {
    pub fn create(path: PathBuf) -> Result<Self, JournalError> {
        let file = replace(&path, HEADER).and_then(|file| sync_directory(&path).map(|()| file));
        Ok(Self {
            file: file.map_err(io_error(&path))?,
            path,
            end: Mark(HEADER.len() as u64),
            needs_mending: false,
        })
    }

    pub fn open(path: PathBuf) -> Result<(Self, Vec<Record>), JournalError> {
        let content = fs::read(&path).map_err(io_error(&path))?;
        let (records, end) = match parse(&content) {
            Ok(parsed) => parsed,
            Err(at) => return Err(JournalError::Damaged { path, at }),
        };
        if end < content.len() {
            tracing::warn!(
                "{} ends in an unfinished write; cutting its last {} bytes",
                path.display(),
                content.len() - end
            );
        }
        let file = File::options().read(true).write(true).open(&path);
        let mut journal = Self {
            file: file.map_err(io_error(&path))?,
            path,
            end: Mark(end as u64),
            needs_mending: true,
        };
        // After kill -9 the last line may be whole and yet unsynced.
        journal.mend().map_err(io_error(&journal.path))?;
        Ok((journal, records))
    }

    /// The records as they are now. It changes nothing, so a broker may be writing.
    pub fn read(path: PathBuf) -> Result<Vec<Record>, JournalError> {
        let content = fs::read(&path).map_err(io_error(&path))?;
        let (records, _) = parse(&content).map_err(|at| JournalError::Damaged { path, at })?;
        Ok(records)
    }

    pub fn end(&self) -> Mark {
        self.end
    }

    /// On return the records are on disk, all or none.
    pub fn append(&mut self, records: &[Record]) -> Result<(), JournalError> {
        let line = encode(records);
        let written = self.mend().and_then(|()| {
            self.file.write_all_at(&line, self.end.0)?;
            self.file.sync_data()
        });
        match written {
            Ok(()) => self.end.0 += line.len() as u64,
            Err(_) => {
                self.needs_mending = true;
                // If this fails too, the next append tries again before it writes.
                let _ = self.mend();
            }
        }
        written.map_err(io_error(&self.path))
    }

    /// Replaces all that lies before `mark` with `kept`. Earlier marks lose their meaning.
    pub fn forget_before(&mut self, mark: Mark, kept: &[Record]) -> Result<(), JournalError> {
        let mut content = HEADER.to_vec();
        if !kept.is_empty() {
            content.extend(encode(kept));
        }
        let start = content.len();
        content.resize(start + (self.end.0 - mark.0) as usize, 0);
        let read = self.file.read_exact_at(&mut content[start..], mark.0);
        let replaced = read.and_then(|()| replace(&self.path, &content));
        self.file = replaced.map_err(io_error(&self.path))?;
        self.end = Mark(content.len() as u64);
        self.needs_mending = true;
        self.mend().map_err(io_error(&self.path))
    }

    fn mend(&mut self) -> io::Result<()> {
        if self.needs_mending {
            self.file.set_len(self.end.0)?;
            self.file.sync_all()?;
            sync_directory(&self.path)?;
            self.needs_mending = false;
        }
        Ok(())
    }
}

fn encode(records: &[Record]) -> Vec<u8> {
    let json = serde_json::to_string(records).expect("records have only string keys");
    format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes())).into_bytes()
}

/// The JSON of the line at the start of `bytes`, if the line is whole, and the line's length.
fn whole_line(bytes: &[u8]) -> Option<(&[u8], usize)> {
    let (crc, rest) = bytes.split_at_checked(CRC_DIGITS)?;
    let rest = rest.strip_prefix(b" ")?;
    let crc = u32::from_str_radix(str::from_utf8(crc).ok()?, 16).ok()?;
    let json = &rest[..memchr::memchr(b'\n', rest)?];
    (crc32fast::hash(json) == crc).then_some((json, CRC_DIGITS + json.len() + 2))
}

/// The records and where they end, or where the damage starts.
fn parse(content: &[u8]) -> Result<(Vec<Record>, usize), usize> {
    if !content.starts_with(HEADER) {
        return Err(0);
    }
    let (mut records, mut at) = (Vec::new(), HEADER.len());
    while let Some((json, line_bytes)) = whole_line(&content[at..]) {
        records.extend(serde_json::from_slice::<Vec<Record>>(json).map_err(|_| at)?);
        at += line_bytes;
    }
    // The damage may have taken a line's end with it, so a later line can start anywhere.
    match (at..content.len()).any(|start| whole_line(&content[start..]).is_some()) {
        true => Err(at),
        false => Ok((records, at)),
    }
}

fn replace(path: &Path, content: &[u8]) -> io::Result<File> {
    let temporary = path.with_extension("journal.tmp");
    let write_and_rename = || {
        let mut options = File::options();
        let options = options.read(true).write(true).create(true).truncate(true);
        let mut file = options.open(&temporary)?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&temporary, path).map(|()| file)
    };
    write_and_rename().inspect_err(|_| drop(fs::remove_file(&temporary)))
}

fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}

fn io_error(path: &Path) -> impl FnOnce(io::Error) -> JournalError {
    |source| JournalError::Io {
        path: path.to_owned(),
        source,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn line(name: &str) -> Vec<Record> {
        vec![Record::Purged(Topic::new(name))]
    }

    fn three_lines() -> (Vec<u8>, usize) {
        let first_two = [HEADER, &encode(&line("A")), &encode(&line("B"))].concat();
        let last_start = first_two.len();
        ([first_two, encode(&line("C"))].concat(), last_start)
    }

    #[test]
    fn a_last_line_that_is_cut_or_zeroed_anywhere_is_a_torn_tail() {
        let (content, last_start) = three_lines();
        let expected = Ok(([line("A"), line("B")].concat(), last_start));
        for at in last_start..content.len() {
            assert_eq!(parse(&content[..at]), expected);
            let mut holed = content.clone();
            holed[last_start..=at].fill(0);
            assert_eq!(parse(&holed), expected);
        }
    }

    #[test]
    fn any_bad_byte_before_the_last_line_is_damage() {
        let (content, last_start) = three_lines();
        for at in 0..last_start {
            let mut damaged = content.clone();
            damaged[at] ^= 1;
            assert!(parse(&damaged).is_err_and(|start| start <= at), "{at}");
        }
        assert_eq!(parse(b""), Err(0));
    }

    #[test]
    fn appends_continue_after_a_cut_and_after_forgetting() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("metadata.journal");
        let (content, _) = three_lines();
        fs::write(&path, &content[..content.len() - 1]).unwrap();

        let (mut journal, _) = Journal::open(path.clone()).unwrap();
        let mark = journal.end();
        journal.append(&line("D")).unwrap();
        journal.forget_before(mark, &line("Kept")).unwrap();
        journal.append(&line("E")).unwrap();

        let (_, records) = Journal::open(path).unwrap();
        assert_eq!(records, [line("Kept"), line("D"), line("E")].concat());
    }

    proptest! {
        #[test]
        fn noise_after_the_end_changes_no_record(noise: Vec<u8>) {
            let (content, _) = three_lines();
            prop_assert_eq!(parse(&[content.clone(), noise].concat()), parse(&content));
        }
    }
}
