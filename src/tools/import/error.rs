//! Why an import stops, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};

use corestage_shards::bulk::LoadError;
use corestage_shards::store::StoreError;
use corestage_shards::{LogPosition, QueueKey, ShardError};

use crate::durable::{self, SaveError};
use crate::metadata::MetadataError;

const RECOVER: &str = "import another replica's store; or, on a copy of this one, start Apache's broker so that it \
                       recovers what it can, stop it, and import that";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} holds no store of Apache RocketMQ or Corestage")]
    NoStore(PathBuf),
    #[error("a broker is running on {0}")]
    Running(PathBuf),
    #[error("the new store's {target} and the source's {from} overlap")]
    Overlap { target: PathBuf, from: PathBuf },
    #[error("the config is a slave's, and a slave copies its master's store")]
    Slave,
    #[error(
        "the disk of {path} has {free} bytes free, and the new store needs about {needed} there"
    )]
    NoSpace {
        path: PathBuf,
        free: u64,
        needed: u64,
    },
    #[error("the source's log ends at position {0}, which leaves no room for a log after it")]
    TooFar(LogPosition),
    /// What the source has, and the remedy.
    #[error("{0}, which Corestage cannot take over")]
    Unsupported(String, &'static str),
    #[error("a part of the source's log is missing: {0}")]
    LogMissing(String),
    #[error("{path} is damaged at byte {at}: {evidence}")]
    Damaged {
        path: PathBuf,
        at: u64,
        evidence: &'static str,
    },
    #[error("the consume queue of {0} and the commit log list different messages")]
    Disagrees(QueueKey),
    #[error("{0} and its .bak copy are missing, so live topics cannot be told from deleted ones")]
    NoTopics(PathBuf),
    #[error("the DLedger log ends in {0} messages that this member did not know to be committed")]
    Uncommitted(u64),
    #[error(
        "{0} is missing or damaged, so damage in the shard's last segment would pass for its end"
    )]
    NoCheckpoint(PathBuf),
    #[error("cannot read {path}: {source}")]
    Read { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Metadata(#[from] durable::LoadError),
    #[error(transparent)]
    Save(#[from] SaveError),
    #[error(transparent)]
    Control(#[from] MetadataError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Shard(#[from] ShardError),
    #[error(transparent)]
    Role(#[from] crate::replication::ReplicationError),
    #[error(transparent)]
    Load(#[from] LoadError),
}

impl Error {
    /// `None` where the error's own text says what to do.
    pub fn remedy(&self) -> Option<&'static str> {
        Some(match self {
            Self::NoStore(_) => "give --from the old broker's storePathRootDir",
            Self::Running(_) => "stop it first",
            Self::Overlap { .. } => {
                "give the new store its own storePathRootDir and storePathCommitLog, in the config or with --set"
            }
            Self::Slave => "import with the master's config, and start its slaves empty",
            Self::NoSpace { .. } => "free some space, or put the new store on another disk",
            Self::Unsupported(_, remedy) => remedy,
            Self::LogMissing(_) => {
                "give --from-commit-log every directory of the old broker's storePathCommitLog"
            }
            Self::Damaged { .. } | Self::Disagrees(_) | Self::Load(LoadError::Backwards { .. }) => {
                RECOVER
            }
            Self::NoCheckpoint(_) => {
                "start the broker on the source, read its warnings, and stop it"
            }
            Self::NoTopics(_) => "restore the file from a backup or from another replica",
            Self::Uncommitted(_) => {
                "if this member was the last leader, pass --uncommitted keep; otherwise import that leader's store, \
                 or pass --uncommitted drop"
            }
            _ => return None,
        })
    }

    /// A store's own errors speak of a broker's config.
    pub(super) fn of_source(error: StoreError) -> Self {
        match error {
            StoreError::Locked(root) => Self::Running(root),
            StoreError::ForeignShard { path, shard } => {
                Self::LogMissing(format!("{} does not hold shard {shard}", path.display()))
            }
            other => other.into(),
        }
    }

    pub(super) fn reading(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Read {
            path: path.to_owned(),
            source,
        }
    }
}
