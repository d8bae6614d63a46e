//! Puts a store's bytes in a target unless they are there, and gets them back.
//!
//! Most objects have their hash in their name. A sealed segment is read only once, so its name comes from its frames, and
//! an empty object that is written after it, its receipt, has that name and the hash.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::sync::Mutex;

use corestage_shards::ShardId;
use corestage_shards::backup::{Piece, Sealed};
use xxhash_rust::xxh3::Xxh3;

use super::manifest::{Hash, Object};
use super::{Error, Progress, Result, Target};

pub(super) const OBJECTS: &str = "corestage-objects";
const SEGMENT: &str = ".log";
const READ_BYTES: usize = 1 << 20;

pub(super) struct Objects<'a> {
    target: &'a Target,
    progress: &'a Progress<'a>,
    present: Mutex<Present>,
}

#[derive(Default)]
struct Present {
    sizes: HashMap<String, u64>,
    receipts: HashMap<String, Hash>,
}

/// The name of the object that this one is the receipt of, or else its own.
pub(super) fn subject_of(name: &str) -> &str {
    parse_receipt(name).map_or(name, |it| it.0)
}

fn parse_receipt(name: &str) -> Option<(&str, Hash)> {
    let (segment, hash) = name.rsplit_once('.').filter(|it| it.0.ends_with(SEGMENT))?;
    Some((segment, hash.to_owned().try_into().ok()?))
}

impl<'a> Objects<'a> {
    pub fn list(target: &'a Target, progress: &'a Progress<'a>) -> Result<Self> {
        let mut present = Present::default();
        for listed in target.list(OBJECTS)? {
            match parse_receipt(&listed.name) {
                Some((segment, hash)) => drop(present.receipts.insert(segment.to_owned(), hash)),
                None => drop(present.sizes.insert(listed.name, listed.bytes)),
            }
        }
        let present = Mutex::new(present);
        Ok(Self {
            target,
            progress,
            present,
        })
    }

    fn with_present<T>(&self, work: impl FnOnce(&mut Present) -> T) -> T {
        work(&mut self.present.lock().expect("no holder panics"))
    }

    pub fn has(&self, object: &Object) -> bool {
        self.with_present(|it| it.sizes.get(&object.name) == Some(&object.bytes))
    }

    fn note(&self, object: Object) -> Object {
        self.with_present(|it| it.sizes.insert(object.name.clone(), object.bytes));
        object
    }

    pub fn find_segment(&self, shard: ShardId, segment: &Sealed) -> Option<Object> {
        let name = segment_name(shard, segment);
        let hash = self.with_present(|it| it.receipts.get(&name).copied())?;
        let bytes = segment.end - segment.base;
        Some(Object { name, bytes, hash }).filter(|it| self.has(it))
    }

    /// `None` if retention has deleted it.
    pub fn put_segment(&self, shard: ShardId, segment: &Sealed) -> Result<Option<Object>> {
        if let Some(found) = self.find_segment(shard, segment) {
            return Ok(Some(found));
        }
        let (name, mut hasher) = (segment_name(shard, segment), Xxh3::new());
        let mut upload = self.target.create(&name)?;
        let is_there = segment.copy(|bytes| {
            self.progress.advance(bytes.len());
            hasher.update(bytes);
            upload.write(bytes)
        })?;
        if !is_there {
            return Ok(None);
        }
        upload.finish()?;
        let (bytes, hash) = (segment.end - segment.base, Hash(hasher.digest128()));
        self.target.put(&format!("{name}.{hash}"), &[])?;
        self.with_present(|it| it.receipts.insert(name.clone(), hash));
        Ok(Some(self.note(Object { name, bytes, hash })))
    }

    pub fn put_piece(&self, shard: ShardId, piece: &Piece) -> Result<Object> {
        let hash = Hash::of(&piece.bytes);
        let object = Object {
            name: format!("{}/{:020}-{hash}.part", shard_folder(shard), piece.start.0),
            bytes: piece.bytes.len() as u64,
            hash,
        };
        if !self.has(&object) {
            self.progress.advance(piece.bytes.len());
            self.target.put(&object.name, &piece.bytes)?;
        }
        Ok(self.note(object))
    }

    /// As it is now. It may grow meanwhile, but not change otherwise.
    pub fn put_file(&self, mut file: &File, path: &Path) -> Result<Object> {
        let mut pass = |bytes_max: u64, take: &mut dyn FnMut(&[u8]) -> Result<()>| {
            file.rewind().map_err(Error::using(path))?;
            let (mut rest, mut buffer, mut hasher, mut bytes) =
                (file.take(bytes_max), vec![0; READ_BYTES], Xxh3::new(), 0);
            while let count @ 1.. = rest.read(&mut buffer).map_err(Error::using(path))? {
                hasher.update(&buffer[..count]);
                bytes += count as u64;
                take(&buffer[..count])?;
            }
            let hash = Hash(hasher.digest128());
            let name = format!("{OBJECTS}/files/{hash}");
            Result::Ok(Object { name, bytes, hash })
        };
        let object = pass(u64::MAX, &mut |_| Ok(()))?;
        if !self.has(&object) {
            let mut upload = self.target.create(&object.name)?;
            let copied = pass(object.bytes, &mut |bytes| {
                self.progress.advance(bytes.len());
                upload.write(bytes)
            })?;
            if copied != object {
                return Err(Error::using(path)(io::Error::other(
                    "it changed while it was read; try again",
                )));
            }
            upload.finish()?;
        }
        Ok(self.note(object))
    }
}

/// It fails unless `take` has been given exactly the object's bytes.
pub(super) fn get(
    target: &Target,
    object: &Object,
    progress: &Progress<'_>,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (mut hasher, mut bytes) = (Xxh3::new(), 0);
    target.read(&object.name, object.bytes, |part| {
        progress.advance(part.len());
        hasher.update(part);
        bytes += part.len() as u64;
        take(part)
    })?;
    match (bytes, Hash(hasher.digest128())) == (object.bytes, object.hash) {
        true => Ok(()),
        false => Err(Error::Damaged(target.place_of(&object.name))),
    }
}

fn shard_folder(shard: ShardId) -> String {
    format!("{OBJECTS}/shard-{:03}", shard.0)
}

fn segment_name(shard: ShardId, segment: &Sealed) -> String {
    let (base, fingerprint) = (segment.base.0, segment.fingerprint());
    format!(
        "{}/{base:020}-{fingerprint:016x}{SEGMENT}",
        shard_folder(shard)
    )
}
