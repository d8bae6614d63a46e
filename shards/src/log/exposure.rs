//! Tells whether messages that consumers could see may be gone from the log's end.
//!
//! Under `FlushMode::Async` a master shows messages before they are synced. kill -9 loses none of them, and a power
//! cut may. The [`Witness`] tells the two apart, and the checkpoint bounds what a power cut can have taken.

use super::checkpoint::Checkpoint;
use crate::directory::{Directory, STAGED};
use crate::env::{Access, BLOCK_BYTES, Mapping};
use crate::error::Result;
use crate::record::FIXED_BYTES;
use crate::{APPEND_MESSAGES_MAX, FlushMode, LogPosition, ShardConfig};

/// For a run whose checkpoint is lost. It is more than the largest segment and the largest ring together.
const UNKNOWN_EXPOSED_BYTES: u64 = 8 << 30;

/// A file mapping that says how far the log was shown. It also holds the [id](Mapping::id) under which that was
/// written, so it is believed only for as long as the machine's memory has lasted.
pub(super) struct Witness(Box<dyn Mapping>);

impl Witness {
    pub async fn start(directory: &Directory, shown: LogPosition) -> Result<Self> {
        let mut witness = Self(directory.map(STAGED, BLOCK_BYTES).await?);
        witness.note(shown);
        let id = witness.0.id();
        witness.0.write(size_of::<u64>(), &id.to_be_bytes());
        directory.sync().await.map(|()| witness)
    }

    pub fn note(&mut self, shown: LogPosition) {
        self.0.write(0, &shown.0.to_be_bytes());
    }

    async fn read(directory: &Directory) -> Result<Option<LogPosition>> {
        match directory.open_if_present(STAGED, Access::Read).await? {
            Some(file) if file.size().await? == BLOCK_BYTES as u64 => {}
            _ => return Ok(None),
        }
        let mapping = directory.map(STAGED, BLOCK_BYTES).await?;
        Ok(match *mapping.bytes().as_chunks().0 {
            [shown, id, ..] if id == mapping.id().to_be_bytes() => {
                Some(LogPosition(u64::from_be_bytes(shown)))
            }
            _ => None,
        })
    }
}

/// The most messages that a shard with this config shows before they are synced.
///
/// A segment gets its name only when the one before it is synced, and the ring holds all that is shown and not
/// written. An append that is larger than a segment gets one to itself.
pub(super) fn exposed_messages_max(config: &ShardConfig) -> u64 {
    match config.role.is_master() && config.flush_mode == FlushMode::Async {
        true => {
            messages_in(config.segment_bytes + config.ring_bytes as u64)
                + APPEND_MESSAGES_MAX as u64
        }
        false => 0,
    }
}

/// The most messages that the last run can have shown past `end`, where its log ends now.
pub(crate) async fn lost_messages_max(
    directory: &Directory,
    checkpoint: Option<Checkpoint>,
    end: LogPosition,
) -> Result<u64> {
    let bound = match checkpoint {
        Some(Checkpoint { closed: true, .. }) => 0,
        Some(Checkpoint { exposed, .. }) => exposed,
        None => match directory.open_if_present(STAGED, Access::Read).await? {
            Some(_) => messages_in(UNKNOWN_EXPOSED_BYTES),
            None => 0,
        },
    };
    if bound == 0 {
        return Ok(0);
    }
    let shown = Witness::read(directory).await?;
    Ok(shown.map_or(bound, |shown| messages_in(shown - end).min(bound)))
}

fn messages_in(bytes: u64) -> u64 {
    bytes.div_ceil(FIXED_BYTES as u64)
}
