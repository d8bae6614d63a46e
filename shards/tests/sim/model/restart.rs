//! Each flush mode's promise: what a restart must keep, and that what it loses is an end of the log.

use std::time::Duration;

use corestage_shards::{Deferral, LogPosition, Shard};

use super::{Fate, MessageId, Model, Stage, Transaction};
use crate::clients::{group, queues};

/// The frame that a start writes, with a gap in it. One that fails writes anything from nothing up to that.
const TERM_FRAME_BYTES: u64 = 68;
const FAILED_START_BYTES: u64 = 56;

/// What has happened since the shard last ran.
#[derive(Clone, Copy, Debug, Default)]
pub struct Restart {
    /// It ran under `FlushMode::Async`, was not closed, and the power was cut or the ring damaged.
    pub may_lose_unsynced: bool,
    /// Something other than kill -9 has happened.
    pub may_skip_offsets: bool,
    /// Must stay below 3, so that the error in the size of their frames is smaller than any message.
    pub failed_starts: u64,
}

impl Model {
    /// Checks a shard that has opened and not run since, and forgets what it was allowed to lose.
    /// Gives the number of acknowledged messages among that.
    pub fn restart(&mut self, shard: &Shard, restart: Restart) -> u64 {
        let stats = shard.stats();
        assert!(
            stats.log_synced > self.synced,
            "the log was synced to {} and ends at {}",
            self.synced,
            stats.log_synced
        );
        assert!(
            stats.log_start <= self.expired_end,
            "a segment is gone that retention had not deleted"
        );
        // An entry that starts before this is in the log, and no message after it is.
        let kept = match restart.may_lose_unsynced {
            true => LogPosition(
                stats.log_synced
                    - LogPosition(TERM_FRAME_BYTES + FAILED_START_BYTES * restart.failed_starts),
            )
            .max(self.synced),
            false => LogPosition(u64::MAX),
        };
        self.synced = stats.log_synced;
        // The repair may have counted on a later entry of the message that was not synced.
        for id in std::mem::take(&mut self.just_repaired) {
            self.messages[id].is_lost |= restart.may_lose_unsynced;
        }
        let lives_before = self.lives.len();
        self.resolve_deletions(shard);
        let lost = self.forget_from(kept, shard);
        self.resolve_transactions(kept, shard);
        for queue in queues() {
            let (has_skipped, life) = (self.learn_gap(&queue, shard), self.life_of(&queue));
            assert!(
                !has_skipped || restart.may_skip_offsets || life >= lives_before,
                "{queue} skips offsets after kill -9"
            );
            self.check_kept(life, shard.committed_offset(&group(), &queue));
        }
        lost
    }

    fn resolve_deletions(&mut self, shard: &Shard) {
        let topics = shard.topics();
        while let Some(life) = self.lives.iter().find(|life| life.stage == Stage::Ending) {
            let topic = life.queue.topic.clone();
            let stage = if topics.contains(&topic) {
                Stage::Live
            } else {
                Stage::Ended
            };
            // The deletion may have taken commits that were beside the log.
            for queue in queues().filter(|queue| queue.topic == topic) {
                let life = self.life_of(&queue);
                self.commit(life, None);
            }
            self.set_stage(topic.as_str(), stage);
        }
    }

    fn forget_from(&mut self, kept: LogPosition, shard: &Shard) -> u64 {
        let mut lost = 0;
        if kept < LogPosition(u64::MAX) {
            self.lives
                .iter_mut()
                .for_each(|life| life.end = Default::default());
        }
        for (id, message) in self.messages.iter_mut().enumerate() {
            let life = &mut self.lives[message.life];
            if let Some(place) = message.place.take_if(|place| place.position >= kept) {
                life.slots.remove(&place.offset);
                assert!(
                    life.stage == Stage::Ended
                        || shard.skip_gap(&life.queue, place.offset) > place.offset,
                    "{place:?} of {} is past the log's end, and its offset is not skipped",
                    life.queue
                );
            }
            if let Some(place) = message.place {
                life.end = life.end.max(place.offset + 1);
            }
            if matches!(message.fate, Fate::Stored(position, _) if position >= kept) {
                message.fate = Fate::Absent;
                self.transactions.remove(&id);
                lost += 1;
            }
        }
        lost
    }

    fn resolve_transactions(&mut self, kept: LogPosition, shard: &Shard) {
        for open in shard.transactions(None, usize::MAX) {
            let id: MessageId = open.producer_group.as_str().parse().unwrap();
            let message = &mut self.messages[id];
            assert!(matches!(message.deferral, Deferral::Transaction { .. }));
            assert_ne!(
                message.fate,
                Fate::Absent,
                "transaction {id} was refused or lost, and is open"
            );
            message.fate = Fate::Stored(open.id.position(), Duration::ZERO);
            let known = self
                .transactions
                .entry(id)
                .or_insert(Transaction::new(open.id));
            assert_eq!(known.id, open.id, "transaction {id} has a new id");
        }
        let ids: Vec<MessageId> = self.transactions.keys().copied().collect();
        for id in ids {
            let known = self.transactions.get_mut(&id).unwrap();
            let open = shard.transaction(known.id);
            let unsure = known.settled.take_if(|settled| settled.1 > kept);
            let verdict = known.claim.take().or(unsure.map(|settled| settled.0));
            if let Some(verdict) = verdict.filter(|_| open.is_none()) {
                known.settled = Some((verdict, LogPosition(0)));
            }
            known.checks_counted.retain(|&by| by <= kept);
            // All that is left is synced now.
            known.checks_counted.fill(LogPosition(0));
            known.settled = known.settled.map(|settled| (settled.0, LogPosition(0)));
            assert!(
                open.is_none() || self.messages[id].place.is_none(),
                "transaction {id} is delivered and open"
            );
            self.check_transaction(id, open.as_ref());
        }
    }
}
