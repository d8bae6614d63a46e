//! What clients ask besides sending and pulling: membership, offsets and queue locks.

use corestage_shards::QueueOffset;

use super::{Answer, Call};
use crate::protocol::body::{CheckClientBody, ConsumerIdList, LockedQueues};
use crate::protocol::{Refusal, Response, ResponseCode};

/// The reply does not offer 5.x's short heartbeats, so every heartbeat lists its subscriptions.
pub async fn heartbeat(call: Call) -> Answer {
    let Call {
        broker,
        session,
        who,
        frame,
        ..
    } = call;
    let release = (frame.language(), frame.version());
    broker
        .heartbeat(who, &session, release, frame.json_body()?)
        .await?;
    Ok(Response::success())
}

/// Membership belongs to the connection, so the request's `clientID` plays no part.
pub async fn unregister(call: Call) -> Answer {
    let (producer, consumer) = (
        call.group_if_any("producerGroup")?,
        call.group_if_any("consumerGroup")?,
    );
    call.broker
        .unregister(&call.who, call.session.peer, producer, consumer)
        .await?;
    Ok(Response::success())
}

pub async fn consumer_list(call: Call) -> Answer {
    let group = call.group("consumerGroup")?;
    let ids = call
        .broker
        .consumer_ids(&call.who, call.session.peer, group)
        .await?;
    let consumer_id_list = ids.iter().map(|id| id.as_str().into()).collect();
    Ok(Response::success().json_body(&ConsumerIdList { consumer_id_list }))
}

pub async fn check_filter(call: Call) -> Answer {
    let body: CheckClientBody = call.frame.json_body()?;
    call.broker
        .check_subscription(&call.who, &body.group, body.subscription_data.as_ref())?;
    Ok(Response::success())
}

pub async fn query_offset(call: Call) -> Answer {
    let (group, queue) = (call.group("consumerGroup")?, call.queue()?);
    let wants_start = call.frame.optional("setZeroIfNotFound")?.unwrap_or(true);
    match call
        .broker
        .consumer_offset(&call.who, group, queue, wants_start)
        .await?
    {
        Some(offset) => Ok(Response::success().field("offset", offset)),
        None => Err(Refusal::new(
            ResponseCode::QUERY_NOT_FOUND,
            "the group has committed no offset on this queue",
        )),
    }
}

pub async fn commit_offset(call: Call) -> Answer {
    let (group, queue) = (call.group("consumerGroup")?, call.queue()?);
    let offset = QueueOffset(call.frame.required("commitOffset")?);
    call.broker
        .commit_offset(&call.who, call.session.peer, group, queue, offset)
        .await?;
    Ok(Response::success())
}

pub async fn lock_queues(call: Call) -> Answer {
    let locked = call
        .broker
        .lock_queues(&call.who, call.frame.json_body()?)
        .await?;
    Ok(Response::success().json_body(&LockedQueues { locked }))
}

pub async fn unlock_queues(call: Call) -> Answer {
    call.broker
        .unlock_queues(&call.who, call.frame.json_body()?)
        .await?;
    Ok(Response::success())
}
