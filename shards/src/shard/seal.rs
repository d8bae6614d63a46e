//! Rolls the log, and then writes the sealed segment's index and the shard's snapshot.
//!
//! A snapshot is written only when the log is synced up to it and every segment before it has its index.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use super::Shard;
use crate::LogPosition;
use crate::directory::SNAPSHOT;
use crate::error::Result;
use crate::index::memory::MemoryIndex;
use crate::log::NoSpare;
use crate::log::frame::Link;
use crate::segments::{Segment, Segments};
use crate::signal::Signal;
use crate::state::State;

/// Each holds an index in memory, so the log waits rather than roll past this many.
const UNFINISHED_MAX: usize = 3;
const SPACE_RETRY: Duration = Duration::from_secs(1);

pub(super) struct Seals {
    unfinished: RefCell<VecDeque<Rc<Seal>>>,
    added: Signal,
    lack_space: Cell<bool>,
    /// A restart needs no segment before this.
    pub snapshot: Cell<LogPosition>,
}

struct Seal {
    segment: Rc<Segment>,
    index: Rc<MemoryIndex>,
    snapshot: Vec<u8>,
}

impl Seals {
    pub fn new(snapshot: LogPosition) -> Self {
        let (unfinished, added) = Default::default();
        Self {
            unfinished,
            added,
            lack_space: Cell::new(false),
            snapshot: Cell::new(snapshot),
        }
    }

    pub fn lack_space(&self) -> bool {
        self.lack_space.get()
    }

    /// Seals the active segment at `link`, in memory.
    pub fn begin(&self, state: &mut State, segments: &Segments, link: Link) {
        let (index, snapshot) = state.seal(segments.salt, link);
        let index = Rc::new(index);
        let segment = segments.push(index.clone(), link.end);
        self.unfinished.borrow_mut().push_back(Rc::new(Seal {
            segment,
            index,
            snapshot,
        }));
        self.added.notify();
    }

    /// Writes the files of the oldest unfinished seal. Without space for them it stays unfinished.
    pub async fn finish_one(&self, segments: &Segments) -> Result<()> {
        let seal = self.unfinished.borrow()[0].clone();
        let write = async {
            segments.write_index(&seal.segment, &seal.index).await?;
            segments.directory.replace(SNAPSHOT, &seal.snapshot).await
        };
        match write.await {
            Ok(()) => {
                self.lack_space.set(false);
                self.snapshot.set(seal.segment.end);
                self.unfinished.borrow_mut().pop_front();
            }
            Err(error) if !error.is_disk_full() => return Err(error),
            Err(error) if !self.lack_space.replace(true) => {
                tracing::warn!("{error}; trying again until there is space")
            }
            Err(_) => {}
        }
        Ok(())
    }

    fn next_end(&self) -> Option<LogPosition> {
        self.unfinished
            .borrow()
            .front()
            .map(|seal| seal.segment.end)
    }
}

impl Shard {
    /// Starts a new segment, if one can be had now.
    pub(super) fn roll(&self) -> Result<(), NoSpare> {
        self.log.spare()?;
        if self.seals.unfinished.borrow().len() >= UNFINISHED_MAX {
            return Err(if self.seals.lack_space() {
                NoSpare::DiskFull
            } else {
                NoSpare::Allocating
            });
        }
        self.seals.begin(
            &mut self.state.borrow_mut(),
            &self.segments,
            self.log.roll(),
        );
        Ok(())
    }

    /// Retention deletes only sealed segments, so a quiet shard has to seal one now and then.
    pub(super) fn roll_if_old(&self) {
        let first = self.state.borrow().index.times.map(|times| times.first);
        if !self.closing.get()
            && first.is_some_and(|first| {
                self.env.clock.now().since(first) >= self.config.segment_age_max
            })
        {
            // With no spare, the next round tries again.
            self.roll().ok();
        }
    }

    pub(super) async fn keep_sealing(self: Rc<Self>) -> Result<()> {
        loop {
            self.seals
                .added
                .until(|| self.seals.next_end().is_some())
                .await;
            self.log
                .progress
                .until(|| self.seals.next_end() <= Some(self.log.last_file()))
                .await;
            self.seals.finish_one(&self.segments).await?;
            self.log.progress.notify();
            if self.seals.lack_space() {
                self.env.clock.sleep(SPACE_RETRY).await;
            }
        }
    }
}
