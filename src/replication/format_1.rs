//! What a replica kept differently in format 1: its group, and the consumer offsets in its control log.
//!
//! The replica saved those offsets in `consumerOffset.json` only every few seconds. They are merged into that file before the
//! store is marked as format 2, which makes this safe to repeat until then, and never repeated afterwards.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use corestage_shards::inspect::{Inspector, Item};
use corestage_shards::replica::{Epoch, Members};
use corestage_shards::store::StoreId;
use corestage_shards::{Group, LogPosition, QueueKey, QueueOffset};
use futures_lite::future::block_on;
use serde::Deserialize;

use super::saved_role::{Membership, Origin, SavedRole};
use super::{CONTROL_SHARD, ReplicationError, control_log};
use crate::config::BrokerConfig;
use crate::metadata;

#[derive(Deserialize)]
struct OffsetsEntry {
    /// `None` is an offset that was dropped.
    offsets: Vec<((Group, QueueKey), Option<QueueOffset>)>,
}

/// Reads a member's `role.json`, which had only the names. A member's number was its place among them.
pub(super) fn member(json: &[u8]) -> Option<SavedRole> {
    #[derive(Deserialize)]
    struct Role {
        id: String,
        members: Vec<String>,
    }
    let Role { id, members } = serde_json::from_slice(json).ok()?;
    let group = Members::founding(Epoch(0), members.into_iter().map(|it| (it, String::new())));
    Some(SavedRole::Member(Membership {
        number: group.named(&id)?.id,
        id,
        group,
        origin: Origin::Plain,
    }))
}

/// A slave's own offset stays where it is ahead, since consumers commit there while the master is down. It blocks.
pub(super) fn merge_offsets(
    config: &BrokerConfig,
    store: StoreId,
    was_slave: bool,
) -> Result<(), ReplicationError> {
    let (directory, mut logged) = (control_log::directory(config), BTreeMap::new());
    if directory.exists() {
        let take = |item: &Item<'_>| {
            let entry = item
                .record
                .and_then(|it| serde_json::from_slice(it.body).ok());
            logged.extend(entry.into_iter().flat_map(|it: OffsetsEntry| it.offsets));
            ControlFlow::Continue(())
        };
        let log = Inspector::open_blocking(&directory, store, CONTROL_SHARD)?;
        block_on(log.dump(LogPosition(0)..LogPosition(u64::MAX), take))?;
    }
    Ok(metadata::edit_saved_offsets(
        &config.metadata_dir(),
        |saved| {
            for (key, offset) in logged {
                let own = saved.remove(&key).filter(|_| was_slave);
                saved.extend(offset.and(offset.max(own)).map(|offset| (key, offset)));
            }
        },
    )?)
}
