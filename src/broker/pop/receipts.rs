//! Acknowledging popped messages, and changing how long they stay hidden.

use corestage_shards::{Group, LeaseChange, LeaseId, QueueKey, Receipt};

use super::check_invisible;
use crate::auth::Principal;
use crate::broker::Broker;
use crate::broker::produce::check_replicated;
use crate::model::{ErrorKind, Result, names};

impl Broker {
    /// Gives, for each receipt in order, the lease that its message now has or had last.
    pub async fn change_leases(
        &self,
        who: &Principal,
        (group, queue): (Group, QueueKey),
        receipts: Vec<Receipt>,
        change: LeaseChange,
    ) -> Result<Vec<Result<LeaseId>>> {
        self.require_consumer(who, group.as_str(), [queue.topic.as_str()])?;
        self.require_master_to_store()?;
        self.metadata.known_topic(queue.topic.as_str())?;
        if self.metadata.group(group.as_str()).is_none() {
            names::check_group(group.as_str())?;
        }
        if let LeaseChange::Hide { invisible, .. } | LeaseChange::Renew(invisible) = change {
            check_invisible(invisible)?;
        }
        let shard = self.router.shard_of(&queue);
        let changed = self.router.call_shard(shard, async move |it| {
            it.change_leases(&group, &queue, &receipts, change).await
        });
        let changed = changed.await?;
        check_replicated(changed.replicated)?;
        let stale = || {
            ErrorKind::StaleReceipt.because(
                "the receipt is not that of the message's lease: it has been popped again, acknowledged or reset since",
            )
        };
        Ok(Vec::from_iter(
            changed.leases.into_iter().map(|it| it.ok_or_else(stale)),
        ))
    }

    /// [`change_leases`](Self::change_leases) for one.
    pub async fn change_lease(
        &self,
        who: &Principal,
        place: (Group, QueueKey),
        receipt: Receipt,
        change: LeaseChange,
    ) -> Result<LeaseId> {
        let mut results = self
            .change_leases(who, place, vec![receipt], change)
            .await?;
        results.swap_remove(0)
    }
}
