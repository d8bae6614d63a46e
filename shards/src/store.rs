//! The store as a whole: its manifest, its lock and its shards' directories. All of this blocks.
//!
//! - A directory that holds somebody else's store, or a newer format, is refused before anything is written.
//! - The manifest is written last, so a store either exists whole or is made again.
//! - Each shard directory names its store and shard, so a wrong or unmounted disk is never taken for an empty one.

mod import;
mod private;

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use serde::{Deserialize, Serialize};

pub use self::import::{Draft, Frozen, Watched};
pub use self::private::{keep_new_files_private, make_private};
use crate::{SHARDS_MAX, ShardId};

/// The format that this version writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 2;
const MANIFEST: &str = "manifest.json";
/// Apache RocketMQ's is `lock`.
const LOCK: &str = "corestage.lock";
const OWNER: &str = "owner";
/// The kernel may hold a killed broker's lock for a moment.
const LOCK_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "the store {0} is locked by another process; stop that one, or give this one its own storePathRootDir"
    )]
    Locked(PathBuf),
    #[error(
        "cannot write to {path}: {source}; make it writable for this user, or set storePathRootDir to a directory that is"
    )]
    Unwritable { path: PathBuf, source: io::Error },
    #[error("cannot read {path}: {source}; make it readable for this user")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error(
        "{0} holds an Apache RocketMQ store, which was left untouched; set storePathRootDir to a new directory, \
         and bring its messages there with `corestage import`"
    )]
    Apache(PathBuf),
    #[error(
        "{0} holds a restore or an import that has not finished; let `corestage import` or `corestage restore` finish or run it again, or delete the directory"
    )]
    UnfinishedImport(PathBuf),
    #[error("{0} already exists, and an import overwrites nothing; import into new directories")]
    Occupied(PathBuf),
    #[error(
        "{path} has store format {found} and this version reads up to {FORMAT_VERSION}; run a newer Corestage"
    )]
    Newer { path: PathBuf, found: u64 },
    #[error(
        "{path} is damaged or missing ({reason}); restore it from a backup, or from the `owner` file of a shard directory"
    )]
    Manifest { path: PathBuf, reason: String },
    #[error("{0} holds no Corestage store; check storePathRootDir")]
    Absent(PathBuf),
    #[error(
        "the filesystem of {0} refuses O_DIRECT; put the store on ext4, XFS or another that supports it"
    )]
    NoDirectIo(PathBuf),
    #[error(
        "the store {path} has {stored} shards, but shardCount is {wanted}; remove that setting, \
         or copy the store to one with that count by `corestage import`"
    )]
    ShardCount {
        path: PathBuf,
        stored: usize,
        wanted: usize,
    },
    #[error(
        "{path} does not hold shard {shard} of this store; check storePathCommitLog, and that its disk is mounted"
    )]
    ForeignShard { path: PathBuf, shard: ShardId },
}

/// Tells stores apart. It seeds every entry's checksum and is never shown to clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StoreId(pub u64);

impl fmt::Display for StoreId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub format_version: u32,
    pub store_id: StoreId,
    pub shard_count: usize,
}

impl Manifest {
    fn new(shard_count: usize) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            // Kept within what a JSON reader with doubles reads exactly.
            store_id: StoreId(fastrand::u64(..1 << 53)),
            shard_count: shard_count.clamp(1, SHARDS_MAX),
        }
    }
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Owner {
    store_id: StoreId,
    shard_count: usize,
    shard: ShardId,
}

pub struct StoreOptions {
    pub root: PathBuf,
    /// The directories that the shards are dealt over. Empty means `<root>/shards`.
    pub log_directories: Vec<PathBuf>,
    /// What the operator asked for; an existing store must match it.
    pub shard_count: Option<usize>,
    /// The count for a new store when the operator did not ask for one.
    pub shard_count_default: usize,
}

impl StoreOptions {
    /// The directory of each shard of the store that is there, or that would be made. It writes nothing.
    pub fn shard_directories(&self) -> Result<Vec<PathBuf>, StoreError> {
        let stored = read_manifest(&self.root)?.map(|manifest| manifest.shard_count);
        let count = stored
            .or(self.shard_count)
            .unwrap_or(self.shard_count_default);
        let parents = match self.log_directories.is_empty() {
            true => &[self.root.join("shards")][..],
            false => &self.log_directories,
        };
        Ok(Vec::from_iter(
            ShardId::all(count).map(|id| shard_directory(parents, id)),
        ))
    }
}

fn shard_directory(parents: &[PathBuf], shard: ShardId) -> PathBuf {
    parents[shard.index() % parents.len()].join(format!("shard-{:03}", shard.0))
}

/// An open store. No other process can open it until this is dropped.
#[derive(Debug)]
pub struct Store {
    root: PathBuf,
    log_directories: Vec<PathBuf>,
    manifest: Manifest,
    _lock: File,
}

impl Store {
    /// Opens the store, or makes it if there is none, and closes it to other users.
    pub fn open(options: StoreOptions) -> Result<Self, StoreError> {
        Self::open_as(options, None)
    }

    /// Whether there is a store to open. It writes nothing, and refuses somebody else's.
    pub fn exists(options: &StoreOptions) -> Result<bool, StoreError> {
        let exists = read_manifest(&options.root)?.is_some();
        if !exists {
            refuse_apache(&options.root, &options.log_directories)?;
        }
        Ok(exists)
    }

    /// The id of the store that is there. It writes nothing.
    pub fn id_in(root: &Path) -> Result<Option<StoreId>, StoreError> {
        Ok(read_manifest(root)?.map(|it| it.store_id))
    }

    /// Like [`open`](Self::open). A store that has to be made gets the `adopted` manifest of another replica.
    pub fn open_as(options: StoreOptions, adopted: Option<Manifest>) -> Result<Self, StoreError> {
        Self::open_or_make(options, adopted).inspect(Self::make_private)
    }

    pub fn is_of_earlier_format(&self) -> bool {
        self.manifest.format_version < FORMAT_VERSION
    }

    /// Call it before a shard is opened. The files of an earlier format read as they are, but an earlier version
    /// must not read what is then added to them.
    pub fn mark_upgraded(&mut self) -> Result<(), StoreError> {
        self.manifest.format_version = FORMAT_VERSION;
        write_json(&self.root, MANIFEST, &self.manifest)
    }

    fn open_or_make(options: StoreOptions, adopted: Option<Manifest>) -> Result<Self, StoreError> {
        let StoreOptions {
            root,
            mut log_directories,
            shard_count,
            shard_count_default,
        } = options;
        if log_directories.is_empty() {
            log_directories.push(root.join("shards"));
        }
        if read_manifest(&root)?.is_none() {
            refuse_apache(&root, &log_directories)?;
        }
        make_directory(&root)?;
        let lock = lock(&root)?;
        let existing = read_manifest(&root)?;
        let manifest = existing
            .or(adopted)
            .unwrap_or_else(|| Manifest::new(shard_count.unwrap_or(shard_count_default)));
        if let Some(wanted) = shard_count.filter(|&wanted| wanted != manifest.shard_count) {
            return Err(StoreError::ShardCount {
                path: root,
                stored: manifest.shard_count,
                wanted,
            });
        }
        let store = Self {
            root,
            log_directories,
            manifest,
            _lock: lock,
        };
        if existing.is_none() {
            store.create()?;
        }
        store
            .shards()
            .try_for_each(|shard| store.check_shard(shard))?;
        Ok(store)
    }

    /// Like [`open`](Self::open), but never makes a store, and changes no mode.
    pub fn open_existing(options: StoreOptions) -> Result<Self, StoreError> {
        match read_manifest(&options.root)? {
            Some(_) => Self::open_or_make(options, None),
            None => Err(StoreError::Absent(options.root)),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn manifest(&self) -> Manifest {
        self.manifest
    }

    pub fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        ShardId::all(self.manifest.shard_count)
    }

    pub fn shard_directory(&self, shard: ShardId) -> PathBuf {
        shard_directory(&self.log_directories, shard)
    }

    /// Whether a shard lives on tmpfs, and so will not survive a reboot.
    pub fn is_volatile(&self) -> bool {
        self.log_directories
            .iter()
            .any(|directory| is_tmpfs(directory))
    }

    fn owner(&self, shard: ShardId) -> Owner {
        Owner {
            store_id: self.manifest.store_id,
            shard_count: self.manifest.shard_count,
            shard,
        }
    }

    fn create(&self) -> Result<(), StoreError> {
        // Logs without a manifest are a store that lost it, or another broker's.
        if let Some(used) = self
            .shards()
            .map(|shard| self.shard_directory(shard))
            .find(|path| has_segments(path))
        {
            let reason = format!("{} already holds a log", used.display());
            return Err(StoreError::Manifest {
                path: self.root.join(MANIFEST),
                reason,
            });
        }
        self.create_shards()?;
        write_json(&self.root, MANIFEST, &self.manifest)
    }

    fn create_shards(&self) -> Result<(), StoreError> {
        for shard in self.shards() {
            let directory = self.shard_directory(shard);
            make_directory(&directory)?;
            check_direct_io(&directory)?;
            write_json(&directory, OWNER, &self.owner(shard))?;
        }
        Ok(())
    }

    fn check_shard(&self, shard: ShardId) -> Result<(), StoreError> {
        self.check_owner(shard)?;
        check_direct_io(&self.shard_directory(shard))
    }

    fn check_owner(&self, shard: ShardId) -> Result<(), StoreError> {
        let path = self.shard_directory(shard);
        let owner = read(&path.join(OWNER))?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
        if owner != Some(self.owner(shard)) {
            return Err(StoreError::ForeignShard { path, shard });
        }
        Ok(())
    }
}

/// Checks that a file in `directory` can be opened with O_DIRECT. tmpfs passes: it is used without.
pub fn check_direct_io(directory: &Path) -> Result<(), StoreError> {
    let path = directory.join("probe.tmp");
    File::create(&path).map_err(unwritable(directory))?;
    let direct = OpenOptions::new()
        .write(true)
        .custom_flags(libc::O_DIRECT)
        .open(&path);
    fs::remove_file(&path).map_err(unwritable(directory))?;
    match direct {
        Err(error) if error.kind() != io::ErrorKind::InvalidInput => {
            Err(unwritable(directory)(error))
        }
        Err(_) if !is_tmpfs(directory) => Err(StoreError::NoDirectIo(directory.to_owned())),
        _ => Ok(()),
    }
}

fn is_tmpfs(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|filesystem| filesystem.f_type == libc::TMPFS_MAGIC)
}

fn read(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ) =>
        {
            Ok(None)
        }
        Err(source) => Err(StoreError::Unreadable {
            path: path.to_owned(),
            source,
        }),
    }
}

fn read_manifest(root: &Path) -> Result<Option<Manifest>, StoreError> {
    let path = root.join(MANIFEST);
    let Some(bytes) = read(&path)? else {
        return import::refuse_unfinished(root).map(|()| None);
    };
    let damaged = |reason: String| StoreError::Manifest {
        path: path.clone(),
        reason,
    };
    // The version comes first, as a newer manifest may have any other shape.
    let json: serde_json::Value =
        serde_json::from_slice(&bytes).map_err(|error| damaged(error.to_string()))?;
    if let Some(found) = json["formatVersion"]
        .as_u64()
        .filter(|&found| found > FORMAT_VERSION.into())
    {
        return Err(StoreError::Newer {
            path: root.to_owned(),
            found,
        });
    }
    let manifest: Manifest =
        serde_json::from_value(json).map_err(|error| damaged(error.to_string()))?;
    if !(1..=SHARDS_MAX).contains(&manifest.shard_count) {
        return Err(damaged(format!("{} shards", manifest.shard_count)));
    }
    Ok(Some(manifest))
}

fn refuse_apache(root: &Path, log_directories: &[PathBuf]) -> Result<(), StoreError> {
    let is_mark = |name: &str| {
        matches!(name, "commitlog" | "consumequeue" | "abort") || name.starts_with("dledger-")
    };
    let is_ours = |name: &str| {
        log_directories
            .iter()
            .any(|directory| directory.starts_with(root.join(name)))
    };
    if names(root).any(|name| is_mark(&name) && !is_ours(&name)) {
        return Err(StoreError::Apache(root.to_owned()));
    }
    let is_segment =
        |name: String| name.len() == 20 && name.bytes().all(|byte| byte.is_ascii_digit());
    match log_directories
        .iter()
        .find(|directory| names(directory).any(is_segment))
    {
        Some(directory) => Err(StoreError::Apache(directory.clone())),
        None => Ok(()),
    }
}

fn has_segments(directory: &Path) -> bool {
    names(directory).any(|name| name.ends_with(".log"))
}

fn names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

fn lock(root: &Path) -> Result<File, StoreError> {
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(false)
        .open(root.join(LOCK));
    let file = file.map_err(unwritable(root))?;
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_WAIT => {
                thread::sleep(Duration::from_millis(5))
            }
            Err(TryLockError::WouldBlock) => return Err(StoreError::Locked(root.to_owned())),
            Err(TryLockError::Error(source)) => return Err(unwritable(root)(source)),
        }
    }
}

/// Makes a directory and its parents so that they survive a power cut.
pub fn make_directory(path: &Path) -> Result<(), StoreError> {
    if path.is_dir() {
        return Ok(());
    }
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    make_directory(parent)?;
    match fs::create_dir(path) {
        Err(_) if path.is_dir() => Ok(()),
        made => made
            .and_then(|()| File::open(parent)?.sync_all())
            .map_err(unwritable(path)),
    }
}

fn write_json(directory: &Path, name: &str, value: &impl Serialize) -> Result<(), StoreError> {
    let write = || {
        let temporary = directory.join(format!("{name}.tmp"));
        let mut file = File::create(&temporary)?;
        writeln!(file, "{}", serde_json::to_string_pretty(value)?)?;
        file.sync_all()?;
        fs::rename(temporary, directory.join(name))?;
        File::open(directory)?.sync_all()
    };
    write().map_err(unwritable(directory))
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |source| StoreError::Unwritable {
        path: path.to_owned(),
        source,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(root: &Path, shard_count: Option<usize>) -> Result<Store, StoreError> {
        Store::open(StoreOptions {
            root: root.to_owned(),
            log_directories: vec![],
            shard_count,
            shard_count_default: 2,
        })
    }

    #[test]
    fn a_store_keeps_its_shard_count() {
        let root = tempfile::tempdir().unwrap();
        let made = open(root.path(), Some(3)).unwrap().manifest();
        assert_eq!(open(root.path(), None).unwrap().manifest(), made);
        assert!(matches!(
            open(root.path(), Some(4)),
            Err(StoreError::ShardCount {
                stored: 3,
                wanted: 4,
                ..
            })
        ));
    }

    #[test]
    fn an_apache_store_is_refused_untouched() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("commitlog")).unwrap();
        assert!(matches!(
            open(root.path(), None),
            Err(StoreError::Apache(_))
        ));
        assert_eq!(names(root.path()).collect::<Vec<_>>(), ["commitlog"]);
    }

    #[test]
    fn a_missing_shard_is_not_taken_for_an_empty_one() {
        let root = tempfile::tempdir().unwrap();
        let shard = open(root.path(), None).unwrap().shard_directory(ShardId(1));
        fs::remove_dir_all(shard).unwrap();
        assert!(matches!(
            open(root.path(), None),
            Err(StoreError::ForeignShard {
                shard: ShardId(1),
                ..
            })
        ));
    }

    #[test]
    fn logs_that_lost_their_manifest_are_not_overwritten() {
        let root = tempfile::tempdir().unwrap();
        let shard = open(root.path(), None).unwrap().shard_directory(ShardId(0));
        fs::write(shard.join("00000000000000000000.log"), b"").unwrap();
        fs::remove_file(root.path().join(MANIFEST)).unwrap();
        assert!(matches!(
            open(root.path(), None),
            Err(StoreError::Manifest { .. })
        ));
    }
}
