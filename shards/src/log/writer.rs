//! The tasks that take the log to the disk: one writes, one syncs, one keeps time and one allocates.
//!
//! - No block is written by two writes at once. A write that ends within a block is the last in flight, and
//!   the block is written again with the same prefix; a sector must hold its old or its new bytes after a power cut.
//! - Under `FlushMode::Async` large writes end with a block, so several can be in flight. They may land in any
//!   order, and each counts only once all before it do.
//! - One sync is in flight at a time, so its failure cannot be hidden by another's success.
//! - Under `FlushMode::Sync` each write is its own sync, and the next group gathers while it is in flight.
//!   It ends in a [mark](super::mark), since the checkpoint lags.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::stream::{FuturesOrdered, StreamExt};
use smallvec::SmallVec;

use super::mark::{self, MARK_BYTES};
use super::{Log, NoSpare, Spare};
use crate::LogPosition;
use crate::directory::{NamedFile, SEGMENT, TEMPORARY, block_start, name_at};
use crate::env::{Access, BLOCK_BYTES, Priority};
use crate::error::Result;

/// The size of a write, if that much is waiting. One that must end with a frame can be larger.
pub(super) const WRITE_BYTES: u64 = 1 << 20;
/// Two keep a disk busy. The others do so while the core is too busy to notice that one has ended.
const WRITES_IN_FLIGHT_MAX: usize = 4;
/// The first write to an allocated block also changes the file's metadata, which makes its sync take much
/// longer. So a small synced write brings zeros for the blocks that the next few will need.
const ZEROS_PER_BYTE: u64 = 16;
static ZEROS: [u8; 64 << 10] = [0; _];
/// How often to look whether space has come back.
const SPACE_RETRY: Duration = Duration::from_millis(200);

/// Where a write ends.
#[derive(Clone, Copy)]
pub(super) struct WriteEnd {
    /// The end of a frame or of a block.
    bytes: LogPosition,
    /// The end of a frame, and not past `bytes`.
    frames: LogPosition,
}

impl WriteEnd {
    pub fn at_frame(end: LogPosition) -> Self {
        Self {
            bytes: end,
            frames: end,
        }
    }
}

impl Log {
    /// Writes at least once, which zeroes whatever follows the log in its last block.
    pub(super) async fn settle_recovered(&self) -> Result<()> {
        self.write_once().await?;
        while self.written.get() < self.link().end {
            self.write_once().await?;
        }
        self.sync_once().await
    }

    /// Records that a run has begun. The older of the two checkpoints must not promise a smaller loss either.
    pub(super) async fn announce_run(&self, exposed: u64) -> Result<()> {
        let mut checkpoint = self.checkpoint.get();
        checkpoint.exposed = exposed;
        self.checkpoint.set(checkpoint);
        for _ in 0..if exposed > 0 { 2 } else { 1 } {
            self.write_checkpoint(false).await?;
        }
        Ok(())
    }

    /// See [`Checkpoint::has_all_locks`](super::Checkpoint::has_all_locks).
    pub fn has_all_locks(&self) -> bool {
        self.checkpoint.get().has_all_locks
    }

    /// It reaches the disk with the next checkpoint.
    pub async fn note_all_locks_known(&self) {
        let _turn = self.checkpointing.acquire().await;
        let mut checkpoint = self.checkpoint.get();
        checkpoint.has_all_locks = true;
        self.checkpoint.set(checkpoint);
    }

    /// Gives back what an earlier run with larger segments allocated for the last one.
    pub(super) async fn shrink_reservation(&self) -> Result<()> {
        let (base, file) = self.segment.borrow().clone();
        let wanted = self.segment_bytes.max(self.written.get() - base);
        let wanted = wanted.next_multiple_of(BLOCK_BYTES as u64);
        if file.size().await? > wanted {
            file.truncate(wanted).await?;
            file.sync().await?;
        }
        Ok(())
    }

    /// From here on each write is synced by itself. All that was written must have been synced.
    pub(super) async fn start_writing_through(&self) -> Result<()> {
        let name = name_at(self.last_file(), SEGMENT);
        self.segment.borrow_mut().1.release();
        let file = self.directory.open(&name, Access::WriteThrough).await?;
        self.sized.set(self.last_file() + file.size().await?);
        self.segment.borrow_mut().1 = file;
        self.writes_through.set(true);
        Ok(())
    }

    pub(super) fn spawn_tasks(self: &Rc<Self>) {
        self.supervisor
            .spawn(Priority::Normal, self.clone().keep_writing());
        self.supervisor
            .spawn(Priority::Normal, self.clone().keep_syncing());
        self.supervisor
            .spawn(Priority::Normal, self.clone().keep_time());
        self.supervisor
            .spawn(Priority::Normal, self.clone().keep_a_spare());
    }

    /// How long the disk has been at a write or a sync that it has yet to end.
    pub fn disk_wait(&self) -> Duration {
        let starts = [self.writing_since.get(), self.syncing_since.get()];
        let first = starts.into_iter().flatten().min();
        first.map_or(Duration::ZERO, |since| self.clock.uptime() - since)
    }

    pub(super) fn has_write_work(&self) -> bool {
        let (issued, buffer) = (self.issued.get(), self.buffer.borrow());
        let framed = buffer.link().end;
        let is_due = || {
            self.writes_through.get()
                || framed - issued.bytes >= self.write_bytes_min
                || self.sync_wanted.get() > issued.frames
                || buffer.staged() < Some(framed)
        };
        self.next_roll().is_some() || (framed > issued.bytes && is_due())
    }

    /// How far the current segment can be written.
    fn write_limit(&self) -> LogPosition {
        self.next_roll()
            .unwrap_or_else(|| self.buffer.borrow().link().end)
    }

    fn next_roll(&self) -> Option<LogPosition> {
        self.rolls.borrow().front().map(|roll| roll.0)
    }

    async fn keep_writing(self: Rc<Self>) -> Result<()> {
        loop {
            self.write_work.until(|| self.has_write_work()).await;
            self.writing_since.set(Some(self.clock.uptime()));
            let step = match self.next_roll() {
                Some(base) if base == self.written.get() => self.switch_file(base).await,
                _ if self.writes_through.get() => self.write_once().await,
                _ => self.write_while_due().await,
            };
            self.writing_since.take();
            let lacks_space = step.as_ref().is_err_and(|error| error.is_disk_full());
            let lacked_space = self.write_lacks_space.replace(lacks_space);
            self.progress.notify();
            match step {
                Err(error) if lacks_space => {
                    if !lacked_space {
                        tracing::warn!("{error}; sends are refused until there is space");
                    }
                    self.clock.sleep(SPACE_RETRY).await;
                }
                step => step?,
            }
        }
    }

    /// Keeps writes in flight for as long as any is due. None is in flight when this returns, unless the log has failed.
    async fn write_while_due(&self) -> Result<()> {
        let mut writes = FuturesOrdered::new();
        loop {
            while writes.len() < WRITES_IN_FLIGHT_MAX
                && let Some(end) = self.plan_write()
            {
                let start = self.issued.replace(end).bytes;
                writes.push_back(
                    async move { self.write(start, end.bytes).await.map(|()| end.frames) },
                );
            }
            if writes.is_empty() {
                return Ok(());
            }
            let has_room = writes.len() < WRITES_IN_FLIGHT_MAX;
            let another_is_due = async {
                let is_due = || has_room && self.plan_write().is_some();
                self.write_work.until(is_due).await;
                None
            };
            match or(writes.next(), another_is_due).await {
                None => {}
                Some(Ok(end)) => {
                    self.writing_since.set(Some(self.clock.uptime()));
                    self.note_written(end);
                    self.progress.notify();
                }
                Some(Err(mut error)) => {
                    // The next try writes their blocks again.
                    while error.is_disk_full()
                        && let Some(later) = writes.next().await
                    {
                        error = later.err().unwrap_or(error);
                    }
                    self.issued.set(WriteEnd::at_frame(self.written.get()));
                    return Err(error);
                }
            }
        }
    }

    /// The next write, if one is due and shares no block with those in flight.
    fn plan_write(&self) -> Option<WriteEnd> {
        let (issued, base, limit) = (self.issued.get(), self.last_file(), self.write_limit());
        let start = base + block_start(issued.bytes - base);
        let shares_block = start < issued.bytes && issued.bytes > self.written.get();
        if shares_block || limit == issued.bytes || !self.has_write_work() {
            return None;
        }
        let bytes = base + block_start(limit.min(start + WRITE_BYTES) - base);
        if limit - issued.bytes < self.write_bytes_min || bytes <= issued.bytes || bytes == limit {
            return Some(WriteEnd::at_frame(limit));
        }
        let frames = self.buffer.borrow().frame_end_within(bytes);
        Some(WriteEnd {
            bytes,
            frames: frames.unwrap_or_default().max(issued.frames),
        })
    }

    /// Writes whole frames. No other write may be in flight.
    async fn write_once(&self) -> Result<()> {
        let (start, started) = (self.written.get(), self.clock.uptime());
        let chunk_end = self.buffer.borrow().tail.chunk_end(start + WRITE_BYTES);
        let end = chunk_end.min(self.write_limit());
        self.write(start, end).await?;
        self.issued.set(WriteEnd::at_frame(end));
        if self.writes_through.get() {
            self.note_synced(end, started);
        }
        self.note_written(end);
        Ok(())
    }

    fn note_written(&self, end: LogPosition) {
        self.written.set(end);
        self.buffer.borrow_mut().stage(end);
        if self.has_sync_work() {
            self.sync_work.notify();
        }
    }

    /// Writes the log from the block that holds `start` up to `end`.
    async fn write(&self, start: LogPosition, end: LogPosition) -> Result<()> {
        let (base, file) = self.segment.borrow().clone();
        let mut offset = block_start(start - base);
        let mark = self.plan_mark(base, end);
        let write_end = mark.map_or(end, |(at, _)| at + MARK_BYTES as u64);
        let mut zeros = self.plan_zeros(base, end, write_end);
        while base + offset < write_end {
            let write = {
                let (buffer, start) = (self.buffer.borrow(), base + offset);
                let ending = mark
                    .iter()
                    .flat_map(|(at, mark)| [&ZEROS[..(*at - end.max(start)) as usize], mark]);
                file.write_at(
                    offset,
                    &buffer
                        .tail
                        .slices(start.min(end)..end)
                        .chain(ending)
                        .chain(std::iter::repeat_n(&ZEROS[..], std::mem::take(&mut zeros)))
                        .collect::<SmallVec<[_; 8]>>(),
                )
            };
            offset += write.await? as u64;
        }
        if self.writes_through.get() && base + offset > self.sized.get() {
            file.sync().await?;
            self.sized.set(base + offset);
        }
        Ok(())
    }

    /// The mark for the write whose frames end at `end`, in the segment at `base`, and its place. The write
    /// that ends a segment needs one too: it erases the mark before it, and the next segment has no name yet.
    fn plan_mark(
        &self,
        base: LogPosition,
        end: LogPosition,
    ) -> Option<(LogPosition, [u8; MARK_BYTES])> {
        if !self.writes_through.get() {
            return None;
        }
        let blocks_end = (end - base + MARK_BYTES as u64).next_multiple_of(BLOCK_BYTES as u64);
        let at = base + (blocks_end - MARK_BYTES as u64);
        Some((at, mark::encode(self.salt, at, self.synced.get())))
    }

    /// How many times [`ZEROS`] should follow the write that ends at `end`, in the segment at `base`.
    fn plan_zeros(&self, base: LogPosition, frames_end: LogPosition, end: LogPosition) -> usize {
        let wanted = (frames_end - self.written.get()) * ZEROS_PER_BYTE;
        if !self.writes_through.get() || end <= self.zeroed.get() || wanted > WRITE_BYTES {
            return 0;
        }
        let (unit, room) = (
            ZEROS.len() as u64,
            base + block_start(self.segment_bytes) - end,
        );
        let count = wanted.div_ceil(unit).min(room / unit);
        // Also if the write fails, so that one which lacks the space for them is tried again without.
        self.zeroed.set(end + count * unit);
        count as usize
    }

    /// Finishes the segment that ends at `base` and names the next.
    async fn switch_file(self: &Rc<Self>, base: LogPosition) -> Result<()> {
        self.writing_since.take();
        self.sync_through(base).await;
        self.writing_since.set(Some(self.clock.uptime()));
        let (spare, name) = (
            self.rolls.borrow()[0].1.name.clone(),
            name_at(base, SEGMENT),
        );
        self.directory.rename(&spare, &name).await?;
        self.directory.sync().await?;
        let (_, spare) = self
            .rolls
            .borrow_mut()
            .pop_front()
            .expect("only this task takes rolls");
        self.zeroed.set(base);
        self.sized.set(base + self.segment_bytes);
        let (old_base, old) = self
            .segment
            .replace((base, spare.file.renamed(self.directory.path(&name))));
        self.supervisor.spawn(
            Priority::Background,
            self.clone().give_back_space(old, base - old_base),
        );
        Ok(())
    }

    pub(super) async fn sync_through(&self, end: LogPosition) {
        self.sync_wanted.set(self.sync_wanted.get().max(end));
        self.write_work.notify();
        self.sync_work.notify();
        self.progress.until(|| self.synced.get() >= end).await;
    }

    fn has_sync_work(&self) -> bool {
        let (written, synced, wanted) = (
            self.written.get(),
            self.synced.get(),
            self.sync_wanted.get(),
        );
        let is_wanted = wanted > synced && (written >= wanted || self.next_roll() == Some(written));
        written > synced && is_wanted
    }

    async fn keep_syncing(self: Rc<Self>) -> Result<()> {
        loop {
            self.sync_work.until(|| self.has_sync_work()).await;
            self.sync_once().await?;
            self.progress.notify();
            self.write_work.notify();
        }
    }

    async fn sync_once(&self) -> Result<()> {
        let (file, written, started) = (
            self.segment.borrow().1.clone(),
            self.written.get(),
            self.clock.uptime(),
        );
        self.syncing_since.set(Some(started));
        file.sync().await?;
        self.syncing_since.take();
        self.note_synced(written, started);
        Ok(())
    }

    fn note_synced(&self, end: LogPosition, started: Duration) {
        self.synced.set(end);
        self.sync_latency
            .borrow_mut()
            .record(self.clock.uptime() - started);
    }

    async fn keep_time(self: Rc<Self>) -> Result<()> {
        loop {
            let started = self.clock.uptime();
            let framed = self.buffer.borrow().link().end;
            self.sync_through(framed).await;
            if self.synced.get() > self.checkpoint.get().synced {
                match self.write_checkpoint(false).await {
                    // A mark that lags is safe.
                    Err(error) if error.is_disk_full() => {}
                    written => written?,
                }
            }
            let pause = self
                .flush_interval
                .saturating_sub(self.clock.uptime() - started);
            self.clock.sleep(pause.max(Duration::from_millis(1))).await;
        }
    }

    pub(super) async fn write_checkpoint(&self, closed: bool) -> Result<()> {
        let _turn = self.checkpointing.acquire().await;
        let file = self.checkpoint_file.borrow().clone();
        self.checkpoint.set(
            file.write(self.checkpoint.get(), self.synced.get(), closed)
                .await?,
        );
        Ok(())
    }

    async fn keep_a_spare(self: Rc<Self>) -> Result<()> {
        for number in 0u64.. {
            self.spare_work.until(|| self.spare().is_err()).await;
            let name = format!("spare-{number}{TEMPORARY}");
            let turn = self.resizing.acquire().await;
            let spare = match self.allocate(&name).await {
                Ok(file) => Ok(Spare { name, file }),
                Err(error) if error.is_disk_full() => {
                    if self.spare() != Err(NoSpare::DiskFull) {
                        tracing::warn!(
                            "{error}; sends will be refused until there is space for a segment"
                        );
                    }
                    self.directory.remove(&name).await?;
                    Err(NoSpare::DiskFull)
                }
                Err(error) => return Err(error),
            };
            drop(turn);
            *self.spare.borrow_mut() = spare;
            self.progress.notify();
            if self.spare().is_err() {
                self.clock.sleep(SPACE_RETRY).await;
            }
        }
        Ok(())
    }

    async fn allocate(&self, name: &str) -> Result<NamedFile> {
        let file = self.directory.open(name, Access::Create).await?;
        file.allocate(self.segment_bytes).await?;
        if !self.writes_through.get() {
            return Ok(file);
        }
        // A write syncs only what it needs itself. The file must be closed, as it holds the lock.
        file.sync().await?;
        drop(file);
        self.directory.open(name, Access::WriteThrough).await
    }

    /// Frees the unused end of a finished segment.
    async fn give_back_space(self: Rc<Self>, file: NamedFile, used_bytes: u64) -> Result<()> {
        let _turn = self.resizing.acquire().await;
        if let Err(error) = file
            .truncate(used_bytes.next_multiple_of(BLOCK_BYTES as u64))
            .await
        {
            tracing::warn!("{error}; the segment keeps its unused space");
        }
        Ok(())
    }
}
