//! The shard's log as the `raft` crate sees it: indexes and terms, and no data.

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{Error, GetEntriesContext, RaftState, StorageError};

use crate::log::frame::{Link, Sequence};
use crate::log::history::History;

/// The crate asks again for the rest.
const ENTRIES_AT_ONCE_MAX: u64 = 4096;

/// The driver keeps it in step with what it has handed to the log.
pub(super) struct Outline {
    pub initial: HardState,
    pub group: ConfState,
    /// What the oldest retained frame continues.
    pub start: Link,
    pub last: Sequence,
    pub history: History,
}

pub(super) fn snapshot(start: Link, group: &ConfState) -> Snapshot {
    let data = postcard::to_stdvec(&start)
        .expect("a link is plain numbers")
        .into();
    let mut snapshot = Snapshot {
        data,
        ..Snapshot::default()
    };
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (start.sequence.0, start.term.0);
    metadata.set_conf_state(group.clone());
    snapshot
}

impl raft::Storage for Outline {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.initial.clone(), self.group.clone()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.start.sequence.0 {
            return Err(Error::Store(StorageError::Compacted));
        }
        let max_size = max_size.into();
        // No entry is encoded in less than four bytes.
        let count = ENTRIES_AT_ONCE_MAX.min(max_size.map_or(u64::MAX, |bytes| bytes / 4 + 1));
        let entry = |index| {
            Ok(Entry {
                index,
                term: self.term(index)?,
                ..Entry::default()
            })
        };
        let mut entries = (low..high.min(low + count))
            .map(entry)
            .collect::<raft::Result<_>>()?;
        raft::util::limit_size(&mut entries, max_size);
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index {
            _ if index < self.start.sequence.0 => Err(Error::Store(StorageError::Compacted)),
            _ if index > self.last.0 => Err(Error::Store(StorageError::Unavailable)),
            _ => Ok(self.history.term_of(Sequence(index)).0),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.start.sequence.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last.0)
    }

    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        match self.start.sequence.0 {
            0 => Err(Error::Store(StorageError::SnapshotTemporarilyUnavailable)),
            _ => Ok(snapshot(self.start, &self.group)),
        }
    }
}
