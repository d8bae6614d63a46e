//! What retention asks of the machine's filesystems. All of it may block.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use corestage_shards::{ShardId, runtime};
use indexmap::IndexMap;

use super::policy::Disk;

/// The shards that share one filesystem.
pub struct Volume {
    /// The directory of the first of them.
    pub path: PathBuf,
    /// `None` if the filesystem does not tell.
    pub disk: Option<Disk>,
    pub shards: Vec<ShardId>,
}

/// `directories` are those of the shards, in order. One that is yet to be made counts where it will be.
pub fn volumes(directories: &[PathBuf]) -> Vec<Volume> {
    let mut by_device = IndexMap::new();
    for (shard, path) in ShardId::all(directories.len()).zip(directories) {
        let existing = path.ancestors().find(|it| it.exists());
        let existing = existing.unwrap_or(Path::new("."));
        let measure = || {
            let disk = disk(existing).unwrap_or_else(|error| {
                tracing::warn!(
                    "cannot tell how full the disk of {} is: {error}",
                    path.display()
                );
                None
            });
            Volume {
                path: path.clone(),
                disk,
                shards: Vec::new(),
            }
        };
        let device = existing.metadata().ok().map(|found| found.dev());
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
    Ok(runtime::space(path)?.map(|space| Disk {
        used_bytes: space.used_bytes,
        free_bytes: space.free_bytes,
    }))
}

/// The space that the files in these directories take, counted until it reaches `enough`.
pub fn bytes_in<'a>(directories: impl Iterator<Item = &'a PathBuf>, enough: u64) -> u64 {
    let entries = directories.filter_map(|it| it.read_dir().ok()).flatten();
    let mut bytes = 0;
    for file in entries.filter_map(|entry| entry.ok()?.metadata().ok()) {
        bytes += file.blocks() * 512;
        if bytes >= enough {
            break;
        }
    }
    bytes
}
