//! What can go wrong in a shard, in words for the operator on call.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::Refusal;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ShardError {
    #[error("cannot {action} {path}: {source}")]
    Io {
        action: &'static str,
        path: PathBuf,
        source: Arc<io::Error>,
    },
    #[error(
        "syncing {path} failed: {source}; what the disk holds is now unknown, so nothing more is acknowledged. \
         Check the device, then start the broker again"
    )]
    SyncFailed {
        path: PathBuf,
        source: Arc<io::Error>,
    },
    #[error(
        "{path} is damaged at byte {at}, in data that was synced; restore it from a backup, or stop the \
         broker and run `corestage store repair`, which says what is lost"
    )]
    Corrupt { path: PathBuf, at: u64 },
    #[error("the index {path} is damaged at byte {at}")]
    CorruptIndex { path: PathBuf, at: u64 },
    #[error(
        "the log in {path} is not continued by the leader's at position {at}; nothing was overwritten. \
         To join the group again, move this store aside and start the broker empty"
    )]
    Diverged {
        path: PathBuf,
        at: crate::LogPosition,
    },
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl ShardError {
    pub(crate) fn is_disk_full(&self) -> bool {
        let full = [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded];
        matches!(self, Self::Io { source, .. } if full.contains(&source.kind()))
    }

    /// What a bad sector gives.
    pub(crate) fn is_unreadable(&self) -> bool {
        matches!(self, Self::Io { action: "read", source, .. } if source.raw_os_error() == Some(libc::EIO))
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}

pub(crate) type Result<T, E = ShardError> = std::result::Result<T, E>;
