//! Reads the commit log past the page cache: at any position, or in order with a thread that reads ahead.

use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread;

use corestage_shards::LogPosition;
use corestage_shards::bulk::{Blocks, open_uncached};
use corestage_shards::record::Record;

use super::log::{CommitLog, Found, HEAD_BYTES, Head, LogFile, Step, parse_record};
use crate::tools::import::{Error, Result};

const PIECE_BYTES: u64 = 4 << 20;
const PIECES_AHEAD: usize = 4;
/// A piece reaches this far into the next, so that only a large record at its end needs a read of its own.
const OVERLAP_BYTES: u64 = 64 << 10;
/// A read of its own takes this much, for the records that follow.
const NEARBY_BYTES: u64 = 64 << 10;

pub(super) struct Reader<'a> {
    log: &'a CommitLog,
    ahead: Option<Ahead>,
    /// The file of `nearby`, by its base.
    file: Option<(LogPosition, File)>,
    nearby: Blocks,
    scratch: Vec<u8>,
}

struct Ahead {
    pieces: Receiver<Result<Piece>>,
    used: Sender<Blocks>,
    current: Piece,
}

#[derive(Default)]
struct Piece {
    /// What starts here is this piece's.
    range: Range<LogPosition>,
    blocks: Blocks,
}

impl<'a> Reader<'a> {
    pub fn new(log: &'a CommitLog) -> Self {
        Self {
            log,
            ahead: None,
            file: None,
            nearby: Blocks::default(),
            scratch: Vec::new(),
        }
    }

    /// For steps through `range` in order.
    pub fn ahead(log: &'a CommitLog, range: Range<LogPosition>) -> Self {
        let ((read, pieces), (used, spares)) = (sync_channel(PIECES_AHEAD), channel());
        let files = log.files.clone();
        thread::spawn(move || {
            if let Err(error) = read_ahead(&files, range, &read, &spares) {
                read.send(Err(error)).ok();
            }
        });
        let current = Piece::default();
        Self {
            ahead: Some(Ahead {
                pieces,
                used,
                current,
            }),
            ..Self::new(log)
        }
    }

    pub fn step(&mut self, at: LogPosition) -> Result<Step<'_>> {
        let nothing = |is_blank, next| Ok(Step::Nothing { is_blank, next });
        let Some(file) = self.log.file_at(at) else {
            return nothing(true, None);
        };
        let room = file.end - at;
        let (head, _) = self.fetch(file, at, room.min(HEAD_BYTES as u64) as usize)?;
        let (size, skipped, index) = match Head::parse(head, at, room) {
            Head::Record {
                size,
                skipped,
                index,
            } => (size, skipped, index),
            Head::Filler(bytes) => return Ok(Step::Filler { next: at + bytes }),
            Head::Unknown => return nothing(head.iter().all(|&byte| byte == 0), None),
        };
        let (bytes, scratch) = self.fetch(file, at, size)?;
        let (at, next) = (at + skipped as u64, at + size as u64);
        match parse_record(&bytes[skipped..], at, scratch) {
            Some(record) => Ok(Step::Record(Found {
                record,
                at,
                next,
                index,
            })),
            None => nothing(false, Some(next)),
        }
    }

    /// A record that an earlier step has found.
    pub fn record(&mut self, at: LogPosition) -> Result<Record<'_>> {
        let log = self.log;
        match self.step(at)? {
            Step::Record(found) => Ok(found.record),
            _ => Err(log.damaged(at, "the record here has changed during the import")),
        }
    }

    /// `count` bytes, which the file must have.
    fn fetch(
        &mut self,
        file: &LogFile,
        at: LogPosition,
        count: usize,
    ) -> Result<(&[u8], &mut Vec<u8>)> {
        let offset = at - file.base;
        if let Some(ahead) = &mut self.ahead {
            while at >= ahead.current.range.end
                && let Ok(next) = ahead.pieces.recv()
            {
                let passed = std::mem::replace(&mut ahead.current, next?);
                ahead.used.send(passed.blocks).ok();
            }
            let Piece { range, blocks } = &ahead.current;
            let bytes = blocks.from(offset).get(..count);
            if let Some(bytes) = bytes.filter(|_| range.contains(&at)) {
                return Ok((bytes, &mut self.scratch));
            }
        }
        let kept = self.file.take().filter(|(base, _)| *base == file.base);
        let is_here = kept.is_some() && self.nearby.from(offset).len() >= count;
        let (_, opened) = match kept {
            Some(kept) => self.file.insert(kept),
            None => self.file.insert((file.base, open(file)?)),
        };
        if !is_here {
            let range = offset..offset + NEARBY_BYTES.max(count as u64);
            self.nearby
                .read(opened, range)
                .map_err(Error::reading(&file.path))?;
        }
        let bytes = self.nearby.from(offset).get(..count);
        let evidence = "the file has shrunk during the import";
        let bytes = bytes.ok_or_else(|| self.log.damaged(at, evidence))?;
        Ok((bytes, &mut self.scratch))
    }
}

/// Ends early when nobody takes the pieces any more.
fn read_ahead(
    files: &[LogFile],
    range: Range<LogPosition>,
    read: &SyncSender<Result<Piece>>,
    spares: &Receiver<Blocks>,
) -> Result<()> {
    for file in files {
        let (mut at, end) = (file.base.max(range.start), file.end.min(range.end));
        let opened = open(file)?;
        while at < end {
            let range = at..end.min(at + PIECE_BYTES);
            let mut blocks = spares.try_recv().unwrap_or_default();
            let bytes = at - file.base..range.end - file.base + OVERLAP_BYTES;
            blocks
                .read(&opened, bytes)
                .map_err(Error::reading(&file.path))?;
            at = range.end;
            if read.send(Ok(Piece { range, blocks })).is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn open(file: &LogFile) -> Result<File> {
    open_uncached(OpenOptions::new().read(true), &file.path).map_err(Error::reading(&file.path))
}
