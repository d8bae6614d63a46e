//! Finds messages by tag. No index lists tags, so this walks the queues' own, from the newest back.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::filter::TagHash;
use crate::properties::Labels;
use crate::{
    KeyQuery, PhysicalOffset, QueueKey, QueueOffset, Shard, StoredMessage, TAG_SEARCH_ENTRIES_MAX,
    TimeSearch, Timestamp,
};

const ENTRIES_AT_ONCE: u64 = 1024;

struct TagSearch<'a> {
    query: &'a KeyQuery,
    hash: TagHash,
    newest: BTreeSet<(Timestamp, PhysicalOffset)>,
    entries_left: u64,
}

impl TagSearch<'_> {
    /// Whether no message from this time or before can be among the newest.
    fn is_past(&self, time: Timestamp) -> bool {
        self.newest.len() >= self.query.messages_max
            && self.newest.first().is_none_or(|oldest| time < oldest.0)
    }
}

impl Shard {
    /// The newest messages in the topic's first `queues` whose tag is the query's key, newest first.
    /// `None` if finding them takes more than [`TAG_SEARCH_ENTRIES_MAX`].
    pub async fn query_tag(
        &self,
        query: KeyQuery,
        queues: u32,
    ) -> Result<Option<Vec<StoredMessage>>> {
        let mut search = TagSearch {
            query: &query,
            hash: TagHash::of(query.key.as_bytes()),
            newest: BTreeSet::new(),
            entries_left: TAG_SEARCH_ENTRIES_MAX,
        };
        for id in 0..queues {
            let queue = QueueKey::new(query.topic.as_str(), id);
            if !self.search_queue(&mut search, &queue).await? {
                return Ok(None);
            }
            self.env.tasks.yield_if_needed().await;
        }
        let (mut found, mut bytes) = (Vec::new(), 0);
        for (_, offset) in search.newest.into_iter().rev() {
            if bytes < query.bytes_max
                && let Some(message) = self.message_at(offset).await?
            {
                bytes += message.bytes.len();
                found.push(message);
            }
        }
        Ok(Some(found))
    }

    /// Says whether it came to its end.
    async fn search_queue(&self, search: &mut TagSearch<'_>, queue: &QueueKey) -> Result<bool> {
        let query = search.query;
        let first_from = |time| self.offset_by_time(queue, time, TimeSearch::AtOrAfter);
        let start = first_from(query.from).await?;
        let mut end = first_from(Timestamp(query.to.0.saturating_add(1))).await?;
        while let Some(last) = self.message_before(queue, end).filter(|&it| it >= start) {
            end = last + 1;
            let count = (end - start).min(ENTRIES_AT_ONCE);
            let Some(left) = search.entries_left.checked_sub(count) else {
                return Ok(false);
            };
            search.entries_left = left;
            let from = QueueOffset(end.0 - count);
            let page = self.locations(queue, from, count as usize).await?;
            for entry in page.iter().rev().filter(|it| it.queue_offset < end) {
                if search.is_past(entry.store_time) {
                    return Ok(true);
                }
                if entry.tag == search.hash
                    && (query.from..=query.to).contains(&entry.store_time)
                    && let Some(message) = self.message_at(entry.physical_offset).await?
                    && Labels::of(message.record().properties).tag == Some(query.key.as_bytes())
                {
                    search
                        .newest
                        .insert((entry.store_time, entry.physical_offset));
                    if search.newest.len() > query.messages_max {
                        search.newest.pop_first();
                    }
                }
            }
            end = from;
            self.env.tasks.yield_if_needed().await;
        }
        Ok(true)
    }
}
