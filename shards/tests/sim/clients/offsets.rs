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
        let (offsets, holes) = {
            let model = self.model();
            let unread = || model.offsets(life, offset, range.max);
            let holes = unread().filter(|&it| model.is_hole(life, it));
            (unread().count() as u64, holes.count() as u64)
        };
        // What a repair gave up is a gap only after a replay that has passed over it.
        let lag = self.shard.progress(&group(), &queue).lag;
        assert!(
            (offsets - holes..=offsets).contains(&lag),
            "the lag in {queue} is {lag}, for {offsets} offsets with {holes} holes"
        );
        if self.world.one_in(2) && self.excused(self.shard.secure_offsets().await).is_some() {
            self.world.count("offsets secured");
            self.model().secured(life, number);
        }
    }
}
