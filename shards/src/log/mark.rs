//! The mark that ends each write under `FlushMode::Sync`: how far the log was synced when that write began.
//!
//! One write can hold several frames, and a power cut can keep a later one without an earlier one. So an
//! intact frame proves nothing about those before it, and a mark does.
//!
//! - It takes the last bytes of the write's last block. So it lies in one sector, and costs no write of its own.
//! - It is no part of the log. Frames overwrite it, and replicas never see each other's.
//! - It stays true wherever it is left behind, unless the log is [cut back](crate::replica).

use crate::LogPosition;
use crate::checksum::Salt;
use crate::cursor::Cursor;

const MAGIC: u32 = 0xC05E_5C3D;
pub(crate) const MARK_BYTES: usize = 16;

/// The mark to write at `at`.
pub(crate) fn encode(salt: Salt, at: LogPosition, synced: LogPosition) -> [u8; MARK_BYTES] {
    let mut mark = [0; MARK_BYTES];
    mark[..4].copy_from_slice(&MAGIC.to_be_bytes());
    mark[4..12].copy_from_slice(&synced.0.to_be_bytes());
    let checksum = salt.at(at.0).checksum(&mark[..12]);
    mark[12..].copy_from_slice(&checksum.to_be_bytes());
    mark
}

/// How far the log was synced, if `bytes`, which lie at `start`, end in a mark that was written there.
pub(crate) fn ending(salt: Salt, start: LogPosition, bytes: &[u8]) -> Option<LogPosition> {
    let (before, mark) = bytes.split_last_chunk::<MARK_BYTES>()?;
    let (at, mut input) = (start + before.len() as u64, Cursor(mark));
    input.u32().filter(|&magic| magic == MAGIC)?;
    let synced = LogPosition(input.u64()?);
    (synced <= at && encode(salt, at, synced) == *mark).then_some(synced)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ShardId;
    use crate::store::StoreId;

    #[test]
    fn a_mark_counts_only_whole_and_where_it_was_written() {
        let salt = Salt::new(StoreId(1), ShardId(0));
        let (at, synced) = (LogPosition(4080), LogPosition(700));
        let mark = encode(salt, at, synced);
        assert_eq!(ending(salt, at, &mark), Some(synced));
        assert_eq!(ending(salt, at + 4096, &mark), None);
        assert_eq!(ending(Salt::new(StoreId(2), ShardId(0)), at, &mark), None);
        for bit in 0..MARK_BYTES * 8 {
            let mut flipped = mark;
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(ending(salt, at, &flipped), None, "bit {bit}");
        }
    }
}
