//! Which offsets of a queue name a message.

use std::ops::Range;

use super::Shard;
use crate::{LogPosition, QueueKey, QueueOffset, QueueRange, Topic};

impl Shard {
    /// A queue that does not exist is empty, at the offset that its first message will get.
    pub fn range(&self, queue: &QueueKey) -> QueueRange {
        let (min, max) = Default::default();
        match self.is_end_unsure(queue) {
            true => QueueRange { min, max },
            false => self.state.borrow().range(queue),
        }
    }

    /// Call this with the position of each entry that deletes a topic.
    pub(super) fn note_deletion(&self, topic: &Topic, position: LogPosition) {
        let mut deletions = self.recent_deletions.borrow_mut();
        let safe = deletions.partition_point(|&(at, _)| at < self.log.safe());
        deletions.drain(..safe);
        deletions.push_back((position, topic.clone()));
    }

    /// Whether the queue's deletion is not safe yet. Where it ended may then count messages that are not safe either. If
    /// they are lost, their offsets are given out again, so no consumer may learn of that end.
    fn is_end_unsure(&self, queue: &QueueKey) -> bool {
        let deletions = self.recent_deletions.borrow();
        let mut not_safe = (deletions.iter().rev()).take_while(|it| it.0 >= self.log.safe());
        (self.log.safe() < self.recovered_end.get() || not_safe.any(|it| it.1 == queue.topic))
            && self.state.borrow().queues.get(queue).is_none()
    }

    /// `offset`, or the end of the gap that it lies in.
    pub fn skip_gap(&self, queue: &QueueKey, offset: QueueOffset) -> QueueOffset {
        let state = self.state.borrow();
        match state.queues.get(queue) {
            Some(queue) => state.gaps.skip(queue.serial, offset),
            None => offset.max(self.range(queue).min),
        }
    }

    /// Whether `offset` was given out by a master whose log this one does not continue.
    ///
    /// A gap cannot always reach past those: a slave that takes over may never have followed the last master.
    pub(super) fn is_of_other_log(&self, queue: &QueueKey, offset: QueueOffset) -> bool {
        let accepted = || self.state.borrow().queues.get(queue).map(|it| it.next);
        self.has_lost_end() && offset > accepted().unwrap_or_else(|| self.range(queue).max)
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
