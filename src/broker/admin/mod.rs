//! What operators and their tools ask. The reports have RocketMQ's shapes, as the model's values do.

mod accounts;
mod assignment;
mod groups;
mod members;
mod offsets;
mod progress;
mod queues;
mod relay;
mod reset;
mod settings;
mod status;
pub mod survey;
mod topics;
mod traffic;

use std::cell::Cell;

use corestage_shards::signal::Semaphore;
use corestage_shards::{Group, Topic};

pub(super) use self::accounts::watch_acl_files;
pub use self::reset::Reset;
use super::Broker;
use crate::clients::Subscription;
use crate::metadata::TopicView;
use crate::model::{DataVersion, Error, Result};
use crate::registration::RouteFinder;

/// Questions that one core has open with clients. Each can hold a frame in memory.
const RELAYS_MAX: usize = 16;

/// What a core keeps between admin requests.
pub struct State {
    relays: Semaphore,
    routes: RouteFinder,
    /// These three are used on the control core alone.
    acl: accounts::Published,
    config_turn: Semaphore,
    config_version: Cell<Option<DataVersion>>,
}

impl Default for State {
    fn default() -> Self {
        Self {
            relays: Semaphore::new(RELAYS_MAX),
            routes: RouteFinder::default(),
            acl: accounts::Published::default(),
            config_turn: Semaphore::new(1),
            config_version: Cell::default(),
        }
    }
}

fn known_topic(broker: &Broker, topic: &Topic) -> Result<TopicView> {
    let name = topic.as_str();
    broker
        .metadata
        .topic(name)
        .ok_or_else(|| Error::no_topic(name))
}

fn subscription_of(broker: &Broker, group: &Group, topic: &Topic) -> Option<Subscription> {
    let table = broker.clients.subscriptions(group.as_str())?;
    table.by_topic.get(topic).cloned()
}

impl Broker {
    /// Whether the group is online and subscribes to other topics only.
    pub fn has_left(&self, group: &Group, topic: &Topic) -> bool {
        let online = self.clients.subscriptions(group.as_str());
        online.is_some_and(|it| !it.by_topic.is_empty() && !it.by_topic.contains_key(topic))
    }
}
