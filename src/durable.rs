//! Small files that must survive a crash and a damaged disk block.
//!
//! - A file is replaced by renaming a synced temporary, so it is never seen half written.
//! - Every save writes `X` and then `X.bak` from memory. The backup is therefore the last good
//!   content, never a copy of a damaged `X`, and falling back to it loses no finished save.
//! - A load says "nothing saved yet" only when neither copy exists.
//!
//! All of this blocks: on an executor, call it through `runtime::blocking`. One file has one
//! writer at a time.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("cannot save {}: {source}; check the disk's free space and the directory's permissions", path.display())]
pub struct SaveError {
    pub path: PathBuf,
    pub source: io::Error,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{} {fault}, and its .bak copy {backup_fault}; restore the file from a backup, or remove both copies to start without their content",
    path.display()
)]
pub struct LoadError {
    pub path: PathBuf,
    pub fault: Fault,
    pub backup_fault: Fault,
}

/// Why one copy of a file is of no use.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("is missing")]
    Missing,
    #[error("is empty")]
    Empty,
    #[error("is filled with zeros")]
    ZeroFilled,
    #[error("is damaged ({0})")]
    Damaged(String),
    #[error("cannot be read ({0})")]
    Unreadable(io::Error),
}

/// Replaces the file and its backup, making the directory if needed. Both are on disk on return.
pub fn save(path: &Path, content: &[u8]) -> Result<(), SaveError> {
    save_as(path, &[path, &backup_path(path)], content)
}

/// Like [`save`], for a copy of a file or of its backup.
pub fn save_without_backup(path: &Path, content: &[u8]) -> Result<(), SaveError> {
    save_as(path, &[path], content)
}

/// It is renamed first, so that no part of it is ever seen under its name. It need not exist.
pub fn remove_directory(path: &Path) -> io::Result<()> {
    let aside = with_suffix(path, ".tmp");
    if aside.try_exists()? {
        fs::remove_dir_all(&aside)?;
    }
    if path.try_exists()? {
        fs::rename(path, &aside)?;
        File::open(directory_of(path))?.sync_all()?;
        fs::remove_dir_all(&aside)?;
    }
    Ok(())
}

/// The content of a file that an operator names, which may be anything.
pub fn read_up_to(path: &Path, bytes_max: usize) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    let mut start = File::open(path)?.take(bytes_max as u64 + 1);
    check_size(start.read_to_end(&mut content)?, bytes_max).map(|()| content)
}

pub fn check_size(bytes: usize, bytes_max: usize) -> io::Result<()> {
    let problem = || io::Error::other(format!("it is larger than {} MiB", bytes_max >> 20));
    (bytes <= bytes_max).then_some(()).ok_or_else(problem)
}

fn save_as(path: &Path, copies: &[&Path], content: &[u8]) -> Result<(), SaveError> {
    let save_all = || {
        let directory = directory_of(path);
        create_directory(directory)?;
        copies.iter().try_for_each(|copy| replace(copy, content))?;
        File::open(directory)?.sync_all()
    };
    save_all().map_err(|source| SaveError {
        path: path.to_owned(),
        source,
    })
}

/// Parses the file, or its backup if the file is of no use. `None` means that it was never saved.
///
/// `parse` must reject content that was cut short. Nothing is written; the next save mends the file.
pub fn load<T, E: Display>(
    path: &Path,
    mut parse: impl FnMut(&[u8]) -> Result<T, E>,
) -> Result<Option<T>, LoadError> {
    let fault = match read(path, &mut parse) {
        Ok(value) => return Ok(Some(value)),
        Err(fault) => fault,
    };
    match (fault, read(&backup_path(path), &mut parse)) {
        (fault, Ok(value)) => {
            tracing::warn!("{} {fault}; using its .bak copy", path.display());
            Ok(Some(value))
        }
        (Fault::Missing, Err(Fault::Missing)) => Ok(None),
        (fault, Err(backup_fault)) => Err(LoadError {
            path: path.to_owned(),
            fault,
            backup_fault,
        }),
    }
}

fn read<T, E: Display>(
    path: &Path,
    parse: &mut impl FnMut(&[u8]) -> Result<T, E>,
) -> Result<T, Fault> {
    let content = fs::read(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Fault::Missing,
        _ => Fault::Unreadable(error),
    })?;
    if content.trim_ascii().is_empty() {
        Err(Fault::Empty)
    } else if content.iter().all(|&byte| byte == 0) {
        Err(Fault::ZeroFilled)
    } else {
        parse(&content).map_err(|error| Fault::Damaged(error.to_string()))
    }
}

fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let temporary = with_suffix(path, ".tmp");
    let write_and_rename = || {
        let mut file = File::create(&temporary)?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&temporary, path)
    };
    write_and_rename().inspect_err(|_| {
        // On a full disk the fragment would hold space that the next try needs.
        let _ = fs::remove_file(&temporary);
    })
}

/// Like `create_dir_all`, but each new directory's own entry is synced.
pub fn create_directory(directory: &Path) -> io::Result<()> {
    if directory.is_dir() {
        return Ok(());
    }
    let parent = directory_of(directory);
    if parent != directory {
        create_directory(parent)?;
    }
    fs::create_dir_all(directory)?;
    File::open(parent)?.sync_all()
}

fn directory_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

fn backup_path(path: &Path) -> PathBuf {
    with_suffix(path, ".bak")
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAMAGE: [Option<&[u8]>; 4] = [None, Some(b""), Some(b"[1,"), Some(&[0; 64])];

    fn numbers(path: &Path) -> Result<Option<Vec<u32>>, LoadError> {
        load(path, |bytes| serde_json::from_slice(bytes))
    }

    fn damage(path: &Path, content: Option<&[u8]>) {
        match content {
            Some(content) => fs::write(path, content).unwrap(),
            None => fs::remove_file(path).unwrap(),
        }
    }

    #[test]
    fn a_damaged_file_falls_back_to_the_last_save() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/config/numbers.json");
        assert_eq!(numbers(&path).unwrap(), None);
        for (round, content) in DAMAGE.into_iter().enumerate() {
            save(&path, format!("[{round}]").as_bytes()).unwrap();
            damage(&path, content);
            assert_eq!(numbers(&path).unwrap(), Some(vec![round as u32]));
        }
    }

    #[test]
    fn no_good_copy_is_an_error_that_names_the_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("numbers.json");
        for first in DAMAGE {
            for second in DAMAGE.into_iter().filter(|c| c.or(first).is_some()) {
                save(&path, b"[1]").unwrap();
                damage(&path, first);
                damage(&backup_path(&path), second);
                assert_eq!(numbers(&path).unwrap_err().path, path);
            }
        }
    }

    #[test]
    fn a_failed_save_keeps_the_old_content() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("numbers.json");
        save(&path, b"[1]").unwrap();
        fs::create_dir(with_suffix(&path, ".tmp")).unwrap();
        assert_eq!(save(&path, b"[2]").unwrap_err().path, path);
        assert_eq!(numbers(&path).unwrap(), Some(vec![1]));
    }
}
