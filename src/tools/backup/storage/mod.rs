//! Where backups are kept: objects with names, in a directory or in S3.

mod directory;
mod s3;

use std::time::SystemTime;
use std::{fmt, io};

use super::{Error, Result};

/// The most that is read or sent at once.
const PART_BYTES: usize = 8 << 20;

pub(super) struct Listed {
    pub name: String,
    pub bytes: u64,
    /// By the target's clock.
    pub modified: SystemTime,
}

trait Storage: Sync {
    /// All that lies below `folder`, in any order.
    fn list(&self, folder: &str) -> io::Result<Vec<Listed>>;
    fn create(&self, name: &str) -> io::Result<Box<dyn Writer + '_>>;
    /// Short where the object ends.
    fn read(&self, name: &str, offset: u64, count: usize) -> io::Result<Vec<u8>>;
    /// It need not exist.
    fn delete(&self, name: &str) -> io::Result<()>;
}

/// One that is dropped leaves nothing.
trait Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()>;
    /// The object appears whole, and is durable on return.
    fn finish(&mut self) -> io::Result<()>;
}

pub struct Target {
    place: String,
    storage: Box<dyn Storage>,
}

pub(super) struct Upload<'a> {
    target: &'a Target,
    name: &'a str,
    writer: Box<dyn Writer + 'a>,
}

impl Target {
    /// It contacts nobody yet.
    pub fn new(place: &str, may_ask_instance_metadata: bool) -> Result<Self> {
        let storage: Box<dyn Storage> = match place.split_once("://") {
            None if !place.is_empty() && !place.starts_with("s3:") => {
                Box::new(directory::Directory(place.into()))
            }
            Some((scheme, _)) if scheme.eq_ignore_ascii_case("s3") => {
                Box::new(s3::Bucket::new(place, may_ask_instance_metadata)?)
            }
            _ => return Err(Error::NoTarget(place.to_owned())),
        };
        let place = place.to_owned();
        Ok(Self { place, storage })
    }

    pub(super) fn place_of(&self, name: &str) -> String {
        format!("{}/{name}", self.place.trim_end_matches('/'))
    }

    fn failed(&self, action: &'static str, name: &str) -> impl FnOnce(io::Error) -> Error {
        move |source| Error::Target {
            action,
            place: self.place_of(name),
            source,
        }
    }

    pub(super) fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.storage
            .list(folder)
            .map_err(self.failed("list", folder))
    }

    pub(super) fn create<'a>(&'a self, name: &'a str) -> Result<Upload<'a>> {
        let writer = self
            .storage
            .create(name)
            .map_err(self.failed("write", name))?;
        Ok(Upload {
            target: self,
            name,
            writer,
        })
    }

    pub(super) fn put(&self, name: &str, content: &[u8]) -> Result<()> {
        let mut upload = self.create(name)?;
        upload.write(content)?;
        upload.finish()
    }

    /// Gives `take` the object's first `bytes`, or as many as it has.
    pub(super) fn read(
        &self,
        name: &str,
        bytes: u64,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        for offset in (0..bytes).step_by(PART_BYTES) {
            let count = (bytes - offset).min(PART_BYTES as u64) as usize;
            let part = self
                .storage
                .read(name, offset, count)
                .map_err(self.failed("read", name))?;
            take(&part)?;
            if part.len() < count {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn delete(&self, name: &str) -> Result<()> {
        self.storage
            .delete(name)
            .map_err(self.failed("delete", name))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place.fmt(f)
    }
}

impl Upload<'_> {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer
            .write(bytes)
            .map_err(self.target.failed("write", self.name))
    }

    pub fn finish(mut self) -> Result<()> {
        self.writer
            .finish()
            .map_err(self.target.failed("write", self.name))
    }
}
