//! What clients say in their heartbeats.

use serde::{Deserialize, Deserializer, Serialize};
use smol_str::SmolStr;

use super::limits::{CONNECTION_GROUPS_MAX, GROUP_SUBSCRIPTIONS_MAX, LOCK_QUEUES_MAX, Limit};

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MessageQueue {
    pub broker_name: SmolStr,
    pub queue_id: i32,
    pub topic: SmolStr,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HeartbeatData {
    #[serde(rename = "clientID")]
    pub client_id: SmolStr,
    #[serde(deserialize_with = "groups")]
    pub consumer_data_set: Vec<ConsumerData>,
    #[serde(deserialize_with = "groups")]
    pub producer_data_set: Vec<ProducerData>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProducerData {
    pub group_name: SmolStr,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConsumerData {
    #[serde(deserialize_with = "unknown_as_none")]
    pub consume_from_where: Option<ConsumeFromWhere>,
    #[serde(deserialize_with = "unknown_as_none")]
    pub consume_type: Option<ConsumeType>,
    pub group_name: SmolStr,
    #[serde(deserialize_with = "unknown_as_none")]
    pub message_model: Option<MessageModel>,
    #[serde(deserialize_with = "subscriptions")]
    pub subscription_data_set: Vec<SubscriptionData>,
    pub unit_mode: bool,
}

fn groups<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    Limit::ConnectionGroups.read_list(CONNECTION_GROUPS_MAX, list)
}

fn subscriptions<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<SubscriptionData>, D::Error> {
    Limit::GroupSubscriptions.read_list(GROUP_SUBSCRIPTIONS_MAX, list)
}

fn queues<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<MessageQueue>, D::Error> {
    Limit::LockQueues.read_list(LOCK_QUEUES_MAX, list)
}

/// A heartbeat is not refused for an enum name that only its client knows.
fn unknown_as_none<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    // The reader has passed the name by the time it fails. Broken syntax fails again right after.
    Ok(T::deserialize(deserializer).ok())
}

// C++ clients send these three enums as ordinals, so the order of their variants is fixed.

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ConsumeType {
    /// A pull or lite-pull consumer.
    ConsumeActively,
    /// A push consumer.
    ConsumePassively,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum MessageModel {
    Broadcasting,
    Clustering,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ConsumeFromWhere {
    ConsumeFromLastOffset,
    ConsumeFromLastOffsetAndFromMinWhenBootFirst,
    ConsumeFromMinOffset,
    ConsumeFromMaxOffset,
    ConsumeFromFirstOffset,
    ConsumeFromTimestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SubscriptionData {
    pub class_filter_mode: bool,
    /// The client's hashes of the tags. Those of Go and C++ are wrong: filter by `sub_string`.
    pub code_set: Vec<i64>,
    /// [`Self::TAG`] or [`Self::SQL92`]; empty means the former.
    pub expression_type: SmolStr,
    pub sub_string: SmolStr,
    pub sub_version: i64,
    pub tags_set: Vec<SmolStr>,
    pub topic: SmolStr,
}

impl SubscriptionData {
    pub const TAG: &str = "TAG";
    pub const SQL92: &str = "SQL92";

    pub fn filters_by_tag(&self) -> bool {
        self.expression_type.is_empty() || self.expression_type == Self::TAG
    }
}

impl Default for SubscriptionData {
    fn default() -> Self {
        Self {
            class_filter_mode: false,
            code_set: Vec::new(),
            expression_type: SmolStr::new_static(Self::TAG),
            sub_string: SmolStr::default(),
            sub_version: 0,
            tags_set: Vec::new(),
            topic: SmolStr::default(),
        }
    }
}

/// Queues that an ordered consumer wants to lock or unlock.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueLocks {
    pub client_id: SmolStr,
    pub consumer_group: SmolStr,
    #[serde(deserialize_with = "queues")]
    pub mq_set: Vec<MessageQueue>,
}
