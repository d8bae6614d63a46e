//! A file that is read and written with O_DIRECT by the threads of a pool.
//!
//! - A call owns its buffer and keeps the file open, and with it the file's lock, until it returns.
//! - A change whose future is dropped is either never made, or made before any later one of the same bytes.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::{fs, io};

use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::{Errno, retry_on_intr};

use super::aligned::Aligned;
use super::pool::Pools;
use crate::env::{Access, BLOCK_BYTES, File, Io, ReadBytes};
use crate::runtime::disk::check_space;
use crate::runtime::polling::awaiting_disk;

const WHOLE_FILE: Range<u64> = 0..u64::MAX;

pub(in crate::runtime) struct PooledFile {
    /// `None` only while this is dropped.
    shared: Option<Arc<Shared>>,
    pools: Rc<Pools>,
}

struct Shared {
    file: fs::File,
    /// The bytes that threads are changing. No two ranges overlap.
    changing: Mutex<Vec<Range<u64>>>,
    changed: Condvar,
}

impl Shared {
    /// Runs `change` while no other thread changes any of `range`.
    fn exclusively<T>(&self, range: Range<u64>, change: impl FnOnce() -> T) -> T {
        let changing = || (self.changing.lock()).unwrap_or_else(PoisonError::into_inner);
        let overlaps = |other: &Range<u64>| other.start < range.end && range.start < other.end;
        self.changed
            .wait_while(changing(), |others| others.iter().any(overlaps))
            .unwrap_or_else(PoisonError::into_inner)
            .push(range.clone());
        let result = change();
        changing().retain(|other| *other != range);
        self.changed.notify_all();
        result
    }
}

impl PooledFile {
    pub async fn open(path: PathBuf, access: Access) -> io::Result<Self> {
        let pools = super::this_core().pools.clone();
        let mut options = fs::OpenOptions::new();
        match access {
            Access::Read => options.read(true),
            Access::Write => options.read(true).write(true),
            Access::WriteThrough => options.read(true).write(true).custom_flags(libc::O_DSYNC),
            Access::Create => options.write(true).create(true).truncate(true),
        };
        let pool = match access {
            Access::Read => &pools.reads,
            _ => &pools.writes,
        };
        let opened = pool.run(move || -> io::Result<_> {
            let file = options.open(path)?;
            // tmpfs has nothing but the page cache, and refuses the flag before Linux 6.6.
            if rustix::fs::fstatfs(&file)?.f_type as u32 != libc::TMPFS_MAGIC as u32 {
                rustix::fs::fcntl_setfl(&file, OFlags::DIRECT)?;
            }
            Ok(Arc::new(Shared {
                file,
                changing: Mutex::default(),
                changed: Condvar::new(),
            }))
        });
        let shared = Some(opened.await?);
        Ok(Self { shared, pools })
    }

    fn shared(&self) -> &Arc<Shared> {
        self.shared.as_ref().expect("the file is not dropped")
    }

    async fn change<T: Send + 'static>(
        &self,
        range: Range<u64>,
        change: impl FnOnce(&fs::File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (shared, waiter) = (self.shared().clone(), Arc::new(()));
        let awaited = Arc::downgrade(&waiter);
        let changed = self.pools.writes.run(move || {
            shared.exclusively(range, || match awaited.upgrade() {
                Some(_) => change(&shared.file),
                None => Err(Errno::CANCELED.into()),
            })
        });
        changed.await
    }
}

impl AsFd for PooledFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared().file.as_fd()
    }
}

/// Closing a file that has been removed frees its blocks, which is slow.
impl Drop for PooledFile {
    fn drop(&mut self) {
        let shared = self.shared.take();
        drop(self.pools.reads.run(|| drop(shared)));
    }
}

impl File for PooledFile {
    fn read_at(&self, offset: u64, bytes: usize) -> Io<'_, ReadBytes> {
        Box::pin(async move {
            let (shared, buffer) = (self.shared().clone(), Aligned::with_room(bytes));
            let read = move || buffer.read(&shared.file, offset);
            Ok(Box::new(self.pools.reads.run(read).await?) as ReadBytes)
        })
    }

    fn write_at(&self, offset: u64, parts: &[&[u8]]) -> Io<'_, usize> {
        let buffer = Aligned::gather(parts);
        let range = offset..offset + buffer.len() as u64;
        Box::pin(awaiting_disk(self.change(range, move |file| {
            let written = retry_on_intr(|| rustix::io::pwrite(file, &buffer, offset))?;
            Ok(written - written % BLOCK_BYTES)
        })))
    }

    fn sync(&self) -> Io<'_, ()> {
        Box::pin(awaiting_disk(async {
            let shared = self.shared().clone();
            self.pools.writes.run(move || shared.file.sync_data()).await
        }))
    }

    fn size(&self) -> Io<'_, u64> {
        Box::pin(async {
            let shared = self.shared().clone();
            let metadata = self.pools.reads.run(move || shared.file.metadata());
            Ok(metadata.await?.len())
        })
    }

    fn allocate(&self, bytes: u64) -> Io<'_, ()> {
        Box::pin(self.change(WHOLE_FILE, move |file| {
            check_space(file.as_fd(), bytes)?;
            match retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes)) {
                // Such a filesystem reports a full disk at the write instead.
                Err(Errno::OPNOTSUPP | Errno::NOSYS) => file.set_len(bytes),
                allocated => Ok(allocated?),
            }
        }))
    }

    fn truncate(&self, bytes: u64) -> Io<'_, ()> {
        Box::pin(self.change(WHOLE_FILE, move |file| file.set_len(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::poll_once;

    use super::*;
    use crate::runtime::io_backend::on_backend;
    use crate::runtime::{IoBackend, block_on, disk, yield_now};

    fn with_file(access: Access, test: impl AsyncFnOnce(PooledFile, PathBuf) + Send) {
        // The test's own directory is on a real disk, where the temporary one may not be.
        let directory = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap());
        let path = directory.as_ref().unwrap().path().join("file");
        fs::write(&path, b"").unwrap();
        on_backend(IoBackend::Epoll, || {
            let run = async {
                let file = PooledFile::open(path.clone(), access).await.unwrap();
                test(file, path).await;
            };
            block_on(run).unwrap();
        });
    }

    #[test]
    fn a_file_that_writes_through_is_direct_and_synchronous() {
        with_file(Access::WriteThrough, async |file, _| {
            let flags = rustix::fs::fcntl_getfl(&file).unwrap().bits() as i32;
            let wanted = libc::O_DIRECT | libc::O_DSYNC;
            assert_eq!(flags & wanted, wanted);
        });
    }

    #[test]
    fn a_dropped_write_that_has_not_begun_is_never_made() {
        with_file(Access::Write, async |file, path| {
            let shared = file.shared().clone();
            {
                let _turn = shared.changing.lock().unwrap();
                let write = poll_once(file.write_at(0, &[b"dropped"]));
                assert!(futures_lite::future::block_on(write).is_none());
            }
            drop(file);
            while Arc::strong_count(&shared) > 1 {
                yield_now().await;
            }
            assert_eq!(fs::read(path).unwrap(), b"");
        });
    }

    #[test]
    fn a_write_waits_only_for_changes_of_its_own_bytes() {
        const BLOCK: u64 = BLOCK_BYTES as u64;
        with_file(Access::Write, async |file, path| {
            let ((begin, begun), (end, ended)) = (flume::bounded(1), flume::bounded(1));
            let mut slow = Box::pin(file.change(0..BLOCK, move |file| {
                begin.send(()).unwrap();
                ended.recv().unwrap();
                Ok(rustix::io::pwrite(file, &Aligned::gather(&[b"old"]), 0)?)
            }));
            assert!(poll_once(&mut slow).await.is_none());
            begun.recv().unwrap();
            drop(slow);
            let mut same = file.write_at(0, &[b"new"]);
            assert!(poll_once(&mut same).await.is_none());
            file.write_at(BLOCK, &[b"beside"]).await.unwrap();
            end.send(()).unwrap();
            same.await.unwrap();
            assert!(fs::read(path).unwrap().starts_with(b"new"));
        });
    }

    #[test]
    fn a_change_in_flight_keeps_the_lock_after_its_future_and_file_are_dropped() {
        with_file(Access::Write, async |file, path| {
            disk::lock(file.as_fd()).await.unwrap();
            let ((begin, begun), (end, ended)) = (flume::bounded(1), flume::bounded(1));
            let mut change = Box::pin(file.change(WHOLE_FILE, move |file| {
                begin.send(()).unwrap();
                file.set_len(ended.recv().unwrap())
            }));
            assert!(poll_once(&mut change).await.is_none());
            begun.recv().unwrap();
            drop(change);
            drop(file);

            let next = PooledFile::open(path, Access::Write).await.unwrap();
            assert!(poll_once(disk::lock(next.as_fd())).await.is_none());
            end.send(7).unwrap();
            disk::lock(next.as_fd()).await.unwrap();
            assert_eq!(next.size().await.unwrap(), 7);
        });
    }
}
