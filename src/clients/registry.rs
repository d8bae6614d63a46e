//! Joins the tables of [`members`](super::members) to the connections and the cores.
//!
//! A heartbeat is answered, and its group told, only once every core has the subscriptions and the
//! name servers have the retry topic. The rebalance that follows then finds both.
//!
//! One connection can be in thousands of groups, so members come and go in steps, and one change at a time.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::signal::Semaphore;
use corestage_shards::{Group, Topic, runtime};
use foldhash::HashMap;

use super::expected::Expected;
use super::members::{
    Client, ConsumerGroup, Consumers, Effect, Member, Producers, SavedDisagreements,
};
use super::saved_file::SavedFile;
use super::starts::Starts;
use super::{Clients, Peer, SavedFilters};
use crate::config::BrokerConfig;
use crate::metadata::{
    Catalog, Change, MetadataError, MetadataStore, may_create_group, off_executor,
};
use crate::model::names::{self, NameError};
use crate::model::{ConsumerData, HeartbeatData, Result, SubscriptionGroupConfig, TopicConfig};
use crate::router::Router;
use crate::steps;
use crate::tasks::TaskGroup;

const EXPIRY_SCAN_MIN: Duration = Duration::from_millis(10);
const EXPIRY_SCAN_MAX: Duration = Duration::from_secs(10);
/// Subscriptions that weigh more are compiled off the executor.
const INLINE_SUBSCRIPTION_BYTES_MAX: usize = 64 << 10;

pub struct ClientRegistry {
    pub(super) router: Rc<Router>,
    pub(super) metadata: Rc<MetadataStore>,
    /// The right to change who is a member. It is given in the order of asking.
    turn: Semaphore,
    /// The large groups that were told of a change a moment ago, and whether each has had another since.
    pub(super) resting: RefCell<HashMap<Group, bool>>,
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
    /// The consumers' revision that `disagreements` was made from.
    disagreements_revision: Cell<Option<u64>>,
    pub(super) tasks: TaskGroup,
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
            turn: Semaphore::new(1),
            resting: RefCell::default(),
            consumers: RefCell::new(consumers),
            producers: RefCell::default(),
            starts: RefCell::default(),
            expected: RefCell::new(Expected::new(Instant::now())),
            filters,
            filters_revision: Cell::new(None),
            disagreements,
            disagreements_revision: Cell::new(None),
            tasks: TaskGroup::default(),
        });
        registry.publish();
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
        self.publish();
        self.router.ask_all(|_: &Rc<Clients>| ()).await;
    }

    /// Shows `visit` each group that stays online at least once. It must do little for each member.
    pub async fn visit_groups(&self, mut visit: impl FnMut(&Group, &ConsumerGroup)) {
        let count = self.consumers.borrow().groups().len();
        for place in steps::places(count) {
            if let Some((name, group)) = self.consumers.borrow().group_at(place) {
                visit(name, group);
            }
            runtime::yield_if_needed().await;
        }
    }

    async fn save_disagreements(&self) -> Result<(), MetadataError> {
        let revision = Some(self.consumers.borrow().revision());
        if self.disagreements_revision.get() != revision {
            let groups = self.consumers.borrow().disagreements().into_iter();
            let next = |_: &_| {
                groups
                    .map(|(name, it)| (name, it.sources.clone()))
                    .collect()
            };
            self.disagreements.save(next).await?;
            self.disagreements_revision.set(revision);
        }
        Ok(())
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

    pub(super) async fn close(self: &Rc<Self>, peer: Peer, was_cut_off: bool) {
        let _turn = self.turn.acquire().await;
        while self.producers.borrow_mut().leave_any(peer) {
            runtime::yield_if_needed().await;
        }
        while !was_cut_off && self.consumers.borrow_mut().leave_any(peer) {
            self.notify(self.publish()).await;
            runtime::yield_if_needed().await;
        }
    }

    pub(super) async fn unregister(
        self: &Rc<Self>,
        peer: Peer,
        producer: Option<Group>,
        consumer: Option<Group>,
    ) {
        let _turn = self.turn.acquire().await;
        if let Some(group) = producer {
            self.producers.borrow_mut().leave(peer, &group);
        }
        if let Some(group) = consumer {
            self.consumers.borrow_mut().leave(peer, &group);
            self.notify(self.publish()).await;
        }
    }

    pub(super) async fn heartbeat(
        self: &Rc<Self>,
        peer: Peer,
        client: Client,
        data: HeartbeatData,
    ) -> Result<()> {
        let turn = self.turn.acquire().await;
        let member = Member {
            client: Arc::new(client),
            last_heartbeat: Instant::now(),
        };
        let mut result = Ok(());
        for producer in data.producer_data_set {
            result = result.and(self.enter_producer(peer, &member, &producer.group_name));
            runtime::yield_if_needed().await;
        }
        let (mut groups, mut rebalancing) = (Vec::new(), BTreeSet::new());
        for consumer in data.consumer_data_set {
            let group = (Group::new(&consumer.group_name), consumer.unit_mode);
            let entered = self.enter_consumer(peer, &member, consumer).await;
            groups.extend(entered.is_ok().then_some(group));
            result = result.and(entered);
            rebalancing.extend(self.publish());
            runtime::yield_if_needed().await;
        }
        drop(turn);
        if !groups.is_empty() {
            result = result.and(self.provide_for(groups).await);
            // Also when nothing changed: another member's heartbeat may still be on its way there.
            self.router.ask_all(|_: &Rc<Clients>| ()).await;
            self.notify(rebalancing).await;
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

    async fn enter_consumer(&self, peer: Peer, member: &Member, data: ConsumerData) -> Result<()> {
        if self.metadata.catalog().group(&data.group_name).is_none() {
            names::check_group(&data.group_name)?;
        }
        let (name, admitted) = (
            data.group_name.clone(),
            self.consumers.borrow().admit(peer, &data),
        );
        let compiled = match admitted {
            Ok(it) if it.bytes > INLINE_SUBSCRIPTION_BYTES_MAX => {
                Ok(off_executor(move || Ok(it.compile(&data))).await?)
            }
            admitted => admitted.map(|it| it.compile(&data)),
        };
        self.expected.borrow_mut().heard(&name, &member.client.id);
        let mut consumers = self.consumers.borrow_mut();
        Ok(consumers.enter(peer, member.clone(), compiled?)?)
    }

    /// Makes the config and the retry topic of each group that lacks them.
    async fn provide_for(&self, groups: Vec<(Group, bool)>) -> Result<()> {
        let config = self.router.config();
        let lacking = move |catalog: &Catalog, (group, unit_mode): &(Group, bool)| {
            lacking(&config, catalog, group, *unit_mode)
        };
        let if_lacking = |it| (!lacking(&self.metadata.catalog(), &it).is_empty()).then_some(it);
        let groups = steps::filter_map(groups, if_lacking).await;
        if self.router.role.may_change_catalog() && !groups.is_empty() {
            let plan = move |catalog: &Catalog| {
                Ok(groups.iter().flat_map(|it| lacking(catalog, it)).collect())
            };
            self.metadata.change_routes(plan).await?;
        }
        Ok(())
    }

    async fn expire_members(self: Rc<Self>) {
        let timeout = || self.router.config().channel_expired_timeout;
        let scan = || (timeout() / 4).clamp(EXPIRY_SCAN_MIN, EXPIRY_SCAN_MAX);
        while self.tasks.sleep(scan()).await {
            let (_turn, now) = (self.turn.acquire().await, Instant::now());
            self.expire_producers(now, timeout()).await;
            self.expire_consumers(now, timeout()).await;
        }
    }

    async fn expire_producers(&self, now: Instant, timeout: Duration) {
        let (count, mut silent) = (self.producers.borrow().groups().len(), Vec::new());
        for place in steps::places(count) {
            if let Some((name, members)) = self.producers.borrow().group_at(place) {
                let members = members.iter().filter(|(_, it)| it.is_silent(now, timeout));
                silent.extend(members.map(|(&peer, _)| (peer, name.clone())));
            }
            runtime::yield_if_needed().await;
        }
        steps::each(silent, |(peer, group)| {
            self.producers.borrow_mut().leave(peer, &group)
        })
        .await;
    }

    async fn expire_consumers(self: &Rc<Self>, now: Instant, timeout: Duration) {
        while self.consumers.borrow_mut().give_up_expected(now, timeout) {
            self.publish();
            runtime::yield_if_needed().await;
        }
        let (mut silent, mut rebalancing) = (Vec::new(), BTreeSet::new());
        let note = |name: &Group, group: &ConsumerGroup| {
            let members = group.members().filter(|(_, it)| it.is_silent(now, timeout));
            silent.extend(members.map(|(peer, it)| (peer, name.clone(), it.client.clone())));
        };
        self.visit_groups(note).await;
        for (peer, group, client) in silent {
            let (id, address) = (client.id.as_str(), client.address);
            tracing::warn!(
                "{id:?} at {address} leaves the group {group}: no heartbeat for {timeout:?}"
            );
            self.consumers.borrow_mut().leave(peer, &group);
            rebalancing.extend(self.publish());
            runtime::yield_if_needed().await;
        }
        self.notify(rebalancing).await;
    }

    /// Carries out the consumers' effects, except that it gives back the groups to notify.
    fn publish(&self) -> Vec<Group> {
        let effects = self.consumers.borrow_mut().take_effects();
        let mut rebalancing = Vec::new();
        for effect in effects {
            match effect {
                Effect::Publish(new) => {
                    if new.subscriptions.is_none() {
                        self.expected.borrow_mut().note_change(&new.group);
                    }
                    drop(self.router.ask_all(|it: &Rc<Clients>| it.take(new)));
                }
                Effect::Rebalance(group) => {
                    self.expected.borrow_mut().note_change(&group);
                    rebalancing.push(group);
                }
                Effect::Warn(mismatch) => tracing::warn!("{mismatch}"),
                Effect::WarnOfSharedId(shared) => tracing::warn!("{shared}"),
            }
        }
        rebalancing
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
