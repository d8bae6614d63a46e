//! `consumerOffset.json`. The shards own the offsets; the store collects and saves them.
//!
//! - Saves take turns, and each collects after the one before has finished, so the file never goes
//!   back in time.
//! - An offset that was pulled back at start is saved before any message can take its place.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use corestage_shards::signal::Semaphore;
use corestage_shards::{CommittedOffset, Group, QueueKey, QueueOffset, Shard, ShardId};
use futures_util::future::join_all;
use serde::Deserialize;

use super::files::load_json;
use super::{MetadataError, MetadataStore, off_executor};
use crate::model::{ConsumerOffsetWrapper, excerpt};
use crate::{durable, json};

const FILE: &str = "consumerOffset.json";

pub(super) struct OffsetFile {
    path: PathBuf,
    turn: Semaphore,
    /// Each shard's version at the last save. Empty at first, so that a save mends a damaged copy.
    saved: RefCell<Vec<u64>>,
}

impl OffsetFile {
    pub fn new(directory: &Path) -> Self {
        Self {
            path: directory.join(FILE),
            turn: Semaphore::new(1),
            saved: RefCell::default(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(try_from = "Table")]
struct Saved(Vec<CommittedOffset>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table {
    offset_table: BTreeMap<String, BTreeMap<i32, i64>>,
}

impl TryFrom<Table> for Saved {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        let mut offsets = Vec::new();
        for (key, queues) in table.offset_table {
            let names = key.split_once('@');
            let (topic, group) =
                names.ok_or_else(|| format!("{:?} is not topic@group", excerpt(&key)))?;
            // RocketMQ stores whatever a client commits, and reads a negative offset as none.
            offsets.extend(queues.into_iter().filter_map(|(queue, offset)| {
                Some(CommittedOffset {
                    group: Group::new(group),
                    queue: QueueKey::new(topic, queue.try_into().ok()?),
                    offset: QueueOffset(offset.try_into().ok()?),
                })
            }));
        }
        Ok(Self(offsets))
    }
}

/// It blocks. A new store gets its file here, so that a missing one can later be told from a new one.
pub(super) fn load(directory: &Path, is_new: bool) -> Result<Vec<CommittedOffset>, MetadataError> {
    let path = directory.join(FILE);
    let Saved(offsets) = load_json(&path, is_new)?;
    if is_new {
        durable::save(&path, &json::to_vec_pretty(&tabulate(&offsets)))?;
    }
    Ok(offsets)
}

fn tabulate<'a>(offsets: impl IntoIterator<Item = &'a CommittedOffset>) -> ConsumerOffsetWrapper {
    let mut table = ConsumerOffsetWrapper::default();
    for committed in offsets {
        let key = format!("{}@{}", committed.queue.topic, committed.group);
        let offset = i64::try_from(committed.offset.0).unwrap_or(i64::MAX);
        let queues = table.offset_table.entry(key).or_default();
        queues.insert(committed.queue.id.0, offset);
    }
    table
}

impl MetadataStore {
    /// Every committed offset as it is now, in the file's shape and without white space.
    pub async fn offsets_json(&self) -> Result<Vec<u8>, MetadataError> {
        let _turn = self.offsets.turn.acquire().await;
        let offsets = self.collect_offsets().await;
        off_executor(move || Ok(json::to_vec(&tabulate(offsets.iter().flatten())))).await
    }

    /// On return, every offset that was committed before the call is on disk.
    pub async fn save_offsets(&self) -> Result<(), MetadataError> {
        let _turn = self.offsets.turn.acquire().await;
        let versions = self
            .router
            .ask_shards(|shard| shard.offsets_version())
            .await;
        if versions == *self.offsets.saved.borrow() {
            return Ok(());
        }
        let (path, offsets) = (self.offsets.path.clone(), self.collect_offsets().await);
        off_executor(move || {
            let content = json::to_vec_pretty(&tabulate(offsets.iter().flatten()));
            Ok(durable::save(&path, &content)?)
        })
        .await?;
        self.offsets.saved.replace(versions);
        Ok(())
    }

    /// [`save_offsets`](Self::save_offsets), and on return they are in the control log too.
    pub async fn secure_offsets(&self) -> Result<(), MetadataError> {
        self.save_offsets().await?;
        match self.change_log.get() {
            Some(log) => log.publish_offsets().await,
            None => Ok(()),
        }
    }

    /// Drops a group's offsets, on disk and in the control log too.
    pub async fn forget_offsets(&self, group: Group) -> Result<(), MetadataError> {
        self.router
            .ask_shards(move |shard| shard.forget_offsets(&group))
            .await;
        self.secure_offsets().await
    }

    /// For a replica that has become the master: its queues will not catch up any more.
    pub async fn pull_back_offsets(&self) -> Result<(), MetadataError> {
        self.restore_offsets(self.collect_offsets().await.concat())
            .await?;
        self.save_offsets().await
    }

    pub(super) async fn restore_offsets(
        &self,
        offsets: Vec<CommittedOffset>,
    ) -> Result<(), MetadataError> {
        let router = &self.router;
        let mut by_shard = vec![Vec::new(); router.shard_count];
        for offset in offsets {
            by_shard[router.shard_of(&offset.queue).index()].push(offset);
        }
        let shares = ShardId::all(router.shard_count).zip(by_shard);
        // A follower's queues may be behind its offsets, and catch up.
        let is_master = router.role.is_master();
        let load = move |shard: &Shard, share: Vec<CommittedOffset>| {
            if is_master {
                return shard.load_offsets(share);
            }
            for it in share {
                shard.adopt_offset(it.group, it.queue, Some(it.offset));
            }
            0
        };
        let loads = shares.map(|(id, share)| router.ask_shard(id, move |it| load(it, share)));
        let pulled_back: usize = join_all(loads).await.into_iter().sum();
        if pulled_back == 0 {
            return Ok(());
        }
        tracing::warn!(
            "{}: {pulled_back} offsets lay past the end of their queue and now point at that end",
            self.offsets.path.display()
        );
        self.save_offsets().await
    }

    /// Shard by shard.
    pub async fn collect_offsets(&self) -> Vec<Vec<CommittedOffset>> {
        let collect = async |shard: Rc<Shard>| {
            let mut offsets = Vec::new();
            let keep = |group: &Group, queue: &QueueKey, offset| {
                offsets.push(CommittedOffset {
                    group: group.clone(),
                    queue: queue.clone(),
                    offset,
                })
            };
            shard.visit_offsets(keep).await;
            offsets
        };
        self.router.call_shards(collect).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reread(text: &str) -> Option<String> {
        let Saved(offsets) = json::from_slice(text.as_bytes()).ok()?;
        Some(json::to_string(&tabulate(&offsets)))
    }

    #[test]
    fn rocketmqs_file_is_read_without_its_negative_entries() {
        let read = reread(r#"{"offsetTable":{"T@g@x":{0:5,1:-1,-1:3,"2":7}}}"#);
        assert_eq!(read.unwrap(), r#"{"offsetTable":{"T@g@x":{0:5,2:7}}}"#);
    }

    #[test]
    fn a_damaged_file_never_reads_as_fewer_offsets() {
        let whole = r#"{"offsetTable":{"T@g":{0:15},"U@g":{0:1}}}"#;
        for end in 0..whole.len() {
            assert_eq!(reread(&whole[..end]), None, "{end}");
        }
        assert_eq!(reread(&whole.replace("Table", "Tabme")), None);
        assert_eq!(reread(&whole.replace("U@", "UA")), None);
    }
}
