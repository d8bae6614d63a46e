//! Consumer groups' offsets and locks on this shard's queues.

mod disagreements;

use super::Shard;
use crate::consumers::cursors::Cursors;
use crate::{ClientId, CommittedOffset, Group, QueueKey, QueueOffset, QueueProgress, TableFull};

impl Shard {
    /// Overwrites the offset with no check, even backwards, and whatever held it.
    pub fn commit_offset(
        &self,
        group: Group,
        queue: QueueKey,
        offset: QueueOffset,
    ) -> Result<(), TableFull> {
        self.offsets.borrow_mut().commit(group, queue, offset)
    }

    /// A queue with no offset is unread. Messages that retention has deleted do not count.
    pub fn progress(&self, group: &Group, queue: &QueueKey) -> QueueProgress {
        let (range, offsets) = (self.range(queue), self.offsets.borrow());
        let stored = offsets.get(group, queue);
        QueueProgress {
            stored,
            next: stored.unwrap_or_default().max(range.min).min(range.max),
            end: range.max,
            held: offsets.cursors(group, queue).and_then(Cursors::held),
        }
    }

    /// The stored offset, which may be held behind the last commit.
    pub fn committed_offset(&self, group: &Group, queue: &QueueKey) -> Option<QueueOffset> {
        self.offsets.borrow().get(group, queue)
    }

    /// Shows `visit` the committed offsets, a few at a time so that the core can do other work. One
    /// that exists throughout is shown at least once. `visit` must not change offsets.
    pub async fn visit_offsets(&self, mut visit: impl FnMut(&Group, &QueueKey, QueueOffset)) {
        let mut before = usize::MAX;
        while before > 0 {
            before = self.offsets.borrow().visit_before(before, &mut visit);
            self.env.tasks.yield_if_needed().await;
        }
    }

    /// Changes whenever a committed offset does.
    pub fn offsets_version(&self) -> u64 {
        self.offsets.borrow().version
    }

    /// Takes the saved offsets at start. Those past their queue's end are pulled back to it, and counted.
    /// If there are any, save again before serving: after another crash they would skip new messages.
    pub fn load_offsets(&self, saved: Vec<CommittedOffset>) -> usize {
        let mut pulled_back = 0;
        for CommittedOffset {
            group,
            queue,
            offset,
        } in saved
        {
            let end = self.range(&queue).max;
            pulled_back += usize::from(offset > end);
            self.offsets
                .borrow_mut()
                .restore(group, queue, offset.min(end));
        }
        pulled_back
    }

    /// Sets or drops an offset as another replica has it, whatever the bound and the queue's end.
    pub fn adopt_offset(&self, group: Group, queue: QueueKey, offset: Option<QueueOffset>) {
        let mut offsets = self.offsets.borrow_mut();
        match offset {
            Some(offset) => offsets.restore(group, queue, offset),
            None => offsets.remove(group, queue),
        }
    }

    pub fn forget_offsets(&self, group: &Group) {
        self.offsets.borrow_mut().forget(|owner, _| owner == group);
    }

    /// Grants or renews a lease of 60 seconds, unless another client of the group holds one.
    pub fn lock_queue(&self, group: &Group, queue: &QueueKey, client: &ClientId) -> bool {
        self.may_grant_locks()
            && self
                .locks
                .borrow_mut()
                .lock(group, queue, client, self.env.clock.uptime())
    }

    pub fn unlock_queue(&self, group: &Group, queue: &QueueKey, client: &ClientId) {
        self.locks.borrow_mut().unlock(group, queue, client);
    }
}
