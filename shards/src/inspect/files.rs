//! What a shard's directory holds, and what it should.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use super::{Finding, Problem};
use crate::checksum::Salt;
use crate::directory::{
    CHECKPOINT, Directory, INDEX, NamedFile, REPAIRS, SEGMENT, SNAPSHOT, bases, name_at,
};
use crate::env::{Access, BLOCK_BYTES, Tasks};
use crate::error::Result;
use crate::index::file::segment_of;
use crate::log::checkpoint::Checkpoint;
use crate::log::entry::Entry;
use crate::log::frame::{Frame, Link};
use crate::log::repairs::Repairs;
use crate::log::ring::Ring;
use crate::log::scan::{Found, Scanned, Synced, scan};
use crate::state::State;
use crate::store::StoreId;
use crate::{LogPosition, ShardId};

pub(super) struct Files {
    pub directory: Directory,
    pub tasks: Rc<dyn Tasks>,
    pub shard: ShardId,
    pub salt: Salt,
    /// Every segment that some file tells of, in order, whether or not it is there.
    pub segments: Vec<Segment>,
    pub snapshot: Option<(State, Link)>,
    pub repairs: Repairs,
    /// What is wrong with the small files.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub base: LogPosition,
    pub synced: Synced,
}

impl Segment {
    /// The part that is known to have been synced.
    pub fn range(self) -> Range<LogPosition> {
        self.base..self.synced.end().max(self.base)
    }

    pub fn is_sealed(self) -> bool {
        matches!(self.synced, Synced::Whole(_))
    }

    pub fn name(self) -> String {
        name_at(self.base, SEGMENT)
    }

    pub fn index_name(self) -> String {
        name_at(self.base, INDEX)
    }
}

impl Files {
    pub async fn open(
        directory: Directory,
        tasks: Rc<dyn Tasks>,
        store: StoreId,
        shard: ShardId,
    ) -> Result<Self> {
        let mut files = Self {
            directory,
            tasks,
            shard,
            salt: Salt::new(store, shard),
            segments: Vec::new(),
            snapshot: None,
            repairs: Repairs::default(),
            findings: Vec::new(),
        };
        let checkpoint = Checkpoint::load(&files.directory, files.salt).await?;
        let snapshot = files.directory.read(SNAPSHOT).await?;
        files.snapshot = snapshot
            .as_ref()
            .and_then(|content| State::from_snapshot(files.salt, content));
        if let Some(content) = files.directory.read(REPAIRS).await? {
            match Repairs::parse(files.salt, &content) {
                Some(repairs) => files.repairs = repairs,
                None => files.note(Problem::RepairsDamaged, REPAIRS, 0),
            }
        }
        let synced = checkpoint
            .unwrap_or_default()
            .synced
            .max(files.repairs.synced());
        files.find_segments(synced).await?;

        let last_base = files.segments.last().map(|last| last.base);
        match (&snapshot, &files.snapshot) {
            (Some(_), None) => files.note(Problem::SnapshotDamaged, SNAPSHOT, 0),
            (None, _) if last_base > Some(LogPosition(0)) => {
                files.note(Problem::SnapshotMissing, SNAPSHOT, 0)
            }
            (_, Some((_, link))) if link.end < files.start() => {
                files.note(Problem::SnapshotDisagrees, SNAPSHOT, 0)
            }
            _ => {}
        }
        files.check_checkpoint(checkpoint.is_some()).await?;

        Ok(files)
    }

    pub fn start(&self) -> LogPosition {
        self.segments
            .first()
            .map(|first| first.base)
            .unwrap_or_default()
    }

    pub fn finding(&self, problem: Problem, name: &str, at: u64) -> Finding {
        Finding {
            problem,
            file: self.directory.path(name),
            at,
            bytes: None,
        }
    }

    /// `None` if it is missing.
    pub async fn open_segment(&self, segment: Segment) -> Result<Option<NamedFile>> {
        self.directory
            .open_if_present(&segment.name(), Access::Read)
            .await
    }

    /// Scans a segment, of which all that was synced is damage if it is missing.
    pub async fn scan(
        &self,
        segment: Segment,
        start: Link,
        mut visit: impl FnMut(Found<'_, '_>),
    ) -> Result<Scanned> {
        let range = segment.range();
        match self.open_segment(segment).await? {
            Some(file) => {
                let visit = |found: Found<'_, '_>| {
                    visit(found);
                    Ok(())
                };
                scan(&file, self.salt, start, segment.synced, visit).await
            }
            None if range.is_empty() => Ok(Scanned::clean(start)),
            None => {
                visit(Found::Damage(range.clone()));
                Ok(Scanned::clean(Link {
                    end: range.end,
                    checksum: None,
                    ..start
                }))
            }
        }
    }

    /// Shows the entries of the ring's frames that continue `link`, and gives their end.
    pub async fn scan_ring(
        &self,
        mut link: Link,
        mut visit: impl FnMut(&Entry<'_>),
    ) -> Result<Link> {
        let mut show = |frame: &Frame<'_>| {
            frame.entries.iter().for_each(&mut visit);
            frame.header.link()
        };
        if let Some(ring) = Ring::open(&self.directory).await? {
            while let Some(next) = ring.visit_next(self.salt, link, &mut show) {
                link = next;
            }
        }
        Ok(link)
    }

    fn note(&mut self, problem: Problem, name: &str, at: u64) {
        self.findings.push(self.finding(problem, name, at));
    }

    /// An index and a snapshot are written only once the segment after them exists, so they tell of it.
    async fn find_segments(&mut self, synced: LogPosition) -> Result<()> {
        let names = self.directory.list().await?;
        let mut known = BTreeSet::from_iter(bases(&names, SEGMENT));
        let first = known.first().copied().unwrap_or_default();
        for base in bases(&names, INDEX) {
            let name = name_at(base, INDEX);
            if base < first {
                self.note(Problem::IndexWithoutSegment, &name, 0);
                continue;
            }
            let index = self.directory.open(&name, Access::Read).await?;
            let segment = segment_of(self.salt, &index.read_at(0, BLOCK_BYTES).await?);
            if let Some(segment) = segment.filter(|segment| segment.start == base) {
                known.extend([base, segment.end]);
            }
        }
        known.extend(
            self.snapshot
                .as_ref()
                .map(|(_, link)| link.end)
                .filter(|&end| end >= first),
        );
        if known.is_empty() && synced > first {
            known.insert(first);
        }
        let ends = known
            .iter()
            .skip(1)
            .map(|&end| Synced::Whole(end))
            .chain([Synced::AtLeast(synced)]);
        self.segments = known
            .iter()
            .zip(ends)
            .map(|(&base, synced)| Segment { base, synced })
            .collect();
        Ok(())
    }

    async fn check_checkpoint(&mut self, has_intact_copy: bool) -> Result<()> {
        let content = self.directory.read(CHECKPOINT).await?.unwrap_or_default();
        let is_bad =
            |block: &[u8]| block.iter().any(|&byte| byte != 0) && self.salt.unwrap(block).is_none();
        let (problem, block) = match (
            content.chunks(BLOCK_BYTES).position(is_bad),
            has_intact_copy,
        ) {
            (Some(block), true) => (Problem::CheckpointTorn, block),
            (Some(block), false) => (Problem::CheckpointDamaged, block),
            (None, false) if !self.segments.is_empty() => (Problem::CheckpointMissing, 0),
            (None, _) => return Ok(()),
        };
        self.note(problem, CHECKPOINT, (block * BLOCK_BYTES) as u64);
        Ok(())
    }
}
