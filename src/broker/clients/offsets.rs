//! Reading and committing a group's offset on one queue.

use std::borrow::Cow;

use corestage_shards::{Group, QueueKey, QueueOffset, Shard};

use crate::broker::refusals::no_such_topic;
use crate::broker::{Answer, Call};
use crate::control::limits::{Limit, TOPIC_QUEUES_MAX};
use crate::protocol::{FieldError, Frame, Refusal, Response, ResponseCode, names};

/// A 4.9 Java consumer takes any error for "no offset" and skips to the queue's end, so nothing but
/// an unreadable header is answered with one.
pub async fn query_offset(call: Call) -> Answer {
    let (group, queue) = group_and_queue(&call.frame)?;
    let may_be_zero = call.frame.optional("setZeroIfNotFound")?.unwrap_or(true);
    let shard = call.core.shard_of(&queue);
    let offset = call.core.call_shard(shard, move |shard| async move {
        match shard.committed_offset(&group, &queue) {
            None if may_be_zero && is_young(&shard, &queue).await => Some(QueueOffset(0)),
            committed => committed,
        }
    });
    match offset.await {
        Some(offset) => Ok(Response::success().field("offset", offset.0)),
        None => Err(Refusal::new(
            ResponseCode::QUERY_NOT_FOUND,
            "the group has committed no offset on this queue",
        )),
    }
}

/// An offset for a topic that does not exist is refused: it would apply to the topic's next life.
pub async fn commit_offset(call: Call) -> Answer {
    let (group, queue) = group_and_queue(&call.frame)?;
    let offset = QueueOffset(call.frame.required("commitOffset")?);
    let (core, topic) = (&call.core, queue.topic.as_str());
    let known = core.view.topic(topic).ok_or_else(|| no_such_topic(topic))?;
    // Not the topic's own count: consumers still commit on queues that it has just given up.
    Limit::TopicQueues.check(queue.id.0 < known.read_queues.max(TOPIC_QUEUES_MAX))?;
    if core.view.group(group.as_str()).is_none() {
        names::check_group(group.as_str())?;
    }
    let committed = core.ask_shard(core.shard_of(&queue), move |shard| {
        shard.commit_offset(group, queue, offset)
    });
    committed.await.map_err(Refusal::system_error)?;
    Ok(Response::success())
}

fn group_and_queue(frame: &Frame) -> Result<(Group, QueueKey), FieldError> {
    let group: Cow<str> = frame.required("consumerGroup")?;
    let topic: Cow<str> = frame.required("topic")?;
    let queue = QueueKey::new(&topic, frame.required("queueId")?);
    Ok((Group::new(&group), queue))
}

/// A new group reads a young queue from its start, so that it misses nothing of a new topic.
async fn is_young(shard: &Shard, queue: &QueueKey) -> bool {
    let first = QueueOffset(0);
    shard.range(queue).min == first && !shard.is_cold(queue, first).await.unwrap_or(false)
}
