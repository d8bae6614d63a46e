//! Records, outside the log, how far the log is known to be synced.
//!
//! That mark is the evidence which tells a torn tail from corruption. It may lag, and never leads.
//! Two blocks are written in turn, so a torn write leaves the mark before it.

use serde::{Deserialize, Serialize};

use crate::LogPosition;
use crate::checksum::Salt;
use crate::directory::{CHECKPOINT, Directory, NamedFile};
use crate::env::{Access, BLOCK_BYTES};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    generation: u64,
    pub synced: LogPosition,
    /// The shard was closed, so nothing but zeros and marks follows `synced`.
    pub closed: bool,
    /// The most messages that this run shows before they are synced.
    pub exposed: u64,
    /// False until no client can trust a lock from format 1, which kept them only in memory.
    pub has_all_locks: bool,
}

impl Default for Checkpoint {
    fn default() -> Self {
        Self {
            generation: 0,
            synced: LogPosition(0),
            closed: false,
            exposed: 0,
            has_all_locks: true,
        }
    }
}

impl Checkpoint {
    /// The newest intact checkpoint.
    pub async fn load(directory: &Directory, salt: Salt) -> Result<Option<Self>> {
        let content = directory.read(CHECKPOINT).await?.unwrap_or_default();
        let intact = content
            .chunks(BLOCK_BYTES)
            // Format 1 lacks the last two fields, which then read as 0.
            .filter_map(|block| {
                postcard::from_bytes(&[salt.unwrap(block)?, &[0; 2]].concat()).ok()
            });
        Ok(intact.max_by_key(|checkpoint: &Self| checkpoint.generation))
    }
}

#[derive(Clone)]
pub(crate) struct CheckpointFile {
    pub(super) file: NamedFile,
    salt: Salt,
}

impl CheckpointFile {
    pub async fn open(directory: &Directory, salt: Salt) -> Result<Self> {
        let file = match directory.open_if_present(CHECKPOINT, Access::Write).await? {
            Some(file) => file,
            None => {
                directory.replace(CHECKPOINT, &[0; 2 * BLOCK_BYTES]).await?;
                directory.open(CHECKPOINT, Access::Write).await?
            }
        };
        Ok(Self { file, salt })
    }

    /// Writes the checkpoint after `last`. Calls must not overlap.
    pub async fn write(
        &self,
        last: Checkpoint,
        synced: LogPosition,
        closed: bool,
    ) -> Result<Checkpoint> {
        let next = Checkpoint {
            generation: last.generation.wrapping_add(1),
            synced,
            closed,
            ..last
        };
        let block = self
            .salt
            .wrap(&postcard::to_stdvec(&next).expect("a checkpoint is plain numbers"));
        self.file
            .write_all(next.generation % 2 * BLOCK_BYTES as u64, &block)
            .await?;
        self.file.sync().await?;
        Ok(next)
    }
}
