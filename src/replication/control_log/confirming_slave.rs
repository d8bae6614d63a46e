//! Which slave confirms sends, as the last message in a queue of its own. A slave can thus read it while its other
//! entries wait for a shard.

use corestage_shards::record::Record;
use corestage_shards::{QueueKey, QueueOffset, Replicated, Stored, Timestamp};

use super::{ControlLog, TOPIC, pull};
use crate::metadata::MetadataError;
use crate::replication::ConfirmingSlave;

impl ControlLog {
    pub(in crate::replication) fn confirming_slave(&self) -> Option<ConfirmingSlave> {
        self.confirming_slave.get()
    }

    /// Says whether the slave has confirmed the record.
    pub(in crate::replication) async fn name_confirming_slave(&self, broker_id: i64) -> bool {
        let after = self
            .confirming_slave
            .get()
            .map(|it| Timestamp(it.since.0.saturating_add(1)));
        let since = Timestamp::now().max(after.unwrap_or_default());
        self.confirming_slave
            .set(Some(ConfirmingSlave { broker_id, since }));
        let stored = self.write_confirming_slave().await;
        stored.is_ok_and(|it| it.replicated == Replicated::AsPromised)
    }

    /// For a slave that takes over: what its master's slaves had says nothing of its own.
    pub(in crate::replication) async fn forget_confirming_slave(
        &self,
    ) -> Result<(), MetadataError> {
        if let Some(ConfirmingSlave { broker_id, .. }) = self.confirming_slave.take() {
            tracing::info!(
                "as far as this store knows, the slave that had all that got SEND_OK was the one with brokerId {broker_id}"
            );
        }
        self.write_confirming_slave().await.map(drop)
    }

    pub(super) async fn write_confirming_slave(&self) -> Result<Stored, MetadataError> {
        self.store(queue(), &self.confirming_slave.get()).await
    }

    pub(in crate::replication) async fn read_confirming_slave(&self) -> Result<(), MetadataError> {
        let shard = self.shard.replica.shard();
        let last = QueueOffset(shard.range(&queue()).max.0.saturating_sub(1));
        let pulled = shard.pull(pull(queue(), last)).await?;
        let record = Record::parse_all(&pulled.records).flatten().last();
        let slave = record.and_then(|it| serde_json::from_slice(it.body).ok()?);
        self.confirming_slave.set(slave);
        Ok(())
    }
}

fn queue() -> QueueKey {
    QueueKey::new(TOPIC, 1)
}
