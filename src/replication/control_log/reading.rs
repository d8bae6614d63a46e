//! A follower's side of the control log: from its entries to the catalog and the saved filters.

use std::rc::{Rc, Weak};
use std::time::Duration;

use corestage_shards::record::Record;
use corestage_shards::{LogPosition, Pull, PullLimit, PullStatus, Shard, runtime};

use super::{ControlLog, queue};
use crate::config::Part;
use crate::metadata::MetadataError;
use crate::replication::entry::{Digest, Entry};

/// A follower's place in the log.
#[derive(Default)]
pub(super) struct Reading {
    digest: Digest,
    image_start: Option<LogPosition>,
    shard: Weak<Shard>,
}

impl Reading {
    /// The next entry does not follow the last.
    pub fn skip(&mut self) {
        self.digest.skip();
        self.image_start = None;
    }
}

impl ControlLog {
    /// Applies all that is visible in one step, so that nobody sees the states in between.
    pub(super) async fn catch_up(&self, reading: &mut Reading) -> Result<(), MetadataError> {
        let shard = self.shard.replica.shard();
        // A slave's log that has started over may count its entries anew.
        let is_replaced = !Weak::ptr_eq(&reading.shard, &Rc::downgrade(&shard));
        if is_replaced && self.replication.part != Part::Member {
            reading.shard = Rc::downgrade(&shard);
            reading.skip();
            self.cursor.take();
            self.image.take();
        }
        while self.cursor.get() < shard.range(&queue()).max {
            self.read(&shard, reading).await?;
        }
        let (control, news) = (self.replication.metadata(), &mut reading.digest.news);
        control.adopt_catalog(&mut news.catalog).await?;
        let _turn = self.turn.acquire().await;
        if let Some(filters) = news.filters.take() {
            self.filters.replace(Some(filters.clone()));
            self.replication.clients().adopt_filters(filters).await;
        }
        Ok(())
    }

    async fn read(&self, shard: &Rc<Shard>, reading: &mut Reading) -> Result<(), MetadataError> {
        let limit = PullLimit {
            messages: 256,
            bytes: 256 << 10,
        };
        let pull = Pull {
            queue: queue(),
            offset: self.cursor.get(),
            filter: Default::default(),
            hot: limit,
            cold: limit,
            wait: Duration::ZERO,
            reader: Default::default(),
        };
        let pulled = shard.pull(pull).await?;
        if pulled.status == PullStatus::OffsetTooSmall {
            reading.skip();
        }
        for record in Record::parse_all(&pulled.records) {
            let unreadable = || MetadataError::UnreadableEntry(self.cursor.get());
            let record = record.ok_or_else(unreadable)?;
            let entry = serde_json::from_slice(record.body).map_err(|_| unreadable())?;
            let position = record.physical_offset.position();
            match entry {
                Entry::ImageBegins => reading.image_start = Some(position),
                Entry::ImageEnds => {
                    let image = reading.image_start.take().map(|start| (start, position));
                    self.image.update(|last| image.or(last));
                }
                _ => {}
            }
            reading.digest.add(entry);
            self.cursor.set(record.queue_offset + 1);
            runtime::yield_if_needed().await;
        }
        self.cursor.set(pulled.next_offset);
        Ok(())
    }
}
