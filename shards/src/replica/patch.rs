//! Passes a repaired stretch of the log on. Its bytes go into the follower's segment as they are, with the
//! repair's ranges and notes, and ordinary recovery then replays them as it did on the repaired store.

use super::stream::encode;
use super::{Replica, StreamError, Wire};
use crate::checksum::Salt;
use crate::directory::{Directory, SEGMENT, TRANSFER_BYTES, bases, name_at};
use crate::env::Access;
use crate::error::Result;
use crate::log::checkpoint::{Checkpoint, CheckpointFile};
use crate::log::frame::{FRAME_BYTES_MAX, Link};
use crate::log::repairs::Repairs;
use crate::log::walk::Walk;
use crate::shard::Patch;
use crate::{LogPosition, SEGMENT_BYTES_MAX, Shard};

/// A segment may end in a frame that does not fit. The notes are far smaller than what they stand for.
const PATCH_BYTES_MAX: usize = 2 * SEGMENT_BYTES_MAX as usize + FRAME_BYTES_MAX;

impl Replica {
    /// Its length, and then its pieces.
    pub(super) async fn send_patch(
        &self,
        shard: &Shard,
        from: LogPosition,
        wire: &dyn Wire,
    ) -> Result<(), StreamError> {
        let patch = shard
            .patch_from(from)
            .await?
            .ok_or(StreamError::Overtaken)?;
        let head = encode(&(patch.from, &patch.repairs));
        wire.send(encode(&(head.len() + patch.bytes.len()))).await?;
        for piece in head
            .chunks(TRANSFER_BYTES)
            .chain(patch.bytes.chunks(TRANSFER_BYTES))
        {
            wire.send(piece.to_vec()).await?;
        }
        Ok(())
    }

    pub(super) async fn receive_patch(&self, wire: &dyn Wire) -> Result<Patch, StreamError> {
        let (length, mut bytes) = (self.receive::<usize>(wire).await?, Vec::new());
        while bytes.len() < length && length <= PATCH_BYTES_MAX {
            bytes.extend(self.receive_bytes(wire).await?);
        }
        let ((from, repairs), rest): ((LogPosition, Repairs), _) =
            postcard::take_from_bytes(&bytes).map_err(|_| StreamError::Malformed)?;
        if from != self.shard().log.link().end {
            return Err(StreamError::Malformed);
        }
        let repairs = repairs.within(&(from..from + rest.len() as u64));
        bytes.drain(..bytes.len() - rest.len());
        Ok(Patch {
            from,
            repairs,
            bytes,
        })
    }

    /// After a crash before the last step, the bytes are either all there or cut as a torn tail.
    pub(super) async fn apply_patch(&self, patch: Patch) -> Result<()> {
        let (from, end) = (patch.from, patch.from + patch.bytes.len() as u64);
        let write = async {
            let directory = Directory(self.env.disk.clone());
            let salt = Salt::new(self.config.store_id, self.config.id);
            let base = bases(&directory.list().await?, SEGMENT)
                .pop()
                .unwrap_or(from);
            let file = directory
                .open(&name_at(base, SEGMENT), Access::Write)
                .await?;
            let mut walk = Walk::new(file, salt, base);
            walk.link = Link::unknown(from);
            walk.overwrite(&patch.bytes).await?;
            let known = Repairs::load(&directory, salt).await?;
            let mut repairs = known.within(&(LogPosition(0)..from));
            repairs.ranges.extend(patch.repairs.ranges);
            repairs.notes.extend(patch.repairs.notes);
            repairs.notes.sort_by_key(|note| note.at);
            repairs.save(&directory, salt).await?;
            let last = Checkpoint::load(&directory, salt)
                .await?
                .unwrap_or_default();
            let checkpoint = CheckpointFile::open(&directory, salt).await?;
            checkpoint.write(last, end, false).await.map(drop)
        };
        self.replace(write).await?;
        let id = self.config.id;
        tracing::warn!(
            "shard {id} has copied the positions {from} to {end}, where `store repair` has given up bytes on the master"
        );
        Ok(())
    }
}
