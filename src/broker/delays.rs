//! How far each delay level has come. The shards fire their own timers; this only reports.
//!
//! `delayOffset.json` is written for tools that read it. The broker never reads it back.

use std::collections::BTreeMap;
use std::rc::Rc;

use corestage_shards::runtime;
use serde::Serialize;

use super::refusals::forbidden;
use super::{Answer, Call, Core};
use crate::durable;
use crate::protocol::{Response, json};

#[derive(Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Progress {
    /// From each level to the messages that have left it, on all shards together.
    offset_table: BTreeMap<u16, u64>,
}

pub async fn progress(call: Call) -> Answer {
    Ok(Response::success().json_body(&gather(&call.core).await))
}

/// Answered as a 5.x broker does by default.
pub async fn recall(_: Call) -> Answer {
    Err(forbidden("this broker does not recall timer messages"))
}

/// Keeps the file up to date, and saves it a last time when the broker stops.
pub async fn keep_saved(core: Rc<Core>) {
    let mut saved = None;
    loop {
        let running = core.rest(core.config().flush_delay_offset_interval).await;
        let progress = gather(&core).await;
        if saved.as_ref() != Some(&progress) {
            let path = core.config().metadata_dir().join("delayOffset.json");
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

async fn gather(core: &Core) -> Progress {
    let mut progress = Progress::default();
    for level in core
        .ask_shards(|shard| shard.delay_progress())
        .await
        .concat()
    {
        *progress.offset_table.entry(level.level.0).or_default() += level.delivered.0;
    }
    progress
}
