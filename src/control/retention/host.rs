//! What retention asks of the machine. Both calls may block.

use std::io;
use std::mem::MaybeUninit;
use std::path::Path;

use corestage_shards::Timestamp;

use super::policy::Disk;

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
