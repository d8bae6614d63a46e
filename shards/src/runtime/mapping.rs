//! A shared file mapping, for the staging ring.

#![allow(unsafe_code)]

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memmap2::{MmapMut, MmapOptions};

use super::streaming;
use crate::env::Mapping;

pub(super) struct MappedFile(MmapMut);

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
        Ok(Self(unsafe {
            MmapOptions::new().len(bytes).map_mut(&file)?
        }))
    }
}

impl Mapping for MappedFile {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        streaming::copy(bytes, &mut self.0[offset..offset + bytes.len()]);
    }
}
