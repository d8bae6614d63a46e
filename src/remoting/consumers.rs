//! What clients ask besides sending and pulling: membership, offsets and queue locks.

use std::collections::BTreeMap;
use std::rc::Rc;

use corestage_shards::ClientId;

use super::answers::listing;
use super::{Answer, Call};
use crate::broker::Broker;
use crate::model::ErrorKind;
use crate::protocol::Response;
use crate::protocol::body::{CheckClientBody, LockedQueues};
use crate::{json, steps};

/// The reply does not offer 5.x's short heartbeats, so every heartbeat lists its subscriptions.
pub async fn heartbeat(broker: Rc<Broker>, call: Call) -> Answer {
    let (release, data) = ((call.language(), call.version()), call.read_body().await?);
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
    let encode = |ids: &[ClientId]| json::to_vec(&BTreeMap::from([("consumerIdList", ids)]));
    Ok(Response::success().body(ids.encoded(encode)))
}

pub async fn check_filter(broker: Rc<Broker>, call: Call) -> Answer {
    let body: CheckClientBody = call.read_body().await?;
    broker.check_subscription(&call.who, &body.group, body.subscription_data.as_ref())?;
    Ok(Response::success())
}

pub async fn query_offset(broker: Rc<Broker>, call: Call) -> Answer {
    let (group, queue) = (call.required("consumerGroup")?, call.queue()?);
    let wants_start = call.optional("setZeroIfNotFound")?.unwrap_or(true);
    let offset = broker.consumer_offset(&call.who, call.session.peer, group, queue, wants_start);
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
        .lock_queues(&call.who, &call.session, call.read_body().await?)
        .await?;
    match locked.len() > steps::ITEMS_AT_ONCE {
        true => listing(LockedQueues { locked }).await,
        false => Ok(Response::success().json_body(&LockedQueues { locked })),
    }
}

pub async fn unlock_queues(broker: Rc<Broker>, call: Call) -> Answer {
    broker
        .unlock_queues(&call.who, call.read_body().await?)
        .await?;
    Ok(Response::success())
}
