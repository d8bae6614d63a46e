//! A directory as a target.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, fadvise};

use super::{Listed, Storage, Writer};
use crate::durable;

pub(super) struct Directory(pub PathBuf);

struct Temporary {
    file: File,
    path: PathBuf,
    destination: PathBuf,
}

impl Storage for Directory {
    fn list(&self, folder: &str) -> io::Result<Vec<Listed>> {
        let mut found = Vec::new();
        for entry in unless_absent(fs::read_dir(self.0.join(folder)))?
            .into_iter()
            .flatten()
        {
            let entry = entry?;
            let name = format!("{folder}/{}", entry.file_name().to_string_lossy());
            match unless_absent(entry.metadata())? {
                Some(it) if it.is_dir() => found.extend(self.list(&name)?),
                Some(it) => found.push(Listed {
                    name,
                    bytes: it.len(),
                    modified: it.modified()?,
                }),
                None => {}
            }
        }
        Ok(found)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn Writer + '_>> {
        let destination = self.0.join(name);
        durable::create_directory(parent(&destination))?;
        let path = self
            .0
            .join(format!("{name}.{:016x}.tmp", fastrand::u64(..)));
        let file = File::create_new(&path)?;
        Ok(Box::new(Temporary {
            file,
            path,
            destination,
        }))
    }

    fn read(&self, name: &str, offset: u64, count: usize) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(self.0.join(name))?, Vec::with_capacity(count));
        file.seek(SeekFrom::Start(offset))?;
        file.take(count as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn delete(&self, name: &str) -> io::Result<()> {
        let path = self.0.join(name);
        match unless_absent(fs::remove_file(&path))? {
            Some(()) => File::open(parent(&path))?.sync_all(),
            None => Ok(()),
        }
    }
}

impl Writer for Temporary {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        // It starts the writing and frees what is written, so a backup neither fills the memory nor ends in one long sync.
        let _only_a_hint = fadvise(&self.file, 0, None, Advice::DontNeed);
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.path, &self.destination)?;
        File::open(parent(&self.path))?.sync_all()
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let _is_gone_once_finished = fs::remove_file(&self.path);
    }
}

fn parent(object: &Path) -> &Path {
    object.parent().expect("each object lies in a folder")
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
