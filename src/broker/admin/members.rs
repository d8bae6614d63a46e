//! Who is connected.

use std::collections::BTreeMap;
use std::sync::Arc;

use corestage_shards::{ClientId, Group, Timestamp, Topic, runtime};
use serde::Serialize;
use smol_str::SmolStr;

use super::subscription_of;
use super::survey::listing;
use crate::broker::{Answer, Call, Core, Peer};
use crate::control::members::{Client, Member};
use crate::control::{self, Subscriptions};
use crate::protocol::body::{ConsumeFromWhere, ConsumeType, MessageModel, SubscriptionData};
use crate::protocol::{Refusal, ResponseCode, Version, excerpt};

/// A consumer group as it was at one moment. It has at least one member.
pub struct Online {
    pub members: Vec<(Peer, Arc<Client>)>,
    pub subscriptions: Arc<Subscriptions>,
    pub consume_type: Option<ConsumeType>,
    consume_from_where: Option<ConsumeFromWhere>,
}

pub async fn members_of(core: &Core, group: &Group) -> Option<Online> {
    let name = group.clone();
    control::ask(core, move |control| {
        let consumers = control.consumers.borrow();
        let group = consumers.group(name.as_str())?;
        let members = group.members().map(|(peer, it)| (peer, it.client.clone()));
        Some(Online {
            members: members.collect(),
            subscriptions: group.subscriptions().clone(),
            consume_type: group.consume_type,
            consume_from_where: group.consume_from_where,
        })
    })
    .await
}

pub fn not_online(group: &Group) -> Refusal {
    let group = excerpt(group.as_str());
    let remark = format_args!("the consumer group {group:?} is not online");
    Refusal::new(ResponseCode::CONSUMER_NOT_ONLINE, remark)
}

pub fn require_version(client: &Client, version: Version) -> Result<(), Refusal> {
    match client.version >= version {
        true => Ok(()),
        false => Err(Refusal::system_error(format_args!(
            "the client {:?} is too old for this request",
            client.id.as_str()
        ))),
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Connection {
    client_addr: String,
    client_id: ClientId,
    language: &'static str,
    version: i32,
}

impl Connection {
    fn of(client: &Client) -> Self {
        Self {
            client_addr: client.address.to_string(),
            client_id: client.id.clone(),
            language: client.language.name().unwrap_or("OTHER"),
            version: client.version.0,
        }
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Connections {
    connection_set: Vec<Connection>,
    consume_from_where: Option<ConsumeFromWhere>,
    consume_type: Option<ConsumeType>,
    message_model: Option<MessageModel>,
    subscription_table: Option<BTreeMap<Topic, SubscriptionData>>,
}

pub async fn consumer_connections(call: Call) -> Answer {
    let group = Group::new(&call.frame.required::<SmolStr>("consumerGroup")?);
    let online = members_of(&call.core, &group).await;
    let online = online.ok_or_else(|| not_online(&group))?;
    let subscriptions = online.subscriptions.by_topic.iter();
    let subscriptions = subscriptions.map(|(topic, it)| (topic.clone(), it.data.clone()));
    let rows = online.members.len() + subscriptions.len();
    let connections = Connections {
        connection_set: online
            .members
            .iter()
            .map(|(_, it)| Connection::of(it))
            .collect(),
        consume_from_where: online.consume_from_where,
        consume_type: online.consume_type,
        message_model: online.subscriptions.model,
        subscription_table: Some(subscriptions.collect()),
    };
    listing(rows, connections).await
}

pub async fn producer_connections(call: Call) -> Answer {
    let group: SmolStr = call.frame.required("producerGroup")?;
    let absent = format!("the producer group {:?} is not online", excerpt(&group));
    let connection_set = control::ask(&call.core, move |control| {
        let producers = control.producers.borrow();
        Vec::from_iter(
            producers
                .members(&group)
                .map(|(_, it)| Connection::of(&it.client)),
        )
    });
    let connections = Connections {
        connection_set: connection_set.await,
        ..Connections::default()
    };
    match connections.connection_set.len() {
        0 => Err(Refusal::system_error(absent)),
        rows => listing(rows, connections).await,
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Producer {
    client_id: ClientId,
    language: &'static str,
    last_update_timestamp: Timestamp,
    #[serde(rename = "remoteIP")]
    remote_ip: String,
    version: i32,
}

impl Producer {
    fn of(member: &Member) -> Self {
        let connection = Connection::of(&member.client);
        let silence = member.last_heartbeat.elapsed().as_millis() as i64;
        Self {
            client_id: connection.client_id,
            language: connection.language,
            last_update_timestamp: Timestamp(Timestamp::now().0 - silence),
            // As Java prints a socket address.
            remote_ip: format!("/{}", connection.client_addr),
            version: connection.version,
        }
    }
}

#[derive(Serialize)]
struct Producers {
    data: BTreeMap<Group, Vec<Producer>>,
}

pub async fn all_producers(call: Call) -> Answer {
    let data = control::call(&call.core, async |control| {
        let groups = Vec::from_iter(control.producers.borrow().groups().cloned());
        let mut data = BTreeMap::new();
        for group in groups {
            runtime::breathe().await;
            let producers = control.producers.borrow();
            let members = producers.members(group.as_str());
            let members = Vec::from_iter(members.map(|(_, it)| Producer::of(it)));
            if !members.is_empty() {
                data.insert(group, members);
            }
        }
        data
    });
    let data = data.await;
    listing(data.values().map(Vec::len).sum(), Producers { data }).await
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Subscribed {
    group: SmolStr,
    subscription_data: Option<SubscriptionData>,
    topic: Topic,
}

pub async fn subscription(call: Call) -> Answer {
    let group: SmolStr = call.frame.required("group")?;
    let topic = Topic::new(&call.frame.required::<SmolStr>("topic")?);
    let subscription_data = subscription_of(&call.core, &group, &topic).map(|it| it.data);
    listing(
        1,
        Subscribed {
            group,
            subscription_data,
            topic,
        },
    )
    .await
}
