//! A shard's directory on a real disk, read and written with O_DIRECT: through io_uring, or by [`PooledFile`].

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use glommio::GlommioError;
use glommio::io::{DmaFile, OpenOptions};
use rustix::fs::FlockOperation;

use super::epoll::{self, PooledFile};
use super::mapping::MappedFile;
use super::polling::awaiting_disk;
use super::{blocking, sleep, streaming};
use crate::env::{Access, BLOCK_BYTES, Disk, File, Io, Mapping, ReadBytes};
use crate::signal::{Permit, Semaphore};

/// How long the kernel may take to finish the writes of a process that was killed.
const LOCK_WAIT: Duration = Duration::from_secs(60);
const LOCK_RETRY: Duration = Duration::from_millis(5);
/// Somebody usually waits for a smaller write, which the disk gets sooner from the processor's cache.
pub(super) const STREAMED_BYTES_MIN: usize = 256 << 10;

pub(super) struct DmaDisk {
    directory: PathBuf,
    /// glommio panics if a name disappears while it opens the file, so these steps take turns.
    naming: Semaphore,
}

impl DmaDisk {
    pub(super) fn new(directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
            naming: Semaphore::new(1),
        }
    }
}

impl Disk for DmaDisk {
    fn path(&self) -> &Path {
        &self.directory
    }

    fn list(&self) -> Io<'_, Vec<String>> {
        let directory = self.directory.clone();
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        Box::pin(blocking(move || {
            fs::read_dir(directory)?
                .map(|entry| entry.map(name))
                .collect()
        }))
    }

    fn open<'a>(&'a self, name: &'a str, access: Access) -> Io<'a, Rc<dyn File>> {
        Box::pin(async move {
            let path = self.directory.join(name);
            let turn = self.naming.acquire().await;
            if access == Access::Create {
                // A new inode, so that no late write of a killed process can land in it.
                let path = path.clone();
                blocking(|| fs::remove_file(path))
                    .await
                    .or_else(ignore_absence)?;
            }
            match epoll::is_running() {
                true => finish_opening(PooledFile::open(path, access).await?, turn, access).await,
                false => finish_opening(DirectFile::open(path, access).await?, turn, access).await,
            }
        })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        let (from, to) = (self.directory.join(from), self.directory.join(to));
        Box::pin(async move {
            let _turn = self.naming.acquire().await;
            blocking(|| fs::rename(from, to)).await
        })
    }

    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()> {
        let path = self.directory.join(name);
        Box::pin(async move {
            let turn = self.naming.acquire().await;
            // Freeing a large file is slow. Holding it open moves that from the unlink to the close.
            let held = blocking(move || {
                fs::File::open(&path).and_then(|file| fs::remove_file(&path).map(|()| file))
            });
            let held = held.await?;
            drop(turn);
            blocking(|| drop(held)).await;
            Ok(())
        })
    }

    fn sync(&self) -> Io<'_, ()> {
        let directory = self.directory.clone();
        Box::pin(blocking(|| fs::File::open(directory)?.sync_all()))
    }

    fn map<'a>(&'a self, name: &'a str, bytes: usize) -> Io<'a, Box<dyn Mapping>> {
        let path = self.directory.join(name);
        Box::pin(async move {
            Ok(
                Box::new(blocking(move || MappedFile::open(&path, bytes)).await?)
                    as Box<dyn Mapping>,
            )
        })
    }
}

async fn finish_opening(
    file: impl File + AsFd + 'static,
    turn: Permit<'_>,
    access: Access,
) -> io::Result<Rc<dyn File>> {
    drop(turn);
    if access != Access::Read {
        lock(file.as_fd()).await?;
    }
    Ok(Rc::new(file))
}

/// A write in flight keeps its file open, and with it the lock, even after its process has died.
pub(super) async fn lock(file: BorrowedFd<'_>) -> io::Result<()> {
    for _ in 0..LOCK_WAIT.as_millis() / LOCK_RETRY.as_millis() {
        match rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::WOULDBLOCK) => sleep(LOCK_RETRY).await,
            result => return Ok(result?),
        }
    }
    Err(io::Error::new(
        io::ErrorKind::ResourceBusy,
        "another process still has the file open for writing",
    ))
}

/// Copies `parts` to the start of a write's buffer, and gives the rest of it.
fn gather<'a>(parts: &[&[u8]], buffer: &'a mut [u8]) -> &'a mut [u8] {
    let is_streamed = buffer.len() >= STREAMED_BYTES_MIN;
    let mut rest = buffer;
    for part in parts {
        let (target, after) = rest.split_at_mut(part.len());
        match is_streamed {
            true => streaming::copy(part, target),
            false => target.copy_from_slice(part),
        }
        rest = after;
    }
    rest
}

/// An allocation that fails takes all that is free until its file is removed, and others then fail too.
pub(super) fn check_space(file: BorrowedFd<'_>, bytes: u64) -> io::Result<()> {
    let space = rustix::fs::fstatvfs(file)?;
    if space.f_blocks > 0 && space.f_bavail.saturating_mul(space.f_frsize) < bytes {
        return Err(io::Error::from_raw_os_error(libc::ENOSPC));
    }
    Ok(())
}

struct DirectFile(DmaFile);

impl DirectFile {
    async fn open(path: PathBuf, access: Access) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        match access {
            Access::Read => options.read(true),
            Access::Write => options.read(true).write(true),
            Access::WriteThrough => options.read(true).write(true).custom_flags(libc::O_DSYNC),
            Access::Create => options.write(true).create(true).truncate(true),
        };
        Ok(Self(options.dma_open(path).await.map_err(plain_error)?))
    }
}

impl AsFd for DirectFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl File for DirectFile {
    fn read_at(&self, offset: u64, bytes: usize) -> Io<'_, ReadBytes> {
        Box::pin(async move {
            let read = self
                .0
                .read_at_aligned(offset, bytes)
                .await
                .map_err(plain_error)?;
            Ok(Box::new(read) as ReadBytes)
        })
    }

    fn write_at(&self, offset: u64, parts: &[&[u8]]) -> Io<'_, usize> {
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        let mut buffer = self.0.alloc_dma_buffer(bytes.next_multiple_of(BLOCK_BYTES));
        // DMA buffers come unzeroed.
        gather(parts, buffer.as_bytes_mut()).fill(0);
        Box::pin(async move {
            let written = awaiting_disk(self.0.write_at(buffer, offset))
                .await
                .map_err(plain_error)?;
            Ok(written - written % BLOCK_BYTES)
        })
    }

    fn sync(&self) -> Io<'_, ()> {
        Box::pin(async { awaiting_disk(self.0.fdatasync()).await.map_err(plain_error) })
    }

    fn size(&self) -> Io<'_, u64> {
        Box::pin(async { self.0.file_size().await.map_err(plain_error) })
    }

    fn allocate(&self, bytes: u64) -> Io<'_, ()> {
        Box::pin(async move {
            check_space(self.as_fd(), bytes)?;
            match self.0.pre_allocate(bytes, false).await.map_err(plain_error) {
                // Such a filesystem reports a full disk at the write instead.
                Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                    self.truncate(bytes).await
                }
                result => result,
            }
        })
    }

    fn truncate(&self, bytes: u64) -> Io<'_, ()> {
        Box::pin(async move { self.0.truncate(bytes).await.map_err(plain_error) })
    }
}

/// The operating system's error, without glommio's wrapping. Callers add the path.
fn plain_error(error: GlommioError<()>) -> io::Error {
    match error {
        GlommioError::IoError(source) | GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}

fn ignore_absence(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound {
        Ok(())
    } else {
        Err(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::block_on;
    use crate::runtime::io_backend::on_each_backend;

    #[test]
    fn an_empty_file_opened_first_is_usable_and_the_rest_of_a_block_is_zeroed() {
        on_each_backend(|| {
            let directory = tempfile::tempdir().unwrap();
            fs::write(directory.path().join("file"), b"").unwrap();
            let read = block_on(async {
                let disk = DmaDisk::new(directory.path());
                let file = disk.open("file", Access::Write).await.unwrap();
                file.write_at(0, &[&[0xFF; BLOCK_BYTES]]).await.unwrap();
                assert_eq!(file.write_at(0, &[b"ab", b"c"]).await.unwrap(), BLOCK_BYTES);
                file.read_at(0, 2 * BLOCK_BYTES).await.unwrap().to_vec()
            });
            assert_eq!(read.unwrap(), [&b"abc"[..], &[0; BLOCK_BYTES - 3]].concat());
        });
    }

    #[test]
    fn files_grow_shrink_and_end_alike_on_a_disk_and_on_tmpfs() {
        let on_disk = std::env::current_exe().unwrap();
        for parent in [on_disk.parent().unwrap(), Path::new("/dev/shm")] {
            on_each_backend(|| {
                let directory = tempfile::tempdir_in(parent).unwrap();
                block_on(grow_and_shrink(DmaDisk::new(directory.path())))
                    .unwrap()
                    .unwrap();
            });
        }
    }

    async fn grow_and_shrink(disk: DmaDisk) -> io::Result<()> {
        const BLOCK: u64 = BLOCK_BYTES as u64;
        let file = disk.open("file", Access::Create).await?;
        file.allocate(3 * BLOCK).await?;
        file.write_at(BLOCK, &[b"abc"]).await?;
        file.sync().await?;
        let too_much = file.allocate(1 << 60).await.unwrap_err();
        assert_eq!(too_much.kind(), io::ErrorKind::StorageFull);

        let reader = disk.open("file", Access::Read).await?;
        disk.remove("file").await?;
        assert_eq!(reader.size().await?, 3 * BLOCK);
        assert_eq!(
            reader.read_at(0, BLOCK_BYTES).await?.to_vec(),
            [0; BLOCK_BYTES]
        );
        file.truncate(BLOCK + 2).await?;
        assert_eq!(
            reader.read_at(BLOCK, 2 * BLOCK_BYTES).await?.to_vec(),
            b"ab"
        );
        assert!(reader.read_at(2 * BLOCK, BLOCK_BYTES).await?.is_empty());
        Ok(())
    }
}
