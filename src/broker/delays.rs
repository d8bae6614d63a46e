//! How far each delay level has come. The shards fire their own timers; this only reports.
//!
//! `delayOffset.json` is written for tools that read it. The broker never reads it back.

use std::collections::BTreeMap;
use std::rc::Rc;

use corestage_shards::{QueueRange, runtime};
use serde::Serialize;

use super::{Admin, Broker};
use crate::{durable, json};

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// From each level to the messages that have left it, on all shards together.
    offset_table: BTreeMap<u16, u64>,
}

impl Admin {
    pub async fn delay_progress(&self) -> Progress {
        progress(self).await
    }
}

/// Keeps the file up to date, and saves it a last time when the broker stops.
pub async fn keep_saved(broker: Rc<Broker>) {
    let mut saved = None;
    loop {
        let running = broker
            .tasks
            .sleep(broker.config().flush_delay_offset_interval)
            .await;
        let progress = progress(&broker).await;
        if saved.as_ref() != Some(&progress) {
            let path = broker.config().metadata_dir().join("delayOffset.json");
            let content = json::to_vec_pretty(&progress);
            match runtime::blocking(move || durable::save(&path, &content)).await {
                Ok(()) => saved = Some(progress),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        if !running {
            return;
        }
    }
}

async fn progress(broker: &Broker) -> Progress {
    let levels = levels(broker).await.into_iter();
    let offset_table = levels.map(|(level, range)| (level, range.min.0)).collect();
    Progress { offset_table }
}

/// Each level that was ever used, as one queue that holds what is still pending on any shard.
pub async fn levels(broker: &Broker) -> BTreeMap<u16, QueueRange> {
    let mut levels = BTreeMap::<_, QueueRange>::new();
    let shares = broker.router.ask_shards(|it| it.delay_progress()).await;
    for share in shares.concat() {
        let level = levels.entry(share.level.0).or_default();
        level.min.0 += share.delivered.0;
        level.max.0 += share.scheduled.0;
    }
    levels
}
