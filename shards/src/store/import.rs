//! The stores of an import, a backup and a restore: those that are only read, and one that no broker may open until it is whole.
//!
//! A draft's manifest is written first, under another name, and renamed last. While that other name is
//! there, a broker refuses the directory, and another import may clear it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::{
    LOCK, LOCK_WAIT, MANIFEST, Manifest, OWNER, Owner, Store, StoreError, StoreOptions, lock,
    make_directory, names, read, read_manifest, refuse_apache, unwritable, write_json,
};

pub(super) const UNFINISHED: &str = "import.unfinished";
pub(super) const METADATA: &str = "config";

pub(super) fn refuse_unfinished(root: &Path) -> Result<(), StoreError> {
    match root.join(UNFINISHED).exists() {
        true => Err(StoreError::UnfinishedImport(root.to_owned())),
        false => Ok(()),
    }
}

fn or_default(root: &Path, mut log_directories: Vec<PathBuf>) -> Vec<PathBuf> {
    if log_directories.is_empty() {
        log_directories.push(root.join("shards"));
    }
    log_directories
}

/// A store that no broker can open until this is dropped. Opening it writes nothing.
pub struct Frozen(Store);

impl Frozen {
    /// `None` if `root` holds no Corestage store.
    pub fn open(root: &Path, log_directories: &[PathBuf]) -> Result<Option<Self>, StoreError> {
        let Some(manifest) = read_manifest(root)? else {
            return Ok(None);
        };
        let store = Store {
            root: root.to_owned(),
            log_directories: or_default(root, log_directories.to_vec()),
            manifest,
            _lock: share_lock(root)?,
        };
        store.shards().try_for_each(|it| store.check_owner(it))?;
        Ok(Some(Self(store)))
    }
}

impl Deref for Frozen {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.0
    }
}

/// A store that its broker may be writing. Opening it writes nothing, and keeps no broker from starting.
pub struct Watched(Store);

impl Watched {
    pub fn open(root: &Path, log_directories: &[PathBuf]) -> Result<Self, StoreError> {
        let manifest = read_manifest(root)?.ok_or_else(|| StoreError::Absent(root.to_owned()))?;
        let store = Store {
            root: root.to_owned(),
            log_directories: or_default(root, log_directories.to_vec()),
            manifest,
            _lock: open_lock(root)?,
        };
        store.shards().try_for_each(|it| store.check_owner(it))?;
        Ok(Self(store))
    }

    /// Whether some process has the store's lock.
    pub fn is_in_use(&self) -> bool {
        let lock = &self.0._lock;
        lock.try_lock_shared().is_err() || lock.unlock().is_err()
    }
}

impl Deref for Watched {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.0
    }
}

fn open_lock(root: &Path) -> Result<File, StoreError> {
    // A copy of a store may lack the file, and then has no broker.
    let file = File::open(root.join(LOCK)).or_else(|error| match error.kind() {
        io::ErrorKind::NotFound => File::open(root.join(MANIFEST)),
        _ => Err(error),
    });
    let path = root.join(LOCK);
    file.map_err(|source| StoreError::Unreadable { path, source })
}

fn share_lock(root: &Path) -> Result<File, StoreError> {
    let unreadable = |source| StoreError::Unreadable {
        path: root.join(LOCK),
        source,
    };
    let (file, started) = (open_lock(root)?, Instant::now());
    loop {
        match file.try_lock_shared() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_WAIT => {
                thread::sleep(Duration::from_millis(5))
            }
            Err(TryLockError::WouldBlock) => return Err(StoreError::Locked(root.to_owned())),
            Err(TryLockError::Error(source)) => return Err(unreadable(source)),
        }
    }
}

/// A new store with empty shard directories.
pub struct Draft(Store);

impl Draft {
    /// Refuses a place that holds anything of a store, and deletes what an unfinished import left there.
    pub fn create(options: StoreOptions) -> Result<Self, StoreError> {
        let count = options.shard_count.unwrap_or(options.shard_count_default);
        Self::create_as(options, Manifest::new(count))
    }

    /// The same, for a copy of the store with this manifest.
    pub fn create_as(options: StoreOptions, manifest: Manifest) -> Result<Self, StoreError> {
        // A place that is refused does not even get a lock file.
        if !options.root.join(UNFINISHED).exists() {
            vacate(
                &options.root,
                &or_default(&options.root, options.log_directories.clone()),
            )?;
        }
        make_directory(&options.root)?;
        let store = Store {
            _lock: lock(&options.root)?,
            log_directories: or_default(&options.root, options.log_directories),
            manifest,
            root: options.root,
        };
        vacate(&store.root, &store.log_directories)?;
        write_json(&store.root, UNFINISHED, &store.manifest)?;
        store.create_shards()?;
        store.make_private();
        Ok(Self(store))
    }

    /// Makes it a store. Everything in it must have been synced.
    pub fn publish(self) -> Result<(), StoreError> {
        let root = self.root();
        fs::rename(root.join(UNFINISHED), root.join(MANIFEST))
            .and_then(|()| File::open(root)?.sync_all())
            .map_err(unwritable(root))
    }

    /// Gives the space back. A broker still refuses the directory, so that it does not start empty by mistake.
    pub fn discard(self) -> Result<(), StoreError> {
        vacate(&self.root, &self.log_directories)
    }
}

impl Deref for Draft {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.0
    }
}

/// Deletes nothing unless all that is in the way is an unfinished import's.
fn vacate(root: &Path, log_directories: &[PathBuf]) -> Result<(), StoreError> {
    if root.join(MANIFEST).exists() {
        return Err(StoreError::Occupied(root.join(MANIFEST)));
    }
    refuse_apache(root, log_directories)?;
    let unfinished: Option<Manifest> =
        read(&root.join(UNFINISHED))?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let mut left = Vec::new();
    for directory in log_directories {
        for name in names(directory).filter(|name| name.starts_with("shard-")) {
            let path = directory.join(name);
            let owner: Option<Owner> =
                read(&path.join(OWNER))?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
            let is_left = match owner {
                Some(owner) => unfinished.is_some_and(|it| it.store_id == owner.store_id),
                None => path.is_dir() && names(&path).all(|name| name.ends_with(".tmp")),
            };
            if !is_left {
                return Err(StoreError::Occupied(path));
            }
            left.push(path);
        }
    }
    for path in [METADATA, "control", "role.json", "role.json.bak"].map(|name| root.join(name)) {
        if path.is_file() && unfinished.is_some() {
            left.push(path);
        } else if path.is_file() || names(&path).next().is_some() {
            if unfinished.is_none() || !path.ends_with(METADATA) {
                return Err(StoreError::Occupied(path));
            }
            // The operator may have put other files there since.
            let is_ours = |name: &String| name.contains(".json") || name.contains(".journal");
            left.extend(names(&path).filter(is_ours).map(|name| path.join(name)));
        }
    }
    left.iter()
        .try_for_each(|path| remove(path).map_err(unwritable(path)))
}

/// The owner goes last, so that what an interruption leaves is still known for a draft's.
fn remove(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        return fs::remove_file(path);
    }
    for name in names(path).filter(|name| name != OWNER) {
        fs::remove_file(path.join(name))?;
    }
    fs::remove_dir_all(path)
}
