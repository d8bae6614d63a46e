//! Joins the tables of [`members`](super::members) to the connections and the cores.
//!
//! - A connection's heartbeats, unregistrations and close reach the tables in the order they
//!   happened: each is handed to control before its handler first waits.
//! - A heartbeat is answered, and its group told, only once every core has the subscriptions and the
//!   name servers have the retry topic. The rebalance that follows then finds both.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::{ClientId, Group};

use super::calls::may_create_group;
use super::members::{Client, Effect, Member, Publication};
use super::{Catalog, Change, Control, ControlError, ask, call};
use crate::broker::{Core, Peer};
use crate::config::BrokerConfig;
use crate::protocol::body::{ConsumerData, HeartbeatData, SubscriptionGroupConfig, TopicConfig};
use crate::protocol::names::{self, NameError};
use crate::protocol::{Request, RequestCode};

const EXPIRY_SCAN_MIN: Duration = Duration::from_millis(10);
const EXPIRY_SCAN_MAX: Duration = Duration::from_secs(10);
/// The `topicSysFlag` of the retry topic of a group in unit mode.
const UNIT_SUBSCRIBED: i32 = 2;

/// Enters an open connection of this core into its groups. One that is refused does not keep it
/// from the others.
pub async fn heartbeat(
    core: &Core,
    peer: Peer,
    client: Client,
    data: HeartbeatData,
) -> Result<(), ControlError> {
    core.view.heartbeating.borrow_mut().insert(peer);
    call(core, move |control| async move {
        control.heartbeat(peer, client, data).await
    })
    .await
}

/// Call this on its own core for every connection that closes.
pub fn connection_closed(core: &Core, peer: Peer) {
    if core.view.heartbeating.borrow_mut().remove(&peer) {
        drop(ask(core, move |control| {
            control.producers.borrow_mut().close(peer);
            // A member that the broker itself cuts off still wants what is held for it.
            if !control.core.is_stopping() {
                control.consumers.borrow_mut().close(peer);
                control.announce();
            }
        }));
    }
}

/// One of the group's producers, each in turn.
pub async fn pick_producer(core: &Core, group: &Group) -> Option<Peer> {
    let group = group.clone();
    ask(core, move |it| it.producers.borrow_mut().pick(&group)).await
}

/// All of the group's producers, in a random order.
pub async fn producers_of(core: &Core, group: &Group) -> Vec<Peer> {
    let group = group.clone();
    let mut peers: Vec<_> = ask(core, move |it| {
        let producers = it.producers.borrow();
        producers.members(group.as_str()).map(|it| it.0).collect()
    })
    .await;
    fastrand::shuffle(&mut peers);
    peers
}

pub async fn find_producer(core: &Core, client: &ClientId) -> Option<Peer> {
    let client = client.clone();
    ask(core, move |it| it.producers.borrow().find(&client)).await
}

impl Control {
    pub fn unregister(&self, peer: Peer, producer: Option<Group>, consumer: Option<Group>) {
        if let Some(group) = producer {
            self.producers.borrow_mut().leave(peer, &group);
        }
        if let Some(group) = consumer {
            self.consumers.borrow_mut().leave(peer, &group);
            self.announce();
        }
    }

    async fn heartbeat(
        &self,
        peer: Peer,
        client: Client,
        data: HeartbeatData,
    ) -> Result<(), ControlError> {
        let member = Member {
            client: Arc::new(client),
            last_heartbeat: Instant::now(),
        };
        let mut result = Ok(());
        for producer in data.producer_data_set {
            result = result.and(self.enter_producer(peer, &member, &producer.group_name));
        }
        let mut groups = Vec::new();
        for consumer in &data.consumer_data_set {
            let entered = self.enter_consumer(peer, &member, consumer);
            if entered.is_ok() {
                groups.push((Group::new(&consumer.group_name), consumer.unit_mode));
            }
            result = result.and(entered);
        }
        if !groups.is_empty() {
            let rebalancing = self.publish();
            result = result.and(self.provide_for(groups).await);
            // Also when nothing changed: another member's heartbeat may still be on its way there.
            self.on_every_core(|_| ()).await;
            self.notify(rebalancing);
        }
        result.inspect_err(|error| {
            let Client { id, address, .. } = &*member.client;
            let id = id.as_str();
            tracing::warn!("part of a heartbeat of {id:?} at {address} is refused: {error}");
        })
    }

    fn enter_producer(&self, peer: Peer, member: &Member, group: &str) -> Result<(), ControlError> {
        // The name is only ever compared, and not every client checks its characters.
        if let Err(error @ NameError::TooLong { .. }) = names::check_group(group) {
            return Err(error.into());
        }
        let mut producers = self.producers.borrow_mut();
        Ok(producers.heartbeat(peer, member.clone(), Group::new(group))?)
    }

    fn enter_consumer(
        &self,
        peer: Peer,
        member: &Member,
        data: &ConsumerData,
    ) -> Result<(), ControlError> {
        if self.catalog().group(&data.group_name).is_none() {
            names::check_group(&data.group_name)?;
        }
        let mut consumers = self.consumers.borrow_mut();
        Ok(consumers.heartbeat(peer, member.clone(), data)?)
    }

    /// Makes the config and the retry topic of each group that lacks them.
    async fn provide_for(&self, groups: Vec<(Group, bool)>) -> Result<(), ControlError> {
        let config = self.core.config();
        let plan = move |catalog: &Catalog| {
            let lacking = |(group, unit_mode): &_| lacking(&config, catalog, group, *unit_mode);
            groups.iter().flat_map(lacking).collect::<Vec<_>>()
        };
        if self.core.replication.may_change_catalog() && !plan(&self.catalog()).is_empty() {
            self.change(plan).await?;
            self.registration.settled().await;
        }
        Ok(())
    }

    pub(super) async fn expire_members(self: Rc<Self>) {
        let patience = || self.core.config().channel_expired_timeout;
        let scan = || (patience() / 4).clamp(EXPIRY_SCAN_MIN, EXPIRY_SCAN_MAX);
        while self.rest(scan()).await {
            let now = Instant::now();
            self.producers.borrow_mut().expire(now, patience());
            let expired = self.consumers.borrow_mut().expire(now, patience());
            for (group, member) in expired {
                let Client { id, address, .. } = &*member.client;
                tracing::warn!(
                    "{:?} at {address} leaves the group {group}: no heartbeat for {:?}",
                    id.as_str(),
                    patience()
                );
            }
            self.announce();
        }
    }

    pub(super) fn announce(&self) {
        self.notify(self.publish());
    }

    /// Carries out the consumers' effects, except that it gives back the groups to notify.
    fn publish(&self) -> Vec<Group> {
        let effects = self.consumers.borrow_mut().take_effects();
        let mut rebalancing = Vec::new();
        for effect in effects {
            match effect {
                Effect::Publish(new) => drop(self.on_every_core(|core| subscribe(core, new))),
                Effect::Rebalance(group) => rebalancing.push(group),
                Effect::Warn(mismatch) => tracing::warn!("{mismatch}"),
                Effect::WarnOfSharedId(shared) => tracing::warn!("{shared}"),
            }
        }
        rebalancing.sort_unstable();
        rebalancing.dedup();
        rebalancing
    }

    fn notify(&self, groups: Vec<Group>) {
        if !self.core.config().notify_consumer_ids_changed_enable {
            return;
        }
        for name in groups.iter().map(Group::as_str) {
            let config = self.core.view.group(name);
            if config.is_some_and(|it| !it.config.notify_consumer_ids_changed_enable) {
                continue;
            }
            let peers: Vec<_> = match self.consumers.borrow().group(name) {
                Some(group) => group.members().map(|(peer, _)| peer).collect(),
                None => continue,
            };
            let notice = Request::new(RequestCode::NOTIFY_CONSUMER_IDS_CHANGED);
            let notice = notice.field("consumerGroup", name);
            for peer in peers {
                peer.notify(&self.core, notice.clone());
            }
        }
    }
}

/// Brings one core and its shards up to date.
fn subscribe(core: &Core, new: Publication<Peer>) {
    let group = new.group.clone();
    core.view.set_subscriptions(core.mesh.core(), new);
    for shard in core.shards() {
        shard.release_offsets(&group, |topic| core.view.selections(&group, topic));
    }
}

fn lacking(config: &BrokerConfig, catalog: &Catalog, name: &Group, unit_mode: bool) -> Vec<Change> {
    let name = name.as_str();
    let mut changes = Vec::new();
    let retry_queues = match catalog.group(name) {
        Some(group) => group.retry_queue_nums,
        None if may_create_group(config, name) => {
            let group = SubscriptionGroupConfig::new(name);
            changes.push(Change::PutGroup(group.clone()));
            group.retry_queue_nums
        }
        None => return changes,
    };
    // A group whose name is too long for a retry topic can still consume.
    let topic = names::retry_topic(name);
    if catalog.topic(&topic).is_none() && names::check_topic(&topic).is_ok() {
        changes.push(Change::PutTopic(TopicConfig {
            topic_sys_flag: if unit_mode { UNIT_SUBSCRIBED } else { 0 },
            ..TopicConfig::new(topic, retry_queues.try_into().unwrap_or(0))
        }));
    }
    changes
}
