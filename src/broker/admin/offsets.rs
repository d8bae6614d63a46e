//! Copying and comparing the offsets of groups.

use std::collections::{BTreeMap, HashSet};

use corestage_shards::{Group, QueueKey, QueueOffset, Shard, TableFull, Topic, runtime};
use serde::Serialize;
use smol_str::SmolStr;

use super::survey::{listing, with_offsets};
use super::{has_left, optional_name};
use crate::broker::{Answer, Call};
use crate::control;
use crate::protocol::{Refusal, Response, names};

/// Answers once the copies are secured. Unless the request says `offline`, it leaves out the topics
/// that a running source group no longer subscribes to.
pub async fn clone_offsets(call: Call) -> Answer {
    let Call { core, frame, .. } = &call;
    let source = Group::new(&frame.required::<SmolStr>("srcGroup")?);
    let target = Group::new(&frame.required::<SmolStr>("destGroup")?);
    let only = optional_name(frame, "topic")?;
    let is_offline = frame.optional("offline")? == Some(true);
    if core.view.group(target.as_str()).is_none() {
        names::check_group(target.as_str())?;
    }
    let owner = source.clone();
    let wanted = move |group: &Group, topic: &Topic| {
        *group == owner && only.as_ref().is_none_or(|only| only == topic.as_str())
    };
    let topics = with_offsets(core, wanted)
        .await?
        .into_iter()
        .map(|(_, topic)| topic);
    let topics = HashSet::from_iter(topics.filter(|it| is_offline || !has_left(core, &source, it)));
    let copied = core.call_shards(async move |shard| copy(&shard, &source, &target, &topics).await);
    let copied: Result<(), _> = copied.await.into_iter().collect();
    copied.map_err(Refusal::system_error)?;
    control::call(core, |it| async move { it.secure_offsets().await }).await?;
    Ok(Response::success())
}

async fn copy(
    shard: &Shard,
    source: &Group,
    target: &Group,
    topics: &HashSet<Topic>,
) -> Result<(), TableFull> {
    let mut queues = Vec::new();
    let note = |group: &Group, queue: &QueueKey, _| {
        if group == source && topics.contains(&queue.topic) {
            queues.push(queue.clone());
        }
    };
    shard.visit_offsets(note).await;
    for queue in queues {
        // Read again: an offset must not outlive a topic that has been deleted meanwhile.
        if let Some(offset) = shard.committed_offset(source, &queue) {
            shard.commit_offset(target.clone(), queue, offset)?;
        }
        runtime::breathe().await;
    }
    Ok(())
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Corrections {
    correction_offsets: BTreeMap<u32, u64>,
}

/// For each queue, the lowest offset of any group that is not filtered out and has lost no message
/// to retention. Where `compareGroup` is behind even that, the answer is the largest number.
pub async fn correction_offsets(call: Call) -> Answer {
    let Call { core, frame, .. } = &call;
    let topic = Topic::new(&frame.required::<SmolStr>("topic")?);
    let compared = Group::new(&frame.required::<SmolStr>("compareGroup")?);
    let filtered = optional_name(frame, "filterGroups")?.unwrap_or_default();
    let shares = core.call_shards(async move |shard| {
        let filtered: HashSet<_> = filtered.split(',').collect();
        let mut lowest = BTreeMap::new();
        let note = |group: &Group, queue: &QueueKey, offset: QueueOffset| {
            let counts = queue.topic == topic && !filtered.contains(group.as_str());
            if counts && offset >= shard.range(queue).min {
                let lowest = lowest.entry(queue.id.0).or_insert(offset.0);
                *lowest = offset.0.min(*lowest);
            }
        };
        shard.visit_offsets(note).await;
        for (&id, lowest) in &mut lowest {
            let own = shard.committed_offset(&compared, &QueueKey::new(topic.as_str(), id));
            if own.is_some_and(|own| own.0 < *lowest) {
                *lowest = i64::MAX as u64;
            }
            runtime::breathe().await;
        }
        lowest
    });
    let correction_offsets = BTreeMap::from_iter(shares.await.into_iter().flatten());
    listing(correction_offsets.len(), Corrections { correction_offsets }).await
}
