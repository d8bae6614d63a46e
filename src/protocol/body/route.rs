//! What a name server tells clients about topics and brokers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::Perm;

/// The broker id of a master.
pub const MASTER_ID: i64 = 0;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TopicRouteData {
    pub broker_datas: Vec<BrokerData>,
    pub filter_server_table: BTreeMap<SmolStr, Vec<String>>,
    /// `broker:queues;broker:queues`
    pub order_topic_conf: Option<String>,
    pub queue_datas: Vec<QueueData>,
}

/// A master and its slaves.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BrokerData {
    /// From broker id to `host:port`.
    pub broker_addrs: BTreeMap<i64, SmolStr>,
    pub broker_name: SmolStr,
    pub cluster: SmolStr,
}

impl BrokerData {
    pub fn master(&self) -> Option<&SmolStr> {
        self.broker_addrs.get(&MASTER_ID)
    }
}

/// One topic's queues on one broker.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueData {
    pub broker_name: SmolStr,
    pub perm: Perm,
    pub read_queue_nums: u32,
    pub topic_sys_flag: i32,
    pub write_queue_nums: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterInfo {
    /// By broker name.
    pub broker_addr_table: BTreeMap<SmolStr, BrokerData>,
    /// From cluster name to broker names.
    pub cluster_addr_table: BTreeMap<SmolStr, BTreeSet<SmolStr>>,
}
