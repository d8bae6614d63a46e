//! Who is connected.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use corestage_shards::{ClientId, Group, Timestamp, Topic, runtime};
use serde::Serialize;

use super::subscription_of;
use crate::auth::Principal;
use crate::broker::{Admin, Broker};
use crate::clients::members::{Client, Member};
use crate::clients::{ClientRegistry, Peer, Subscriptions};
use crate::model::{
    ConsumeFromWhere, ConsumeType, Error, ErrorKind, MessageModel, Result, SubscriptionData,
    Version, excerpt,
};

/// A consumer group as it was at one moment. It has at least one member.
pub struct Online {
    pub members: Vec<(Peer, Arc<Client>)>,
    pub subscriptions: Arc<Subscriptions>,
    pub consume_type: Option<ConsumeType>,
    consume_from_where: Option<ConsumeFromWhere>,
}

pub async fn members_of(broker: &Broker, group: &Group) -> Option<Online> {
    let name = group.clone();
    broker
        .router
        .ask_control(move |registry: &ClientRegistry| {
            let consumers = registry.consumers.borrow();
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

pub fn not_online(group: &Group) -> Error {
    let group = excerpt(group.as_str());
    let remark = format_args!("the consumer group {group:?} is not online");
    ErrorKind::GroupOffline.because(remark)
}

pub fn require_version(client: &Client, version: Version) -> Result<()> {
    match client.version >= version {
        true => Ok(()),
        false => Err(ErrorKind::Unsupported.because(format_args!(
            "the client {:?} is too old for this request",
            client.id.as_str()
        ))),
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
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
pub struct Connections {
    pub connection_set: Vec<Connection>,
    consume_from_where: Option<ConsumeFromWhere>,
    consume_type: Option<ConsumeType>,
    message_model: Option<MessageModel>,
    pub subscription_table: Option<BTreeMap<Topic, SubscriptionData>>,
}

impl Broker {
    pub async fn consumer_connections(&self, who: &Principal, group: Group) -> Result<Connections> {
        self.require_manager(who, group.as_str(), [])?;
        let online = members_of(self, &group).await;
        let online = online.ok_or_else(|| not_online(&group))?;
        let subscriptions = online.subscriptions.by_topic.iter();
        let subscriptions = subscriptions.map(|(topic, it)| (topic.clone(), it.data.clone()));
        Ok(Connections {
            connection_set: online
                .members
                .iter()
                .map(|(_, it)| Connection::of(it))
                .collect(),
            consume_from_where: online.consume_from_where,
            consume_type: online.consume_type,
            message_model: online.subscriptions.model,
            subscription_table: Some(subscriptions.collect()),
        })
    }

    /// What the group takes from the topic, if it is online.
    pub fn subscription(
        &self,
        who: &Principal,
        group: &Group,
        topic: &Topic,
    ) -> Result<Option<SubscriptionData>> {
        self.require_manager(who, group.as_str(), [topic.as_str()])?;
        Ok(subscription_of(self, group, topic).map(|it| it.data))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Producer {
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

impl Admin {
    pub async fn producer_connections(&self, group: Group) -> Result<Connections> {
        let absent = format!(
            "the producer group {:?} is not online",
            excerpt(group.as_str())
        );
        let list = self.router.ask_control(move |registry: &ClientRegistry| {
            let producers = registry.producers.borrow();
            let members = producers.members(group.as_str());
            Vec::from_iter(members.map(|(_, it)| Connection::of(&it.client)))
        });
        let connection_set = list.await;
        match connection_set.is_empty() {
            true => Err(ErrorKind::NotFound.because(absent)),
            false => Ok(Connections {
                connection_set,
                ..Connections::default()
            }),
        }
    }

    pub async fn all_producers(&self) -> BTreeMap<Group, Vec<Producer>> {
        let data = self
            .router
            .call_control(async |registry: Rc<ClientRegistry>| {
                let groups = Vec::from_iter(registry.producers.borrow().groups().cloned());
                let mut data = BTreeMap::new();
                for group in groups {
                    runtime::yield_if_needed().await;
                    let producers = registry.producers.borrow();
                    let members = producers.members(group.as_str());
                    let members = Vec::from_iter(members.map(|(_, it)| Producer::of(it)));
                    if !members.is_empty() {
                        data.insert(group, members);
                    }
                }
                data
            });
        data.await
    }
}
