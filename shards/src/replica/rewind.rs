//! Shortens the log of a closed shard. After a crash at any step, what is left is a prefix of the log.

use crate::checksum::Salt;
use crate::directory::{
    CHECKPOINT, Directory, INDEX, REPAIRS, RING, SEGMENT, SNAPSHOT, bases, block_start, name_at,
};
use crate::env::{Access, BLOCK_BYTES, Env};
use crate::error::Result;
use crate::log::checkpoint::{Checkpoint, CheckpointFile};
use crate::log::frame::Link;
use crate::log::mark::{self, MARK_BYTES};
use crate::state::State;
use crate::{LogPosition, SEGMENT_BYTES_MAX, ShardConfig};

/// Drops the frames from `position` on. They were never committed, so no index or snapshot covers them.
pub(super) async fn cut(env: &Env, config: &ShardConfig, position: LogPosition) -> Result<()> {
    let (directory, salt) = (
        Directory(env.disk.clone()),
        Salt::new(config.store_id, config.id),
    );
    // Both blocks, so that damage to one cannot bring back a mark beyond the log's end.
    let file = CheckpointFile::open(&directory, salt).await?;
    let last = Checkpoint::load(&directory, salt)
        .await?
        .unwrap_or_default();
    file.write(file.write(last, position, false).await?, position, false)
        .await?;

    let segments = bases(&directory.list().await?, SEGMENT);
    let kept = segments.partition_point(|&base| base <= position).max(1);
    remove_segments(&directory, &segments[kept..]).await?;
    let base = segments[kept - 1];
    let (file, end) = (
        directory
            .open(&name_at(base, SEGMENT), Access::Write)
            .await?,
        position - base,
    );
    let block = file.read_confirmed(block_start(end), BLOCK_BYTES).await?;
    file.truncate(end.next_multiple_of(BLOCK_BYTES as u64))
        .await?;
    // No mark may outlast the frames that it vouches for, so the marks are gone before a frame is touched.
    file.sync().await?;
    if end > block_start(end) && mark::ending(salt, base + block_start(end), &block).is_some() {
        file.write_all(block_start(end), &block[..block.len() - MARK_BYTES])
            .await?;
        file.sync().await?;
    }
    file.write_all(
        block_start(end),
        &block[..block.len().min((end - block_start(end)) as usize)],
    )
    .await?;
    match file
        .allocate(config.segment_bytes.min(SEGMENT_BYTES_MAX))
        .await
    {
        // The writer then finds out, and waits for space.
        Err(error) if error.is_disk_full() => {}
        allocated => allocated?,
    }
    file.sync().await
}

/// Drops the whole log, and leaves an empty one that continues `link`.
pub(super) async fn start_over(env: &Env, config: &ShardConfig, link: Link) -> Result<()> {
    let (directory, salt) = (
        Directory(env.disk.clone()),
        Salt::new(config.store_id, config.id),
    );
    let names = directory.list().await?;
    let indexes = bases(&names, INDEX)
        .into_iter()
        .map(|base| name_at(base, INDEX));
    for name in [CHECKPOINT, SNAPSHOT, RING, REPAIRS]
        .map(str::to_owned)
        .into_iter()
        .chain(indexes)
    {
        directory.remove(&name).await?;
    }
    directory.sync().await?;
    remove_segments(&directory, &bases(&names, SEGMENT)).await?;
    if link.end > LogPosition(0) {
        directory
            .create_segment(link.end, config.segment_bytes.min(SEGMENT_BYTES_MAX))
            .await?;
        let mut state = State::new(link.end);
        state.history.note(link.end, link);
        let snapshot = state.seal(link).1.encode(salt, &*env.tasks).await;
        directory.replace(SNAPSHOT, &snapshot).await?;
    }
    Ok(())
}

/// The newest first, so that no gap can be left.
async fn remove_segments(directory: &Directory, bases: &[LogPosition]) -> Result<()> {
    for &base in bases.iter().rev() {
        directory.remove(&name_at(base, SEGMENT)).await?;
        directory.sync().await?;
    }
    Ok(())
}
