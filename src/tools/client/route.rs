//! Where a topic's queues are.

use std::fmt;

use corestage_shards::QueueId;
use smol_str::SmolStr;

use super::{Error, Result};
use crate::model::Perm;
use crate::protocol::body::{BrokerData, QueueData, TopicRouteData};

/// The most queues that a route may claim, on all brokers together.
const QUEUES_MAX: u64 = 1 << 20;

/// A master and its slaves.
#[derive(Clone, Debug)]
pub struct Broker(pub BrokerData);

impl Broker {
    pub fn name(&self) -> &SmolStr {
        &self.0.broker_name
    }

    pub fn master(&self) -> Result<&SmolStr> {
        self.0.master().ok_or_else(|| self.no_master())
    }

    /// The master, or else a slave.
    pub fn reader(&self) -> Result<&SmolStr> {
        let any = || self.0.broker_addrs.values().next();
        self.0.master().or_else(any).ok_or_else(|| self.no_master())
    }

    fn no_master(&self) -> Error {
        Error::NoMaster(self.name().clone())
    }
}

/// One queue of a topic, and the address at which to use it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queue {
    pub broker: SmolStr,
    pub id: QueueId,
    pub address: SmolStr,
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} queue {}", self.broker, self.id)
    }
}

/// Sorted by broker name, as Java's producer has it, so that a key picks the same queue in both.
#[derive(Clone, Debug)]
pub struct Route(Vec<(Broker, QueueData)>);

impl Route {
    pub(super) fn new(mut data: TopicRouteData) -> Result<Self, String> {
        let count = |it: &QueueData| u64::from(it.read_queue_nums.max(it.write_queue_nums));
        let queues: u64 = data.queue_datas.iter().map(count).sum();
        if queues > QUEUES_MAX {
            return Err(format!(
                "the route has {queues} queues; the limit is {QUEUES_MAX}"
            ));
        }
        data.queue_datas
            .sort_by(|a, b| a.broker_name.cmp(&b.broker_name));
        let with_broker = |queues: QueueData| {
            let mut brokers = data.broker_datas.iter();
            let broker = brokers.find(|broker| broker.broker_name == queues.broker_name)?;
            Some((Broker(broker.clone()), queues))
        };
        let parts = data.queue_datas.into_iter().filter_map(with_broker);
        Ok(Self(parts.collect()))
    }

    pub fn brokers(&self) -> Vec<Broker> {
        self.0.iter().map(|(broker, _)| broker.clone()).collect()
    }

    pub fn on(&self, broker: &str) -> Option<&QueueData> {
        let mut parts = self.0.iter().map(|(_, queues)| queues);
        parts.find(|queues| queues.broker_name == broker)
    }

    /// At most `count_max` of each broker's.
    pub(super) fn writable(&self, count_max: u32) -> Vec<Queue> {
        self.queues(Perm::WRITE, Broker::master, |it| {
            it.write_queue_nums.min(count_max)
        })
    }

    pub fn readable(&self) -> Vec<Queue> {
        self.queues(Perm::READ, Broker::reader, |it| it.read_queue_nums)
    }

    fn queues(
        &self,
        perm: Perm,
        address: fn(&Broker) -> Result<&SmolStr>,
        count: impl Fn(&QueueData) -> u32,
    ) -> Vec<Queue> {
        let mut queues = Vec::new();
        for (broker, data) in self.0.iter().filter(|(_, data)| data.perm.contains(perm)) {
            let Ok(address) = address(broker) else {
                continue;
            };
            queues.extend((0..count(data)).map(|id| Queue {
                broker: broker.name().clone(),
                id: QueueId(id),
                address: address.clone(),
            }));
        }
        queues
    }
}
