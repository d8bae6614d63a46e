//! A shard's directory: the names of its files, and I/O on them whose errors say which file it was.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use crate::LogPosition;
use crate::env::{Access, BLOCK_BYTES, Disk, File, Mapping, ReadBytes};
use crate::error::{Result, ShardError};

pub(crate) const CHECKPOINT: &str = "checkpoint";
pub(crate) const COMMITS: &str = "commits";
pub(crate) const MEMBERS: &str = "members";
pub const REPAIRS: &str = "repairs";
pub(crate) const RING: &str = "ring";
pub const SNAPSHOT: &str = "snapshot";
pub(crate) const STAGED: &str = "staged";
pub(crate) const VOTE: &str = "vote";
/// Files that end in this are deleted at the next start.
pub(crate) const TEMPORARY: &str = ".tmp";
pub(crate) const SEGMENT: &str = ".log";
pub(crate) const INDEX: &str = ".index";

/// Large files are read and written in pieces of this size.
pub(crate) const TRANSFER_BYTES: usize = 1 << 20;

/// The name of the segment that starts at `base`, or of a file that belongs to it.
pub(crate) fn name_at(base: LogPosition, ending: &str) -> String {
    format!("{:020}{ending}", base.0)
}

/// The bases of those `names` that have this ending, in order.
pub(crate) fn bases(names: &[String], ending: &str) -> Vec<LogPosition> {
    let base = |name: &String| {
        let base = LogPosition(name.strip_suffix(ending)?.parse().ok()?);
        (name_at(base, ending) == *name).then_some(base)
    };
    let mut bases: Vec<_> = names.iter().filter_map(base).collect();
    bases.sort_unstable();
    bases
}

pub(crate) fn block_start(offset: u64) -> u64 {
    offset - offset % BLOCK_BYTES as u64
}

#[derive(Clone)]
pub(crate) struct Directory(pub Rc<dyn Disk>);

impl Directory {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub async fn list(&self) -> Result<Vec<String>> {
        self.0
            .list()
            .await
            .map_err(|source| failed("list", self.path(""), source))
    }

    pub async fn open(&self, name: &str, access: Access) -> Result<NamedFile> {
        let path = self.path(name);
        match self.0.open(name, access).await {
            Ok(file) => Ok(NamedFile {
                file: Some(file),
                path: path.into(),
            }),
            Err(source) => Err(failed("open", path, source)),
        }
    }

    pub async fn open_if_present(&self, name: &str, access: Access) -> Result<Option<NamedFile>> {
        match self.open(name, access).await {
            Err(error) if error.is_not_found() => Ok(None),
            opened => opened.map(Some),
        }
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.0
            .rename(from, to)
            .await
            .map_err(|source| failed("rename", self.path(from), source))
    }

    /// Succeeds if the file is already gone.
    pub async fn remove(&self, name: &str) -> Result<()> {
        match self.0.remove(name).await {
            Err(source) if source.kind() != io::ErrorKind::NotFound => {
                Err(failed("remove", self.path(name), source))
            }
            _ => Ok(()),
        }
    }

    pub async fn sync(&self) -> Result<()> {
        self.0
            .sync()
            .await
            .map_err(|source| ShardError::SyncFailed {
                path: self.path(""),
                source: Arc::new(source),
            })
    }

    pub async fn map(&self, name: &str, bytes: usize) -> Result<Box<dyn Mapping>> {
        self.0
            .map(name, bytes)
            .await
            .map_err(|source| failed("map", self.path(name), source))
    }

    /// Makes an empty segment. With no space to allocate it stays empty, and its writer waits for space.
    pub async fn create_segment(&self, base: LogPosition, bytes: u64) -> Result<()> {
        let (name, temporary) = (name_at(base, SEGMENT), name_at(base, TEMPORARY));
        match self
            .open(&temporary, Access::Create)
            .await?
            .allocate(bytes)
            .await
        {
            Err(error) if error.is_disk_full() => tracing::warn!("{error}"),
            allocated => allocated?,
        }
        self.rename(&temporary, &name).await?;
        self.sync().await
    }

    /// A whole file, padding included, or `None` if there is none.
    pub async fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.open_if_present(name, Access::Read).await? else {
            return Ok(None);
        };
        let mut content = Vec::new();
        loop {
            let piece = file
                .read_confirmed(content.len() as u64, TRANSFER_BYTES)
                .await?;
            content.extend_from_slice(&piece);
            if piece.len() < TRANSFER_BYTES {
                return Ok(Some(content));
            }
        }
    }

    /// Gives `name` this content, padded with zeros. A crash leaves the old file or the new one.
    pub async fn replace(&self, name: &str, content: &[u8]) -> Result<()> {
        let temporary = format!("{name}{TEMPORARY}");
        let file = self.open(&temporary, Access::Create).await?;
        if let Err(error) = file.write_all(0, content).await {
            self.remove(&temporary).await?;
            return Err(error);
        }
        file.sync().await?;
        self.rename(&temporary, name).await?;
        self.sync().await
    }
}

#[derive(Clone)]
pub(crate) struct NamedFile {
    /// `None` once released.
    file: Option<Rc<dyn File>>,
    path: Rc<std::path::Path>,
}

impl NamedFile {
    /// The same file, after it was renamed to `path`.
    pub fn renamed(self, path: PathBuf) -> Self {
        Self {
            path: path.into(),
            ..self
        }
    }

    pub async fn read_at(&self, offset: u64, bytes: usize) -> Result<ReadBytes> {
        self.file()
            .read_at(offset, bytes)
            .await
            .map_err(self.failed("read"))
    }

    /// Reads twice, and a third time if the two differ. For bytes that are not checked, or whose
    /// rejection would cost too much to rest on one read.
    pub async fn read_confirmed(&self, offset: u64, bytes: usize) -> Result<ReadBytes> {
        let first = self.read_at(offset, bytes).await?;
        if **first == **self.read_at(offset, bytes).await? {
            return Ok(first);
        }
        self.read_at(offset, bytes).await
    }

    /// One write, as [`File::write_at`]. It makes progress or fails.
    pub fn write_at<'a>(
        &'a self,
        offset: u64,
        parts: &[&[u8]],
    ) -> impl Future<Output = Result<usize>> + use<'a> {
        let write = self.file().write_at(offset, parts);
        async move {
            // Less than a block goes through only when the space runs out.
            let progress = |written| {
                if written > 0 {
                    Ok(written)
                } else {
                    Err(io::ErrorKind::StorageFull.into())
                }
            };
            write.await.and_then(progress).map_err(self.failed("write"))
        }
    }

    pub async fn write_all(&self, offset: u64, content: &[u8]) -> Result<()> {
        let mut done = 0;
        while done < content.len() {
            let piece = &content[done..content.len().min(done + TRANSFER_BYTES)];
            done += self.write_at(offset + done as u64, &[piece]).await?;
        }
        Ok(())
    }

    pub async fn sync(&self) -> Result<()> {
        let failed = |source| ShardError::SyncFailed {
            path: self.path.to_path_buf(),
            source: Arc::new(source),
        };
        self.file().sync().await.map_err(failed)
    }

    pub async fn size(&self) -> Result<u64> {
        self.file().size().await.map_err(self.failed("measure"))
    }

    pub async fn allocate(&self, bytes: u64) -> Result<()> {
        self.file()
            .allocate(bytes)
            .await
            .map_err(self.failed("allocate"))
    }

    pub async fn truncate(&self, bytes: u64) -> Result<()> {
        self.file()
            .truncate(bytes)
            .await
            .map_err(self.failed("truncate"))
    }

    /// Lets go of the file and its lock. It must not be used afterwards.
    pub fn release(&mut self) {
        self.file = None;
    }

    fn file(&self) -> &dyn File {
        self.file.as_deref().expect("a released file is not used")
    }

    fn failed(&self, action: &'static str) -> impl FnOnce(io::Error) -> ShardError {
        move |source| failed(action, self.path.to_path_buf(), source)
    }
}

fn failed(action: &'static str, path: PathBuf, source: io::Error) -> ShardError {
    ShardError::Io {
        action,
        path,
        source: Arc::new(source),
    }
}
