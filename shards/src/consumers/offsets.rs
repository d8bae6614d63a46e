//! The offsets that groups have committed. The node collects and saves them.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::{CommittedOffset, Group, QueueKey, QueueOffset};

/// The most pairs of group and queue with an offset on one shard.
pub const COMMITTED_OFFSETS_MAX: usize = 2_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "this shard already holds {COMMITTED_OFFSETS_MAX} consumer offsets; delete unused groups or topics"
)]
pub struct TableFull;

#[derive(Default)]
pub(crate) struct Offsets {
    table: IndexMap<(Group, QueueKey), QueueOffset, RandomState>,
    /// Changes whenever the table does.
    pub version: u64,
}

impl Offsets {
    pub fn commit(
        &mut self,
        group: Group,
        queue: QueueKey,
        offset: QueueOffset,
    ) -> Result<(), TableFull> {
        let key = (group, queue);
        if self.table.len() >= COMMITTED_OFFSETS_MAX && !self.table.contains_key(&key) {
            return Err(TableFull);
        }
        self.restore(key.0, key.1, offset);
        Ok(())
    }

    /// Takes an offset that was saved earlier, whatever the bound.
    pub fn restore(&mut self, group: Group, queue: QueueKey, offset: QueueOffset) {
        if self.table.insert((group, queue), offset) != Some(offset) {
            self.version += 1;
        }
    }

    pub fn get(&self, group: &Group, queue: &QueueKey) -> Option<QueueOffset> {
        self.table.get(&(group.clone(), queue.clone())).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = CommittedOffset> {
        self.table
            .iter()
            .map(|((group, queue), &offset)| CommittedOffset {
                group: group.clone(),
                queue: queue.clone(),
                offset,
            })
    }

    /// Visits some entries just before an index, and gives the index of the first. A walk from the
    /// end misses nothing, because a removal only moves entries towards the start.
    pub fn visit_before(
        &self,
        end: usize,
        mut visit: impl FnMut(&Group, &QueueKey, QueueOffset),
    ) -> usize {
        const ENTRIES_AT_ONCE: usize = 1024;
        let end = end.min(self.table.len());
        let start = end.saturating_sub(ENTRIES_AT_ONCE);
        for ((group, queue), &offset) in &self.table[start..end] {
            visit(group, queue, offset);
        }
        start
    }

    pub fn remove(&mut self, group: Group, queue: QueueKey) {
        self.version += u64::from(self.table.swap_remove(&(group, queue)).is_some());
    }

    pub fn forget(&mut self, is_gone: impl Fn(&Group, &QueueKey) -> bool) {
        let before = self.table.len();
        self.table
            .retain(|(group, queue), _| !is_gone(group, queue));
        self.version += u64::from(self.table.len() != before);
    }
}
