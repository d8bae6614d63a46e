//! The parts of the log that a repair has touched. They are no intact frames, so a replica gets them as they are.

use std::ops::Range;

use super::Shard;
use crate::LogPosition;
use crate::directory::{TRANSFER_BYTES, block_start};
use crate::env::Access;
use crate::error::Result;
use crate::log::entry::Meta;
use crate::log::frame::{Header, Link};
use crate::log::repairs::{Note, Repairs};
use crate::log::scan::{Found, Synced, scan};

/// Frames of one segment, each of which has bytes that are given up or a note.
pub(super) struct Stretch {
    pub range: Range<LogPosition>,
    /// The untouched frame behind them. `None` if they reach the end of the segment.
    pub next: Option<Header>,
}

/// The bytes with which a replica's log goes on, and what it must know to replay them.
pub(crate) struct Patch {
    pub from: LogPosition,
    pub repairs: Repairs,
    pub bytes: Vec<u8>,
}

impl Shard {
    /// Scans that segment. It fails at damage that has not been given up.
    pub(super) async fn repaired_stretches(
        &self,
        segment: Range<LogPosition>,
    ) -> Result<Vec<Stretch>> {
        let (repairs, base) = (&self.segments.repairs, segment.start);
        let (mut stretches, mut untouched_end) = (Vec::new(), base);
        let is_untouched = |it: &Header| {
            repairs
                .first_touched(it.position)
                .is_none_or(|at| at >= it.link().end)
        };
        let visit = |found: Found<'_, '_>| {
            match found {
                Found::Frame(header) if is_untouched(&header) => {
                    let range = untouched_end..header.position;
                    let next = Some(header);
                    stretches.extend((range.start < range.end).then_some(Stretch { range, next }));
                    untouched_end = header.link().end;
                }
                Found::Damage(range) if !repairs.cover(&range) => {
                    return Err(self.segments.corrupt(base, range.start));
                }
                _ => {}
            }
            Ok(())
        };
        let (file, start) = (
            self.walk(base, Access::Read).await?.file,
            Link::unknown(base),
        );
        scan(&file, self.salt(), start, Synced::Whole(segment.end), visit).await?;
        let range = untouched_end..segment.end;
        stretches.extend((range.start < range.end).then_some(Stretch { range, next: None }));
        Ok(stretches)
    }

    /// The stretch that `position` lies in, which may be empty, with the part of its segment that is written.
    pub(super) async fn stretch_at(
        &self,
        position: LogPosition,
    ) -> Result<(Stretch, Range<LogPosition>)> {
        let segment = self.segment_of(position);
        let segment = segment.start..segment.end.min(self.log.written());
        let mut stretches = self.repaired_stretches(segment.clone()).await?.into_iter();
        let found = stretches.find(|it| it.range.contains(&position));
        let empty = Stretch {
            range: position..position,
            next: None,
        };
        Ok((found.unwrap_or(empty), segment))
    }

    /// From `from` to the end of the next untouched frame, or of the segment. `None` if retention has taken that.
    pub(crate) async fn patch_from(&self, from: LogPosition) -> Result<Option<Patch>> {
        let read = async || {
            if !(self.log_start()..self.log.written()).contains(&from) {
                return Ok(None);
            }
            let (stretch, segment) = self.stretch_at(from).await?;
            let first = self.read_frames(stretch.range.end, segment.end, 1).await?;
            let end = stretch.range.end + first.map_or(0, |it| it.bytes.len() as u64);
            let mut repairs = self.segments.repairs.within(&(from..end));
            if self
                .segments
                .containing(from)
                .is_some_and(|it| it.end == end)
            {
                // That entry may be among the lost ones.
                let (at, meta) = (LogPosition(end.0 - 1), Meta::SegmentEnd);
                repairs.notes.push(Note { at, meta });
            }
            let walk = self.walk(segment.start, Access::Read).await?;
            let mut bytes = Vec::with_capacity((end - from) as usize);
            let mut start = block_start(from - segment.start);
            while segment.start + start < end {
                let mut piece = walk
                    .file
                    .read_confirmed(start, TRANSFER_BYTES)
                    .await?
                    .to_vec();
                piece.resize(TRANSFER_BYTES, 0);
                let at = segment.start + start;
                bytes.extend(&piece[(from - at) as usize..TRANSFER_BYTES.min((end - at) as usize)]);
                start += TRANSFER_BYTES as u64;
            }
            Ok((end > from).then_some(Patch {
                from,
                repairs,
                bytes,
            }))
        };
        self.despite_retention(read).await
    }
}
