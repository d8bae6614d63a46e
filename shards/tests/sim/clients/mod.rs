//! The clients of one running shard. Each call's answer is checked against the model.
//!
//! An error needs an excuse: a fault that the simulator has caused since the shard was started.

mod offsets;
mod reads;
mod verdicts;
mod writes;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::{
    AppendError, FlushMode, LogPosition, QueueKey, Shard, ShardConfig, ShardError,
};

pub use self::offsets::group;
use crate::damage::{Rot, segments};
use crate::model::{LifeId, Model};
use crate::world::{Fault, Machine, Process, World, trace};

const TOPICS: [&str; 3] = [
    "Orders",
    "Payments",
    "a-topic-whose-name-does-not-fit-inline",
];
const QUEUES_PER_TOPIC: u32 = 2;

/// What outlives a shard's processes.
pub struct Subject {
    pub machine: Rc<Machine>,
    pub model: RefCell<Model>,
    /// The one flipped bit in the log that has not been mended.
    pub rot: RefCell<Option<Rot>>,
    /// The segments whose damage a repair has given up.
    pub repaired: RefCell<Vec<String>>,
}

impl Subject {
    pub fn new(world: &Rc<World>) -> Rc<Self> {
        Rc::new(Self {
            machine: Machine::new(world),
            model: RefCell::default(),
            rot: RefCell::default(),
            repaired: RefCell::default(),
        })
    }

    /// Fewer I/O errors than that must not set a timer aside.
    pub fn has_failed_to_read_thrice(&self) -> bool {
        self.machine.disk.strikes(Fault::IoError) >= 3
    }

    /// Checks that an error of a shard, or of its start, is the simulator's doing.
    pub fn excuse(&self, error: &ShardError) {
        let disk = &self.machine.disk;
        trace!(self.machine.world, "error: {error}");
        let is_excused = match error {
            ShardError::Io { source, .. } if source.kind() == std::io::ErrorKind::StorageFull => {
                disk.has_struck(Fault::NoSpace)
            }
            ShardError::Io { action, source, .. } => {
                // A write can be its own sync.
                let failed_to_sync = *action == "write" && disk.has_struck(Fault::FailedSync);
                source.raw_os_error() == Some(libc::EIO)
                    && (disk.has_struck(Fault::IoError) || failed_to_sync)
            }
            ShardError::SyncFailed { .. } => disk.has_struck(Fault::FailedSync),
            ShardError::HeldUnreadable { .. } if self.has_failed_to_read_thrice() => true,
            ShardError::Corrupt { path, at } | ShardError::HeldUnreadable { path, at } => {
                self.machine
                    .world
                    .count("damage: reported with file and position");
                let is_here =
                    |rot: &Rot| path.ends_with(&rot.file) && rot.piece.start as u64 == *at;
                // The read that is to confirm real damage can be the one that is wrong.
                let is_rotten = self
                    .rot
                    .borrow()
                    .as_ref()
                    .is_some_and(|rot| path.ends_with(&rot.file))
                    || self
                        .repaired
                        .borrow()
                        .iter()
                        .any(|file| path.ends_with(file));
                self.rot.borrow().as_ref().is_some_and(is_here)
                    || (is_rotten && disk.has_struck(Fault::MisreadBit))
            }
            _ => false,
        };
        assert!(
            is_excused,
            "no fault explains this: {error} (the damage is {:?})",
            self.rot.borrow()
        );
    }
}

pub struct Clients {
    pub subject: Rc<Subject>,
    pub world: Rc<World>,
    pub process: Rc<Process>,
    pub shard: Rc<Shard>,
    pub config: ShardConfig,
    /// Calls that have not been answered.
    pub calls: Cell<usize>,
    pub is_closing: Cell<bool>,
    pub has_failed: Cell<bool>,
    /// An index was damaged under the running shard, perhaps right after it was rebuilt.
    pub has_spoilt_index: Cell<bool>,
    is_retiring: Cell<bool>,
    /// The start could not read the indexes that give the queues' minimums.
    minimums_may_lag: bool,
    /// Acknowledged positions that are not known to be synced, each with the idle time then.
    unsynced: RefCell<VecDeque<(LogPosition, Duration)>>,
    /// The last two different positions that the log was seen to be synced to.
    last_syncs: Cell<[LogPosition; 2]>,
}

impl Clients {
    pub fn new(
        subject: &Rc<Subject>,
        process: Rc<Process>,
        shard: Rc<Shard>,
        config: ShardConfig,
    ) -> Rc<Self> {
        let clients = Rc::new(Self {
            subject: subject.clone(),
            world: subject.machine.world.clone(),
            process,
            shard,
            config,
            calls: Cell::default(),
            is_closing: Cell::default(),
            has_failed: Cell::default(),
            has_spoilt_index: Cell::default(),
            is_retiring: Cell::default(),
            minimums_may_lag: subject.rot.borrow().is_some()
                || subject.machine.disk.has_struck(Fault::IoError)
                || subject.machine.disk.has_struck(Fault::FailedSync),
            unsynced: RefCell::default(),
            last_syncs: Cell::default(),
        });
        let watcher = clients.clone();
        clients.process.run(async move {
            let error = watcher.shard.failure().await;
            let is_full = matches!(&error, ShardError::Io { source, .. } if source.kind() == std::io::ErrorKind::StorageFull);
            assert!(!is_full, "a full disk has stopped the shard: {error}");
            watcher.subject.excuse(&error);
            watcher.world.count("shard: failures");
            watcher.has_failed.set(true);
        });
        clients
    }

    /// Runs a call beside the others.
    pub fn start(self: &Rc<Self>, call: impl AsyncFnOnce(&Rc<Self>) + 'static) {
        let clients = self.clone();
        self.calls.set(self.calls.get() + 1);
        self.process.run(async move {
            call(&clients).await;
            clients.calls.set(clients.calls.get() - 1);
        });
    }

    pub fn model(&self) -> RefMut<'_, Model> {
        self.subject.model.borrow_mut()
    }

    pub fn has_struck(&self, fault: Fault) -> bool {
        self.subject.machine.disk.has_struck(fault)
    }

    /// Whether the shard has a reason to have failed.
    pub fn may_fail(&self) -> bool {
        self.has_struck(Fault::IoError) || self.has_struck(Fault::FailedSync)
    }

    /// Checks what the shard says of itself. It holds between any two polls.
    pub fn check_state(&self) {
        let (stats, mut model) = (self.shard.stats(), self.model());
        model.expired_end = model.expired_end.max(stats.log_start);
        model.synced = model.synced.max(stats.log_synced);
        self.last_syncs.update(|syncs| match syncs {
            [_, last] if last < stats.log_synced => [last, stats.log_synced],
            _ => syncs,
        });
        let log_start = (!self.minimums_may_lag).then_some(stats.log_start);
        for queue in queues() {
            let life = model.life_of(&queue);
            if model.is_live(life) {
                model.check_range(life, self.shard.range(&queue), log_start);
                assert_eq!(
                    self.shard.committed_offset(&group(), &queue),
                    model.committed(life),
                    "in {queue}"
                );
            }
        }
        let mut unsynced = self.unsynced.borrow_mut();
        unsynced.retain(|&(position, _)| position >= stats.log_synced);
        if let Some(&(position, since)) = unsynced.front() {
            assert!(
                self.world.idle() - since <= self.config.flush_interval || self.may_be_held_up(),
                "position {position} has waited longer than the flush interval for its sync"
            );
        }
    }

    /// How far a later write proves the log to be synced, if the shard is killed now.
    pub fn proved_synced(&self) -> Option<LogPosition> {
        let (stats, files) = (self.shard.stats(), segments(&self.subject.machine));
        // The write that ends a segment leaves the proof to the next one's name.
        let is_rolling =
            files.len() != stats.segments || files[files.len() - 1].0 >= stats.log_synced.0;
        let is_writing = stats.log_end > stats.log_synced;
        (self.config.flush_mode == FlushMode::Sync && !is_rolling && !is_writing)
            .then(|| self.last_syncs.get()[0])
    }

    /// Whether the shard has a reason to keep a write waiting while the disk has nothing to do.
    fn may_be_held_up(&self) -> bool {
        self.may_fail() || self.has_struck(Fault::NoSpace)
    }

    fn pick_queue(&self) -> (QueueKey, LifeId) {
        // The first topic is the busiest, so that the others fall quiet for whole segments.
        let topic = TOPICS[self.world.pick(&[0, 0, 0, 0, 0, 1, 1, 2])];
        let queue = QueueKey::new(topic, self.world.draw(..u64::from(QUEUES_PER_TOPIC)) as u32);
        let life = self.model().life_of(&queue);
        (queue, life)
    }

    fn excuse_refusal(&self, refusal: &AppendError) {
        let is_excused = match refusal {
            AppendError::DiskFull => self.has_struck(Fault::NoSpace),
            AppendError::Stopping => self.is_closing.get(),
            AppendError::Failed => self.may_fail() || self.is_closing.get(),
            _ => false,
        };
        assert!(is_excused, "no fault explains this: {refusal}");
    }

    fn excused<T>(&self, result: Result<T, ShardError>) -> Option<T> {
        match &result {
            Ok(_) => {}
            Err(ShardError::Refused(refusal)) => self.excuse_refusal(refusal),
            Err(ShardError::CorruptIndex { .. })
                if self.has_spoilt_index.get() || self.has_struck(Fault::MisreadBit) => {}
            Err(ShardError::Io { path, .. })
                if self.has_spoilt_index.get()
                    && path.extension().is_some_and(|ending| ending == "index") => {}
            Err(error) => self.subject.excuse(error),
        }
        result.ok()
    }
}

pub fn queues() -> impl Iterator<Item = QueueKey> {
    TOPICS
        .into_iter()
        .flat_map(|topic| (0..QUEUES_PER_TOPIC).map(move |id| QueueKey::new(topic, id)))
}
