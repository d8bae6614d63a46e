//! Says again, at the log's end, what only a segment that is about to be deleted tells: the ends of quiet and of
//! deleted queues, consumer offsets and lock owners.

use super::Shard;
use super::append::Writer;
use crate::error::Result;
use crate::log::entry::{GroupValue, Meta};
use crate::state::State;
use crate::{AppendError, LogPosition, ShardError};

impl Shard {
    /// On a full disk they may not fit in what is left of the last segment, however few they are: an earlier pass may
    /// have filled it and deleted nothing. The snapshot has them too, so they wait for the space that the deletion frees.
    pub(super) async fn restate_before(&self, end: LogPosition) -> Result<()> {
        let mut stale = Vec::new();
        self.visit_restatements(end, |_, meta| stale.push(meta))
            .await;
        match self.restate(stale).await {
            Err(ShardError::Refused(AppendError::DiskFull)) => {
                self.may_owe_restatements.set(true);
                Ok(())
            }
            restated => restated,
        }
    }

    /// Makes the log whole again after such a deletion, by this run or an earlier one.
    pub(super) async fn restate_what_is_owed(&self) {
        if self.is_leading() && !self.is_short_of_space() && self.may_owe_restatements.take() {
            let restated = self.restate_before(self.log_start()).await;
            self.may_owe_restatements
                .update(|owes| owes || restated.is_err());
        }
    }

    async fn restate(&self, stale: Vec<Meta>) -> Result<()> {
        for meta in stale {
            while !self.try_restate(&meta)? {
                self.log_moved().await?;
            }
            self.env.tasks.yield_if_needed().await;
        }
        Ok(())
    }

    /// False if there is no room yet.
    fn try_restate(&self, meta: &Meta) -> Result<bool> {
        let Some(meta) = up_to_date(&self.state.borrow(), meta) else {
            return Ok(true);
        };
        let has_room = self.try_room(meta.entry_bytes(), Writer::Cleaner)?;
        if has_room {
            self.write(meta, None);
        }
        Ok(has_room)
    }

    /// Shows `visit` each entry that would have to be written before the log could start at `end`, with the
    /// position of the one that it repeats.
    pub(super) async fn visit_restatements(
        &self,
        end: LogPosition,
        mut visit: impl FnMut(LogPosition, Meta),
    ) {
        let (offsets, owners) = {
            let state = self.state.borrow();
            for (key, queue) in state.queues.0.iter().filter(|it| it.1.last_entry < end) {
                visit(queue.last_entry, queue.restated(key));
            }
            for (key, start) in state.gaps.deleted.iter().filter(|it| it.1.last_entry < end) {
                let (queue, next) = (key.clone(), start.offset);
                visit(start.last_entry, Meta::QueueDeleted { queue, next });
            }
            let floor = state.gaps.floor;
            if floor.offset.0 > 0 && floor.last_entry < end {
                visit(floor.last_entry, restated_floor(&state));
            }
            (state.offsets.clone(), state.owners.clone())
        };
        let offsets = offsets.iter().map(|row| {
            let is_stale = row.last_entry < end;
            is_stale.then(|| (row.last_entry, Meta::Offset(row.restated())))
        });
        let owners = owners.iter().map(|row| {
            let is_stale = row.last_entry < end;
            is_stale.then(|| (row.last_entry, Meta::Owner(row.restated())))
        });
        for (number, stale) in offsets.chain(owners).enumerate() {
            if let Some((position, meta)) = stale {
                visit(position, meta);
            }
            if number % 1024 == 1023 {
                self.env.tasks.yield_if_needed().await;
            }
        }
    }
}

fn restated_floor(state: &State) -> Meta {
    Meta::Gap {
        count: 0,
        floor: state.gaps.floor.offset,
        time: state.gaps.time,
    }
}

/// What `meta` would say now. `None` if its subject is gone.
fn up_to_date(state: &State, meta: &Meta) -> Option<Meta> {
    Some(match meta {
        Meta::QueueEnd { queue, .. } | Meta::QueueDeleted { queue, .. } => {
            match state.queues.0.get(queue) {
                Some(live) => live.restated(queue),
                None => Meta::QueueDeleted {
                    next: state.gaps.deleted.get(queue)?.offset,
                    queue: queue.clone(),
                },
            }
        }
        Meta::Offset(it) => {
            let offset = *state.offsets.get(&it.group, &it.queue)?;
            Meta::Offset(GroupValue::new(&it.group, &it.queue, Some(offset)))
        }
        Meta::Owner(it) => {
            let owner = state.owners.get(&it.group, &it.queue)?.clone();
            Meta::Owner(GroupValue::new(&it.group, &it.queue, Some(owner)))
        }
        _ => restated_floor(state),
    })
}
