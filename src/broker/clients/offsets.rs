//! Reading and committing a group's offset on one queue.

use std::borrow::Cow;

use corestage_shards::{Group, QueueKey, QueueOffset, Shard, TableFull, TimeSearch, Timestamp};

use crate::broker::refusals::no_such_topic;
use crate::broker::{Answer, Call, Core};
use crate::control;
use crate::control::limits::{Limit, TOPIC_QUEUES_MAX};
use crate::control::starts::start_of_known_group;
use crate::protocol::{FieldError, Frame, Refusal, Response, ResponseCode, names};

/// Queues are added at the end, so a group that reads a topic has an offset in one of the first.
const QUEUES_SEARCHED_MAX: u32 = 256;

/// A 4.9 Java consumer takes any error for "no offset" and skips to the queue's end, so nothing but
/// an unreadable header is answered with one.
pub async fn query_offset(call: Call) -> Answer {
    let (group, queue) = group_and_queue(&call.frame)?;
    let may_be_zero = call.frame.optional("setZeroIfNotFound")?.unwrap_or(true);
    let (core, asked) = (&call.core, (group.clone(), queue.clone()));
    let stored = core.ask_shard(core.shard_of(&queue), move |shard| {
        shard.committed_offset(&asked.0, &asked.1)
    });
    let offset = match stored.await {
        None if may_be_zero => first_offset(core, group, queue).await,
        stored => stored,
    };
    match offset {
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
    let member = core.view.member(call.session.peer(), &group);
    let consumer = core.view.consumer(member.as_deref(), &group, &queue.topic);
    let committed = core.call_shard(core.shard_of(&queue), async move |shard| {
        if shard.commit_as(&consumer, &group, &queue, offset)? {
            shard.check_commit(&group, &queue, usize::MAX).await;
        }
        Ok::<_, TableFull>(())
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

/// Where a group with no offset in the queue starts. `None` leaves it to the client.
async fn first_offset(core: &Core, group: Group, queue: QueueKey) -> Option<QueueOffset> {
    let (name, topic, now) = (group.clone(), queue.topic.clone(), Timestamp::now());
    let is_known = core.ask_shards(move |shard| {
        let mut queues = (0..QUEUES_SEARCHED_MAX).map(|id| QueueKey::new(topic.as_str(), id));
        queues.any(|queue| shard.committed_offset(&name, &queue).is_some())
    });
    let (is_known, topic) = (is_known.await.contains(&true), queue.topic.clone());
    let exists =
        core.view.group(group.as_str()).is_some() && core.view.topic(topic.as_str()).is_some();
    let history = control::ask(core, move |control| {
        let (consumers, mut starts) = (control.consumers.borrow(), control.starts.borrow_mut());
        let online = consumers.group(group.as_str());
        if exists && !is_known {
            starts.begin(group.clone(), topic.clone(), now);
        }
        let from_where = online.and_then(|it| it.consume_from_where);
        (starts.began(group, topic), from_where)
    });
    let (began, from_where) = history.await;
    let first = core.call_shard(core.shard_of(&queue), async move |shard| {
        if is_young(&shard, &queue).await {
            return Some(QueueOffset(0));
        } else if !is_known {
            return None;
        }
        let since_began = match began {
            Some(time) => (shard
                .offset_by_time(&queue, time, TimeSearch::AtOrAfter)
                .await)
                .ok(),
            None => None,
        };
        start_of_known_group(shard.range(&queue), since_began, from_where)
    });
    first.await
}

/// A new group reads a young queue from its start, so that it misses nothing of a new topic.
async fn is_young(shard: &Shard, queue: &QueueKey) -> bool {
    let first = QueueOffset(0);
    shard.range(queue).min == first && !shard.is_cold(queue, first).await.unwrap_or(false)
}
