//! One shard's append-only log.
//!
//! - `synced <= written <= framed <= accepted`, and none falls while the log is open. The first three are ends of frames.
//! - What lies below [`Log::safe`] may be acknowledged and shown. It is never only in private memory.
//! - A segment file gets its name only when the one before it is whole and synced. So only the last
//!   segment can have a torn tail.
//! - The space for a segment is allocated before the first byte for it is accepted.

mod buffer;
pub(crate) mod checkpoint;
pub(crate) mod entry;
pub(crate) mod exposure;
pub(crate) mod frame;
pub(crate) mod history;
pub(crate) mod mark;
pub(crate) mod repairs;
pub(crate) mod ring;
pub(crate) mod scan;
mod tail;
pub(crate) mod walk;
mod writer;

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use self::buffer::Buffer;
use self::checkpoint::{Checkpoint, CheckpointFile};
use self::entry::{Entry, Meta};
use self::exposure::{Witness, exposed_messages_max};
use self::frame::{Frame, Link, Sequence, Term};
use self::ring::Ring;
use self::tail::Tail;
use self::writer::WriteEnd;
use crate::checksum::Salt;
use crate::directory::{Directory, NamedFile, RING};
use crate::env::{Clock, Env};
use crate::error::Result;
use crate::record::Record;
use crate::signal::{Permit, Semaphore, Signal};
use crate::supervisor::Supervisor;
use crate::{AppendError, FlushMode, LatencyHistogram, LogPosition, Role, ShardConfig};

/// Where recovery left the log.
pub(crate) struct Recovered {
    /// The last segment.
    pub base: LogPosition,
    pub file: NamedFile,
    /// The end of the frames in that file, and its bytes from the start of that block.
    pub written: LogPosition,
    pub last_block: Vec<u8>,
    /// The frames that follow in the ring, up to `link`.
    pub staged: Vec<u8>,
    pub link: Link,
    pub checkpoint: Checkpoint,
    /// For a Raft member: how far the log is known to be committed.
    pub committed: Link,
}

/// An allocated file that waits to become a segment.
struct Spare {
    name: String,
    file: NamedFile,
}

/// Why [`Log::roll`] has to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NoSpare {
    Allocating,
    DiskFull,
}

pub(crate) struct Log {
    directory: Directory,
    salt: Salt,
    clock: Rc<dyn Clock>,
    supervisor: Rc<Supervisor>,
    flush_interval: Duration,
    segment_bytes: u64,
    /// Without a reason to hurry, a write waits until it is this large.
    write_bytes_min: u64,

    buffer: RefCell<Buffer>,
    /// Of the last write that was begun.
    issued: Cell<WriteEnd>,
    written: Cell<LogPosition>,
    synced: Cell<LogPosition>,
    /// For a Raft member: the last committed frame, and the end of that or of an earlier one.
    committed: Cell<Option<(Sequence, LogPosition)>>,
    /// Somebody waits for the log to be synced this far.
    sync_wanted: Cell<LogPosition>,
    /// The segment that is being written, which lags the one being filled by `rolls`.
    segment: RefCell<(LogPosition, NamedFile)>,
    rolls: RefCell<VecDeque<(LogPosition, Spare)>>,
    spare: RefCell<Result<Spare, NoSpare>>,
    write_lacks_space: Cell<bool>,
    /// Since when the oldest write in flight, and the sync in flight, have been waited for.
    writing_since: Cell<Option<Duration>>,
    syncing_since: Cell<Option<Duration>>,
    /// The segments are open so that each write is synced.
    writes_through: Cell<bool>,
    /// How far past the log's end its segment has been written with zeros.
    zeroed: Cell<LogPosition>,
    /// While writing through: the segment's size is known to be synced up to here.
    sized: Cell<LogPosition>,
    /// Held while a segment's space is allocated or given back.
    resizing: Semaphore,
    checkpoint_file: RefCell<CheckpointFile>,
    checkpoint: Cell<Checkpoint>,
    checkpointing: Semaphore,
    sync_latency: RefCell<LatencyHistogram>,

    write_work: Signal,
    sync_work: Signal,
    spare_work: Signal,
    /// A frame was opened, a watermark moved, or the space for appends changed.
    pub progress: Signal,
}

impl Log {
    /// Takes over from recovery. When this returns, all that was recovered is synced. On a master, behind it lies
    /// the first frame of a new term, so that no frame left over from an earlier run can ever continue the log.
    /// That frame holds `gap`, if there is one, and the caller has yet to apply its entry.
    pub async fn start(
        env: &Env,
        supervisor: &Rc<Supervisor>,
        config: &ShardConfig,
        recovered: Recovered,
        gap: Option<Meta>,
    ) -> Result<(Rc<Self>, Option<Entry<'static>>)> {
        let Recovered {
            base,
            file,
            written,
            mut last_block,
            staged,
            link,
            checkpoint,
            committed,
        } = recovered;
        let (directory, salt) = (
            Directory(env.disk.clone()),
            Salt::new(config.store_id, config.id),
        );
        last_block.extend_from_slice(&staged);
        last_block.shrink_to_fit();
        let log = Rc::new(Self {
            clock: env.clock.clone(),
            supervisor: supervisor.clone(),
            flush_interval: config.flush_interval,
            segment_bytes: config.segment_bytes,
            write_bytes_min: (config.ring_bytes as u64 / 8).min(writer::WRITE_BYTES / 2),
            buffer: RefCell::new(Buffer::new(
                salt,
                Tail::new(link.end, last_block, config.cache_bytes / 2),
                link,
            )),
            issued: Cell::new(WriteEnd::at_frame(written)),
            written: Cell::new(written),
            synced: Cell::new(written),
            committed: Cell::new(
                (config.role == Role::Member).then_some((committed.sequence, committed.end)),
            ),
            sync_wanted: Cell::new(written),
            segment: RefCell::new((base, file)),
            rolls: RefCell::default(),
            spare: RefCell::new(Err(NoSpare::Allocating)),
            writing_since: Cell::new(None),
            syncing_since: Cell::new(None),
            write_lacks_space: Cell::new(false),
            writes_through: Cell::new(false),
            zeroed: Cell::new(written),
            sized: Cell::new(base),
            resizing: Semaphore::new(1),
            checkpoint_file: RefCell::new(CheckpointFile::open(&directory, salt).await?),
            checkpoint: Cell::new(checkpoint),
            checkpointing: Semaphore::new(1),
            sync_latency: RefCell::default(),
            write_work: Signal::default(),
            sync_work: Signal::default(),
            spare_work: Signal::default(),
            progress: Signal::default(),
            directory,
            salt,
        });
        let mut entry = None;
        if config.role.is_master() {
            // From the clock, so that an old master and the slave that took its place never pick the same. If
            // their clocks are behind the last term, the milliseconds still keep them apart.
            let now = env.clock.now().0.max(0) as u64;
            let term = match now > link.term.0 {
                true => now,
                false => link.term.0.saturating_add(1 + now % 1000),
            };
            log.open_term(Term(term), gap.as_ref().map_or(0, Meta::entry_bytes));
            entry = gap.map(|gap| log.append(gap, None));
            log.close_frame();
        }
        log.settle_recovered().await?;
        // Only now may what tells of the last run's loss be overwritten.
        let exposed = exposed_messages_max(config);
        let witness = match exposed {
            0 => None,
            _ => Some(Witness::start(&log.directory, log.link().end).await?),
        };
        log.announce_run(exposed).await?;
        log.shrink_reservation().await?;
        match config.flush_mode {
            FlushMode::Async => {
                let ring = Ring(log.directory.map(RING, config.ring_bytes).await?);
                log.buffer.borrow_mut().stage_in(ring, witness);
            }
            FlushMode::Sync => {
                log.directory.remove(RING).await?;
                log.start_writing_through().await?;
            }
        }
        log.spawn_tasks();
        Ok((log, entry))
    }

    pub fn accepted(&self) -> LogPosition {
        self.buffer.borrow().tail.end()
    }

    pub fn written(&self) -> LogPosition {
        self.written.get()
    }

    pub fn synced(&self) -> LogPosition {
        self.synced.get()
    }

    /// How far the promise of the flush mode, or of the Raft group, holds.
    pub fn safe(&self) -> LogPosition {
        let here = self.buffer.borrow().staged().unwrap_or(self.synced.get());
        self.committed.get().map_or(here, |(_, end)| here.min(end))
    }

    /// The last closed frame.
    pub fn link(&self) -> Link {
        self.buffer.borrow().link()
    }

    pub fn recent_link(&self, sequence: Sequence) -> Option<Link> {
        self.buffer.borrow().recent_link(sequence)
    }

    /// The last frame that can never be cut. Only a Raft member has others.
    pub fn committed(&self) -> Sequence {
        self.committed
            .get()
            .map_or(Sequence(u64::MAX), |(sequence, _)| sequence)
    }

    /// Takes the Raft group's word that this frame, which the log holds, is committed.
    pub fn commit(&self, sequence: Sequence) {
        if let Some((_, end)) = self.committed.get().filter(|known| known.0.0 < sequence.0) {
            self.committed.set(Some((
                sequence,
                self.recent_link(sequence).map_or(end, |link| link.end),
            )));
            self.progress.notify();
        }
    }

    /// Writes the empty frame that starts a term.
    pub fn begin_term(&self, term: Term) -> Link {
        self.open_term(term, 0);
        self.close_frame()
    }

    fn open_term(&self, term: Term, bytes: usize) {
        assert!(
            !self.has_open_frame() && term > self.link().term,
            "{term:?} after {:?}",
            self.link()
        );
        self.buffer.borrow_mut().term = term;
        self.reserve(bytes);
    }

    /// Adds a frame of another's, which must continue the log. [`close_frame`](Self::close_frame) sends it on its way.
    pub fn append_frame(&self, frame: &Frame<'_>) {
        self.buffer
            .borrow_mut()
            .append_frame(frame, self.written.get());
        self.progress.notify();
    }

    /// The base of the newest segment that has its file.
    pub fn last_file(&self) -> LogPosition {
        self.segment.borrow().0
    }

    pub fn sync_latency(&self) -> LatencyHistogram {
        self.sync_latency.borrow().clone()
    }

    /// Whether the next segment can be had now.
    pub fn spare(&self) -> Result<(), NoSpare> {
        self.spare
            .borrow()
            .as_ref()
            .map(drop)
            .map_err(|&reason| reason)
    }

    /// Whether accepted bytes are waiting for space. Only a filesystem that overwrites elsewhere, or an
    /// append larger than a segment, can bring that about.
    pub fn write_lacks_space(&self) -> bool {
        self.write_lacks_space.get()
    }

    /// Makes room for entries of `bytes` in all, in one frame, and gives the position of the first.
    pub fn reserve(&self, bytes: usize) -> LogPosition {
        let mut buffer = self.buffer.borrow_mut();
        buffer.reserve(bytes, self.written.get());
        self.progress.notify();
        buffer.tail.end()
    }

    pub fn append<'a>(&self, meta: Meta, record: Option<Record<'a>>) -> Entry<'a> {
        self.buffer.borrow_mut().append(meta, record)
    }

    pub fn has_open_frame(&self) -> bool {
        self.buffer.borrow().has_open_frame()
    }

    /// Closes the open frame, if there is one, and sends it on its way to safety.
    pub fn close_frame(&self) -> Link {
        let was_safe = self.safe();
        let link = {
            let mut buffer = self.buffer.borrow_mut();
            buffer.close_frame();
            buffer.stage(self.written.get());
            buffer.link()
        };
        if self.safe() > was_safe {
            self.progress.notify();
        }

        if self.has_write_work() {
            self.write_work.notify();
        }
        link
    }

    /// Ends the segment here. There must be a [spare](Self::spare).
    pub fn roll(&self) -> Link {
        let link = self.close_frame();
        let spare = self
            .spare
            .replace(Err(NoSpare::Allocating))
            .expect("the caller saw a spare");
        self.rolls.borrow_mut().push_back((link.end, spare));
        self.write_work.notify();
        self.spare_work.notify();
        link
    }

    /// Resolves once all that has been accepted so far is synced, whatever the flush mode.
    pub async fn sync(&self) -> Result<(), AppendError> {
        let end = self.close_frame().end;
        self.supervisor.unless_ended(self.sync_through(end)).await
    }

    /// Syncs and records a clean stop. Nothing may be appended from here on. No file changes while the result is held.
    pub async fn close(&self) -> Result<[Permit<'_>; 2]> {
        self.sync().await?;
        self.supervisor
            .unless_ended(self.progress.until(|| self.rolls.borrow().is_empty()))
            .await?;
        self.supervisor
            .unless_ended(self.write_checkpoint(true))
            .await??;
        Ok([
            self.checkpointing.acquire().await,
            self.resizing.acquire().await,
        ])
    }

    /// Lets another log open the files. The tasks must have ended.
    pub fn release_files(&self) {
        self.segment.borrow_mut().1.release();
        self.checkpoint_file.borrow_mut().file.release();
    }

    /// The bytes from `position` to at least the end of its frame, if they are still in memory.
    /// If they are not, they are written.
    pub fn in_memory(&self, position: LogPosition) -> Option<Ref<'_, [u8]>> {
        Ref::filter_map(self.buffer.borrow(), |buffer| {
            buffer.tail.bytes_from(position)
        })
        .ok()
    }

    pub fn memory_start(&self) -> LogPosition {
        self.buffer.borrow().tail.start()
    }
}
