//! A follower's side of the control log: from its entries to the catalog and the saved filters.

use std::rc::{Rc, Weak};

use corestage_shards::record::Record;
use corestage_shards::replica::Reach;
use corestage_shards::{LogPosition, PullStatus, Shard, ShardId, runtime};

use super::{ControlLog, pull, queue};
use crate::config::Part;
use crate::metadata::MetadataError;
use crate::replication::entry::{Entry, Summary};

/// A follower's place in the log.
#[derive(Default)]
pub(super) struct Reading {
    summary: Summary,
    image_start: Option<LogPosition>,
    shard: Weak<Shard>,
}

impl Reading {
    /// The next entry does not follow the last.
    pub fn skip(&mut self) {
        self.summary.skip();
        self.image_start = None;
    }
}

impl ControlLog {
    /// Adds up all that is visible, and applies only the outcome, so that no earlier state comes back. It stops at an entry
    /// whose places the shards have not reached, and says whether it got to the end.
    pub(super) async fn catch_up(&self, reading: &mut Reading) -> Result<bool, MetadataError> {
        let shard = self.shard.replica.shard();
        let has_all = self.shard.replica.has_caught_up();
        // A slave's log that has started over may count its entries anew.
        let is_replaced = !Weak::ptr_eq(&reading.shard, &Rc::downgrade(&shard));
        if is_replaced && self.replication.part != Part::Member {
            reading.shard = Rc::downgrade(&shard);
            reading.skip();
            self.cursor.take();
            self.image.take();
        }
        self.read_confirming_slave().await?;
        let mut is_at_end = true;
        while is_at_end && self.cursor.get() < shard.range(&queue()).max {
            is_at_end = self.read(&shard, reading).await?;
        }
        let (control, news) = (self.replication.metadata(), &mut reading.summary.news);
        control.adopt_catalog(&mut news.catalog).await?;
        let _turn = self.turn.acquire().await;
        if let Some(filters) = news.filters.take() {
            self.filters.replace(Some(filters.clone()));
            self.replication.clients().adopt_filters(filters).await;
        }
        if let Some(online) = news.consumers.take() {
            self.replication.clients().expect_consumers(online).await;
        }
        if is_at_end && has_all && self.image.get().is_some() {
            self.has_caught_up.set(true);
        }
        Ok(is_at_end)
    }

    /// Says whether it could take all that it read.
    async fn read(&self, shard: &Rc<Shard>, reading: &mut Reading) -> Result<bool, MetadataError> {
        let pulled = shard.pull(pull(queue(), self.cursor.get())).await?;
        if pulled.status == PullStatus::OffsetTooSmall {
            reading.skip();
        }
        for record in Record::parse_all(&pulled.records) {
            let unreadable = || MetadataError::UnreadableEntry(self.cursor.get());
            let record = record.ok_or_else(unreadable)?;
            let entry = serde_json::from_slice(record.body).map_err(|_| unreadable())?;
            if !self.shards_reach(&entry, &reading.summary).await? {
                return Ok(false);
            }
            let position = record.physical_offset.position();
            match entry {
                Entry::ImageBegins => reading.image_start = Some(position),
                Entry::ImageEnds => {
                    let image = reading.image_start.take().map(|start| (start, position));
                    self.image.update(|last| image.or(last));
                }
                _ => {}
            }
            reading.summary.add(entry);
            self.cursor.set(record.queue_offset + 1);
            runtime::yield_if_needed().await;
        }
        self.cursor.set(pulled.next_offset);
        Ok(true)
    }

    /// Whether every shard has dropped the queues that `entry` takes to be gone. A slave that takes over will get no
    /// more of its master's logs, and drops them itself.
    async fn shards_reach(&self, entry: &Entry, read: &Summary) -> Result<bool, MetadataError> {
        let router = &self.replication.router;
        let is_taking_over = router.role.is_taking_over();
        for (id, &place) in ShardId::all(router.shard_count).zip(entry.places(is_taking_over)) {
            let queues = match router.ask_shard(id, move |it| it.reach(place)).await {
                Reach::Reached => continue,
                Reach::Missed(queues) => queues,
                Reach::Behind if is_taking_over => {
                    let pass_by = async move |shard: Rc<Shard>| {
                        shard.pass_by(place).await.map(|()| shard.oldest_queues())
                    };
                    router.call_shard(id, pass_by).await?
                }
                Reach::Behind => return Ok(false),
            };
            for (topic, _) in queues
                .into_iter()
                .filter(|it| read.is_gone_at(entry, id, it))
            {
                if !is_taking_over {
                    return Ok(false);
                }
                tracing::info!(
                    "shard {id} had not received the deletion of the topic {topic}, and deletes it now"
                );
                let delete = async move |shard: Rc<Shard>| shard.delete_topic(&topic).await;
                router.call_shard(id, delete).await?;
            }
        }
        Ok(true)
    }
}
