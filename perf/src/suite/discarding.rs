//! A disk that is never the limit: it drops what is written to segments, and keeps every other file.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use corestage_shards::env::{Access, BLOCK_BYTES, Disk, File, Io, Mapping, ReadBytes};

pub struct Discarding(pub Rc<dyn Disk>);

impl Disk for Discarding {
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn list(&self) -> Io<'_, Vec<String>> {
        self.0.list()
    }

    fn open<'a>(&'a self, name: &'a str, access: Access) -> Io<'a, Rc<dyn File>> {
        Box::pin(async move {
            let file = self.0.open(name, access).await?;
            if !name.ends_with(".log") && !name.starts_with("spare-") {
                return Ok(file);
            }
            let buffer = RefCell::default();
            Ok(Rc::new(Segment { file, buffer }) as Rc<dyn File>)
        })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        self.0.rename(from, to)
    }

    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()> {
        self.0.remove(name)
    }

    fn sync(&self) -> Io<'_, ()> {
        self.0.sync()
    }

    fn map<'a>(&'a self, name: &'a str, bytes: usize) -> Io<'a, Box<dyn Mapping>> {
        self.0.map(name, bytes)
    }
}

struct Segment {
    file: Rc<dyn File>,
    /// A write is still copied once, as it is for a real disk.
    buffer: RefCell<Vec<u8>>,
}

impl File for Segment {
    fn read_at(&self, offset: u64, bytes: usize) -> Io<'_, ReadBytes> {
        self.file.read_at(offset, bytes)
    }

    fn write_at(&self, _offset: u64, parts: &[&[u8]]) -> Io<'_, usize> {
        let mut buffer = self.buffer.borrow_mut();
        buffer.clear();
        parts.iter().for_each(|part| buffer.extend_from_slice(part));
        let bytes = std::hint::black_box(&*buffer).len();
        Box::pin(async move { Ok(bytes.next_multiple_of(BLOCK_BYTES)) })
    }

    fn sync(&self) -> Io<'_, ()> {
        self.file.sync()
    }

    fn size(&self) -> Io<'_, u64> {
        self.file.size()
    }

    fn allocate(&self, bytes: u64) -> Io<'_, ()> {
        self.file.allocate(bytes)
    }

    fn truncate(&self, bytes: u64) -> Io<'_, ()> {
        self.file.truncate(bytes)
    }
}
