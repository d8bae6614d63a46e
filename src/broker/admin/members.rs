//! Who is connected.

use std::collections::BTreeMap;

use corestage_shards::{ClientId, Group, Timestamp, Topic};
use serde::Serialize;

use crate::auth::Principal;
use crate::broker::{Admin, Broker};
use crate::clients::OnlineGroup;
use crate::clients::members::{Client, Member};
use crate::model::{
    ConsumeFromWhere, ConsumeType, Error, ErrorKind, MessageModel, Result, SubscriptionData,
    Version, excerpt,
};
use crate::steps;

pub fn not_online(group: &Group) -> Error {
    let group = excerpt(group.as_str());
    ErrorKind::GroupOffline.because(format_args!("the consumer group {group:?} is not online"))
}

pub fn require_version(client: &Client, version: Version) -> Result<()> {
    if client.version < version {
        let id = client.id.as_str();
        bail!(Unsupported, "the client {id:?} is too old for this request");
    }
    Ok(())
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
    fn of(Member { client, .. }: &Member) -> Self {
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
    connection_set: Vec<Connection>,
    consume_from_where: Option<ConsumeFromWhere>,
    consume_type: Option<ConsumeType>,
    message_model: Option<MessageModel>,
    subscription_table: Option<BTreeMap<Topic, SubscriptionData>>,
}

impl Broker {
    pub async fn consumer_connections(&self, who: &Principal, group: Group) -> Result<Connections> {
        self.require_manager(who, group.as_str(), [])?;
        let online = self.clients.online_group(&group).await;
        let online = online.ok_or_else(|| not_online(&group))?;
        let mut subscriptions = BTreeMap::new();
        steps::each(&online.subscriptions.by_topic, |(topic, it)| {
            subscriptions.insert(topic.clone(), it.data.clone());
        })
        .await;
        Ok(Connections {
            connection_set: steps::collect(online.members.values().map(Connection::of)).await,
            consume_from_where: online.consume_from_where,
            consume_type: online.consume_type,
            message_model: online.subscriptions.model,
            subscription_table: Some(subscriptions),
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
        Ok(self.subscription_of(group, topic).map(|it| it.data))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Producer {
    client_id: ClientId,
    pub language: &'static str,
    last_update_timestamp: Timestamp,
    #[serde(skip)]
    pub protocol: &'static str,
    #[serde(rename = "remoteIP")]
    remote_ip: String,
    pub version: i32,
}

impl Producer {
    fn of(member: &Member) -> Self {
        let (client, silence) = (&member.client, member.last_heartbeat.elapsed());
        Self {
            protocol: member.client.protocol,
            client_id: client.id.clone(),
            language: client.language.name().unwrap_or("OTHER"),
            last_update_timestamp: Timestamp(Timestamp::now().0 - silence.as_millis() as i64),
            // As Java prints a socket address.
            remote_ip: format!("/{}", client.address),
            version: client.version.0,
        }
    }
}

impl Admin {
    pub async fn online_group(&self, group: &Group) -> Option<OnlineGroup> {
        self.clients.online_group(group).await
    }

    pub async fn online_groups(&self) -> BTreeMap<Group, OnlineGroup> {
        self.clients.online_groups().await
    }

    pub async fn producer_connections(&self, group: Group) -> Result<Connections> {
        let members = self.clients.producers_of(&group).await;
        if members.is_empty() {
            let group = excerpt(group.as_str());
            bail!(NotFound, "the producer group {group:?} is not online");
        }
        Ok(Connections {
            connection_set: steps::collect(members.values().map(Connection::of)).await,
            ..Connections::default()
        })
    }

    pub async fn all_producers(&self) -> BTreeMap<Group, Vec<Producer>> {
        self.clients.all_producers(Producer::of).await
    }
}
