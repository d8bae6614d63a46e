//! Verdicts, checks and expiry, for transactions that are open and for those that are not.

use corestage_shards::{
    AppendError, OpenTransaction, PhysicalOffset, Resolution, Settlement, ShardError,
};

use super::Clients;
use crate::model::{MessageId, Place};
use crate::world::trace;

impl Clients {
    /// One of the latest, or any.
    fn pick_transaction(&self) -> Option<MessageId> {
        let among = self.world.pick(&[1, 4, usize::MAX]);
        self.world
            .pick_any(self.model().transactions.keys().rev().take(among).copied())
    }

    fn look_up(&self, id: MessageId) -> (PhysicalOffset, Option<OpenTransaction>) {
        let model = self.model();
        let physical = model.transactions[&id].id;
        let open = self.shard.transaction(physical);
        model.check_transaction(id, open.as_ref());
        (physical, open)
    }

    pub async fn give_verdict(&self) {
        if let Some(id) = self.pick_transaction() {
            let verdicts = [
                Resolution::Commit,
                Resolution::Commit,
                Resolution::Rollback,
                Resolution::Abandon,
            ];
            self.settle(id, self.world.pick(&verdicts)).await;
        }
    }

    pub async fn settle_all(&self) {
        for open in self.shard.transactions(None, usize::MAX) {
            let verdict = if open.expired {
                Resolution::Abandon
            } else {
                Resolution::Commit
            };
            self.settle(open.producer_group.as_str().parse().unwrap(), verdict)
                .await;
        }
    }

    async fn settle(&self, id: MessageId, verdict: Resolution) {
        let (physical, open) = self.look_up(id);
        // After a failure, the outcome of an earlier verdict is open until the restart.
        if open.is_some() && self.model().transactions[&id].claim.is_some() {
            assert!(
                self.may_fail() || self.is_closing.get(),
                "transaction {id} is open during its verdict"
            );
            return;
        }
        let is_first = open.is_some_and(|open| open.expired == (verdict == Resolution::Abandon));
        if is_first {
            self.model().transactions.get_mut(&id).unwrap().claim = Some(verdict);
        }
        trace!(self.world, "{verdict:?} {id}");
        let answer = self.shard.settle(physical, verdict).await;
        trace!(self.world, "{verdict:?} {id}: {answer:?}");
        if !is_first {
            assert!(
                matches!(answer, Ok(Settlement::NotOpen)),
                "a late {verdict:?} of {id} gave {answer:?}"
            );
            return self.world.count("transactions: late verdicts ignored");
        }
        if !matches!(
            answer,
            Err(ShardError::Refused(
                AppendError::Failed | AppendError::Stopping
            ))
        ) {
            self.model().transactions.get_mut(&id).unwrap().claim = None;
        }
        let Some(settlement) = self.excused(answer) else {
            return;
        };
        let mut model = self.model();
        model.transactions.get_mut(&id).unwrap().settled =
            Some((verdict, self.shard.stats().log_end));
        match settlement {
            Settlement::Delivered(stored) if verdict == Resolution::Commit => {
                let position = stored.physical_offsets[0].position();
                model.place(
                    id,
                    Place {
                        offset: stored.queue_offset,
                        position,
                        store_time: stored.store_time,
                    },
                );
                self.world.count("transactions: committed");
            }
            Settlement::Discarded if verdict != Resolution::Commit || model.may_discard(id) => {
                self.world.count("transactions: discarded");
            }
            _ => panic!("the first verdict of {id}, {verdict:?}, gave {settlement:?}"),
        }
    }

    /// What the node does to ask a producer.
    pub async fn check_back(&self) {
        let Some(id) = self.pick_transaction() else {
            return;
        };
        let (physical, _) = self.look_up(id);
        let Some(half) = self.excused(self.shard.half_message(physical).await) else {
            return;
        };
        match half {
            Some(half) => assert_eq!(self.model().identify(&half.record()), id),
            None => assert_eq!(
                self.look_up(id).1,
                None,
                "open transaction {id} has no half message"
            ),
        }
        self.model().transactions.get_mut(&id).unwrap().checks_asked += 1;
        let was_open = self.look_up(id).1;
        match self.shard.count_check(physical).await {
            // A verdict hides the transaction while it is under way, and a check of it then does not count.
            // One that a stop has refused leaves it open again, and only its claim tells.
            Ok(())
                if was_open.is_some()
                    && self.look_up(id).1.is_some()
                    && self.model().transactions[&id].claim.is_none()
                    && !self.may_be_held_up()
                    && self.subject.rot.borrow().is_none() =>
            {
                let by = self.shard.stats().log_end;
                self.model()
                    .transactions
                    .get_mut(&id)
                    .unwrap()
                    .checks_counted
                    .push(by);
                self.world.count("transactions: checks counted");
            }
            Ok(()) => {}
            Err(refusal) => self.excuse_refusal(&refusal),
        }
    }

    pub async fn expire(&self) {
        let Some(id) = self.pick_transaction() else {
            return;
        };
        let (physical, _) = self.look_up(id);
        self.model()
            .transactions
            .get_mut(&id)
            .unwrap()
            .may_be_expired = true;
        match self.shard.expire_transaction(physical).await {
            Ok(true) => {
                trace!(self.world, "expired {id}");
                self.model().transactions.get_mut(&id).unwrap().is_expired = true;
                self.world.count("transactions: expired");
            }
            Ok(false) => {}
            Err(refusal) => self.excuse_refusal(&refusal),
        }
    }
}
