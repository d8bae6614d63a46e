//! Sizes what an empty store reserves to the volume that it lies on.
//!
//! Each shard allocates its active segment, the next one and its staging ring ahead of need. Together they get at
//! most a twentieth of the volume, and a quarter of what the store can take before sends are refused.

use std::fmt;
use std::path::PathBuf;

use indicatif::HumanBytes;

use super::host::{self, Volume};
use super::policy::{self, Disk};
use crate::config::{BrokerConfig, FlushDiskType};

/// Smaller segments would make a file, an index and a snapshot for every few sends.
const SEGMENT_BYTES_MIN: u64 = 1 << 20;
const RINGS_PER_SEGMENT: u64 = 8;
const VOLUME_SHARE: u64 = 20;
const ROOM_SHARE: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reservation {
    pub segment_bytes: u64,
    pub ring_bytes: u64,
}

/// A volume on which even the smallest reservations leave too little for messages.
#[derive(Debug)]
pub struct TooSmall {
    path: PathBuf,
    shards: usize,
    /// What the store can take before sends are refused, and what it should be able to.
    room_bytes: u64,
    needed_bytes: u64,
}

impl fmt::Display for TooSmall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the disk of {} is too small: the store needs at least {} there (shards: {}), and can take only {} \
             before sends are refused; free or add space, or make the store with a lower shardCount",
            self.path.display(),
            HumanBytes(self.needed_bytes),
            self.shards,
            HumanBytes(self.room_bytes),
        )
    }
}

impl Reservation {
    /// For a store whose shards have these directories, with the volumes that are too small. It blocks.
    pub fn fitted(config: &BrokerConfig, directories: &[PathBuf]) -> (Self, Vec<TooSmall>) {
        let (mut fitted, mut too_small) = (Self::configured(config), Vec::new());
        for Volume { path, disk, shards } in host::volumes(directories) {
            let Some(disk) = disk else { continue };
            let wanted = ROOM_SHARE * Self::configured(config).bytes(config, shards.len());
            let enough = wanted + policy::bytes_over_refusal(config, disk);
            let own = shards.iter().map(|shard| &directories[shard.index()]);
            let disk = disk.after_freeing(host::bytes_in(own, enough));
            let (reservation, lack) = Self::on(config, disk, shards.len());
            fitted = fitted.min(reservation);
            too_small.extend(lack.map(|(room_bytes, needed_bytes)| TooSmall {
                path,
                shards: shards.len(),
                room_bytes,
                needed_bytes,
            }));
        }
        (fitted, too_small)
    }

    pub fn configured(config: &BrokerConfig) -> Self {
        Self {
            segment_bytes: config.segment_bytes(),
            ring_bytes: config.staging_ring_bytes,
        }
    }

    /// `disk` is as it would be without the store. Gives the room and the need too, if the room is less.
    fn on(config: &BrokerConfig, disk: Disk, shards: usize) -> (Self, Option<(u64, u64)>) {
        let smallest = Self::with_segments_of(config, SEGMENT_BYTES_MIN);
        let needed = ROOM_SHARE * smallest.bytes(config, shards);
        let room = policy::bytes_until_refusal(config, disk);
        // A disk that other files have filled may be freed while the broker runs, and sizes last until a restart.
        let basis = if room < needed { disk.free_bytes } else { room };
        let budget = (disk.bytes() / VOLUME_SHARE).min(basis / ROOM_SHARE);
        let halves = std::iter::successors(Some(config.segment_bytes()), |bytes| Some(bytes / 2));
        let halves = halves.take_while(|&bytes| bytes > SEGMENT_BYTES_MIN);
        let mut sizes = halves.map(|bytes| Self::with_segments_of(config, bytes));
        let fitting = sizes.find(|it| it.bytes(config, shards) <= budget);
        (
            fitting.unwrap_or(smallest),
            (room < needed).then_some((room, needed)),
        )
    }

    /// The ring shrinks with the segments, unless the operator chose its size.
    fn with_segments_of(config: &BrokerConfig, bytes: u64) -> Self {
        let segment_bytes = bytes.min(config.segment_bytes());
        let ring_bytes = match config.staging_ring_is_configured() {
            true => config.staging_ring_bytes,
            false => {
                (bytes.max(SEGMENT_BYTES_MIN) / RINGS_PER_SEGMENT).min(config.staging_ring_bytes)
            }
        };
        Self {
            segment_bytes,
            ring_bytes,
        }
    }

    fn bytes(self, config: &BrokerConfig, shards: usize) -> u64 {
        let ring_bytes = match config.flush_disk_type {
            FlushDiskType::AsyncFlush => self.ring_bytes,
            FlushDiskType::SyncFlush => 0,
        };
        (2 * self.segment_bytes + ring_bytes) * shards as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;

    fn sixteen_shards(bytes: u64, used_bytes: u64) -> (u64, u64, Option<u64>) {
        let disk = Disk {
            used_bytes,
            free_bytes: bytes - used_bytes,
        };
        let (sizes, lack) = Reservation::on(&BrokerConfig::default(), disk, 16);
        (sizes.segment_bytes, sizes.ring_bytes, lack.map(|it| it.1))
    }

    #[test]
    fn a_large_volume_gets_the_configured_sizes() {
        assert_eq!(sixteen_shards(100 * GIB, 0), (128 * MIB, 16 * MIB, None));
    }

    #[test]
    fn a_small_or_crowded_volume_gets_smaller_ones() {
        assert_eq!(sixteen_shards(5 * GIB, 0), (4 * MIB, MIB / 2, None));
        assert_eq!(sixteen_shards(100 * GIB, 88 * GIB), (8 * MIB, MIB, None));
    }

    #[test]
    fn a_volume_that_is_too_small_is_told_what_it_needs() {
        assert_eq!(
            sixteen_shards(100 * MIB, 0),
            (MIB, MIB / 8, Some(136 * MIB))
        );
    }

    #[test]
    fn a_large_volume_that_is_full_for_now_keeps_large_segments() {
        let (segment_bytes, _, lack) = sixteen_shards(1000 * GIB, 950 * GIB);
        assert_eq!((segment_bytes, lack), (128 * MIB, Some(136 * MIB)));
    }
}
