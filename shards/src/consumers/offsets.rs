//! The offsets that groups have committed. The node collects and saves them.
//!
//! The table has the stored offsets. Where a group's members disagree, those follow its [`Cursors`].

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::cursors::Cursors;
use crate::{CommittedOffset, Consumer, Group, QueueKey, QueueOffset, Selection, Topic};

/// The most pairs of group and queue with an offset on one shard.
pub const COMMITTED_OFFSETS_MAX: usize = 2_000_000;
/// Of those, the most whose group's members disagree. Past it, such an offset does not move.
pub const DISPUTED_OFFSETS_MAX: usize = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TableFull {
    #[error(
        "this shard already holds {COMMITTED_OFFSETS_MAX} consumer offsets; delete unused groups or topics"
    )]
    Offsets,
    #[error(
        "this shard already follows {DISPUTED_OFFSETS_MAX} offsets of groups whose members subscribe differently; give them the same subscriptions"
    )]
    Disputed,
}

#[derive(Default)]
pub(crate) struct Offsets {
    table: IndexMap<(Group, QueueKey), QueueOffset, RandomState>,
    /// Has no group without a queue.
    disputed: HashMap<Group, HashMap<QueueKey, Cursors>>,
    disputed_count: usize,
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
        self.check_room(&group, &queue)?;
        self.restore(group, queue, offset);
        Ok(())
    }

    fn check_room(&self, group: &Group, queue: &QueueKey) -> Result<(), TableFull> {
        match self.table.len() < COMMITTED_OFFSETS_MAX || self.get(group, queue).is_some() {
            true => Ok(()),
            false => Err(TableFull::Offsets),
        }
    }

    pub fn cursors(&self, group: &Group, queue: &QueueKey) -> Option<&Cursors> {
        self.disputed.get(group)?.get(queue)
    }

    /// They outlast a disagreement until the member that is left has caught up.
    pub fn needs_cursors(&self, consumer: &Consumer, group: &Group, queue: &QueueKey) -> bool {
        consumer.disagreement.is_some() || self.cursors(group, queue).is_some()
    }

    pub fn ensure_cursors(
        &mut self,
        group: &Group,
        queue: &QueueKey,
        first_seen: QueueOffset,
    ) -> Result<(), TableFull> {
        if self.cursors(group, queue).is_some() {
            return Ok(());
        }
        self.check_room(group, queue)?;
        if self.disputed_count >= DISPUTED_OFFSETS_MAX {
            return Err(TableFull::Disputed);
        }
        let cursors = Cursors::new(self.get(group, queue), first_seen);
        let queues = self.disputed.entry(group.clone()).or_default();
        queues.insert(queue.clone(), cursors);
        self.disputed_count += 1;
        Ok(())
    }

    /// Changes the queue's cursors, if it has any, and stores the offset that they then give.
    pub fn change_cursors<T>(
        &mut self,
        group: &Group,
        queue: &QueueKey,
        change: impl FnOnce(&mut Cursors) -> T,
    ) -> Option<T> {
        let cursors = self.disputed.get_mut(group)?.get_mut(queue)?;
        let result = change(cursors);
        let stored = cursors.stored();
        if cursors.is_spent() {
            self.drop_cursors(group, queue);
        }
        if let Some(offset) = stored {
            self.store(group.clone(), queue.clone(), offset);
        }
        Some(result)
    }

    pub fn select(&mut self, group: &Group, online: impl Fn(&Topic) -> Vec<Selection>) {
        let queues = self.disputed.get(group).into_iter().flat_map(HashMap::keys);
        for queue in Vec::from_iter(queues.cloned()) {
            self.change_cursors(group, &queue, |it| it.select(&online(&queue.topic)));
        }
    }

    fn drop_cursors(&mut self, group: &Group, queue: &QueueKey) {
        if let Some(queues) = self.disputed.get_mut(group) {
            self.disputed_count -= usize::from(queues.remove(queue).is_some());
            if queues.is_empty() {
                self.disputed.remove(group);
            }
        }
    }

    /// Takes an offset that was saved earlier, whatever the bound.
    pub fn restore(&mut self, group: Group, queue: QueueKey, offset: QueueOffset) {
        self.drop_cursors(&group, &queue);
        self.store(group, queue, offset);
    }

    fn store(&mut self, group: Group, queue: QueueKey, offset: QueueOffset) {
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
        self.drop_cursors(&group, &queue);
        self.version += u64::from(self.table.swap_remove(&(group, queue)).is_some());
    }

    pub fn forget(&mut self, is_gone: impl Fn(&Group, &QueueKey) -> bool) {
        self.disputed.retain(|group, queues| {
            queues.retain(|queue, _| !is_gone(group, queue));
            !queues.is_empty()
        });
        self.disputed_count = self.disputed.values().map(HashMap::len).sum();
        let before = self.table.len();
        self.table
            .retain(|(group, queue), _| !is_gone(group, queue));
        self.version += u64::from(self.table.len() != before);
    }
}
