//! Which offsets of a queue name a message.

use std::ops::Range;

use super::Shard;
use crate::{QueueKey, QueueOffset, QueueRange};

impl Shard {
    /// A queue that does not exist is empty, at the offset that its first message will get.
    pub fn range(&self, queue: &QueueKey) -> QueueRange {
        self.state.borrow().range(queue)
    }

    /// `offset`, or the end of the gap that it lies in.
    pub fn skip_gap(&self, queue: &QueueKey, offset: QueueOffset) -> QueueOffset {
        let state = self.state.borrow();
        match state.queues.get(queue) {
            Some(queue) => state.gaps.skip(queue.serial, offset),
            None => offset.max(state.gaps.start(queue)),
        }
    }

    /// Whether `offset` was given out by a master whose log this one does not continue.
    ///
    /// A gap cannot always reach past those: a slave that takes over may never have followed the last master.
    pub(super) fn is_of_other_log(&self, queue: &QueueKey, offset: QueueOffset) -> bool {
        self.has_lost_end() && offset > self.range(queue).max
    }

    pub(super) fn has_lost_end(&self) -> bool {
        self.state.borrow().gaps.floor.offset > QueueOffset(0)
    }

    /// The offset of the last message before `end`, whether or not retention has taken it.
    pub fn message_before(&self, queue: &QueueKey, end: QueueOffset) -> Option<QueueOffset> {
        let state = self.state.borrow();
        let end = state.gaps.skip_back(state.queues.get(queue)?.serial, end);
        end.0.checked_sub(1).map(QueueOffset)
    }

    /// How many offsets of `range` lie in no gap.
    pub fn count_messages(&self, queue: &QueueKey, range: Range<QueueOffset>) -> u64 {
        let state = self.state.borrow();
        let queue = state.queues.get(queue);
        queue.map_or(0, |queue| state.gaps.count_messages(queue.serial, range))
    }

    /// Whether retention has taken none of the queue's messages.
    pub fn has_first_message(&self, queue: &QueueKey) -> bool {
        self.skip_gap(queue, QueueOffset(0)) >= self.range(queue).min
    }
}
