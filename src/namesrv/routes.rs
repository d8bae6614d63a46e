//! Which brokers are alive and which topics they have. No I/O, and no clock of its own.
//!
//! - An address is in `brokers` exactly when the group that it names lists it under its id.
//! - A group exists while it has an address, and its topics go with it.
//! - Only a master's registration changes topics. It adds and updates, and never removes, so its
//!   cost follows its own size and not the table's.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use corestage_shards::runtime;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use smol_str::SmolStr;
use tracing::{info, warn};

use crate::model::{DataVersion, MASTER_ID, Perm, TopicConfig};
use crate::net::ConnectionId;
use crate::protocol::body::{
    BrokerData, ClusterInfo, QueueData, RegisterBrokerBody, TopicList, TopicRouteData,
};
use crate::{steps, thread};

/// A route request looks at every group, so this also bounds its cost.
const BROKERS_MAX: usize = 4096;
/// A topic counts once for each group that has it. That many take about 400 MiB.
const TOPICS_MAX: usize = 5_000_000;
/// For names and addresses. The longest real ones, 5.x's retry topics, have under 400 bytes.
const NAME_BYTES_MAX: usize = 1024;
/// How long a name that two stores want stays with the first while that is away.
const CLAIM_TIME: Duration = Duration::from_secs(600);
const FILTER_SERVERS_MAX: usize = 64;

#[derive(Default)]
pub struct RouteTable {
    /// By broker name.
    groups: BTreeMap<SmolStr, Group>,
    /// By address.
    brokers: HashMap<SmolStr, Broker>,
    /// By broker name, for those that a second store has wanted.
    claims: HashMap<SmolStr, Claim>,
}

#[derive(Clone)]
struct Owner {
    store: u64,
    address: SmolStr,
}

/// The master that had a name when another master last asked for it.
struct Claim {
    owner: Owner,
    seen: Instant,
}

/// A master and its slaves.
#[derive(Default)]
struct Group {
    members: BrokerData,
    last_master: Option<Owner>,
    topics: IndexMap<SmolStr, Queues, RandomState>,
}

#[derive(Clone, Copy)]
struct Queues {
    perm: Perm,
    read: u32,
    write: u32,
    sys_flag: i32,
}

struct Broker {
    name: SmolStr,
    id: i64,
    store: Option<u64>,
    ha_address: SmolStr,
    filter_servers: Vec<String>,
    data_version: DataVersion,
    connection: ConnectionId,
    heard: Instant,
}

pub struct Registration {
    pub cluster: SmolStr,
    pub name: SmolStr,
    pub id: i64,
    pub address: SmolStr,
    pub ha_address: SmolStr,
    /// Only Corestage's brokers name theirs. All replicas of a store have one id.
    pub store: Option<u64>,
    pub zone: Option<SmolStr>,
    pub body: RegisterBrokerBody,
}

/// What is left of a registration that was accepted.
#[derive(Default)]
pub struct Accepted {
    /// For a slave: where its master, if there is one, listens for clients and for slaves.
    pub master: Option<[SmolStr; 2]>,
    /// To be [put](RouteTable::put_topic) before the next registration is made.
    pub topics: BTreeMap<SmolStr, TopicConfig>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegisterError {
    #[error("this name server already has {BROKERS_MAX} brokers")]
    Brokers,
    #[error(
        "this name server has no room for more than {TOPICS_MAX} topics, counted once for each broker"
    )]
    Topics,
    #[error("the registration lists more than {FILTER_SERVERS_MAX} filter servers")]
    FilterServers,
    #[error("the registration has a name or an address of more than {NAME_BYTES_MAX} bytes")]
    NameLength,
    #[error(
        "the brokerName {0} belongs to the master at {1}, which has another store; give each broker group a brokerName of its own"
    )]
    NameTaken(SmolStr, SmolStr),
}

impl RouteTable {
    /// A registration that is refused changes nothing.
    pub fn register(
        &mut self,
        registration: Registration,
        connection: ConnectionId,
        now: Instant,
    ) -> Result<Accepted, RegisterError> {
        self.check_bounds(&registration)?;
        self.check_store(&registration, now)?;
        let (name, id, address) = (registration.name, registration.id, registration.address);
        if (self.brokers.get(&address)).is_some_and(|known| known.name != name) {
            self.remove_where(
                |known, _| known == address,
                "it registered under another name",
            );
        }
        let topics = registration.body.topics;
        let broker = Broker {
            name: name.clone(),
            id,
            store: registration.store,
            ha_address: registration.ha_address,
            filter_servers: registration.body.filter_server_list,
            data_version: topics.data_version,
            connection,
            heard: now,
        };
        let before = self.brokers.insert(address.clone(), broker);
        let group = self.groups.entry(name.clone()).or_default();
        group.members.broker_name.clone_from(&name);
        group.members.cluster = registration.cluster;
        if id == MASTER_ID {
            let address = address.clone();
            group.last_master = registration.store.map(|store| Owner { store, address });
        }
        // Clients use the master, so a slave in another zone must not move the group there.
        if id == MASTER_ID || group.members.master().is_none() {
            group.members.zone_name = registration.zone;
        }

        let is_new = before.as_ref().is_none_or(|before| before.id != id);
        if is_new {
            info!(%name, id, %address, cluster = %group.members.cluster, "a broker has registered");
            let addresses = &mut group.members.broker_addrs;
            addresses.retain(|_, known| *known != address);
            if let Some(displaced) = addresses.insert(id, address) {
                warn!(
                    %name,
                    id,
                    %displaced,
                    "it takes the place of another with its name and id"
                );
                self.brokers.remove(&displaced);
            }
        }
        let mut accepted = Accepted::default();
        // An unchanged version must not undo a wiped permission or a deleted topic.
        let has_news = is_new || before.is_some_and(|it| it.data_version != topics.data_version);
        if id != MASTER_ID {
            let both = |it: &SmolStr| [it.clone(), self.brokers[it].ha_address.clone()];
            accepted.master = group.members.master().map(both);
        }
        match id == MASTER_ID && has_news {
            true => accepted.topics = topics.topic_config_table,
            false => discard_if_large(topics.topic_config_table.len(), topics),
        }
        Ok(accepted)
    }

    /// It does nothing once the broker has left.
    pub fn put_topic(&mut self, broker: &str, name: SmolStr, topic: &TopicConfig) {
        let queues = Queues {
            perm: topic.perm,
            read: topic.read_queue_nums,
            write: topic.write_queue_nums,
            sys_flag: topic.topic_sys_flag,
        };
        if let Some(group) = self.groups.get_mut(broker) {
            group.topics.insert(name, queues);
        }
    }

    pub fn broker_count(&self) -> usize {
        self.brokers.len()
    }

    /// Clients would send to two stores in turn, and read from either with the other's offsets.
    fn check_store(&mut self, new: &Registration, now: Instant) -> Result<(), RegisterError> {
        let Some(store) = new.store else {
            return Ok(());
        };
        self.claims.retain(|_, it| now - it.seen < CLAIM_TIME);
        let group = self.groups.get(&new.name);
        let has_master = group.is_some_and(|it| it.members.master().is_some());
        // While its master is away, as in an election, a store keeps the name through its other replicas.
        let present = group.and_then(|group| {
            let mut stores = group
                .members
                .broker_addrs
                .values()
                .map(|it| self.brokers[it].store);
            group
                .last_master
                .as_ref()
                .filter(|owner| stores.any(|it| it == Some(owner.store)))
        });
        let claimed = self
            .claims
            .get(&new.name)
            .map(|it| &it.owner)
            .filter(|_| !has_master);
        let owner = present
            .or(claimed)
            .filter(|it| it.store != store && it.address != new.address);
        let Some(owner) = owner.cloned() else {
            return Ok(());
        };
        let refusal = RegisterError::NameTaken(new.name.clone(), owner.address.clone());
        let has_room = self.claims.len() < BROKERS_MAX;
        if has_master && new.id == MASTER_ID && has_room {
            self.claims
                .insert(new.name.clone(), Claim { owner, seen: now });
        }
        Err(refusal)
    }

    fn check_bounds(&self, new: &Registration) -> Result<(), RegisterError> {
        let (topics, servers) = (
            &new.body.topics.topic_config_table,
            &new.body.filter_server_list,
        );
        let names = [&new.cluster, &new.name, &new.address, &new.ha_address];
        let names = names.into_iter().chain(&new.zone).chain(topics.keys());
        let mut lengths = names
            .map(SmolStr::len)
            .chain(servers.iter().map(String::len));
        if lengths.any(|bytes| bytes > NAME_BYTES_MAX) {
            return Err(RegisterError::NameLength);
        }
        if servers.len() > FILTER_SERVERS_MAX {
            return Err(RegisterError::FilterServers);
        }
        if self.brokers.len() >= BROKERS_MAX && !self.brokers.contains_key(&new.address) {
            return Err(RegisterError::Brokers);
        }
        let held: usize = self.groups.values().map(|group| group.topics.len()).sum();
        let (room, group) = (TOPICS_MAX - held, self.groups.get(&new.name));
        let is_new = |topic: &&SmolStr| group.is_none_or(|it| !it.topics.contains_key(*topic));
        let is_master = new.id == MASTER_ID;
        if is_master && topics.len() > room && topics.keys().filter(is_new).count() > room {
            return Err(RegisterError::Topics);
        }
        Ok(())
    }

    /// The version on record for a broker. If it is `claimed`, that counts as a sign of life.
    pub fn check_version(
        &mut self,
        address: &str,
        claimed: DataVersion,
        now: Instant,
    ) -> Option<DataVersion> {
        let broker = self.brokers.get_mut(address)?;
        if broker.data_version == claimed {
            broker.heard = now;
        }
        Some(broker.data_version)
    }

    /// Goes by the address, so that a broker that has been replaced cannot remove its successor.
    pub fn unregister(&mut self, name: &str, address: &str) {
        let is_it = |known: &str, broker: &Broker| known == address && broker.name == name;
        self.remove_where(is_it, "it unregistered");
    }

    pub fn connection_closed(&mut self, connection: ConnectionId) {
        self.remove_where(|_, it| it.connection == connection, "its connection closed");
    }

    /// Removes the brokers that have been silent for over `silence`, and names their connections.
    pub fn expire(&mut self, now: Instant, silence: Duration) -> Vec<ConnectionId> {
        self.remove_where(|_, it| now - it.heard > silence, "it fell silent")
    }

    /// Removes the brokers that `is_gone` picks, given their addresses, and names their connections.
    fn remove_where(
        &mut self,
        is_gone: impl Fn(&str, &Broker) -> bool,
        reason: &str,
    ) -> Vec<ConnectionId> {
        let mut connections = Vec::new();
        for (address, broker) in self.brokers.extract_if(|address, it| is_gone(address, it)) {
            let Broker { name, id, .. } = broker;
            info!(%name, id, %address, "a broker has left: {reason}");
            let group = self.groups.get_mut(&name);
            let members = &mut group.expect("every broker is in its group").members;
            members.broker_addrs.remove(&id);
            if members.broker_addrs.is_empty()
                && let Some(group) = self.groups.remove(&name)
            {
                discard_if_large(group.topics.len(), group);
            }
            connections.push(broker.connection);
        }
        connections
    }

    /// Deletes a topic from one cluster, or from all.
    pub fn delete_topic(&mut self, topic: &str, cluster: Option<&str>) {
        for group in self.groups.values_mut() {
            if cluster.is_none_or(|cluster| group.members.cluster == cluster) {
                group.topics.swap_remove(topic);
            }
        }
    }

    /// Changes the permission of every topic of a broker, and tells how many there are.
    pub fn change_perms(&mut self, name: &str, change: impl Fn(Perm) -> Perm) -> usize {
        let Some(group) = self.groups.get_mut(name) else {
            return 0;
        };
        group
            .topics
            .values_mut()
            .for_each(|queues| queues.perm = change(queues.perm));
        group.topics.len()
    }

    pub fn route(&self, topic: &str) -> Option<TopicRouteData> {
        let mut route = TopicRouteData::default();
        for Group {
            members, topics, ..
        } in self.groups.values()
        {
            let Some(queues) = topics.get(topic) else {
                continue;
            };
            route.broker_datas.push(members.clone());
            route.queue_datas.push(QueueData {
                broker_name: members.broker_name.clone(),
                perm: queues.perm,
                read_queue_nums: queues.read,
                topic_sys_flag: queues.sys_flag,
                write_queue_nums: queues.write,
            });
            for address in members.broker_addrs.values() {
                let servers = &self.brokers[address].filter_servers;
                if !servers.is_empty() {
                    route
                        .filter_server_table
                        .insert(address.clone(), servers.clone());
                }
            }
        }
        (!route.queue_datas.is_empty()).then_some(route)
    }

    pub fn cluster_info(&self) -> ClusterInfo {
        let mut info = ClusterInfo::default();
        for (name, Group { members, .. }) in &self.groups {
            info.broker_addr_table.insert(name.clone(), members.clone());
            info.cluster_addr_table
                .entry(members.cluster.clone())
                .or_default()
                .insert(name.clone());
        }
        info
    }

    /// The topics of one cluster, or of all, whose `topicSysFlag` is `wanted`. They are read in steps.
    pub async fn topics(
        table: &RefCell<Self>,
        cluster: Option<&str>,
        wanted: impl Fn(i32) -> bool,
    ) -> BTreeSet<SmolStr> {
        let sizes = Vec::from_iter(table.borrow().groups.iter().filter_map(|(name, group)| {
            let is_near = cluster.is_none_or(|it| group.members.cluster == it);
            is_near.then(|| (name.clone(), group.topics.len()))
        }));
        let mut found = BTreeSet::new();
        for (broker, size) in sizes {
            let topic_at = |place| {
                let table = table.borrow();
                let (name, queues) = table.groups.get(&broker)?.topics.get_index(place)?;
                wanted(queues.sys_flag).then(|| name.clone())
            };
            steps::each(steps::places(size), |place| found.extend(topic_at(place))).await;
            runtime::yield_if_needed().await;
        }
        found
    }

    /// The topics that are named after clusters and brokers, and a broker to ask for the others.
    pub fn system_topics(&self) -> TopicList {
        let members = || self.groups.values().map(|group| &group.members);
        TopicList {
            broker_addr: members()
                .find_map(|group| group.broker_addrs.values().next())
                .cloned(),
            topic_list: distinct(members().flat_map(|group| [&group.cluster, &group.broker_name])),
        }
    }
}

fn discard_if_large(topics: usize, table: impl Send + 'static) {
    if topics > steps::ITEMS_AT_ONCE {
        thread::discard(table);
    }
}

fn distinct<'a>(names: impl Iterator<Item = &'a SmolStr>) -> Vec<SmolStr> {
    BTreeSet::from_iter(names).into_iter().cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SILENCE: Duration = Duration::from_secs(120);

    fn register(table: &mut RouteTable, broker: (&str, i64, &str), connection: u64, now: Instant) {
        let mut body = RegisterBrokerBody::default();
        body.topics.topic_config_table = [("T".into(), TopicConfig::new("T", 1))].into();
        let registration = Registration {
            cluster: "C".into(),
            name: broker.0.into(),
            id: broker.1,
            address: broker.2.into(),
            ha_address: "".into(),
            store: None,
            zone: None,
            body,
        };
        let registered = table.register(registration, ConnectionId(connection), now);
        for (name, topic) in registered.unwrap().topics {
            table.put_topic(broker.0, name, &topic);
        }
    }

    #[test]
    fn only_a_query_with_the_current_version_is_a_sign_of_life() {
        let (mut table, start) = (RouteTable::default(), Instant::now());
        register(&mut table, ("a", 0, "a:1"), 1, start);
        register(&mut table, ("b", 0, "b:1"), 2, start);
        table.check_version("a:1", DataVersion::default(), start + SILENCE);
        table.check_version("b:1", DataVersion::default().next(1), start + SILENCE);
        assert_eq!(table.expire(start + SILENCE, SILENCE), []);
        assert_eq!(
            table.expire(start + SILENCE * 2, SILENCE),
            [ConnectionId(2)]
        );
        assert_eq!(table.route("T").unwrap().broker_datas.len(), 1);
    }

    #[test]
    fn two_stores_do_not_take_turns_under_one_name() {
        let (mut table, start) = (RouteTable::default(), Instant::now());
        let is_accepted = |table: &mut RouteTable, address: &str, store, later: Duration| {
            let registration = Registration {
                cluster: "C".into(),
                name: "a".into(),
                id: i64::from(address.ends_with("follower:1")),
                address: address.into(),
                ha_address: "".into(),
                store: Some(store),
                zone: None,
                body: RegisterBrokerBody::default(),
            };
            table
                .register(registration, ConnectionId(store), start + later)
                .is_ok()
        };
        assert!(is_accepted(&mut table, "old:1", 3, Duration::ZERO));
        table.unregister("a", "old:1");
        assert!(is_accepted(&mut table, "first:1", 1, Duration::ZERO));
        assert!(is_accepted(&mut table, "follower:1", 1, Duration::ZERO));
        assert!(!is_accepted(
            &mut table,
            "second-follower:1",
            2,
            Duration::ZERO
        ));
        table.unregister("a", "first:1");
        assert!(!is_accepted(&mut table, "second:1", 2, Duration::ZERO));
        table.unregister("a", "follower:1");
        assert!(is_accepted(&mut table, "replica:1", 1, Duration::ZERO));
        assert!(!is_accepted(&mut table, "second:1", 2, SILENCE));
        table.unregister("a", "replica:1");
        assert!(!is_accepted(&mut table, "second:1", 2, CLAIM_TIME));
        assert!(is_accepted(&mut table, "first:1", 1, CLAIM_TIME));
        table.unregister("a", "first:1");
        assert!(is_accepted(&mut table, "second:1", 2, SILENCE + CLAIM_TIME));
        assert!(is_accepted(&mut table, "second:1", 4, SILENCE + CLAIM_TIME));
    }

    #[test]
    fn a_broker_that_reconnected_outlives_its_old_connection() {
        let (mut table, now) = (RouteTable::default(), Instant::now());
        register(&mut table, ("a", 0, "a:1"), 1, now);
        register(&mut table, ("a", 0, "a:1"), 2, now);
        table.connection_closed(ConnectionId(1));
        assert!(table.route("T").is_some());
    }

    #[test]
    fn brokers_and_groups_agree_after_any_history() {
        let (mut table, now) = (RouteTable::default(), Instant::now());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let (name, address) = (["a", "b"][random.usize(..2)], random.u8(..5).to_string());
            let (id, connection) = (random.i64(0..3), random.u64(..4));
            match random.u8(..5) {
                0 => table.unregister(name, &address),
                1 => table.connection_closed(ConnectionId(connection)),
                _ => register(&mut table, (name, id, &address), connection, now),
            }
            let brokers = table.brokers.iter();
            let by_address = BTreeSet::from_iter(brokers.map(|(at, it)| (&it.name, &it.id, at)));
            let mut by_group = BTreeSet::new();
            for (name, Group { members, .. }) in &table.groups {
                assert!(!members.broker_addrs.is_empty());
                by_group.extend(members.broker_addrs.iter().map(|(id, at)| (name, id, at)));
            }
            assert_eq!(by_address, by_group);
        }
    }
}
