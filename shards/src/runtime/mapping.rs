//! A shared file mapping, for the staging ring.

#![allow(unsafe_code)]

use std::fs::{self, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use memmap2::{MmapMut, MmapOptions};

use super::streaming;
use crate::env::Mapping;

pub(super) struct MappedFile(MmapMut, u64);

impl MappedFile {
    /// Blocks.
    pub(super) fn open(path: &Path, bytes: usize) -> io::Result<Self> {
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)?;
        if file.metadata()?.len() != bytes as u64 {
            // Every block gets its space now: on a full disk, a store into a hole would raise SIGBUS.
            // Small writes keep the page cache from using large folios, which fault and flush as a whole.
            file.set_len(0)?;
            let zeros = [0; 64 << 10];
            for offset in (0..bytes).step_by(zeros.len()) {
                file.write_all_at(&zeros[..zeros.len().min(bytes - offset)], offset as u64)?;
            }
        }
        // A ring that was restored from a backup can have holes.
        match rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes as u64) {
            Err(rustix::io::Errno::OPNOTSUPP) => {}
            allocated => allocated?,
        }
        // SAFETY: the store's lock keeps every other broker away from this file, and within this
        // process only the shard that owns the mapping touches it, so nothing changes or cuts it under us.
        let memory = unsafe { MmapOptions::new().len(bytes).map_mut(&file)? };
        Ok(Self(memory, mapping_id(&file.metadata()?)))
    }
}

/// See [`Mapping::id`]. Where the kernel hides which boot this is, every start counts as one after a power cut.
pub(crate) fn mapping_id(file: &Metadata) -> u64 {
    let Ok(boot) = fs::read("/proc/sys/kernel/random/boot_id") else {
        return fastrand::u64(..);
    };
    // A new file can get the number of a deleted one.
    let created = file
        .created()
        .ok()
        .and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    let created = created.unwrap_or_default().as_nanos().to_be_bytes();
    xxhash_rust::xxh3::xxh3_64(&[&boot[..], &file.ino().to_be_bytes(), &created].concat())
}

impl Mapping for MappedFile {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        streaming::copy(bytes, &mut self.0[offset..offset + bytes.len()]);
    }

    fn id(&self) -> u64 {
        self.1
    }
}
