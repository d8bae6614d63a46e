//! Joining and leaving groups.

use corestage_shards::{ClientId, Group};
use smol_str::SmolStr;

use crate::broker::{Answer, Call};
use crate::control::members::Client;
use crate::control::{self, limits};
use crate::protocol::body::{ConsumerIdList, HeartbeatData};
use crate::protocol::{Refusal, Response, excerpt};

/// The reply does not offer 5.x's short heartbeats, so every heartbeat lists its subscriptions.
pub async fn heartbeat(call: Call) -> Answer {
    let data: HeartbeatData = call.frame.json_body()?;
    limits::check_client_id(&data.client_id)?;
    if call.session.is_closed() {
        return Err(Refusal::system_error("the connection has closed"));
    }
    call.session.pass.replace(call.pass.clone());
    let client = Client {
        id: ClientId::new(&data.client_id),
        address: call.session.address(),
        language: call.frame.language(),
        version: call.frame.version(),
    };
    control::heartbeat(&call.core, call.session.peer(), client, data).await?;
    Ok(Response::success())
}

/// Membership belongs to the connection, so the request's `clientID` plays no part.
pub async fn unregister(call: Call) -> Answer {
    let group = |key| {
        let name = call.frame.optional::<SmolStr>(key);
        name.map(|name| name.as_deref().map(Group::new))
    };
    let (producer, consumer) = (group("producerGroup")?, group("consumerGroup")?);
    let peer = call.session.peer();
    control::ask(&call.core, move |it| {
        it.unregister(peer, producer, consumer)
    })
    .await;
    Ok(Response::success())
}

pub async fn consumer_list(call: Call) -> Answer {
    let name: SmolStr = call.frame.required("consumerGroup")?;
    let asker = call.session.peer();
    let list = control::ask(&call.core, move |control| {
        let consumers = control.consumers.borrow();
        let group = consumers.group(&name).ok_or_else(|| {
            Refusal::system_error(format_args!(
                "the group {:?} has no consumer",
                excerpt(&name)
            ))
        })?;
        let ids = group.client_ids_for(asker);
        Ok::<_, Refusal>(ConsumerIdList {
            consumer_id_list: ids.iter().map(|id| id.as_str().into()).collect(),
        })
    });
    Ok(Response::success().json_body(&list.await?))
}
