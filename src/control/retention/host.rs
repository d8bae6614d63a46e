//! What retention asks of the machine. All of it may block.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use corestage_shards::{ShardId, Timestamp};
use indexmap::IndexMap;

use super::policy::Disk;

/// The shards that share one filesystem.
pub struct Volume {
    /// `None` if the filesystem does not tell.
    pub disk: Option<Disk>,
    pub shards: Vec<ShardId>,
}

/// `directories` are those of the shards, in order.
pub fn volumes(directories: &[PathBuf]) -> Vec<Volume> {
    let mut by_device = IndexMap::new();
    for (shard, path) in ShardId::all(directories.len()).zip(directories) {
        let measure = || {
            let disk = disk(path).unwrap_or_else(|error| {
                tracing::warn!(
                    "cannot tell how full the disk of {} is: {error}",
                    path.display()
                );
                None
            });
            Volume {
                disk,
                shards: Vec::new(),
            }
        };
        let device = path.metadata().ok().map(|found| found.dev());
        by_device
            .entry(device)
            .or_insert_with(measure)
            .shards
            .push(shard);
    }
    by_device.into_values().collect()
}

/// `None` for a filesystem that has no size.
pub fn disk(path: &Path) -> io::Result<Option<Disk>> {
    let stats = rustix::fs::statvfs(path)?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
    Ok((stats.f_blocks > 0).then(|| Disk {
        used_bytes: bytes(stats.f_blocks.saturating_sub(stats.f_bfree)),
        free_bytes: bytes(stats.f_bavail),
    }))
}

/// The hour in the machine's time zone, or in UTC if the time cannot be converted.
#[allow(unsafe_code)]
pub fn local_hour(time: Timestamp) -> u8 {
    let seconds = time.0.div_euclid(1000);
    let mut parts = MaybeUninit::uninit();
    // SAFETY: both pointers are valid for the call, which returns null or the filled `parts`. It
    // reads `TZ`, and nothing in this process changes the environment.
    let local = unsafe { libc::localtime_r(&seconds, parts.as_mut_ptr()).as_ref() };
    local.map_or(seconds.div_euclid(3600).rem_euclid(24) as u8, |parts| {
        parts.tm_hour as u8
    })
}
