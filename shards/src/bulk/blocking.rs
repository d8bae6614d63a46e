//! A shard's world on plain blocking calls, for work that has a thread to itself.

use std::fs::{self, OpenOptions};
use std::future::ready;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures_lite::future::block_on;

use crate::directory::Directory;
use crate::env::{
    Access, BLOCK_BYTES, Disk, File, Io, LocalBoxFuture, Mapping, Priority, ReadBytes, Tasks,
};

/// Every call that would change it fails.
pub(crate) fn read_only(path: &Path) -> Directory {
    Directory(Rc::new(Folder {
        path: path.to_owned(),
        is_writable: false,
    }))
}

pub(crate) fn writable(path: &Path) -> Directory {
    Directory(Rc::new(Folder {
        path: path.to_owned(),
        is_writable: true,
    }))
}

/// Runs a task to its end when it is spawned.
pub(crate) struct Inline;

impl Tasks for Inline {
    fn spawn(&self, _: Priority, task: LocalBoxFuture<'static, ()>) {
        block_on(task);
    }

    fn yield_if_needed(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(ready(()))
    }
}

fn done<'a, T: 'a>(work: impl FnOnce() -> io::Result<T>) -> Io<'a, T> {
    Box::pin(ready(work()))
}

struct Folder {
    path: PathBuf,
    is_writable: bool,
}

impl Folder {
    fn to_change(&self, name: &str) -> io::Result<PathBuf> {
        match self.is_writable {
            true => Ok(self.path.join(name)),
            false => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        }
    }
}

impl Disk for Folder {
    fn path(&self) -> &Path {
        &self.path
    }

    fn list(&self) -> Io<'_, Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        done(|| fs::read_dir(&self.path)?.map(|it| it.map(name)).collect())
    }

    fn open<'a>(&'a self, name: &'a str, access: Access) -> Io<'a, Rc<dyn File>> {
        done(|| {
            let file = match access {
                Access::Read => fs::File::open(self.path.join(name)),
                Access::Create => fs::File::create(self.to_change(name)?),
                Access::Write => OpenOptions::new()
                    .read(true)
                    .write(true)
                    .open(self.to_change(name)?),
                Access::WriteThrough => Err(io::ErrorKind::Unsupported.into()),
            };
            Ok(Rc::new(Plain(file?)) as Rc<dyn File>)
        })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        done(|| fs::rename(self.to_change(from)?, self.to_change(to)?))
    }

    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()> {
        done(|| fs::remove_file(self.to_change(name)?))
    }

    fn sync(&self) -> Io<'_, ()> {
        done(|| fs::File::open(&self.path)?.sync_all())
    }

    /// A private copy of a file that exists.
    fn map<'a>(&'a self, name: &'a str, _: usize) -> Io<'a, Box<dyn Mapping>> {
        done(|| {
            let path = self.path.join(name);
            let id = crate::runtime::mapping_id(&fs::metadata(&path)?);
            Ok(Box::new(Loaded(fs::read(path)?, id)) as Box<dyn Mapping>)
        })
    }
}

struct Plain(fs::File);

impl File for Plain {
    fn read_at(&self, offset: u64, bytes: usize) -> Io<'_, ReadBytes> {
        done(|| {
            let held = self.0.metadata()?.len().saturating_sub(offset);
            let mut content = vec![0; held.min(bytes as u64) as usize];
            self.0.read_exact_at(&mut content, offset)?;
            Ok(Box::new(content) as ReadBytes)
        })
    }

    fn write_at(&self, offset: u64, parts: &[&[u8]]) -> Io<'_, usize> {
        let mut content = parts.concat();
        content.resize(content.len().next_multiple_of(BLOCK_BYTES), 0);
        done(|| {
            self.0
                .write_all_at(&content, offset)
                .map(|()| content.len())
        })
    }

    fn sync(&self) -> Io<'_, ()> {
        done(|| self.0.sync_data())
    }

    fn size(&self) -> Io<'_, u64> {
        done(|| Ok(self.0.metadata()?.len()))
    }

    fn allocate(&self, bytes: u64) -> Io<'_, ()> {
        done(|| allocate(&self.0, bytes))
    }

    fn truncate(&self, bytes: u64) -> Io<'_, ()> {
        done(|| self.0.set_len(bytes))
    }
}

pub(super) fn allocate(file: &fs::File, bytes: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, bytes) {
        Err(rustix::io::Errno::OPNOTSUPP) => file.set_len(bytes),
        allocated => Ok(allocated?),
    }
}

struct Loaded(Vec<u8>, u64);

impl Mapping for Loaded {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..offset + bytes.len()].copy_from_slice(bytes);
    }

    fn id(&self) -> u64 {
        self.1
    }
}
