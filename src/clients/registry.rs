//! Joins the tables of [`members`](super::members) to the connections and the cores.
//!
//! A heartbeat is answered, and its group told, only once every core has the subscriptions and the
//! name servers have the retry topic. The rebalance that follows then finds both.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::{Group, Topic};

use super::expected::Expected;
use super::members::{Client, Consumers, Effect, Member, Producers, SavedDisagreements};
use super::saved_file::SavedFile;
use super::starts::Starts;
use super::{Clients, Notice, Peer, SavedFilters, notify};
use crate::config::BrokerConfig;
use crate::metadata::{Catalog, Change, MetadataError, MetadataStore, may_create_group};
use crate::model::names::{self, NameError};
use crate::model::{ConsumerData, HeartbeatData, Result, SubscriptionGroupConfig, TopicConfig};
use crate::router::Router;
use crate::tasks::TaskGroup;

const EXPIRY_SCAN_MIN: Duration = Duration::from_millis(10);
const EXPIRY_SCAN_MAX: Duration = Duration::from_secs(10);

pub struct ClientRegistry {
    pub(super) router: Rc<Router>,
    metadata: Rc<MetadataStore>,
    pub consumers: RefCell<Consumers>,
    pub producers: RefCell<Producers>,
    pub starts: RefCell<Starts>,
    pub(super) expected: RefCell<Expected>,
    pub(super) filters: SavedFile<SavedFilters>,
    /// The consumers' revision that `filters` was made from.
    pub(super) filters_revision: Cell<Option<u64>>,
    /// The subscriptions of the groups whose members select differently. After a restart one member commits before
    /// another's heartbeat has come. The offsets that were held would be let go, so these subscriptions count as
    /// online until a silent member would expire. The file exists only once a group has disagreed.
    disagreements: SavedFile<SavedDisagreements>,
    tasks: TaskGroup,
}

impl ClientRegistry {
    pub async fn start(router: &Rc<Router>, metadata: &Rc<MetadataStore>) -> Rc<Self> {
        let path = |file| router.config().metadata_dir().join(file);
        let filters =
            SavedFile::load(path("consumerFilter.json"), "heartbeats will rebuild it").await;
        let consequence = "offsets are held only for members that are back";
        let disagreements = SavedFile::load(path("consumerDisagreement.json"), consequence).await;
        let mut consumers = Consumers::default();
        consumers.expect(&disagreements.content.borrow(), Instant::now());
        let registry = router.provide(Self {
            router: router.clone(),
            metadata: metadata.clone(),
            consumers: RefCell::new(consumers),
            producers: RefCell::default(),
            starts: RefCell::default(),
            expected: RefCell::new(Expected::new(Instant::now())),
            filters,
            filters_revision: Cell::new(None),
            disagreements,
            tasks: TaskGroup::default(),
        });
        registry.announce();
        let tasks = &registry.tasks;
        tasks.spawn_background(registry.clone().expire_members());
        tasks.spawn_background(registry.clone().save_periodically());
        registry
    }

    pub async fn stop(&self) -> Result<(), MetadataError> {
        self.tasks.stop().await;
        self.save_filters().await;
        self.save_disagreements().await
    }

    /// Once it returns, no shard holds the group's offsets in `topic` for a member that is not back.
    pub async fn stop_expecting(&self, group: &Group, topic: &Topic) {
        self.consumers.borrow_mut().stop_expecting(group, topic);
        self.announce();
        self.router.ask_all(|_: &Rc<Clients>| ()).await;
    }

    async fn save_disagreements(&self) -> Result<(), MetadataError> {
        let next = |_: &_| Some(self.consumers.borrow().disagreements());
        self.disagreements.save(next).await
    }

    async fn save_periodically(self: Rc<Self>) {
        let interval = || self.router.config().flush_consumer_offset_interval;
        while self.tasks.sleep(interval()).await {
            if let Err(error) = self.save_disagreements().await {
                tracing::warn!("a restart would let go of held offsets: {error}");
            }
            self.save_filters().await;
        }
    }

    pub(super) fn close(&self, peer: Peer, was_cut_off: bool) {
        self.producers.borrow_mut().close(peer);
        if !was_cut_off {
            self.consumers.borrow_mut().close(peer);
            self.announce();
        }
    }

    pub(super) fn unregister(&self, peer: Peer, producer: Option<Group>, consumer: Option<Group>) {
        if let Some(group) = producer {
            self.producers.borrow_mut().leave(peer, &group);
        }
        if let Some(group) = consumer {
            self.consumers.borrow_mut().leave(peer, &group);
            self.announce();
        }
    }

    pub(super) async fn heartbeat(
        &self,
        peer: Peer,
        client: Client,
        data: HeartbeatData,
    ) -> Result<()> {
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
            self.router.ask_all(|_: &Rc<Clients>| ()).await;
            self.notify(rebalancing);
        }
        result.inspect_err(|error| {
            let Client { id, address, .. } = &*member.client;
            let id = id.as_str();
            tracing::warn!("part of a heartbeat of {id:?} at {address} is refused: {error}");
        })
    }

    fn enter_producer(&self, peer: Peer, member: &Member, group: &str) -> Result<()> {
        // The name is only ever compared, and not every client checks its characters.
        if let Err(error @ NameError::TooLong { .. }) = names::check_group(group) {
            return Err(error.into());
        }
        let mut producers = self.producers.borrow_mut();
        Ok(producers.heartbeat(peer, member.clone(), Group::new(group))?)
    }

    fn enter_consumer(&self, peer: Peer, member: &Member, data: &ConsumerData) -> Result<()> {
        if self.metadata.catalog().group(&data.group_name).is_none() {
            names::check_group(&data.group_name)?;
        }
        self.expected
            .borrow_mut()
            .heard(&data.group_name, &member.client.id);
        let mut consumers = self.consumers.borrow_mut();
        Ok(consumers.heartbeat(peer, member.clone(), data)?)
    }

    /// Makes the config and the retry topic of each group that lacks them.
    async fn provide_for(&self, groups: Vec<(Group, bool)>) -> Result<()> {
        let config = self.router.config();
        let plan = move |catalog: &Catalog| {
            let lacking = |(group, unit_mode): &_| lacking(&config, catalog, group, *unit_mode);
            groups.iter().flat_map(lacking).collect::<Vec<_>>()
        };
        if self.router.role.may_change_catalog() && !plan(&self.metadata.catalog()).is_empty() {
            self.metadata.change(plan).await?;
            self.metadata.registration.settled().await;
        }
        Ok(())
    }

    async fn expire_members(self: Rc<Self>) {
        let timeout = || self.router.config().channel_expired_timeout;
        let scan = || (timeout() / 4).clamp(EXPIRY_SCAN_MIN, EXPIRY_SCAN_MAX);
        while self.tasks.sleep(scan()).await {
            let now = Instant::now();
            self.producers.borrow_mut().expire(now, timeout());
            let expired = self.consumers.borrow_mut().expire(now, timeout());
            for (group, member) in expired {
                let Client { id, address, .. } = &*member.client;
                tracing::warn!(
                    "{:?} at {address} leaves the group {group}: no heartbeat for {:?}",
                    id.as_str(),
                    timeout()
                );
            }
            self.announce();
        }
    }

    fn announce(&self) {
        self.notify(self.publish());
    }

    /// Carries out the consumers' effects, except that it gives back the groups to notify.
    fn publish(&self) -> Vec<Group> {
        let effects = self.consumers.borrow_mut().take_effects();
        let mut rebalancing = Vec::new();
        for effect in effects {
            match effect {
                Effect::Publish(new) => drop(self.router.ask_all(|it: &Rc<Clients>| it.take(new))),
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
        if !self.router.config().notify_consumer_ids_changed_enable {
            return;
        }
        let (catalog, consumers) = (self.metadata.catalog(), self.consumers.borrow());
        for name in groups {
            let config = catalog.group(name.as_str());
            let group = consumers.group(name.as_str());
            let group =
                group.filter(|_| config.is_none_or(|it| it.notify_consumer_ids_changed_enable));
            for (peer, _) in group.into_iter().flat_map(|it| it.members()) {
                let notice = Notice::MembersChanged(name.clone());
                drop(notify(&self.router, peer, notice));
            }
        }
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
            topic_sys_flag: TopicConfig::sys_flag_for(&topic, unit_mode),
            ..TopicConfig::new(topic, retry_queues.try_into().unwrap_or(0))
        }));
    }
    changes
}
