//! The least of a world that a reader needs.

use std::future::ready;
use std::io;
use std::path::Path;
use std::rc::Rc;

use crate::env::{Access, Disk, File, Io, LocalBoxFuture, Mapping, Priority, ReadBytes, Tasks};

/// A file in memory, and a read-only directory that has it under every name.
#[derive(Clone)]
pub(crate) struct OneFile(Rc<[u8]>);

impl OneFile {
    pub fn of(content: &[u8]) -> Self {
        Self(content.into())
    }
}

fn refused<'a, T: 'a>() -> Io<'a, T> {
    Box::pin(ready(Err(io::ErrorKind::Unsupported.into())))
}

impl Disk for OneFile {
    fn path(&self) -> &Path {
        Path::new("")
    }

    fn list(&self) -> Io<'_, Vec<String>> {
        refused()
    }

    fn open<'a>(&'a self, _: &'a str, _: Access) -> Io<'a, Rc<dyn File>> {
        Box::pin(ready(Ok(Rc::new(self.clone()) as _)))
    }

    fn rename<'a>(&'a self, _: &'a str, _: &'a str) -> Io<'a, ()> {
        refused()
    }

    fn remove<'a>(&'a self, _: &'a str) -> Io<'a, ()> {
        refused()
    }

    fn sync(&self) -> Io<'_, ()> {
        refused()
    }

    fn map<'a>(&'a self, _: &'a str, _: usize) -> Io<'a, Box<dyn Mapping>> {
        refused()
    }
}

impl File for OneFile {
    fn read_at(&self, offset: u64, bytes: usize) -> Io<'_, ReadBytes> {
        let rest = self.0.get(offset as usize..).unwrap_or_default();
        Box::pin(ready(Ok(
            Box::new(rest[..bytes.min(rest.len())].to_vec()) as _
        )))
    }

    fn write_at(&self, _: u64, _: &[&[u8]]) -> Io<'_, usize> {
        refused()
    }

    fn sync(&self) -> Io<'_, ()> {
        refused()
    }

    fn size(&self) -> Io<'_, u64> {
        Box::pin(ready(Ok(self.0.len() as u64)))
    }

    fn allocate(&self, _: u64) -> Io<'_, ()> {
        refused()
    }

    fn truncate(&self, _: u64) -> Io<'_, ()> {
        refused()
    }
}

impl Mapping for OneFile {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        Rc::make_mut(&mut self.0)[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// Runs each task to its end at once. No read of memory has to wait.
pub(crate) struct Inline;

impl Tasks for Inline {
    fn spawn(&self, _: Priority, task: LocalBoxFuture<'static, ()>) {
        futures_lite::future::block_on(task);
    }

    fn yield_if_needed(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(ready(()))
    }
}
