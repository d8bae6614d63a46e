//! Reads segments and indexes through a bounded cache, since O_DIRECT has no page cache.
//!
//! - Neighbouring blocks are read together, as one extent, and stay in the memory that the disk filled.
//! - Reading more than was asked for pays only if somebody uses it while it is here. So it is done for ranges
//!   that lie close together, and for others only while there is [credit](BlockCache::credit).
//! - What is on its way is not read again. Extents can overlap, as when a file has grown.
//! - Reads run at background priority, a few at a time.
//! - Nothing is verified here. Whoever finds a block damaged calls [`BlockCache::forget`].

use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use hashlink::LruCache;

use crate::LogPosition;
use crate::directory::{Directory, INDEX, NamedFile, SEGMENT, block_start, name_at};
use crate::env::{Access, BLOCK_BYTES, Priority, ReadBytes, Tasks};
use crate::error::Result;
use crate::prefetch::prefetch;
use crate::signal::{Semaphore, Signal};

const BLOCK: u64 = BLOCK_BYTES as u64;
/// A wide read is made of units of this size, and takes in one that nobody asked for to save a second read.
const WIDE_BYTES: u64 = 16 << 10;
const EXTENT_BYTES_MAX: u64 = 32 * WIDE_BYTES;
/// This many ranges or more are dense if there is one in every `DENSE_STRIDE_MAX` bytes.
const DENSE_RANGES_MIN: u64 = 8;
const DENSE_STRIDE_MAX: u64 = 2 * WIDE_BYTES;
const CREDIT_PER_BYTE: u64 = 2;
const READS_IN_FLIGHT_MAX: usize = 16;
/// Reading ahead stops while this much is on its way.
const AHEAD_BYTES_MAX: u64 = 8 << 20;
const OPEN_FILES_MAX: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FileId {
    Segment(LogPosition),
    Index(LogPosition),
}

impl FileId {
    pub fn name(self) -> String {
        match self {
            Self::Segment(base) => name_at(base, SEGMENT),
            Self::Index(base) => name_at(base, INDEX),
        }
    }
}

/// A file, and how much of it is final. What lies beyond may still change, so it is never cached.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source {
    pub file: FileId,
    pub final_bytes: u64,
}

/// Parts of a file, in order.
pub(crate) trait Ranges: Iterator<Item = Range<u64>> + Clone {}

impl<T: Iterator<Item = Range<u64>> + Clone> Ranges for T {}

/// How sure it is that what is read ahead will be fetched while the cache still has it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Certain,
    Likely,
}

/// A file, and where in it an extent starts.
type Key = (FileId, u64);

pub(crate) struct BlockCache {
    directory: Directory,
    tasks: Rc<dyn Tasks>,
    shelf: RefCell<Shelf>,
    loading_bytes: Cell<u64>,
    files: RefCell<LruCache<FileId, NamedFile>>,
    /// Counts calls of `forget`, so that a file which is opened across one is not kept.
    epoch: Cell<u64>,
    reads: Semaphore,
    /// In bytes. What is fetched from a segment earns it, and what is read from one spends it. It runs out when
    /// nobody comes for the neighbours in time, and returns when readers begin to share blocks.
    credit: Cell<i64>,
    /// It stays within this of 0, so that it follows a change of load.
    credit_max: i64,
    /// In blocks.
    pub hits: Cell<u64>,
    pub misses: Cell<u64>,
}

/// The extents that are here or on their way.
struct Shelf {
    extents: BTreeMap<Key, Rc<Extent>>,
    /// The sizes of those that are here, from the least recently used.
    loaded: LruCache<Key, u64>,
    loaded_bytes: u64,
    bytes_max: u64,
}

/// One read of neighbouring blocks.
struct Extent {
    start: u64,
    /// The end of what is final. It falls if the file turns out to be shorter.
    end: Cell<u64>,
    read: OnceCell<Result<ReadBytes>>,
    done: Signal,
}

impl BlockCache {
    pub fn new(directory: Directory, tasks: Rc<dyn Tasks>, bytes: usize) -> Rc<Self> {
        let credit_max = bytes as i64 / 4;
        Rc::new(Self {
            directory,
            tasks,
            shelf: RefCell::new(Shelf {
                extents: BTreeMap::new(),
                loaded: LruCache::new_unbounded(),
                loaded_bytes: 0,
                bytes_max: bytes as u64,
            }),
            loading_bytes: Cell::new(0),
            files: RefCell::new(LruCache::new(OPEN_FILES_MAX)),
            epoch: Cell::new(0),
            reads: Semaphore::new(READS_IN_FLIGHT_MAX),
            credit: Cell::new(credit_max),
            credit_max,
            hits: Cell::new(0),
            misses: Cell::new(0),
        })
    }

    /// The blocks that hold `ranges`.
    pub async fn fetch(self: &Rc<Self>, source: Source, ranges: impl Ranges) -> Result<Blocks> {
        let bytes: u64 = ranges.clone().map(|range| range.end - range.start).sum();
        let (blocks, hits) = self.request(source, ranges.clone(), self.may_guess(ranges));
        self.add_credit(source.file, (bytes * CREDIT_PER_BYTE) as i64);
        self.hits.set(self.hits.get() + hits);
        for (_, extent) in &blocks.0 {
            extent.done.until(|| extent.read.get().is_some()).await;
            if let Some(Err(error)) = extent.read.get() {
                return Err(error.clone());
            }
        }
        Ok(blocks)
    }

    /// Starts to read what [`fetch`](Self::fetch) will be asked for, unless the disk is busy.
    pub fn read_ahead(self: &Rc<Self>, source: Source, ranges: impl Ranges, need: Need) {
        let may_guess = self.may_guess(ranges.clone());
        if (may_guess || need == Need::Certain)
            && self.loading_bytes.get() < AHEAD_BYTES_MAX.min(self.shelf.borrow().bytes_max / 2)
        {
            self.request(source, ranges, may_guess);
        }
    }

    /// Whether to read more than these ranges need now.
    fn may_guess(&self, ranges: impl Ranges) -> bool {
        let is_dense = || {
            let start = ranges.clone().next().map_or(0, |first| first.start);
            let (count, end) = ranges.fold((0, 0), |(count, _), range| (count + 1, range.end));
            count >= DENSE_RANGES_MIN && end.saturating_sub(start) <= count * DENSE_STRIDE_MAX
        };
        self.credit.get() > 0 || is_dense()
    }

    /// Indexes do not count, since a search fetches the same few pages again and again.
    fn add_credit(&self, file: FileId, bytes: i64) {
        if let FileId::Segment(_) = file {
            (self.credit).update(|it| (it + bytes).clamp(-self.credit_max, self.credit_max));
        }
    }

    /// Drops what is held of a file that was deleted, replaced or found damaged.
    pub fn forget(&self, file: FileId) {
        self.epoch.set(self.epoch.get() + 1);
        self.files.borrow_mut().remove(&file);
        let mut shelf = self.shelf.borrow_mut();
        while let Some((&key, _)) = shelf.extents.range((file, 0)..=(file, u64::MAX)).next() {
            shelf.remove(key);
        }
    }

    /// The extents that hold `ranges`, and how many of the blocks needed were here.
    fn request(
        self: &Rc<Self>,
        source: Source,
        ranges: impl Ranges,
        is_wide: bool,
    ) -> (Blocks, u64) {
        let (unit, bridged) = match is_wide {
            true => (WIDE_BYTES, WIDE_BYTES),
            false => (BLOCK, 0),
        };
        let (mut extents, mut missing) = (Vec::new(), None::<Range<u64>>);
        let (mut covered, mut is_here) = (0, false);
        let (mut hits, mut counted) = (0, 0);
        // Where the shelf is known to have nothing.
        let mut gap = 0..0;
        for range in ranges {
            let mut at = range.start;
            while at < range.end {
                if at >= covered {
                    let mut found = None;
                    if !gap.contains(&at) {
                        extents.extend(missing.take().map(|run| self.load(source, run)));
                        match self.shelf.borrow_mut().find(source.file, at) {
                            Ok(extent) => found = Some(extent),
                            Err(around) => gap = around,
                        }
                    }
                    is_here = found.as_ref().is_some_and(|it| it.read.get().is_some());
                    if let Some(extent) = found {
                        covered = extent.end.get();
                        extents.push((covered, extent));
                    } else {
                        let start = gap.start.max(at - at % unit);
                        covered = gap.end.min(at - at % unit + unit);
                        let ends_run = |run: &mut Range<u64>| {
                            start > run.end + bridged || covered - run.start > EXTENT_BYTES_MAX
                        };
                        extents.extend(missing.take_if(ends_run).map(|run| self.load(source, run)));
                        missing.get_or_insert(start..covered).end = covered;
                    }
                }
                let first = (at / BLOCK).max(counted);
                at = covered.min(range.end);
                counted = at.div_ceil(BLOCK).max(first);
                hits += u64::from(is_here) * (counted - first);
            }
        }
        extents.extend(missing.map(|run| self.load(source, run)));
        (Blocks(extents), hits)
    }

    /// Starts to read whole blocks. Gives their end, and their extent.
    fn load(self: &Rc<Self>, source: Source, blocks: Range<u64>) -> (u64, Rc<Extent>) {
        let (key, bytes) = ((source.file, blocks.start), blocks.end - blocks.start);
        self.misses.set(self.misses.get() + bytes / BLOCK);
        self.add_credit(source.file, -(bytes as i64));
        self.loading_bytes.set(self.loading_bytes.get() + bytes);
        let extent = Rc::new(Extent {
            start: blocks.start,
            end: Cell::new(source.final_bytes.clamp(blocks.start, blocks.end)),
            read: OnceCell::new(),
            done: Signal::default(),
        });
        self.shelf.borrow_mut().expect(key, extent.clone());
        let loading = self.clone().finish_load(key, bytes, extent.clone());
        self.tasks.spawn(Priority::Background, Box::pin(loading));
        (blocks.end, extent)
    }

    async fn finish_load(self: Rc<Self>, key: Key, bytes: u64, extent: Rc<Extent>) {
        let read = async {
            let _permit = self.reads.acquire().await;
            self.file(key.0).await?.read_at(key.1, bytes as usize).await
        };
        let read = read.await;
        if read.is_err() {
            // The next read opens the name again, and so finds a copy that was renamed into place.
            self.files.borrow_mut().remove(&key.0);
        }
        let read_bytes = read.as_ref().map_or(0, |read| read.len() as u64);
        extent.end.update(|end| end.min(extent.start + read_bytes));
        extent.read.get_or_init(|| read);
        extent.done.notify();
        self.loading_bytes.set(self.loading_bytes.get() - bytes);
        self.shelf.borrow_mut().settle(key, bytes, &extent);
    }

    async fn file(&self, id: FileId) -> Result<NamedFile> {
        if let Some(file) = self.files.borrow_mut().get(&id) {
            return Ok(file.clone());
        }
        let epoch = self.epoch.get();
        let file = self.directory.open(&id.name(), Access::Read).await?;
        if epoch == self.epoch.get() {
            self.files.borrow_mut().insert(id, file.clone());
        }
        Ok(file)
    }
}

impl Shelf {
    /// An extent that holds the byte at `offset`, or will. Otherwise the blocks between the extents around it.
    fn find(&mut self, file: FileId, offset: u64) -> Result<Rc<Extent>, Range<u64>> {
        let before = self.extents.range((file, 0)..=(file, offset)).next_back();
        if let Some((key, extent)) = before.filter(|(_, extent)| offset < extent.end.get()) {
            self.loaded.get(key);
            return Ok(extent.clone());
        }
        let after = self
            .extents
            .range((file, offset + 1)..=(file, u64::MAX))
            .next();
        let start = before.map_or(0, |(_, extent)| block_start(extent.end.get()));
        Err(start..after.map_or(u64::MAX, |(key, _)| key.1))
    }

    fn expect(&mut self, key: Key, extent: Rc<Extent>) {
        self.remove(key);
        self.extents.insert(key, extent);
    }

    /// Keeps an extent that has arrived, unless it is empty or was forgotten or replaced meanwhile.
    fn settle(&mut self, key: Key, bytes: u64, extent: &Rc<Extent>) {
        if !self
            .extents
            .get(&key)
            .is_some_and(|it| Rc::ptr_eq(it, extent))
        {
            return;
        }
        if extent.end.get() == extent.start {
            return self.remove(key);
        }
        while self.loaded_bytes + bytes > self.bytes_max
            && let Some((&oldest, _)) = self.loaded.iter().next()
        {
            self.remove(oldest);
        }
        self.loaded.insert(key, bytes);
        self.loaded_bytes += bytes;
    }

    fn remove(&mut self, key: Key) {
        self.extents.remove(&key);
        self.loaded_bytes -= self.loaded.remove(&key).unwrap_or(0);
    }
}

/// Extents in order, each with the end of what it stands for. They stay in memory for as long as this is held.
pub(crate) struct Blocks(Vec<(u64, Rc<Extent>)>);

impl Blocks {
    /// `None` if the file ends within `range`, or it was not asked for.
    pub fn bytes(&self, range: Range<u64>) -> Option<Cow<'_, [u8]>> {
        let size = (range.end - range.start) as usize;
        let first = self.part(range.start, size)?;
        if first.len() == size {
            return Some(Cow::Borrowed(first));
        }
        let mut joined = Vec::with_capacity(size);
        while joined.len() < size {
            joined.extend_from_slice(
                self.part(range.start + joined.len() as u64, size - joined.len())?,
            );
        }
        Some(Cow::Owned(joined))
    }

    /// Says that `range` is about to be read.
    pub fn prefetch(&self, range: Range<u64>) {
        prefetch(
            self.part(range.start, (range.end - range.start) as usize)
                .unwrap_or_default(),
        );
    }

    /// At least one byte from `offset`, and at most `size`.
    fn part(&self, offset: u64, size: usize) -> Option<&[u8]> {
        let (_, extent) = self
            .0
            .get(self.0.partition_point(|&(end, _)| end <= offset))?;
        let read = extent.read.get()?.as_ref().ok()?;
        let rest = read.get(
            offset.checked_sub(extent.start)? as usize..(extent.end.get() - extent.start) as usize,
        )?;
        Some(&rest[..size.min(rest.len())]).filter(|_| !rest.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::bulk::blocking::{Inline, read_only};

    const FILE: FileId = FileId::Segment(LogPosition(0));
    const FILE_BYTES: u64 = 3 * EXTENT_BYTES_MAX + 100;
    const UNIT: u64 = WIDE_BYTES;

    fn content(range: Range<u64>) -> Vec<u8> {
        range.map(|at| (at % 251) as u8).collect()
    }

    /// The cache reads from the directory, for as long as that is kept.
    fn cache(bytes: u64) -> (Rc<BlockCache>, tempfile::TempDir) {
        static CONTENT: std::sync::LazyLock<Vec<u8>> =
            std::sync::LazyLock::new(|| content(0..FILE_BYTES));
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(FILE.name()), &*CONTENT).unwrap();
        let cache = BlockCache::new(read_only(directory.path()), Rc::new(Inline), bytes as usize);
        (cache, directory)
    }

    fn fetch(cache: &Rc<BlockCache>, final_bytes: u64, ranges: &[Range<u64>]) -> Blocks {
        let source = Source {
            file: FILE,
            final_bytes,
        };
        block_on(cache.fetch(source, ranges.iter().cloned())).unwrap()
    }

    #[test]
    fn near_blocks_are_read_together_and_once() {
        let (cache, _directory) = cache(FILE_BYTES);
        let ranges = [
            5..9,
            20..30,
            2 * UNIT..2 * UNIT + 1,
            9 * UNIT - 1..9 * UNIT + 1,
        ];
        let counts = || (cache.hits.get(), cache.misses.get());
        assert_eq!(fetch(&cache, FILE_BYTES, &ranges).0.len(), 2);
        assert_eq!(counts(), (0, 20));
        fetch(&cache, FILE_BYTES, &ranges);
        assert_eq!(counts(), (4, 20));
        cache.forget(FILE);
        fetch(&cache, FILE_BYTES, &ranges);
        assert_eq!(counts(), (4, 40));
    }

    #[test]
    fn a_wide_read_leaves_out_what_a_narrow_one_has_brought() {
        let (cache, _directory) = cache(FILE_BYTES);
        let block = |number: u64| {
            let range = number * BLOCK..number * BLOCK + 1;
            fetch(&cache, FILE_BYTES, std::slice::from_ref(&range));
            cache.misses.get()
        };
        cache.credit.set(0);
        assert_eq!(block(1), 1);
        cache.credit.set(cache.credit_max);
        assert_eq!([0, 3, 2, 1].map(block), [2, 4, 4, 4]);
    }

    proptest! {
        /// The file grows between fetches, and at last is said to be longer than it is.
        #[test]
        fn what_is_final_is_served_and_nothing_else(
            bytes_max in 0..2 * FILE_BYTES,
            steps in vec((0..FILE_BYTES / 4, 0..FILE_BYTES, vec((0..5 * UNIT, 1..2 * UNIT), 1..20)), 1..12),
        ) {
            let ((cache, _directory), mut final_bytes) = (cache(bytes_max), 0);
            for (growth, mut at, pieces) in steps {
                final_bytes += growth;
                let next = |(gap, bytes)| {
                    at += gap + bytes;
                    at - bytes..at
                };
                let ranges: Vec<_> = pieces.into_iter().map(next).collect();
                let blocks = fetch(&cache, final_bytes, &ranges);
                for range in ranges {
                    let expected = (range.end <= final_bytes.min(FILE_BYTES)).then(|| content(range.clone()));
                    prop_assert!(blocks.bytes(range.clone()).as_deref() == expected.as_deref(), "{range:?}");
                }
                let shelf = cache.shelf.borrow();
                let held = shelf.extents.values().map(|it| it.read.get().unwrap().as_ref().unwrap().len() as u64);
                prop_assert!(held.sum::<u64>() <= bytes_max.max(EXTENT_BYTES_MAX));
                prop_assert_eq!(cache.loading_bytes.get(), 0);
            }
        }
    }
}
