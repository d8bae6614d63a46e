//! What clients ask besides sending and pulling: membership, offsets and queue locks.

use std::rc::Rc;

use super::{Answer, Call};
use crate::broker::Broker;
use crate::model::ErrorKind;
use crate::protocol::Response;
use crate::protocol::body::{CheckClientBody, ConsumerIdList, LockedQueues};

/// The reply does not offer 5.x's short heartbeats, so every heartbeat lists its subscriptions.
pub async fn heartbeat(broker: Rc<Broker>, call: Call) -> Answer {
    let (release, data) = ((call.language(), call.version()), call.json_body()?);
    broker
        .heartbeat(call.who, &call.session, release, data)
        .await?;
    Ok(Response::success())
}

/// Membership belongs to the connection, so the request's `clientID` plays no part.
pub async fn unregister(broker: Rc<Broker>, call: Call) -> Answer {
    let (who, peer) = (&call.who, call.session.peer);
    let producer = call.name_if_any("producerGroup")?;
    let consumer = call.name_if_any("consumerGroup")?;
    broker.unregister(who, peer, producer, consumer).await?;
    Ok(Response::success())
}

pub async fn consumer_list(broker: Rc<Broker>, call: Call) -> Answer {
    let (peer, group) = (call.session.peer, call.required("consumerGroup")?);
    let ids = broker.consumer_ids(&call.who, peer, group).await?;
    let consumer_id_list = ids.iter().map(|id| id.as_str().into()).collect();
    Ok(Response::success().json_body(&ConsumerIdList { consumer_id_list }))
}

pub async fn check_filter(broker: Rc<Broker>, call: Call) -> Answer {
    let body: CheckClientBody = call.json_body()?;
    broker.check_subscription(&call.who, &body.group, body.subscription_data.as_ref())?;
    Ok(Response::success())
}

pub async fn query_offset(broker: Rc<Broker>, call: Call) -> Answer {
    let (group, queue) = (call.required("consumerGroup")?, call.queue()?);
    let wants_start = call.optional("setZeroIfNotFound")?.unwrap_or(true);
    let offset = broker.consumer_offset(&call.who, group, queue, wants_start);
    let absent = || ErrorKind::NoMatch.because("the group has committed no offset on this queue");
    Ok(Response::success().field("offset", offset.await?.ok_or_else(absent)?))
}

pub async fn commit_offset(broker: Rc<Broker>, call: Call) -> Answer {
    let (group, queue) = (call.required("consumerGroup")?, call.queue()?);
    let offset = call.required("commitOffset")?;
    broker
        .commit_offset(&call.who, call.session.peer, group, queue, offset)
        .await?;
    Ok(Response::success())
}

pub async fn lock_queues(broker: Rc<Broker>, call: Call) -> Answer {
    let locked = broker
        .lock_queues(&call.who, &call.session, call.json_body()?)
        .await?;
    Ok(Response::success().json_body(&LockedQueues { locked }))
}

pub async fn unlock_queues(broker: Rc<Broker>, call: Call) -> Answer {
    broker.unlock_queues(&call.who, call.json_body()?).await?;
    Ok(Response::success())
}
