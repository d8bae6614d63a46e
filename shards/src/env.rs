//! What a shard needs from the world: a disk, a clock and somewhere to run tasks.
//!
//! [`crate::runtime`] implements these on io_uring or epoll; the simulator implements them from a seed.

use std::io;
use std::ops::Deref;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

pub use futures_util::future::LocalBoxFuture;

use crate::Timestamp;

/// Every read and write starts at a multiple of this and spans a multiple of it.
pub const BLOCK_BYTES: usize = 4096;

pub type Io<'a, T> = LocalBoxFuture<'a, io::Result<T>>;
/// Bytes read from a file, in whatever memory the disk delivered them.
pub type ReadBytes = Box<dyn Deref<Target = [u8]>>;

#[derive(Clone)]
pub struct Env {
    pub disk: Rc<dyn Disk>,
    pub clock: Rc<dyn Clock>,
    pub tasks: Rc<dyn Tasks>,
}

/// One flat directory. A creation, rename or removal survives a power cut only after [`Disk::sync`].
pub trait Disk {
    /// For messages only.
    fn path(&self) -> &Path;
    fn list(&self) -> Io<'_, Vec<String>>;
    fn open<'a>(&'a self, name: &'a str, access: Access) -> Io<'a, Rc<dyn File>>;
    /// Replaces `to` atomically. Open files stay usable.
    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()>;
    /// Open files stay usable.
    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()>;
    fn sync(&self) -> Io<'_, ()>;
    /// Maps a file of exactly `bytes` bytes. An existing file of that size keeps its content; any
    /// other is made anew, filled with zeros.
    fn map<'a>(&'a self, name: &'a str, bytes: usize) -> Io<'a, Box<dyn Mapping>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Reads and writes an existing file, once no write of an earlier process can still land in it.
    Write,
    /// As `Write`, and what a write has written survives a power cut with no [`File::sync`], unless it
    /// has grown the file: on older kernels, ext4 syncs such a write before it changes the size.
    WriteThrough,
    /// Writes a file that starts empty, whether or not it existed.
    Create,
}

/// A file with no page cache. What was written survives kill -9, and a power cut only after [`File::sync`].
pub trait File {
    /// Comes back short only at the end of the file.
    fn read_at(&self, offset: u64, bytes: usize) -> Io<'_, ReadBytes>;
    /// Writes `parts` one after another, then zeros to the end of the block. They are copied before
    /// this returns. Gives the bytes written: whole blocks, and possibly fewer than asked for.
    fn write_at(&self, offset: u64, parts: &[&[u8]]) -> Io<'_, usize>;
    fn sync(&self) -> Io<'_, ()>;
    fn size(&self) -> Io<'_, u64>;
    /// Reserves space and grows the file to `bytes`; the new part reads as zeros.
    fn allocate(&self, bytes: u64) -> Io<'_, ()>;
    fn truncate(&self, bytes: u64) -> Io<'_, ()>;
}

/// A shared file mapping. What was written survives kill -9; a power cut keeps any mix of old and new.
pub trait Mapping {
    fn bytes(&self) -> &[u8];
    fn write(&mut self, offset: usize, bytes: &[u8]);
    /// The same for each mapping of one file, until a power cut. A copy of the file has another.
    fn id(&self) -> u64;
}

pub trait Clock {
    /// The wall clock, which may step either way.
    fn now(&self) -> Timestamp;
    /// The time since some fixed moment. It never falls.
    fn uptime(&self) -> Duration;
    fn sleep(&self, time: Duration) -> LocalBoxFuture<'static, ()>;
}

pub trait Tasks {
    /// Runs `task` to its end. It may start before this returns, so hold no borrow.
    fn spawn(&self, priority: Priority, task: LocalBoxFuture<'static, ()>);
    /// Lets other tasks run if this one has had its share of the core.
    fn yield_if_needed(&self) -> LocalBoxFuture<'static, ()>;
    /// Waits for a moment at which a short piece of bulk work holds up little else.
    fn bulk_slice(&self) -> LocalBoxFuture<'static, ()> {
        self.yield_if_needed()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Sends, and whatever they wait for.
    Normal,
    /// Gets a small share of a busy core, and all of an idle one.
    Background,
}
