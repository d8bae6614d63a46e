//! How full a filesystem is.

use std::io;
use std::path::Path;

use super::backend;

/// Space that only the superuser may take is in neither figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub used_bytes: u64,
    pub free_bytes: u64,
}

/// Of the filesystem that holds `path`, or `None` if that has no size. It blocks.
pub fn space(path: &Path) -> io::Result<Option<Space>> {
    if let Some(backend) = backend::installed() {
        return backend.space(path);
    }
    let stats = rustix::fs::statvfs(path)?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
    Ok((stats.f_blocks > 0).then(|| Space {
        used_bytes: bytes(stats.f_blocks.saturating_sub(stats.f_bfree)),
        free_bytes: bytes(stats.f_bavail),
    }))
}
