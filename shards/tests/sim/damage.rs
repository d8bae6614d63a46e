//! Damages files at rest.

use std::ops::Range;

use corestage_shards::LogPosition;
use corestage_shards::record::Record;

use crate::model::{MessageId, Place};
use crate::world::Machine;

const FRAME_MAGIC: usize = 0xC05E_57A6;
const FRAME_HEADER_BYTES: usize = 44;

/// A flipped bit in a segment.
#[derive(Clone, Debug)]
pub struct Rot {
    pub file: String,
    offset: usize,
    original: u8,
    /// The entry or the frame header that it is in, counted from the start of the file.
    pub piece: Range<usize>,
    /// The message in that entry, and the place that its record states.
    pub victim: Option<(MessageId, Place)>,
}

impl Rot {
    /// Flips a bit of the log that lies in a segment with a successor, or before `marked`.
    /// The `spared` files are left alone.
    pub fn inflict(machine: &Machine, marked: LogPosition, spared: &[String]) -> Option<Self> {
        let (world, disk) = (&machine.world, &machine.disk);
        let base = |name: String| Some((name.strip_suffix(".log")?.parse::<u64>().ok()?, name));
        let segments: Vec<_> = disk.names().into_iter().filter_map(base).collect();
        let number = world.pick_any(
            (0..segments.len()).filter(|&number| !spared.contains(&segments[number].1)),
        )?;
        let (base, file) = segments[number].clone();
        // The newest name may not survive a power cut, which would make the one before it the last.
        let end = match segments.get(number + 1) {
            Some(next) if number + 2 < segments.len() => next.0,
            Some(next) => next.0.min(marked.0),
            None => marked.0,
        };
        let content = disk.content(&file);
        let mut at = 0;
        let pieces = std::iter::from_fn(|| {
            let word = content
                .get(at..)?
                .first_chunk()
                .filter(|_| base + (at as u64) < end)?;
            let size = match u32::from_be_bytes(*word) as usize {
                FRAME_MAGIC => FRAME_HEADER_BYTES,
                size => size,
            };
            assert!(
                size > 0,
                "{file} has a hole at byte {at}, in data that was synced"
            );
            at += size;
            Some(at - size..at)
        });
        let piece = world.pick_any(pieces)?;
        // Half of them go to the first bytes, which say how to read the rest.
        let offset = piece.start + world.below(piece.len().min(world.pick(&[24, usize::MAX])));
        let entry = &content[piece.clone()];
        let record = (8..entry.len().min(90)).find_map(|start| Record::parse(&entry[start..]));
        disk.set_byte(&file, offset, content[offset] ^ (1 << world.below(8)));
        world.count("damage: segments");
        Some(Self {
            victim: record.map(|record| (record.flag as MessageId, Place::of(&record))),
            original: content[offset],
            file,
            offset,
            piece,
        })
    }

    /// What restoring the file from a backup does.
    pub fn undo(&self, machine: &Machine) {
        machine
            .disk
            .set_byte(&self.file, self.offset, self.original);
    }
}

/// Deletes some file whose name has this ending, or flips a bit in it. False if there is none.
pub fn spoil(machine: &Machine, ending: &str) -> bool {
    let (world, disk) = (&machine.world, &machine.disk);
    let Some(name) = world.pick_any(
        disk.names()
            .into_iter()
            .filter(|name| name.ends_with(ending)),
    ) else {
        return false;
    };
    let content = disk.content(&name);
    // Most of a small file is padding.
    let used = (0..content.len())
        .step_by(13)
        .filter(|&at| content[at] != 0);
    match world.pick_any(used).filter(|_| world.one_in(2)) {
        Some(at) => disk.set_byte(&name, at, content[at] ^ (1 << world.below(8))),
        None => disk.delete(&name),
    }
    true
}
