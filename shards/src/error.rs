//! What can go wrong in a shard, in words for the operator on call.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{AppendError, TableFull};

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
    #[error(
        "{path} is kept, because the delayed or half message at byte {at} cannot be read; restore the file \
         from a backup, or stop the broker and run `corestage store repair`, which gives that message up"
    )]
    HeldUnreadable { path: PathBuf, at: u64 },
    #[error("a new leader has cut {0} back while it was being read; try again")]
    Rewritten(PathBuf),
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
    Refused(#[from] AppendError),
    #[error(transparent)]
    Full(#[from] TableFull),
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

    /// Whether a failed read tells of that file or its sectors, rather than of the process or the machine.
    pub(crate) fn is_fault_of_file(&self) -> bool {
        let shortages = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EAGAIN];
        match self {
            Self::Corrupt { .. } => true,
            Self::Io { source, .. } => source
                .raw_os_error()
                .is_none_or(|code| !shortages.contains(&code)),
            _ => false,
        }
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}

pub(crate) type Result<T, E = ShardError> = std::result::Result<T, E>;
