//! One shard's append-only log.
//!
//! - `synced <= written <= framed <= accepted`, and none falls while the log is open.
//! - What lies below [`Log::safe`] may be acknowledged and shown. It is never only in private memory.
//! - A segment file gets its name only when the one before it is whole and synced. So only the last
//!   segment can have a torn tail.
//! - The space for a segment is allocated before the first byte for it is accepted.

mod buffer;
pub(crate) mod checkpoint;
pub(crate) mod entry;
pub(crate) mod frame;
pub(crate) mod repairs;
pub(crate) mod ring;
pub(crate) mod scan;
mod tail;
mod writer;

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use self::buffer::Buffer;
use self::checkpoint::{Checkpoint, CheckpointFile};
use self::entry::{Entry, Meta};
use self::frame::Link;
use self::ring::Ring;
use self::tail::Tail;
use crate::checksum::Salt;
use crate::directory::{Directory, NamedFile, RING};
use crate::env::{Clock, Env};
use crate::error::Result;
use crate::life::Life;
use crate::record::Record;
use crate::signal::{Permits, Signal};
use crate::{FlushMode, LatencyHistogram, LogPosition, Refusal, ShardConfig};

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
    clock: Rc<dyn Clock>,
    life: Rc<Life>,
    flush_mode: FlushMode,
    flush_interval: Duration,
    segment_bytes: u64,
    /// Without a reason to hurry, a write waits until it is this large.
    write_bytes_min: u64,

    buffer: RefCell<Buffer>,
    written: Cell<LogPosition>,
    synced: Cell<LogPosition>,
    /// Somebody waits for the log to be synced this far.
    sync_wanted: Cell<LogPosition>,
    /// The segment that is being written, which lags the one being filled by `rolls`.
    segment: RefCell<(LogPosition, NamedFile)>,
    rolls: RefCell<VecDeque<(LogPosition, Spare)>>,
    spare: RefCell<Result<Spare, NoSpare>>,
    write_lacks_space: Cell<bool>,
    checkpoint_file: CheckpointFile,
    checkpoint: Cell<Checkpoint>,
    checkpointing: Permits,
    sync_latency: RefCell<LatencyHistogram>,

    write_work: Signal,
    sync_work: Signal,
    spare_work: Signal,
    /// A frame was opened, a watermark moved, or the space for appends changed.
    pub progress: Signal,
}

impl Log {
    /// Takes over from recovery. When this returns, all that was recovered is synced, and behind it lies the
    /// empty frame of a new term, so that no frame left over from an earlier run can ever continue the log.
    pub async fn start(
        env: &Env,
        life: &Rc<Life>,
        config: &ShardConfig,
        recovered: Recovered,
    ) -> Result<Rc<Self>> {
        let Recovered {
            base,
            file,
            written,
            mut last_block,
            staged,
            link,
            checkpoint,
        } = recovered;
        let (directory, salt) = (
            Directory(env.disk.clone()),
            Salt::new(config.store_id, config.id),
        );
        last_block.extend_from_slice(&staged);
        last_block.shrink_to_fit();
        let log = Rc::new(Self {
            clock: env.clock.clone(),
            life: life.clone(),
            flush_mode: config.flush_mode,
            flush_interval: config.flush_interval,
            segment_bytes: config.segment_bytes,
            write_bytes_min: (config.ring_bytes as u64 / 8).min(writer::WRITE_BYTES / 2),
            buffer: RefCell::new(Buffer::new(
                salt,
                Tail::new(link.end, last_block, config.cache_bytes / 2),
                link,
            )),
            written: Cell::new(written),
            synced: Cell::new(written),
            sync_wanted: Cell::new(written),
            segment: RefCell::new((base, file)),
            rolls: RefCell::default(),
            spare: RefCell::new(Err(NoSpare::Allocating)),
            write_lacks_space: Cell::new(false),
            checkpoint_file: CheckpointFile::open(&directory, salt).await?,
            checkpoint: Cell::new(checkpoint),
            checkpointing: Permits::new(1),
            sync_latency: RefCell::default(),
            write_work: Signal::default(),
            sync_work: Signal::default(),
            spare_work: Signal::default(),
            progress: Signal::default(),
            directory,
        });
        log.begin_term().await?;
        match config.flush_mode {
            FlushMode::Async => {
                let ring = Ring(log.directory.map(RING, config.ring_bytes).await?);
                log.buffer.borrow_mut().stage_in(ring);
            }
            FlushMode::Sync => log.directory.remove(RING).await?,
        }
        log.spawn_tasks();
        Ok(log)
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

    /// How far the flush mode's promise holds.
    pub fn safe(&self) -> LogPosition {
        self.buffer.borrow().staged().unwrap_or(self.synced.get())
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
        let link = {
            let mut buffer = self.buffer.borrow_mut();
            buffer.close_frame();
            buffer.stage(self.written.get());
            buffer.link()
        };
        if self.flush_mode == FlushMode::Sync {
            self.sync_wanted.set(link.end);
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
    pub async fn sync(&self) -> Result<(), Refusal> {
        let end = self.close_frame().end;
        self.life.unless_ended(self.sync_through(end)).await
    }

    /// Syncs and records a clean stop. Nothing may be appended from here on.
    pub async fn close(&self) -> Result<()> {
        self.sync().await?;
        self.life
            .unless_ended(self.progress.until(|| self.rolls.borrow().is_empty()))
            .await?;
        self.write_checkpoint(true).await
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
