//! The ACL files on disk: finding, reading, watching and rewriting them. All of it blocks.
//!
//! - The files are taken up together or not at all.
//! - A change on disk counts once two looks in a row have seen it, so a file that an editor is
//!   writing is not taken for a shorter one.
//! - A file is replaced by renaming a synced temporary that was never open to others.

use std::collections::HashSet;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use corestage_shards::Timestamp;
use serde_json::{Value, json};

use super::Change;
use super::address::Addresses;
use super::file::{AclFile, Entry};
use super::yaml::Flaw;
use crate::durable;
use crate::model::DataVersion;
use crate::protocol::signature::SigningKey;

pub const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a change waits on files that differ from those in force. Other blocking work waits too.
const SETTLE_TIME: Duration = Duration::from_millis(200);
const FILE_BYTES_MAX: usize = 8 << 20;
/// Ends a loop of links.
const DIRECTORY_DEPTH_MAX: usize = 8;

/// Why the files cannot be used, or a change cannot be made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct AclError(pub(super) String);

pub struct AclFiles {
    /// `plain_acl.yml`, which takes new accounts.
    main: PathBuf,
    directory: PathBuf,
    /// Held while the disk is used.
    looks: Mutex<Looks>,
    /// Held only to copy or replace the pointer.
    in_force: Mutex<Arc<Files>>,
    is_broken: AtomicBool,
}

/// Each file's bytes.
type Look = Result<Vec<(PathBuf, Vec<u8>)>, AclError>;

struct Looks {
    last: Look,
    /// The last one that was taken up or reported.
    judged: Look,
}

/// All files, in order of rank: those of the directory by name, and then the main one.
#[derive(Clone)]
pub struct Files(pub(super) Vec<(PathBuf, AclFile)>);

impl AclFiles {
    /// Also gives what the operator should be warned of.
    pub fn open(main: PathBuf, directory: PathBuf) -> Result<(Self, Vec<String>), AclError> {
        let look = look(&main, &directory);
        let (files, warnings) = Files::parse(&look)?;
        let acl = Self {
            main,
            directory,
            looks: Mutex::new(Looks {
                last: look.clone(),
                judged: look,
            }),
            in_force: Mutex::new(Arc::new(files)),
            is_broken: AtomicBool::new(false),
        };
        Ok((acl, warnings))
    }

    /// The last good content. This does not block.
    pub fn files(&self) -> Arc<Files> {
        lock(&self.in_force).clone()
    }

    /// Whether what is on disk could not be taken up. This does not block.
    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
    }

    pub fn main_path(&self) -> &Path {
        &self.main
    }

    /// Looks at the disk. Call it every [`POLL_INTERVAL`].
    pub fn poll(&self) {
        let mut looks = lock(&self.looks);
        let look = look(&self.main, &self.directory);
        if look != looks.last {
            looks.last = look;
        } else if look != looks.judged {
            match self.take_up(&mut looks, look) {
                Ok(()) => tracing::info!("the ACL files have changed, and are in force"),
                Err(error) => tracing::error!("the old access rules stay in force: {error}"),
            }
        }
    }

    /// Makes a change to what is on disk now, so that it undoes no edit by hand.
    pub fn change(&self, change: &Change) -> Result<(), AclError> {
        let mut looks = lock(&self.looks);
        let now = look(&self.main, &self.directory);
        if now != looks.judged {
            std::thread::sleep(SETTLE_TIME);
            if now != look(&self.main, &self.directory) {
                let problem = "the ACL files are being written; try again";
                return Err(AclError(problem.to_owned()));
            }
        }
        let (old, _) = Files::parse(&now)?;
        let mut new = old.clone();
        change.apply(&mut new, &self.main)?;
        // From the lowest rank up, so that stopping halfway uncovers no account that was hidden.
        for (index, (path, file)) in new.0.iter_mut().enumerate().rev() {
            if old.0.get(index).is_none_or(|(_, old)| old != file) {
                file.version = file.version.next(Timestamp::now().0);
                replace(path, file.render().as_bytes())
                    .map_err(|error| AclError::io("write", path, error))?;
            }
        }
        self.take_up(&mut looks, look(&self.main, &self.directory))
    }

    fn take_up(&self, looks: &mut Looks, look: Look) -> Result<(), AclError> {
        let parsed = Files::parse(&look);
        (looks.last, looks.judged) = (look.clone(), look);
        self.is_broken.store(parsed.is_err(), Relaxed);
        let (files, warnings) = parsed?;
        warnings.iter().for_each(|text| tracing::warn!("{text}"));
        *lock(&self.in_force) = Arc::new(files);
        Ok(())
    }
}

impl Files {
    fn parse(look: &Look) -> Result<(Self, Vec<String>), AclError> {
        let (mut files, mut warnings, mut names) = (Vec::new(), Vec::new(), HashSet::new());
        for (path, bytes) in look.as_ref().map_err(AclError::clone)? {
            let mut doubts = Vec::new();
            let file = AclFile::parse(bytes, &mut doubts);
            let file = file.map_err(|flaw| AclError::flawed(path, flaw))?;
            let shown = path.display();
            warnings.extend(doubts.iter().map(|doubt| format!("{shown}, {doubt}")));
            for Entry { access_key, .. } in &file.accounts {
                if !names.insert(access_key.clone()) {
                    warnings.push(format!(
                        "{shown}: the account {access_key:?} is defined again; its first definition holds"
                    ));
                }
            }
            let is_public = fs::metadata(path).is_ok_and(|it| it.mode() & 0o006 != 0);
            if is_public && !file.accounts.is_empty() {
                warnings.push(format!(
                    "{shown} holds secrets and is open to every user; run chmod o= on it"
                ));
            }
            files.push((path.clone(), file));
        }
        Ok((Self(files), warnings))
    }

    pub(super) fn white_list(&self) -> impl Iterator<Item = &Addresses> {
        self.0.iter().flat_map(|(_, file)| &file.white_list)
    }

    /// The first definition of each.
    pub(super) fn accounts(&self) -> impl Iterator<Item = &Entry> {
        let mut names = HashSet::new();
        let all = self.0.iter().flat_map(|(_, file)| &file.accounts);
        all.filter(move |entry| names.insert(&entry.access_key))
    }

    pub fn versions(&self) -> impl Iterator<Item = (&Path, DataVersion)> {
        self.0.iter().map(|(path, file)| (&**path, file.version))
    }

    /// A key for each admin, by which brokers that share the account can know each other.
    pub fn replication_keys(&self) -> Vec<Vec<u8>> {
        let admins = self.accounts().filter(|entry| entry.is_admin);
        let key =
            |it: &Entry| SigningKey::new(&it.secret_key).derive("replication", &it.access_key);
        admins.map(key).collect()
    }

    /// The length of the shortest secret that an admin has.
    pub fn admin_secret_bytes_min(&self) -> Option<usize> {
        let admins = self.accounts().filter(|entry| entry.is_admin);
        admins.map(|entry| entry.secret_key.len()).min()
    }

    /// As admin tools read it, with the secrets masked.
    pub fn listing(&self) -> Value {
        json!({
            "globalWhiteAddrs": Vec::from_iter(self.white_list().map(Addresses::as_str)),
            "plainAccessConfigs": Vec::from_iter(self.accounts().map(Entry::listing)),
        })
    }
}

impl AclError {
    pub(super) fn flawed(path: &Path, flaw: Flaw) -> Self {
        Self(format!("{}, {flaw}", path.display()))
    }

    fn io(action: &str, path: &Path, error: io::Error) -> Self {
        Self(format!("cannot {action} {}: {error}", path.display()))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn look(main: &Path, directory: &Path) -> Look {
    let is_there = |path: &Path| match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(AclError::io("read", path, error)),
        Ok(_) => Ok(true),
    };
    let mut paths = Vec::new();
    if is_there(directory)? {
        let listed = find_files(directory, 0, &mut paths);
        listed.map_err(|error| AclError::io("list", directory, error))?;
        paths.sort();
    }
    if is_there(main)? && !paths.iter().any(|path| path == main) {
        paths.push(main.to_owned());
    }
    if paths.is_empty() {
        let (main, directory) = (main.display(), directory.display());
        return Err(AclError(format!(
            "there is no ACL file: neither {main} nor a .yml file in {directory}; write one, or set rocketmqHome"
        )));
    }
    let with_bytes = |path: PathBuf| read(&path).map(|bytes| (path, bytes));
    paths.into_iter().map(with_bytes).collect()
}

/// Hidden names are passed over: editors and Kubernetes keep copies under them.
fn find_files(directory: &Path, depth: usize, found: &mut Vec<PathBuf>) -> io::Result<()> {
    if depth > DIRECTORY_DEPTH_MAX {
        return Err(io::Error::other("its directories are nested too deeply"));
    }
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
        } else if path.is_dir() {
            find_files(&path, depth + 1, found)?;
        } else if (path.extension()).is_some_and(|it| it == "yml" || it == "yaml") {
            found.push(path);
        }
    }
    Ok(())
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>, AclError> {
    durable::read_up_to(path, FILE_BYTES_MAX).map_err(|error| AclError::io("read", path, error))
}

/// A link stays a link. The file keeps its group's access, and others lose theirs.
fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    durable::check_size(content.len(), FILE_BYTES_MAX)?;
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let temporary = path.with_added_extension("tmp");
    let _ = fs::remove_file(&temporary);
    let write_and_rename = || {
        let mut options = OpenOptions::new();
        let mut file = (options.write(true).create_new(true).mode(0o600)).open(&temporary)?;
        if let Ok(old) = fs::metadata(&path) {
            // Only root may give a file away.
            let _ = fchown(&file, Some(old.uid()), None);
            if fchown(&file, None, Some(old.gid())).is_ok() {
                file.set_permissions(Permissions::from_mode(0o600 | (old.mode() & 0o060)))?;
            }
        }
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&temporary, &path)
    };
    write_and_rename().inspect_err(|_| drop(fs::remove_file(&temporary)))?;
    File::open(path.parent().unwrap_or(&path))?.sync_all()
}
