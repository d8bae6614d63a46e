//! Keeps the store from other users. All of this blocks.
//!
//! What is open to every user becomes its owner's alone. What is closed to others already stays as it
//! is, since the operator has then chosen what the group may do.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::Mode;

use super::import::{METADATA, UNFINISHED};
use super::{LOCK, MANIFEST, Store, names};

const OTHERS: u32 = 0o007;
const GROUP_AND_OTHERS: u32 = 0o077;
/// What a store has at its top, besides backups and temporaries of these.
const OWN_NAMES: [&str; 7] = [
    MANIFEST,
    LOCK,
    UNFINISHED,
    METADATA,
    "control",
    "role.json",
    "shards",
];

/// Sets the umask for all that this process makes. Call it before any thread starts.
pub fn keep_new_files_private() {
    let inherited = rustix::process::umask(Mode::from_raw_mode(GROUP_AND_OTHERS));
    if inherited.as_raw_mode() & OTHERS == OTHERS {
        rustix::process::umask(inherited);
    }
}

/// Closes a file, or a directory with all that is in it, if it is open to every user.
pub fn make_private(path: &Path) {
    let Ok(metadata) = fs::metadata(path) else {
        return;
    };
    let shown = path.display();
    match close_tree(path, &metadata) {
        Ok(false) => {}
        Ok(true) => tracing::info!("{shown} was open to every user, and is now its owner's alone"),
        Err(error) => tracing::warn!(
            "{shown} was open to every user, and not all of it could be closed: {error}; run chmod -R o= on it"
        ),
    }
}

impl Store {
    /// The directories that the operator named may hold other things too, and then keep their modes.
    pub(super) fn make_private(&self) {
        let (own, foreign): (Vec<_>, Vec<_>) = names(&self.root).partition(|name| is_own(name));
        let own = own.iter().map(|name| self.root.join(name));
        own.chain(self.shards().map(|shard| self.shard_directory(shard)))
            .for_each(|path| make_private(&path));
        if foreign.is_empty() {
            // A volume's top often belongs to root. Nothing in it is open by now.
            let _ = fs::metadata(&self.root).and_then(|it| close(&self.root, &it));
        }
    }
}

fn is_own(name: &str) -> bool {
    OWN_NAMES.contains(&name.trim_end_matches(".tmp").trim_end_matches(".bak"))
}

/// Says whether it was open. It follows no link, and a failure does not keep the rest open.
fn close_tree(path: &Path, metadata: &Metadata) -> io::Result<bool> {
    if metadata.is_symlink() || !close(path, metadata)? {
        return Ok(false);
    }
    let mut outcome = Ok(true);
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            let closed = entry.and_then(|it| close_tree(&it.path(), &it.metadata()?));
            outcome = closed.and(outcome);
        }
    }
    outcome
}

fn close(path: &Path, metadata: &Metadata) -> io::Result<bool> {
    let mode = metadata.permissions().mode();
    if mode & OTHERS == 0 {
        return Ok(false);
    }
    fs::set_permissions(path, Permissions::from_mode(mode & !GROUP_AND_OTHERS)).map(|()| true)
}
