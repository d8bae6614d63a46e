//! The end of the log, in memory. Frames are built here, written from here and read back from here.
//!
//! - Chunks follow each other without gaps, and no frame spans two of them.
//! - Whatever is not yet written stays, and so does the block that the next write starts in.

use std::collections::VecDeque;
use std::ops::Range;

use crate::LogPosition;
use crate::env::BLOCK_BYTES;
use crate::prefetch::prefetch;

const CHUNK_BYTES: usize = 256 << 10;

struct Chunk {
    start: LogPosition,
    bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> LogPosition {
        self.start + self.bytes.len() as u64
    }
}

pub(super) struct Tail {
    /// Never empty.
    chunks: VecDeque<Chunk>,
    memory_bytes: usize,
    memory_bytes_max: usize,
}

impl Tail {
    /// A tail that holds `last_block`, the bytes just before `end`.
    pub fn new(end: LogPosition, last_block: Vec<u8>, memory_bytes_max: usize) -> Self {
        let start = LogPosition(end.0 - last_block.len() as u64);
        let memory_bytes = last_block.capacity();
        Self {
            chunks: VecDeque::from([Chunk {
                start,
                bytes: last_block,
            }]),
            memory_bytes,
            memory_bytes_max,
        }
    }

    pub fn start(&self) -> LogPosition {
        self.chunks[0].start
    }

    pub fn end(&self) -> LogPosition {
        self.last().end()
    }

    /// What still fits in the last chunk.
    pub fn room(&self) -> usize {
        self.last().bytes.capacity() - self.last().bytes.len()
    }

    /// Starts a chunk with room for `bytes`, in the memory of an old one if the tail is full.
    pub fn start_chunk(&mut self, bytes: usize, written: LogPosition) {
        let start = self.end();
        let capacity = bytes.max(CHUNK_BYTES.min(self.memory_bytes_max / 4));
        let mut reusable = None;
        while self.memory_bytes + capacity > self.memory_bytes_max {
            let is_needed = |chunk: &Chunk| chunk.end() + BLOCK_BYTES as u64 > written;
            if self.chunks.front().is_none_or(is_needed) {
                break;
            }
            reusable = self.chunks.pop_front().map(|chunk| chunk.bytes);
            self.memory_bytes -= reusable.as_ref().map_or(0, Vec::capacity);
        }
        let mut bytes = reusable
            .filter(|old| old.capacity() == capacity)
            .unwrap_or_else(|| Vec::with_capacity(capacity));
        bytes.clear();
        self.memory_bytes += bytes.capacity();
        self.chunks.push_back(Chunk { start, bytes });
    }

    /// The last chunk, to append no more than [`room`](Self::room) to.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.chunks.back_mut().expect("a tail has a chunk").bytes
    }

    /// Says that about `bytes` more will be appended soon. A chunk has left the processor's cache by the
    /// time it is used again, and an entry's checksum waits for every store before it.
    pub fn expect(&mut self, bytes: usize) {
        let room = self.buffer().spare_capacity_mut();
        prefetch(&room[..bytes.min(room.len())]);
    }

    /// The bytes from `position` to the end of their chunk, if they are still here.
    pub fn bytes_from(&self, position: LogPosition) -> Option<&[u8]> {
        let chunk = self
            .chunks
            .get(self.chunk_at(position))
            .filter(|chunk| chunk.start <= position)?;
        Some(&chunk.bytes[(position - chunk.start) as usize..])
    }

    /// The pieces that make up `range`, which must be here.
    pub fn slices(&self, range: Range<LogPosition>) -> impl Iterator<Item = &[u8]> {
        assert!(
            self.start() <= range.start && range.end <= self.end(),
            "{range:?} is not in the tail"
        );
        let chunks = self
            .chunks
            .range(self.chunk_at(range.start)..)
            .take_while(move |chunk| chunk.start < range.end);
        chunks.map(move |chunk| {
            &chunk.bytes[(range.start - chunk.start) as usize
                ..(range.end.min(chunk.end()) - chunk.start) as usize]
        })
    }

    /// The end of the chunk that holds `position`, or of the tail.
    pub fn chunk_end(&self, position: LogPosition) -> LogPosition {
        self.chunks
            .get(self.chunk_at(position))
            .map_or(self.end(), Chunk::end)
    }

    fn chunk_at(&self, position: LogPosition) -> usize {
        self.chunks.partition_point(|chunk| chunk.end() <= position)
    }

    fn last(&self) -> &Chunk {
        self.chunks.back().expect("a tail has a chunk")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(tail: &mut Tail, chunks: u8, written: impl Fn(&Tail) -> LogPosition) {
        for number in 0..chunks {
            tail.start_chunk(8192, written(tail));
            tail.buffer().extend([number; 8192]);
        }
    }

    #[test]
    fn written_chunks_make_way_for_new_ones() {
        let mut tail = Tail::new(LogPosition(0), Vec::new(), 32 << 10);
        fill(&mut tail, 10, Tail::end);
        assert_eq!(tail.start(), LogPosition(6 * 8192));
        assert_eq!(tail.bytes_from(LogPosition(6 * 8192 - 1)), None);
        let across = LogPosition(7 * 8192 - 1)..LogPosition(7 * 8192 + 2);
        assert_eq!(tail.slices(across).collect::<Vec<_>>().concat(), [6, 7, 7]);
    }

    #[test]
    fn unwritten_chunks_stay_whatever_the_bound() {
        let mut tail = Tail::new(LogPosition(0), Vec::new(), 32 << 10);
        fill(&mut tail, 10, |_| LogPosition(0));
        assert_eq!(tail.start(), LogPosition(0));
    }
}
