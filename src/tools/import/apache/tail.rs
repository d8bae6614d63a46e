//! Finds the log's end before anything is written, from the last intact record that a consume queue lists.
//!
//! | After the last intact record | It is |
//! |---|---|
//! | an intact record further on | damage |
//! | a consume queue lists more, after a clean stop | damage |
//! | the checkpoint says that more was synced, after a kill or with no consume queues | damage |
//! | a consume queue lists more than the files hold | a file is missing |
//! | anything else | the end, perhaps with a torn tail |
//!
//! A DLedger entry is committed if the member's checkpoint says so, or if a consume queue lists it or a later one.

use std::path::Path;

use corestage_shards::{LogPosition, Timestamp};

use super::layout::{Layout, read_if_present};
use super::log::{CommitLog, Step};
use super::queues::Queues;
use super::reader::Reader;
use crate::tools::import::{Error, Report, Result, Uncommitted};

pub(super) const GAP: &str = "there is no intact record here, though later ones are";

pub(super) struct Tail {
    pub end: LogPosition,
    /// The end of the last intact record that a consume queue lists.
    pub dispatched: LogPosition,
    pub last_store_time: Timestamp,
}

impl Tail {
    pub fn find(
        layout: &Layout,
        log: &CommitLog,
        queues: &Queues,
        choice: Option<Uncommitted>,
        report: &mut Report,
    ) -> Result<Self> {
        let (mut reader, listed) = (Reader::new(log), queues.last_positions());
        let mut tail = Self {
            end: log.start,
            dispatched: log.start,
            last_store_time: Timestamp(i64::MIN),
        };
        for &at in listed.iter().rev() {
            if let Step::Record(found) = reader.step(at)? {
                (tail.end, tail.dispatched) = (found.next, found.next);
                tail.last_store_time = found.record.store_time;
                break;
            }
        }
        let committed_index = layout.dledger.as_deref().map(committed_index).transpose()?;
        let (mut committed_end, mut uncommitted) = (tail.end, 0);
        let (is_blank, next) = loop {
            match reader.step(tail.end)? {
                Step::Record(found) => {
                    let is_listed = listed.last().is_some_and(|&last| found.at <= last);
                    match is_listed || found.index <= committed_index.flatten() {
                        true => committed_end = found.next,
                        false => uncommitted += 1,
                    }
                    tail.end = found.next;
                    tail.last_store_time = tail.last_store_time.max(found.record.store_time);
                }
                Step::Filler { next } => tail.end = next,
                Step::Nothing { is_blank, next } => break (is_blank, next),
            }
        };

        let later_files = log.files.iter().map(|file| file.base);
        for at in later_files.filter(|&base| base > tail.end).chain(next) {
            if let Step::Record(_) = reader.step(at)? {
                return Err(log.damaged(tail.end, GAP));
            }
        }
        let ahead = listed.last().filter(|&&last| last >= tail.end);
        if let Some(&last) = ahead.filter(|&&last| last >= log.files_end()) {
            return Err(log.damaged(last, "a consume queue lists a message there"));
        }
        // After a clean stop the consume queues are whole, if they are there.
        let was_synced = match layout.was_killed || listed.is_empty() {
            true => layout.log_synced > tail.last_store_time.max(Timestamp(0)),
            false => ahead.is_some(),
        };
        if was_synced {
            let evidence = "there is no intact record here, though one was synced";
            return Err(log.damaged(tail.end, evidence));
        }
        if let Some(file) = log.file_at(tail.end).filter(|_| !is_blank) {
            report.notes.push(format!(
                "{} has a torn record at byte {}, where the log ends",
                file.path.display(),
                tail.end - file.base
            ));
        }
        match choice {
            _ if uncommitted == 0 => {}
            None => return Err(Error::Uncommitted(uncommitted)),
            Some(Uncommitted::Drop) => {
                (tail.end, report.left_out.uncommitted) = (committed_end, uncommitted)
            }
            Some(Uncommitted::Keep) => report.notes.push(format!(
                "{uncommitted} messages that were not known to be committed were kept"
            )),
        }
        Ok(tail)
    }
}

/// The member saves it every few seconds, and when it stops.
fn committed_index(member: &Path) -> Result<Option<i64>> {
    for name in ["checkpoint", "checkpoint.bak"] {
        let text = read_if_present(&member.join(name))?;
        let value = |line: &str| line.strip_prefix("committedIndex=")?.trim().parse().ok();
        if let Some(index) = String::from_utf8_lossy(&text).lines().find_map(value) {
            return Ok(Some(index));
        }
    }
    Ok(None)
}
