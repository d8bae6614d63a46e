//! A machine: its address, its wall clock and its disks, which outlive its processes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::runtime::Space;

use crate::world::{Fault, SimDisk, World};

/// How far two clocks are apart, unless one has stepped.
pub const CLOCK_SKEW_MAX: Duration = Duration::from_millis(20);
/// What a clock that is right shows when the world begins.
pub(super) const EPOCH: Duration = Duration::from_secs(1_700_000_000);
/// A real file that stands for a simulated disk, so that removing the real directory removes the disk.
const DISK_MARK: &str = "simulated-disk";
const AMPLE_BYTES: u64 = 1 << 40;

pub struct Host {
    pub world: Rc<World>,
    pub name: String,
    pub ip: IpAddr,
    pub(super) cpus: usize,
    epoch: Cell<Duration>,
    disks: RefCell<BTreeMap<PathBuf, SimDisk>>,
    /// The filesystem's size, and what other files take of it.
    volume: Cell<(u64, u64)>,
}

impl Host {
    pub fn new(world: &Rc<World>, name: String, ip: IpAddr, cpus: usize) -> Rc<Self> {
        Rc::new(Self {
            world: world.clone(),
            name,
            ip,
            cpus,
            epoch: Cell::new(
                EPOCH + Duration::from_micros(world.draw(..CLOCK_SKEW_MAX.as_micros() as u64)),
            ),
            disks: RefCell::default(),
            volume: Cell::new((AMPLE_BYTES, 0)),
        })
    }

    /// Since 1970.
    pub fn wall_time(&self) -> Duration {
        self.epoch.get() + self.world.now()
    }

    pub fn step_clock(&self, millis: i64) {
        let step = Duration::from_millis(millis.unsigned_abs());
        self.epoch
            .update(|it| if millis < 0 { it - step } else { it + step });
    }

    pub(super) fn disk(&self, directory: &Path) -> io::Result<SimDisk> {
        let (mut disks, mark) = (self.disks.borrow_mut(), directory.join(DISK_MARK));
        if !mark.exists() {
            File::create(mark)?;
            disks.insert(directory.to_owned(), SimDisk::new(&self.world));
        }
        Ok(disks[directory].clone())
    }

    pub(super) fn cut_power(&self) {
        self.disks.borrow().values().for_each(SimDisk::cut_power);
    }

    pub fn set_disks_hung(&self, is_hung: bool) {
        self.disks
            .borrow()
            .values()
            .for_each(|it| it.set_hung(is_hung));
    }

    pub fn forget_disks(&self) {
        self.disks.take();
    }

    /// Has other files fill a filesystem of `bytes` to this percentage.
    pub fn fill(&self, bytes: u64, percent: u64) {
        let own = self.own_bytes();
        let bytes = bytes.max(own * 2);
        self.volume.set((bytes, bytes * percent / 100 - own));
    }

    /// Lets each shard's directory grow by no more than this, whatever the filesystem reports.
    pub fn limit_growth(&self, bytes: usize) {
        let disks = self.disks.borrow();
        disks.values().for_each(|it| it.leave_free(Some(bytes)));
    }

    pub fn free_space(&self) {
        self.volume.set((AMPLE_BYTES, 0));
        let disks = self.disks.borrow();
        disks.values().for_each(|it| it.leave_free(None));
    }

    pub fn has_run_out_of_space(&self) -> bool {
        let disks = self.disks.borrow();
        disks.values().any(|it| it.has_struck(Fault::NoSpace))
    }

    pub(super) fn space(&self) -> Space {
        let (bytes, others) = self.volume.get();
        let used_bytes = bytes.min(others + self.own_bytes());
        Space {
            used_bytes,
            free_bytes: bytes - used_bytes,
        }
    }

    fn own_bytes(&self) -> u64 {
        let disks = self.disks.borrow();
        disks.values().map(|it| it.used_bytes() as u64).sum()
    }
}
