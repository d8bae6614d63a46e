//! One group's commits.

use corestage_shards::{Group, QueueOffset};

use super::Clients;
use crate::world::trace;

pub fn group() -> Group {
    Group::new("readers")
}

impl Clients {
    pub async fn commit(&self) {
        let (queue, life) = self.pick_queue();
        let range = self.shard.range(&queue);
        if range.min == range.max || !self.model().is_live(life) || self.is_closing.get() {
            return;
        }
        let offset = QueueOffset(self.world.draw(range.min.0..range.max.0 + 1));
        trace!(self.world, "commit {offset} in {queue}");
        self.shard
            .commit_offset(group(), queue.clone(), offset)
            .unwrap();
        let number = self.model().commit(life, Some(offset));
        let unread = self.model().offsets(life, offset, range.max).count() as u64;
        assert_eq!(
            self.shard.progress(&group(), &queue).lag,
            unread,
            "the lag in {queue}"
        );
        if self.world.one_in(2) && self.excused(self.shard.secure_offsets().await).is_some() {
            self.world.count("offsets secured");
            self.model().secured(life, number);
        }
    }
}
