//! A file's bytes: those that a read sees, and those that are sure to survive a power cut.
//!
//! After a power cut each sector holds what some write since the last sync gave it, or what it held
//! at that sync, whatever became of its neighbours. Each change of size is kept or not in the same way.

use std::collections::VecDeque;
use std::ops::Range;

use super::World;

const SECTOR_BYTES: usize = 512;

#[derive(Default)]
pub(super) struct Inode {
    pub bytes: Vec<u8>,
    durable: Vec<u8>,
    unsynced: VecDeque<Change>,
    /// Counts the changes that have left `unsynced`.
    settled: usize,
    /// The writes that somebody waits for, in the order in which they began.
    pub in_flight: Vec<Range<usize>>,
    /// Writes that were in flight when their process died.
    pub late: Vec<(usize, Vec<u8>)>,
    /// Every read of it fails.
    pub has_bad_sectors: bool,
}

enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

/// The share of unsynced changes that a power cut keeps, in sixteenths.
#[derive(Clone, Copy)]
pub(super) struct Luck(pub u64);

impl Luck {
    pub fn draw(world: &World) -> Self {
        Self(world.pick(&[0, 0, 2, 8, 8, 14, 15, 16]))
    }

    pub fn keeps(self, world: &World) -> bool {
        world.draw(..16) < self.0
    }
}

impl Inode {
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let end = offset + bytes.len();
        if end > self.bytes.len() {
            self.resize(end);
        }
        self.bytes[offset..end].copy_from_slice(bytes);
        let start = offset - offset % SECTOR_BYTES;
        let end = end.next_multiple_of(SECTOR_BYTES).min(self.bytes.len());
        self.unsynced
            .push_back(Change::Write(start, self.bytes[start..end].to_vec()));
    }

    pub fn resize(&mut self, size: usize) {
        resize(&mut self.bytes, size);
        self.unsynced.push_back(Change::Resize(size));
    }

    /// Lands any part of each late write.
    pub fn land_late_writes(&mut self, world: &World) {
        if self.late.len() > 1 {
            world.count("disk: several writes in flight at a crash");
        }
        for (offset, bytes) in std::mem::take(&mut self.late) {
            let luck = Luck::draw(world);
            for (number, sector) in bytes.chunks(SECTOR_BYTES).enumerate() {
                if luck.keeps(world) {
                    self.write(offset + number * SECTOR_BYTES, sector);
                }
            }
            world.count("disk: writes in flight at a crash");
        }
    }

    /// Names the changes so far, for [`sync_through`](Self::sync_through).
    pub fn version(&self) -> usize {
        self.settled + self.unsynced.len()
    }

    pub fn sync_through(&mut self, version: usize) {
        while self.settled < version {
            self.settled += 1;
            match self.unsynced.pop_front().unwrap() {
                Change::Write(offset, bytes) => put(&mut self.durable, offset, &bytes),
                Change::Resize(size) => resize(&mut self.durable, size),
            }
        }
    }

    pub fn cut_power(&mut self, world: &World) {
        self.land_late_writes(world);
        if self.unsynced.is_empty() {
            return;
        }
        let (luck, mut dropped) = (Luck::draw(world), 0);
        self.settled = self.version();
        for change in self.unsynced.drain(..) {
            match change {
                Change::Write(offset, bytes) => {
                    for (number, sector) in bytes.chunks(SECTOR_BYTES).enumerate() {
                        match luck.keeps(world) {
                            true => put(&mut self.durable, offset + number * SECTOR_BYTES, sector),
                            false => dropped += 1,
                        }
                    }
                }
                Change::Resize(size) if world.one_in(2) => resize(&mut self.durable, size),
                Change::Resize(_) => world.count("disk: changes of size dropped"),
            }
        }
        world.count_many("disk: sectors dropped", dropped);
        self.bytes.clone_from(&self.durable);
    }

    /// Changes a byte on the medium, behind everybody's back.
    pub fn set(&mut self, offset: usize, byte: u8) {
        put(&mut self.bytes, offset, &[byte]);
        put(&mut self.durable, offset, &[byte]);
        // A write that is still on its way would bring the old byte back.
        let unsynced = self.unsynced.iter_mut().filter_map(|change| match change {
            Change::Write(start, bytes) => Some((*start, bytes)),
            Change::Resize(_) => None,
        });
        let late = self.late.iter_mut().map(|(start, bytes)| (*start, bytes));
        for (start, bytes) in unsynced.chain(late).filter(|write| write.0 <= offset) {
            put(bytes, offset - start, &[byte]);
        }
    }
}

/// What lies past the end of the file is lost.
fn put(file: &mut [u8], offset: usize, bytes: &[u8]) {
    if let Some(rest) = file.get_mut(offset..) {
        let count = bytes.len().min(rest.len());
        rest[..count].copy_from_slice(&bytes[..count]);
    }
}

/// `Vec::resize` goes byte by byte in an unoptimised build.
fn resize(file: &mut Vec<u8>, size: usize) {
    file.truncate(size);
    file.extend_from_slice(&vec![0; size - file.len()]);
}
