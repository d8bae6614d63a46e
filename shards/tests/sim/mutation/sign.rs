//! Puts the checksums of a shard's files right, as `docs/store-format.md` describes them. It knows no
//! kind of entry, and no field of a wrapped payload.

use corestage_shards::env::BLOCK_BYTES;
use corestage_shards::record::Record;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Files;
use super::sample::{SHARD, STORE};

const FRAME_MAGIC: u32 = 0xC05E_57A6;
const MARK_MAGIC: u32 = 0xC05E_5C3D;
const HEADER_BYTES: usize = 44;
const MARK_BYTES: usize = 16;
/// The size and the checksum in front of an entry or a wrapped payload.
const HEAD_BYTES: usize = 8;

#[derive(Clone, Copy)]
struct Salt(u64);

impl Salt {
    fn with(self, bytes: &[u8]) -> Self {
        Self(xxh3_64_with_seed(bytes, self.0))
    }

    fn at(self, number: u64) -> Self {
        self.with(&number.to_be_bytes())
    }

    fn checksum(self, bytes: &[u8]) -> u32 {
        self.with(bytes).0 as u32
    }
}

/// Leaves alone whatever is too broken to have a checksum.
pub fn sign(files: &mut Files) {
    let salt = Salt(STORE.0).with(&[SHARD.0]);
    // A snapshot names the checksum that the frame before its segment had.
    let has_snapshot = files.contains_key("snapshot");
    let (mut end, mut previous) = (0, None);
    // The segments come in order, and before the ring.
    for (name, content) in files {
        if let Some(base) = name.strip_suffix(".log") {
            let base = base.parse().unwrap();
            previous = previous.filter(|_| !has_snapshot);
            end = sign_frames(salt, base, content, &mut previous);
            sign_marks(salt, base, content);
        } else if name == "ring" {
            let start = end as usize % content.len();
            content.rotate_left(start);
            sign_frames(salt, end, content, &mut previous);
            content.rotate_right(start);
        } else if name.ends_with(".index") {
            sign_index(salt, content);
        } else if name == "checkpoint" {
            for block in content.chunks_mut(BLOCK_BYTES) {
                sign_wrapped(salt, block);
            }
        } else {
            sign_wrapped(salt, content);
        }
    }
}

/// Signs the frames that continue the log at `position`, and gives their end.
fn sign_frames(
    salt: Salt,
    mut position: u64,
    mut bytes: &mut [u8],
    previous: &mut Option<u32>,
) -> u64 {
    while u32_at(bytes, 0) == FRAME_MAGIC
        && bytes.get(8..16) == Some(&position.to_be_bytes())
        && let size @ HEADER_BYTES.. = u32_at(bytes, 4) as usize
        && let Some(frame) = bytes.split_off_mut(..size)
    {
        let (mut at, mut digest) = (HEADER_BYTES, 0u32);
        while let size @ HEAD_BYTES.. = u32_at(frame, at) as usize
            && let Some(entry) = frame.get_mut(at..at + size)
        {
            let checksum = entry_checksum(salt.at(position + at as u64), &entry[HEAD_BYTES..]);
            put_u32(entry, 4, checksum);
            digest = (digest.rotate_left(5) ^ checksum).wrapping_mul(0x9E37_79B1);
            at += size;
        }
        put_u32(frame, 32, previous.unwrap_or(u32_at(frame, 32)));
        put_u32(frame, 36, digest);
        put_u32(frame, 40, *previous.insert(salt.checksum(&frame[..40])));
        position += size as u64;
    }
    position
}

/// `content` is a meta, and perhaps a record that ends where it ends.
fn entry_checksum(salt: Salt, content: &[u8]) -> u32 {
    let starts =
        (0..content.len()).filter(|&at| u32_at(content, at) as usize == content.len() - at);
    let Some(record) = starts.filter_map(|at| Record::parse(&content[at..])).next() else {
        return salt.checksum(content);
    };
    let body = record.body.as_ptr().addr() - content.as_ptr().addr();
    salt.with(&content[..body])
        .at(crc32fast::hash(record.body).into())
        .checksum(&content[body + record.body.len()..])
}

fn sign_marks(salt: Salt, base: u64, segment: &mut [u8]) {
    for end in (BLOCK_BYTES..=segment.len()).step_by(BLOCK_BYTES) {
        let at = end - MARK_BYTES;
        if u32_at(segment, at) == MARK_MAGIC {
            let checksum = salt.at(base + at as u64).checksum(&segment[at..end - 4]);
            put_u32(segment, end - 4, checksum);
        }
    }
}

fn sign_index(salt: Salt, index: &mut [u8]) {
    let (first, pages) = index.split_at_mut(BLOCK_BYTES);
    let salt = salt.with(sign_wrapped(salt, first).unwrap_or_default());
    for (page, number) in pages.chunks_mut(BLOCK_BYTES).zip(1..) {
        let checksum = salt.at(number).checksum(&page[..BLOCK_BYTES - 4]);
        put_u32(page, BLOCK_BYTES - 4, checksum);
    }
}

/// Gives the payload.
fn sign_wrapped(salt: Salt, bytes: &mut [u8]) -> Option<&[u8]> {
    let payload = HEAD_BYTES..HEAD_BYTES + u32_at(bytes, 0) as usize;
    let checksum = salt.checksum(bytes.get(payload.clone()).filter(|it| !it.is_empty())?);
    put_u32(bytes, 4, checksum);
    Some(&bytes[payload])
}

/// 0 past the end.
pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    let word = bytes.get(at..).and_then(<[u8]>::first_chunk);
    word.map_or(0, |word| u32::from_be_bytes(*word))
}

fn put_u32(bytes: &mut [u8], at: usize, value: u32) {
    bytes[at..at + 4].copy_from_slice(&value.to_be_bytes());
}
