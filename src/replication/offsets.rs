//! Consumer offsets between the shards and the control log.
//!
//! Consumers also commit to a follower, above all while the master is down. So a follower's offset
//! goes back only when the leader's has gone back.

use std::cell::RefCell;

use corestage_shards::{CommittedOffset, QueueOffset, Shard, ShardId, runtime};
use foldhash::{HashMap, HashSet};
use futures_util::future::join_all;

use super::entry::{OffsetKey, OffsetUpdate};
use crate::replication::Replication;

pub(super) type OffsetChange = (OffsetKey, Option<QueueOffset>);

/// The offsets as the control log has them.
#[derive(Default)]
pub(super) struct Mirror(RefCell<HashMap<OffsetKey, QueueOffset>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Move {
    AtLeast(QueueOffset),
    BackTo(QueueOffset),
    Drop,
}

impl Move {
    fn between(before: Option<QueueOffset>, after: Option<QueueOffset>) -> Option<Self> {
        (before != after).then_some(match after {
            None => Self::Drop,
            Some(offset) if after < before => Self::BackTo(offset),
            Some(offset) => Self::AtLeast(offset),
        })
    }

    fn make(self, shard: &Shard, (group, queue): OffsetKey) {
        let offset = match self {
            Self::AtLeast(offset) => shard.committed_offset(&group, &queue).max(Some(offset)),
            Self::BackTo(offset) => Some(offset),
            Self::Drop => None,
        };
        shard.adopt_offset(group, queue, offset);
    }
}

impl Mirror {
    /// How the shards differ from the log. An image repeats what does not differ too.
    pub async fn differences(
        &self,
        replication: &Replication,
        is_image: bool,
    ) -> Vec<OffsetChange> {
        let live = replication.metadata().collect_offsets().await;
        let (mut changes, mut known_count) = (Vec::new(), 0);
        for committed in live.iter().flatten() {
            let key = key_of(committed);
            let known = self.0.borrow().get(&key).copied();
            known_count += usize::from(known.is_some());
            if is_image || known != Some(committed.offset) {
                changes.push((key, Some(committed.offset)));
            }
            runtime::yield_if_needed().await;
        }
        let known = self.0.borrow();
        if known_count < known.len() {
            let live: HashSet<_> = live.iter().flatten().map(key_of).collect();
            let dropped = known.keys().filter(|key| !live.contains(key));
            changes.extend(dropped.map(|key| (key.clone(), None)));
        }
        changes
    }

    /// Gives what the log had before.
    pub fn note(&self, (key, offset): &OffsetChange) -> Option<QueueOffset> {
        let mut known = self.0.borrow_mut();
        match offset {
            Some(offset) => known.insert(key.clone(), *offset),
            None => known.remove(key),
        }
    }

    /// Brings the leader's changes to the shards, and says whether any went back or was dropped.
    pub async fn adopt(&self, replication: &Replication, update: OffsetUpdate) -> bool {
        let mut changes = update.changes;
        if let Some(survivors) = update.survivors {
            let known = self.0.borrow();
            for key in known.keys().filter(|key| !survivors.contains(key)) {
                changes.entry(key.clone()).or_insert(None);
            }
        }
        let mut moves = vec![Vec::new(); replication.router.shard_count];
        for change in changes {
            // An offset that only this follower has is dropped too.
            let dropped = change.1.is_none().then_some(Move::Drop);
            if let Some(step) = Move::between(self.note(&change), change.1).or(dropped) {
                moves[replication.router.shard_of(&change.0.1).index()].push((change.0, step));
            }
            runtime::yield_if_needed().await;
        }
        let goes_back = |(_, step): &(_, Move)| !matches!(step, Move::AtLeast(_));
        let any_goes_back = moves.iter().flatten().any(goes_back);
        let shares = ShardId::all(replication.router.shard_count).zip(moves);
        let shares = shares.filter(|(_, share)| !share.is_empty());
        join_all(shares.map(|(id, share)| {
            replication.router.ask_shard(id, |shard| {
                share
                    .into_iter()
                    .for_each(|(key, step)| step.make(shard, key))
            })
        }))
        .await;
        any_goes_back
    }
}

fn key_of(committed: &CommittedOffset) -> OffsetKey {
    (committed.group.clone(), committed.queue.clone())
}
