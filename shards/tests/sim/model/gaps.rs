//! No offset is given out twice, and a queue skips offsets only where messages may be gone.

use corestage_shards::{QueueKey, QueueOffset, Shard};

use super::{LifeId, Model};

impl Model {
    /// Learns the gap at the end of a queue that has just been opened or deleted. Gives whether it is new.
    pub fn learn_gap(&mut self, queue: &QueueKey, shard: &Shard) -> bool {
        let (life, end) = (self.life_of(queue), shard.range(queue).max);
        let given_out = self.given_out.get(queue).copied().unwrap_or_default();
        assert!(
            end >= given_out,
            "{queue} had given out offsets up to {given_out}, and goes on at {end}"
        );
        let last = shard.message_before(queue, end);
        let known = self.lives[life]
            .gaps
            .last()
            .map(|gap| gap.end)
            .unwrap_or_default();
        let mut gap = last.map_or(known, |last| known.max(last + 1))..end;
        for (&offset, _) in self.lives[life].slots.range(gap.start..) {
            assert!(
                self.is_hole(life, offset),
                "{queue} skips the message at {offset}"
            );
            gap.start = offset + 1;
        }
        let life = &mut self.lives[life];
        life.gaps.extend((!gap.is_empty()).then(|| gap.clone()));
        !gap.is_empty()
    }

    pub fn skip(&self, life: LifeId, offset: QueueOffset) -> QueueOffset {
        let gaps = self.lives[life].gaps.iter();
        gaps.fold(
            offset,
            |at, gap| if gap.contains(&at) { gap.end } else { at },
        )
    }

    pub fn skip_back(&self, life: LifeId, end: QueueOffset) -> QueueOffset {
        let gaps = self.lives[life].gaps.iter().rev();
        gaps.fold(end, |at, gap| {
            if gap.start < at && at <= gap.end {
                gap.start
            } else {
                at
            }
        })
    }

    /// The offsets from `start` to before `end` that lie in no gap.
    pub fn offsets(
        &self,
        life: LifeId,
        start: QueueOffset,
        end: QueueOffset,
    ) -> impl Iterator<Item = QueueOffset> {
        let next = move |&offset: &QueueOffset| Some(self.skip(life, offset + 1));
        std::iter::successors(Some(self.skip(life, start)), next).take_while(move |&it| it < end)
    }
}
