//! A disk that does everything that the traits in `env` allow, and fails on request.
//!
//! - Every operation takes its own time, so those in flight end in any order.
//! - Two writes in flight must not share a block.
//! - A sync covers what had ended when it began.
//! - A power cut keeps or drops each unsynced creation, rename and removal on its own.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::env::{Access, BLOCK_BYTES, Disk, File, Io, Mapping, ReadBytes};

use super::inode::{Inode, Luck};
use super::{World, trace};

/// More than any segment. Files are not sparse here, so a write far beyond it would take all memory.
const FILE_BYTES_MAX: usize = 256 << 20;

type Node = Rc<RefCell<Inode>>;
type Names = BTreeMap<String, Node>;

/// Strikes once, after it is [armed](SimDisk::arm).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// Changes nothing: it marks a moment, in the middle of some I/O, for a crash.
    Tripwire,
    /// The same, at a change to the directory.
    NamingTripwire,
    FailedSync,
    IoError,
    /// A read returns a wrong bit, and the next one the right one.
    MisreadBit,
    /// Not armed: it strikes whenever something is refused for lack of space.
    NoSpace,
}

#[derive(Clone)]
pub struct SimDisk(Rc<Device>);

struct Device {
    world: Rc<World>,
    latency_micros: u64,
    /// Overwriting takes space too.
    copies_on_write: bool,
    capacity: Cell<usize>,
    is_hung: Cell<bool>,
    power_cuts: Cell<u64>,
    /// How many reads there have been, and their bytes.
    reads: Cell<(usize, usize)>,
    names: RefCell<Names>,
    durable_names: RefCell<Names>,
    unsynced_names: RefCell<VecDeque<(u64, Naming)>>,
    /// Each with the number of chances that it lets pass.
    armed: RefCell<BTreeMap<Fault, u64>>,
    struck: RefCell<BTreeMap<Fault, u64>>,
}

/// One atomic change to the directory.
struct Naming {
    unlink: Option<String>,
    link: Option<(String, Node)>,
}

impl Naming {
    fn apply(&self, names: &mut Names) {
        if let Some(name) = &self.unlink {
            names.remove(name);
        }
        names.extend(self.link.clone());
    }
}

impl SimDisk {
    pub fn new(world: &Rc<World>) -> Self {
        Self(Rc::new(Device {
            world: world.clone(),
            latency_micros: world.pick(&[50, 300, 2_000]),
            copies_on_write: world.one_in(4),
            capacity: Cell::new(usize::MAX),
            is_hung: Cell::new(false),
            power_cuts: Cell::new(0),
            reads: Cell::default(),
            names: RefCell::default(),
            durable_names: RefCell::default(),
            unsynced_names: RefCell::default(),
            armed: RefCell::default(),
            struck: RefCell::default(),
        }))
    }

    pub fn arm(&self, fault: Fault, chances_to_pass: u64) {
        self.0.armed.borrow_mut().insert(fault, chances_to_pass);
    }

    /// While it is hung, no call ends.
    pub fn set_hung(&self, is_hung: bool) {
        self.0.is_hung.set(is_hung);
    }

    pub fn copies_on_write(&self) -> bool {
        self.0.copies_on_write
    }

    pub fn disarm(&self) {
        self.0.armed.take();
    }

    /// Since [`forget_strikes`](Self::forget_strikes).
    pub fn strikes(&self, fault: Fault) -> u64 {
        self.0.struck.borrow().get(&fault).copied().unwrap_or(0)
    }

    pub fn has_struck(&self, fault: Fault) -> bool {
        self.strikes(fault) > 0
    }

    pub fn is_tripped(&self) -> bool {
        self.has_struck(Fault::Tripwire) || self.has_struck(Fault::NamingTripwire)
    }

    pub fn forget_strikes(&self) {
        self.0.struck.take();
    }

    /// Lets others take all but `bytes` of the free space, or with `None` give it back.
    pub fn leave_free(&self, bytes: Option<usize>) {
        trace!(self.0.world, "free space: {bytes:?}");
        self.0
            .capacity
            .set(bytes.map_or(usize::MAX, |bytes| self.0.used() + bytes));
    }

    /// How many reads there have been since the last call, and their bytes.
    pub fn take_reads(&self) -> (usize, usize) {
        self.0.reads.take()
    }

    pub fn used_bytes(&self) -> usize {
        self.0.used()
    }

    /// No process may be running.
    pub fn cut_power(&self) {
        let Device {
            world,
            names,
            durable_names,
            unsynced_names,
            ..
        } = &*self.0;
        trace!(world, "POWER CUT");
        self.0.power_cuts.update(|count| count + 1);
        let (luck, mut durable) = (Luck::draw(world), durable_names.borrow_mut());
        for (_, naming) in unsynced_names.take() {
            match luck.keeps(world) {
                true => naming.apply(&mut durable),
                false => world.count("disk: directory changes dropped"),
            }
        }
        durable
            .values()
            .for_each(|node| node.borrow_mut().cut_power(world));
        names.replace(durable.clone());
    }

    pub fn names(&self) -> Vec<String> {
        self.0.names.borrow().keys().cloned().collect()
    }

    /// Empty if there is no such file.
    pub fn content(&self, name: &str) -> Vec<u8> {
        self.0
            .find(name)
            .map(|node| node.borrow().bytes.clone())
            .unwrap_or_default()
    }

    /// Changes a byte at rest, if it is there or a power cut can bring it back.
    pub fn set_byte(&self, name: &str, offset: usize, byte: u8) {
        trace!(self.0.world, "byte {offset} of {name} becomes {byte}");
        for names in [&self.0.names, &self.0.durable_names] {
            if let Some(node) = names.borrow().get(name) {
                node.borrow_mut().set(offset, byte);
            }
        }
    }

    pub fn ruin_sectors(&self, name: &str) {
        self.0.find(name).unwrap().borrow_mut().has_bad_sectors = true;
    }

    /// Renames a good copy into the file's place. Whoever has it open keeps the old one.
    pub fn restore(&self, name: &str) {
        let mut copy = Inode::default();
        copy.write(0, &self.content(name));
        copy.sync_through(copy.version());
        self.0.change(Naming {
            unlink: None,
            link: Some((name.to_owned(), Rc::new(RefCell::new(copy)))),
        });
    }

    /// Deletes a file as an operator would.
    pub fn delete(&self, name: &str) {
        trace!(self.0.world, "{name} is deleted");
        self.0.change(Naming {
            unlink: Some(name.to_owned()),
            link: None,
        });
    }
}

impl Device {
    fn used(&self) -> usize {
        self.names
            .borrow()
            .values()
            .map(|node| node.borrow().bytes.len())
            .sum()
    }

    fn free(&self) -> usize {
        self.capacity.get().saturating_sub(self.used())
    }

    fn find(&self, name: &str) -> io::Result<Node> {
        let found = self.names.borrow().get(name).cloned();
        found.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn change(&self, naming: Naming) {
        naming.apply(&mut self.names.borrow_mut());
        self.unsynced_names
            .borrow_mut()
            .push_back((self.world.next_serial(), naming));
        self.strikes(Fault::NamingTripwire);
    }

    fn create(&self, name: &str) -> io::Result<Node> {
        if self.free() == 0 && self.world.one_in(2) {
            return Err(self.no_space());
        }
        let node = Node::default();
        self.change(Naming {
            unlink: None,
            link: Some((name.to_owned(), node.clone())),
        });
        Ok(node)
    }

    fn grow(&self, node: &Node, size: usize) -> io::Result<()> {
        let (old, free) = (node.borrow().bytes.len(), self.free());
        if size.saturating_sub(old) > free {
            node.borrow_mut().resize(old + free - free % BLOCK_BYTES);
            return Err(self.no_space());
        }
        node.borrow_mut().resize(size.max(old));
        Ok(())
    }

    fn strikes(&self, fault: Fault) -> bool {
        let mut armed = self.armed.borrow_mut();
        match armed.get_mut(&fault) {
            None => return false,
            Some(0) => drop(armed.remove(&fault)),
            Some(chances) => {
                *chances -= 1;
                return false;
            }
        }
        self.note(fault);
        true
    }

    fn note(&self, fault: Fault) {
        trace!(self.world, "FAULT {fault:?}");
        *self.struck.borrow_mut().entry(fault).or_default() += 1;
        self.world.count(match fault {
            Fault::Tripwire | Fault::NamingTripwire => "disk: tripwires",
            Fault::FailedSync => "disk: failed syncs",
            Fault::IoError => "disk: I/O errors",
            Fault::MisreadBit => "disk: misread bits",
            Fault::NoSpace => "disk: no space",
        });
    }

    fn no_space(&self) -> io::Error {
        self.note(Fault::NoSpace);
        io::ErrorKind::StorageFull.into()
    }

    async fn pause(&self) {
        while self.is_hung.get() {
            self.world.sleep(Duration::from_millis(100)).await;
        }
        self.strikes(Fault::Tripwire);
        let slowness = if self.world.one_in(40) { 50 } else { 1 };
        let micros = self.world.draw(..=self.latency_micros * slowness);
        self.world.work(Duration::from_micros(micros)).await;
    }

    /// Does `effect` at some moment between the call and its end, unless `fault` strikes.
    async fn operate<T>(
        &self,
        fault: Fault,
        effect: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        self.pause().await;
        if self.strikes(fault) {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        let result = effect();
        if self.world.one_in(3) {
            self.pause().await;
        }
        result
    }
}

impl Disk for SimDisk {
    fn path(&self) -> &Path {
        Path::new("shard")
    }

    fn list(&self) -> Io<'_, Vec<String>> {
        Box::pin(self.0.operate(Fault::IoError, || {
            Ok(self.names().into_iter().rev().collect())
        }))
    }

    fn open<'a>(&'a self, name: &'a str, access: Access) -> Io<'a, Rc<dyn File>> {
        Box::pin(self.0.operate(Fault::IoError, move || {
            let device = self.0.clone();
            trace!(device.world, "  open {name} {access:?}");
            let node = match access {
                Access::Create => device.create(name)?,
                Access::Read | Access::Write | Access::WriteThrough => device.find(name)?,
            };
            if matches!(access, Access::Write | Access::WriteThrough) || device.world.one_in(2) {
                node.borrow_mut().land_late_writes(&device.world);
            }
            Ok(Rc::new(SimFile {
                device,
                node,
                access,
                name: name.to_owned(),
            }) as Rc<dyn File>)
        }))
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        Box::pin(self.0.operate(Fault::IoError, move || {
            trace!(self.0.world, "  rename {from} to {to}");
            let link = Some((to.to_owned(), self.0.find(from)?));
            if self.0.copies_on_write && self.0.free() == 0 {
                return Err(self.0.no_space());
            }
            self.0.change(Naming {
                unlink: Some(from.to_owned()),
                link,
            });
            Ok(())
        }))
    }

    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()> {
        Box::pin(self.0.operate(Fault::IoError, move || {
            self.0.find(name).map(|_| self.delete(name))
        }))
    }

    fn sync(&self) -> Io<'_, ()> {
        let began = self.0.world.next_serial();
        Box::pin(self.0.operate(Fault::FailedSync, move || {
            trace!(self.0.world, "  sync the directory");
            let mut unsynced = self.0.unsynced_names.borrow_mut();
            let covered = unsynced.partition_point(|change| change.0 < began);
            for (_, naming) in unsynced.drain(..covered) {
                naming.apply(&mut self.0.durable_names.borrow_mut());
            }
            Ok(())
        }))
    }

    fn map<'a>(&'a self, name: &'a str, bytes: usize) -> Io<'a, Box<dyn Mapping>> {
        Box::pin(self.0.operate(Fault::IoError, move || {
            trace!(self.0.world, "  map {name}, {bytes} bytes");
            let node = self.0.find(name).or_else(|_| self.0.create(name))?;
            if node.borrow().bytes.len() != bytes {
                node.borrow_mut().resize(0);
                self.0.grow(&node, bytes)?;
            }
            let bytes = node.borrow().bytes.clone();
            let id = 1 + self.0.power_cuts.get();
            Ok(Box::new(SimMapping { node, bytes, id }) as Box<dyn Mapping>)
        }))
    }
}

struct SimMapping {
    node: Node,
    bytes: Vec<u8>,
    id: u64,
}

impl Mapping for SimMapping {
    fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
        self.node.borrow_mut().write(offset, bytes);
    }

    fn id(&self) -> u64 {
        self.id
    }
}

struct SimFile {
    device: Rc<Device>,
    node: Node,
    access: Access,
    /// When it was opened.
    name: String,
}

/// A write that becomes a late one if it is dropped before it has landed.
struct InFlight<'a> {
    node: &'a Node,
    range: Range<usize>,
    bytes: Option<Vec<u8>>,
}

impl<'a> InFlight<'a> {
    fn begin(node: &'a Node, offset: usize, bytes: Vec<u8>) -> Self {
        let (range, others) = (
            offset..offset + bytes.len(),
            &mut node.borrow_mut().in_flight,
        );
        assert!(
            (others.iter()).all(|other| other.end <= range.start || range.end <= other.start),
            "a write of {range:?} beside those of {others:?}"
        );
        others.push(range.clone());
        let bytes = Some(bytes);
        Self { node, range, bytes }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        let mut node = self.node.borrow_mut();
        node.in_flight.retain(|other| *other != self.range);
        let late = self.bytes.take().map(|bytes| (self.range.start, bytes));
        node.late.extend(late);
    }
}

impl SimFile {
    fn land(&self, offset: usize, bytes: &[u8]) -> io::Result<usize> {
        let (device, world) = (&self.device, &self.device.world);
        if offset > FILE_BYTES_MAX {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let owned = match device.copies_on_write {
            true => 0,
            false => self.node.borrow().bytes.len().saturating_sub(offset),
        };
        let mut blocks = bytes.len().min(owned.saturating_add(device.free())) / BLOCK_BYTES;
        if blocks == 0 {
            return Err(device.no_space());
        }
        if blocks > 1 && world.one_in(8) {
            blocks = 1 + world.below(blocks - 1);
            world.count("disk: short writes");
        }
        let bytes = &bytes[..blocks * BLOCK_BYTES];
        trace!(
            world,
            "  write {} {offset}..{}",
            self.name,
            offset + bytes.len()
        );
        world.absorb(crc32fast::hash(bytes).into());
        self.node.borrow_mut().write(offset, bytes);
        Ok(bytes.len())
    }
}

impl File for SimFile {
    fn read_at(&self, offset: u64, bytes: usize) -> Io<'_, ReadBytes> {
        let (offset, world) = (offset as usize, &self.device.world);
        assert!(
            offset.is_multiple_of(BLOCK_BYTES) && bytes.is_multiple_of(BLOCK_BYTES),
            "an unaligned read"
        );
        assert_ne!(
            self.access,
            Access::Create,
            "{} is open for writing only",
            self.name
        );
        Box::pin(self.device.operate(Fault::IoError, move || {
            let node = self.node.borrow();
            if node.has_bad_sectors {
                self.device.note(Fault::IoError);
                return Err(io::Error::from_raw_os_error(libc::EIO));
            }
            let rest = node.bytes.get(offset..).unwrap_or_default();
            let mut read = rest[..bytes.min(rest.len())].to_vec();
            (self.device.reads).update(|(count, total)| (count + 1, total + read.len()));
            trace!(
                world,
                "  read {} {offset}..{}",
                self.name,
                offset + read.len()
            );
            if !read.is_empty() && self.device.strikes(Fault::MisreadBit) {
                let used = read.iter().rposition(|&byte| byte != 0).unwrap_or(0);
                read[world.below(used + 1)] ^= 1 << world.below(8);
            }
            Ok(Box::new(read) as ReadBytes)
        }))
    }

    fn write_at(&self, offset: u64, parts: &[&[u8]]) -> Io<'_, usize> {
        assert!(
            offset.is_multiple_of(BLOCK_BYTES as u64),
            "an unaligned write"
        );
        assert_ne!(
            self.access,
            Access::Read,
            "{} is open for reading only",
            self.name
        );
        let mut bytes = parts.concat();
        bytes.extend_from_slice(
            &[0; BLOCK_BYTES][..bytes.len().next_multiple_of(BLOCK_BYTES) - bytes.len()],
        );
        Box::pin(async move {
            let mut in_flight = InFlight::begin(&self.node, offset as usize, bytes);
            let land = || self.land(offset as usize, &in_flight.bytes.take().unwrap());
            let size = self.node.borrow().bytes.len();
            let written = self.device.operate(Fault::IoError, land).await?;
            if self.node.borrow().in_flight[0] != in_flight.range {
                self.device
                    .world
                    .count("disk: writes that overtook another");
            }
            if self.access == Access::WriteThrough && offset as usize + written <= size {
                self.sync().await?;
            }
            Ok(written)
        })
    }

    fn sync(&self) -> Io<'_, ()> {
        let version = self.node.borrow().version();
        Box::pin(self.device.operate(Fault::FailedSync, move || {
            trace!(self.device.world, "  sync {}", self.name);
            self.node.borrow_mut().sync_through(version);
            Ok(())
        }))
    }

    fn size(&self) -> Io<'_, u64> {
        Box::pin(
            self.device
                .operate(Fault::IoError, || Ok(self.node.borrow().bytes.len() as u64)),
        )
    }

    fn allocate(&self, bytes: u64) -> Io<'_, ()> {
        Box::pin(self.device.operate(Fault::IoError, move || {
            self.device.grow(&self.node, bytes as usize)
        }))
    }

    fn truncate(&self, bytes: u64) -> Io<'_, ()> {
        Box::pin(self.device.operate(Fault::IoError, move || {
            trace!(self.device.world, "  truncate {} to {bytes}", self.name);
            self.node.borrow_mut().resize(bytes as usize);
            Ok(())
        }))
    }
}
