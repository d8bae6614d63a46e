//! Damages files at rest.

use std::ops::Range;

use corestage_shards::LogPosition;
use corestage_shards::record::Record;

use crate::model::{MessageId, Place};
use crate::world::Machine;

const FRAME_MAGIC: usize = 0xC05E_57A6;
const FRAME_HEADER_BYTES: usize = 44;
/// Where an entry says what it is, and what it says there if it holds a message.
const VARIANT_AT: usize = 8;
const TIMER: u8 = 2;
const HALF: u8 = 3;

/// The entries and frame headers of a segment that start in its first `bytes`.
fn pieces(content: &[u8], bytes: u64) -> Vec<Range<usize>> {
    let mut at = 0;
    let pieces = std::iter::from_fn(|| {
        let word = content.get(at..)?.first_chunk();
        let size = match u32::from_be_bytes(*word.filter(|_| (at as u64) < bytes)?) as usize {
            FRAME_MAGIC => FRAME_HEADER_BYTES,
            size => size,
        };
        assert!(size > 0, "a hole at byte {at}, in data that was synced");
        at += size;
        Some(at - size..at)
    });
    pieces.collect()
}

/// The base and the name of each segment, in order.
pub fn segments(machine: &Machine) -> Vec<(u64, String)> {
    let base = |name: String| Some((name.strip_suffix(".log")?.parse().ok()?, name));
    machine.disk.names().into_iter().filter_map(base).collect()
}

/// Where the last segment has entries of timers within `range`, which must be synced.
pub fn timers_in(machine: &Machine, range: Range<LogPosition>) -> Vec<LogPosition> {
    let (base, file) = segments(machine).pop().unwrap();
    let content = machine.disk.content(&file);
    let pieces = pieces(&content, range.end.0 - base).into_iter();
    let timers = pieces.filter(|piece| content[piece.start + VARIANT_AT] == TIMER);
    let positions = timers.map(|piece| LogPosition(base + piece.start as u64));
    positions
        .filter(|position| range.contains(position))
        .collect()
}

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
    pub is_timer: bool,
    /// The entry holds its message, so the offset in that place is a number and no offset.
    pub is_held: bool,
}

impl Rot {
    /// Flips a bit of the log that lies in a segment with a successor, or before `marked`.
    /// The `spared` files are left alone.
    pub fn inflict(machine: &Machine, marked: LogPosition, spared: &[String]) -> Option<Self> {
        let (world, disk) = (&machine.world, &machine.disk);
        let segments = segments(machine);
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
        let pieces = pieces(&content, end.saturating_sub(base));
        let is_held =
            |piece: &&Range<usize>| matches!(content[piece.start + VARIANT_AT], TIMER | HALF);
        let held = world.pick_any(pieces.iter().filter(is_held));
        let piece = held
            .filter(|_| world.one_in(2))
            .or_else(|| world.pick_any(pieces.iter()))?;
        // Half of them go to the first bytes, which say how to read the rest.
        let inside = world.below(piece.len().min(world.pick(&[24, usize::MAX])));
        Some(Self::flip(machine, file, piece.clone(), inside))
    }

    /// Flips a bit of the entry at `position`, in the byte that `inside` picks given the entry's size.
    pub fn inflict_at(
        machine: &Machine,
        position: LogPosition,
        inside: fn(usize) -> usize,
    ) -> Self {
        let mut segments = segments(machine).into_iter();
        let (base, file) = segments.rfind(|(base, _)| *base <= position.0).unwrap();
        let mut pieces = pieces(&machine.disk.content(&file), position.0 - base + 1);
        let piece = pieces.pop().unwrap();
        Self::flip(machine, file, piece.clone(), inside(piece.len()))
    }

    fn flip(machine: &Machine, file: String, piece: Range<usize>, inside: usize) -> Self {
        let (content, offset) = (machine.disk.content(&file), piece.start + inside);
        let entry = &content[piece.clone()];
        let record = (8..entry.len().min(90)).find_map(|start| Record::parse(&entry[start..]));
        let flipped = content[offset] ^ (1 << machine.world.below(8));
        machine.disk.set_byte(&file, offset, flipped);
        machine.world.count("damage: segments");
        Self {
            victim: record.map(|record| (record.flag as MessageId, Place::of(&record))),
            is_timer: entry[VARIANT_AT] == TIMER,
            is_held: matches!(entry[VARIANT_AT], TIMER | HALF),
            original: content[offset],
            file,
            offset,
            piece,
        }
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
