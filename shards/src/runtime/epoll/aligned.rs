//! Memory as O_DIRECT needs it. Nothing in it is zeroed only to be overwritten.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Deref;
use std::{fs, io, slice};

use rustix::io::retry_on_intr;

use crate::env::BLOCK_BYTES;
use crate::runtime::disk::STREAMED_BYTES_MIN;
use crate::runtime::streaming;

#[repr(C, align(4096))]
struct Block([u8; BLOCK_BYTES]);

const _: () = assert!(size_of::<Block>() == BLOCK_BYTES && align_of::<Block>() == BLOCK_BYTES);

/// It takes no more than its blocks, which is what the cache counts.
pub(super) struct Aligned {
    blocks: Box<[MaybeUninit<Block>]>,
    /// This many bytes at the start are initialised.
    filled: usize,
}

impl Aligned {
    pub fn with_room(bytes: usize) -> Self {
        let blocks = Box::new_uninit_slice(bytes.div_ceil(BLOCK_BYTES));
        Self { blocks, filled: 0 }
    }

    /// `parts` one after another, and zeros to the end of the block.
    pub fn gather(parts: &[&[u8]]) -> Self {
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        let zeros = &[0; BLOCK_BYTES][..bytes.next_multiple_of(BLOCK_BYTES) - bytes];
        let mut buffer = Self::with_room(bytes);
        for part in parts.iter().chain([&zeros]) {
            let target = &mut buffer.room()[..part.len()];
            if bytes >= STREAMED_BYTES_MIN {
                streaming::initialise(part, target);
            } else {
                target.write_copy_of_slice(part);
            }
            buffer.filled += part.len();
        }
        buffer
    }

    /// Fills the room, or as much of it as the file has.
    pub fn read(mut self, file: &fs::File, offset: u64) -> io::Result<Self> {
        while !self.room().is_empty() {
            let at = offset + self.filled as u64;
            let bytes = retry_on_intr(|| Ok(rustix::io::pread(file, self.room(), at)?.0.len()))?;
            self.filled += bytes;
            if bytes == 0 || !bytes.is_multiple_of(BLOCK_BYTES) {
                break;
            }
        }
        Ok(self)
    }

    fn room(&mut self) -> &mut [MaybeUninit<u8>] {
        let bytes = size_of_val(&*self.blocks);
        // SAFETY: these span exactly the blocks, and neither type asks anything of its bytes.
        let all = unsafe { slice::from_raw_parts_mut(self.blocks.as_mut_ptr().cast(), bytes) };
        &mut all[self.filled..]
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `filled` grows only by bytes at the start of the room that have just been written.
        unsafe { slice::from_raw_parts(self.blocks.as_ptr().cast(), self.filled) }
    }
}
