//! Committing and rolling back half messages, and giving an expired one a new life.

use corestage_shards::{
    Deferral, MessageState, PhysicalOffset, QueueKey, QueueOffset, Resolution, Settlement, Shard,
    properties,
};
use smol_str::SmolStr;

use super::deferral::DeliveryOptions;
use super::{Broker, produce};
use crate::auth::{Access, Principal};
use crate::model::{Error, ErrorKind, MessageId, Result, names, property};

/// How a producer names its transaction: by what its send was answered with.
pub struct TransactionId {
    pub offset: PhysicalOffset,
    pub number: QueueOffset,
    pub producer_group: SmolStr,
}

impl Broker {
    /// The first resolution is final: a later one, the same or not, is refused and changes nothing.
    pub async fn end_transaction(
        &self,
        who: &Principal,
        id: TransactionId,
        resolution: Resolution,
    ) -> Result<()> {
        self.require_master()?;
        let (offset, shard) = (id.offset, id.offset.shard(self.router.shard_count));
        let shard = shard.ok_or_else(|| id.not_open())?;
        if self.authorizer.restricts(who) {
            let topic = self.router.call_shard(shard, async move |shard| {
                let half = shard.half_message(offset).await;
                half.map(|half| half.map(|half| SmolStr::new(half.record().topic)))
            });
            let topic = topic.await?.ok_or_else(|| id.not_open())?;
            self.authorizer
                .require_for_stored(who, Access::Publish(&topic))?;
        }
        self.router
            .call_shard(shard, async move |shard| {
                id.settle(&shard, resolution).await
            })
            .await
    }

    /// Opens a new transaction for a message of `TRANS_CHECK_MAX_TIME_TOPIC`, with no checks counted.
    pub async fn resume_transaction(&self, who: &Principal, id: MessageId) -> Result<()> {
        const EXPIRED: &str = names::TRANSACTION_CHECK_MAX_TOPIC;
        self.require_master_to_store()?;
        let _turn = self.copies.acquire().await;
        let message = self.stored_message(id.physical_offset).await?;
        let record = message.record();
        let is_expired = message.state == MessageState::Queued && record.topic == EXPIRED;
        let absent =
            || ErrorKind::NotFound.because(format_args!("the message {id} is not in {EXPIRED}"));
        let real = property::real_queue(record.properties).filter(|_| is_expired);
        let (topic, queue_id) = real.ok_or_else(absent)?;
        self.authorizer
            .require_for_stored(who, Access::Publish(topic))?;
        let queue = QueueKey::new(topic, queue_id.0);
        let marks = [property::CHECK_TIMES, property::TRANSACTION_NUMBER];
        let properties = properties::without(record.properties, &marks);
        let deferral = Deferral::Transaction {
            immunity: DeliveryOptions::of(&properties).immunity(),
        };
        self.store_replicated(produce::copy(&record, queue, properties, deferral))
            .await
    }
}

impl TransactionId {
    async fn settle(self, shard: &Shard, resolution: Resolution) -> Result<()> {
        let open = shard
            .transaction(self.offset)
            .ok_or_else(|| self.not_open())?;
        let wrong = |why| Err(ErrorKind::InvalidArgument.because(why));
        if open.producer_group.as_str() != self.producer_group {
            return wrong("the transaction belongs to another producer group");
        }
        if open.number != self.number {
            return wrong("tranStateTableOffset is not that of the transaction");
        }
        match shard.settle(self.offset, resolution).await? {
            Settlement::Delivered(_) | Settlement::Discarded => Ok(()),
            Settlement::NotOpen => Err(self.not_open()),
        }
    }

    fn not_open(&self) -> Error {
        ErrorKind::NotFound.because(format_args!(
            "no transaction is open at offset {}: it is settled, has expired or never existed",
            self.offset
        ))
    }
}
