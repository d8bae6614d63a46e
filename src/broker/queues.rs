//! Questions about one queue's offsets and times. A queue that was never written is empty.

use corestage_shards::{QueueKey, Shard, ShardError, TimeSearch, Timestamp, Topic};
use smol_str::SmolStr;

use super::{Answer, Call};
use crate::protocol::{Refusal, Response, excerpt};

pub async fn max_offset(call: Call) -> Answer {
    let range = ask(&call, async |shard, queue| Ok(shard.range(&queue))).await?;
    Ok(Response::success().field("offset", range.max))
}

pub async fn min_offset(call: Call) -> Answer {
    let range = ask(&call, async |shard, queue| Ok(shard.range(&queue))).await?;
    Ok(Response::success().field("offset", range.min))
}

pub async fn offset_by_time(call: Call) -> Answer {
    let time: Timestamp = call.frame.required("timestamp")?;
    let lite_topic = call.frame.optional::<SmolStr>("liteTopic")?;
    if lite_topic.is_some_and(|name| !name.trim().is_empty()) {
        return Err(Refusal::system_error(
            "this broker has no lite topics (liteTopic)",
        ));
    }
    let search = match call.frame.optional::<SmolStr>("boundaryType")? {
        None => TimeSearch::AtOrAfter,
        Some(boundary) if boundary.eq_ignore_ascii_case("LOWER") => TimeSearch::AtOrAfter,
        Some(boundary) if boundary.eq_ignore_ascii_case("UPPER") => TimeSearch::AtOrBefore,
        Some(boundary) => {
            let remark = format_args!(
                "boundaryType is {:?}, not LOWER or UPPER",
                excerpt(&boundary)
            );
            return Err(Refusal::system_error(remark));
        }
    };
    let offset = ask(&call, async move |shard, queue| {
        shard.offset_by_time(&queue, time, search).await
    });
    Ok(Response::success().field("offset", offset.await?))
}

/// -1 for an empty queue.
pub async fn earliest_store_time(call: Call) -> Answer {
    let first = ask(&call, async |shard, queue| {
        shard.locations(&queue, shard.range(&queue).min, 1).await
    });
    let time = first
        .await?
        .first()
        .map_or(Timestamp(-1), |first| first.store_time);
    Ok(Response::success().field("timestamp", time))
}

/// Runs `question` on the shard of the queue that the request names.
async fn ask<T: Send + 'static>(
    call: &Call,
    question: impl AsyncFnOnce(std::rc::Rc<Shard>, QueueKey) -> Result<T, ShardError> + Send + 'static,
) -> Result<T, Refusal> {
    let queue = QueueKey {
        topic: Topic::new(&call.frame.required::<SmolStr>("topic")?),
        id: call.frame.required("queueId")?,
    };
    let shard = call.core.shard_of(&queue);
    Ok(call
        .core
        .call_shard(shard, async move |shard| question(shard, queue).await)
        .await?)
}
