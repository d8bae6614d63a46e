//! Recalling a timer message, by the handle that its send was answered with or by its unique key.

use std::time::Duration;

use corestage_shards::{Recall, Recalled, ShardId, Stored, Timestamp, Topic};

use super::Broker;
use super::produce::check_replicated;
use crate::auth::{Access, Principal};
use crate::model::{Error, ErrorKind, RecallHandle, Result, excerpt};

/// Apache RocketMQ keeps due times in whole seconds, so a time that it has given, or takes, is only this near.
const DUE_PRECISION: Duration = Duration::from_secs(1);

impl Broker {
    /// On success the message will never be delivered. It gives the message's unique key.
    pub async fn recall(&self, who: &Principal, topic: &Topic, handle: &str) -> Result<String> {
        self.authorizer
            .require(who, Access::Publish(topic.as_str()))?;
        self.require_master_to_store()?;
        self.metadata.known_topic(topic.as_str())?;
        let Some(handle) = RecallHandle::parse(handle) else {
            bail!(NotRecalled, "this is not a recall handle");
        };
        if handle.topic != *topic || handle.broker_name != self.config().broker_name {
            let (topic, broker) = (excerpt(handle.topic.as_str()), excerpt(&handle.broker_name));
            bail!(
                NotRecalled,
                "the handle is for the topic {topic:?} on the broker {broker:?}"
            );
        }
        let recall = by_key(handle.topic, &handle.unique_key, handle.due);
        let shard = (handle.origin).and_then(|it| it.shard(self.router.shard_count));
        let mut stored = None;
        if let Some(shard) = shard {
            let exact = Recall {
                due: handle.due..=handle.due,
                origin: handle.origin.map(|it| it.position()),
                ..recall.clone()
            };
            stored = self.recall_on([shard], exact).await?;
        }
        // An import gives messages other positions.
        if stored.is_none() && handle.due > Timestamp::now() {
            let due = shard.map_or(recall.due.clone(), |_| handle.due..=handle.due);
            stored = Some(self.recall_anywhere(Recall { due, ..recall }).await?);
        }
        check_replicated(stored.ok_or_else(not_pending)?.replicated)?;
        Ok(handle.unique_key)
    }

    /// Reads every timer that is due at that time, until it has found the one.
    pub(super) async fn recall_anywhere(&self, recall: Recall) -> Result<Stored> {
        let _turn = self.copies.acquire().await;
        let shards = ShardId::all(self.router.shard_count);
        self.recall_on(shards, recall)
            .await?
            .ok_or_else(not_pending)
    }

    /// `None` if none of the shards has such a timer.
    async fn recall_on(
        &self,
        shards: impl IntoIterator<Item = ShardId>,
        recall: Recall,
    ) -> Result<Option<Stored>> {
        if !self.config().recall_message_enable {
            bail!(
                Forbidden,
                "this broker does not recall messages (recallMessageEnable)"
            );
        }
        for shard in shards {
            let recall = recall.clone();
            let job = (self.router).call_shard(shard, async move |it| it.recall(&recall).await);
            match job.await? {
                Recalled::Done(stored) => return Ok(Some(stored)),
                Recalled::NotPending => {}
                Recalled::TooMany(count) => bail!(
                    LimitExceeded,
                    "this shard already has {count} recalled messages that are not yet due (memoryBudgetBytes)"
                ),
            }
        }
        Ok(None)
    }
}

/// `key` may have the topic and a `+` before it, as 5.x writes it.
pub(super) fn by_key(topic: Topic, key: &str, due: Timestamp) -> Recall {
    let bare = (key.strip_prefix(topic.as_str())).and_then(|rest| rest.strip_prefix('+'));
    let earliest = Timestamp(due.0.saturating_sub(DUE_PRECISION.as_millis() as i64));
    Recall {
        unique_key: bare.unwrap_or(key).to_owned(),
        topic,
        due: earliest..=due + DUE_PRECISION,
        origin: None,
    }
}

pub(super) fn not_pending() -> Error {
    ErrorKind::NotRecalled
        .because("no such timer message is waiting: its time has come, or it is not on this broker")
}
