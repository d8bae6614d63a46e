//! What a name server tells clients about topics and brokers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::model::{MASTER_ID, Perm};

/// The field in which a broker's registration, or a client's request for a route, names its zone.
pub const ZONE_NAME_FIELD: &str = "__ZONE_NAME";
/// In a registration. Apache's name server ignores it.
pub const STORE_ID_FIELD: &str = "corestageStoreId";
/// True if the client wants only the brokers of its zone.
pub const ZONE_MODE_FIELD: &str = "__ZONE_MODE";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TopicRouteData {
    pub broker_datas: Vec<BrokerData>,
    pub filter_server_table: BTreeMap<SmolStr, Vec<String>>,
    /// `broker:queues;broker:queues`
    pub order_topic_conf: Option<String>,
    pub queue_datas: Vec<QueueData>,
}

/// A broker registers its gRPC port as a filter server with this before it. Apache's name servers pass those on too,
/// and no client uses one unless it has a class filter.
pub const GRPC_PORT_PREFIX: &str = "grpc:";

impl TopicRouteData {
    pub fn grpc_port(&self, broker_address: &str) -> Option<u16> {
        let mut entries = self.filter_server_table.get(broker_address)?.iter();
        entries.find_map(|it| it.strip_prefix(GRPC_PORT_PREFIX)?.parse().ok())
    }

    /// Drops the brokers of other zones, and of none. One without a master stays, so that what is
    /// left on its slaves is read even if its own zone is down.
    pub fn keep_zone(&mut self, zone: &str) {
        let zone = zone.to_lowercase();
        let is_kept = |broker: &BrokerData| {
            let is_near = |own: &SmolStr| own.to_lowercase() == zone;
            broker.master().is_none() || broker.zone_name.as_ref().is_some_and(is_near)
        };
        let mut dropped = BTreeSet::new();
        for broker in self.broker_datas.extract_if(.., |it| !is_kept(it)) {
            for address in broker.broker_addrs.values() {
                self.filter_server_table.remove(address);
            }
            dropped.insert(broker.broker_name);
        }
        self.queue_datas
            .retain(|queues| !dropped.contains(&queues.broker_name));
    }
}

/// A master and its slaves.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BrokerData {
    /// From broker id to `host:port`.
    pub broker_addrs: BTreeMap<i64, SmolStr>,
    pub broker_name: SmolStr,
    pub cluster: SmolStr,
    pub zone_name: Option<SmolStr>,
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
