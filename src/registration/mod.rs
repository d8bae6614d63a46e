//! The broker's side of registration: keeps every name server's routes in step with the topics.
//!
//! - Each name server has a task and a connection of its own, so none waits for another.
//! - A change costs the same however many topics there are: only the changed ones are sent.
//! - A topic is read from the source when it is sent, never earlier, so a name server cannot be
//!   told something older than what it has.
//!
//! Everything here runs on the core that owns the topics.

mod address_server;
mod link;
mod route_finder;
mod session;
mod zone;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::runtime;
use corestage_shards::signal::Signal;
use corestage_shards::store::StoreId;
use smol_str::SmolStr;

use self::link::{Link, Phase};
pub use self::route_finder::RouteFinder;
use crate::config::BrokerConfig;
use crate::model::{MASTER_ID, TopicConfig};
use crate::protocol::body::KvTable;
use crate::tasks::TaskGroup;
use crate::tls::Tls;

/// How long a topic change waits for the name servers. Clients give a request 3 s.
const CHANGE_WAIT: Duration = Duration::from_secs(1);
/// How long start-up waits for the first registration, and a stop for unregistration.
const LIFECYCLE_WAIT: Duration = Duration::from_secs(3);

const GIVE_WAY_PATIENCE: Duration = Duration::from_secs(5);

/// The broker's topics. No method is called from within a call to [`Registration`].
pub trait TopicSource {
    /// The next `count` names in their order, or all that are left.
    fn topic_names(&self, after: Option<&str>, count: usize) -> Vec<SmolStr>;
    fn topic(&self, name: &str) -> Option<TopicConfig>;
    /// Hands over a name server's `ORDER_TOPIC_CONFIG` table, at most once a period.
    fn order_topics_received(&self, table: KvTable);
}

pub struct Registration {
    config: RefCell<Arc<BrokerConfig>>,
    tls: Tls,
    zone: Option<String>,
    /// With it, a name server keeps another store from taking this one's name.
    pub store: Cell<Option<StoreId>>,
    links: RefCell<Vec<Rc<Link>>>,
    /// A Raft member's changes with its role.
    broker_id: Cell<i64>,
    /// Where this slave's master was last said to replicate from.
    master: RefCell<Option<String>>,
    /// Counts topic changes.
    changes: Cell<u64>,
    tasks: TaskGroup,
    /// A link's phase changed, or its name server acknowledged something.
    progress: Signal,
}

impl Registration {
    /// Contacts nobody until [`Self::start`].
    pub fn new(config: Arc<BrokerConfig>, tls: Tls) -> Rc<Self> {
        Rc::new(Self {
            broker_id: Cell::new(config.broker_id),
            master: RefCell::default(),
            config: RefCell::new(config),
            tls,
            store: Cell::new(None),
            zone: zone::of_this_process(),
            links: RefCell::default(),
            changes: Cell::new(0),
            tasks: TaskGroup::default(),
            progress: Signal::default(),
        })
    }

    /// Starts registering; call it once the broker serves. It returns when each name server has
    /// the topics or has failed to take them, or after a short wait.
    pub async fn start(self: &Rc<Self>, source: Rc<dyn TopicSource>) {
        let config = self.config();
        let first_round = async {
            if config.namesrv_addr.is_empty() && config.fetch_namesrv_addr_by_address_server {
                runtime::spawn_background(address_server::follow(self.clone(), source));
                self.progress
                    .until(|| !self.links.borrow().is_empty())
                    .await;
            } else {
                self.set_name_servers(&config.namesrv_addr, &source);
            }
            self.until_every_link(|link| link.phase.get() != Phase::Starting)
                .await;
        };
        runtime::timeout(LIFECYCLE_WAIT, first_round).await;
    }

    /// Says that a topic was created or updated. A deletion needs no call: name servers only merge.
    pub fn topic_changed(&self, name: &str) {
        self.changes.set(self.changes.get() + 1);
        for link in self.links.borrow().iter() {
            link.queue(name);
        }
    }

    /// Waits until the name servers that answer promptly have every change so far. One that is
    /// down is not waited for, and one that is slow only the first time.
    pub async fn settled(&self) {
        let changes = self.changes.get();
        let is_behind = |link: &Link| link.is_prompt.get() && link.acknowledged.get() < changes;
        let caught_up = self.until_every_link(|link| !is_behind(link));
        if runtime::timeout(CHANGE_WAIT, caught_up).await.is_none() {
            let links = self.links.borrow();
            let slow = links.iter().filter(|link| is_behind(link));
            slow.for_each(|link| link.is_prompt.set(false));
        }
    }

    /// Takes up changed tunables. A new `brokerPermission` is registered at once.
    pub fn config_changed(&self, config: Arc<BrokerConfig>) {
        let permission = config.broker_permission;
        if self.config.replace(config).broker_permission != permission {
            self.ask_every_link(|link| &link.wants_everything);
        }
    }

    /// Registers as the master at once. Only a master's topics count, so only it sends any.
    pub fn take_over(&self) {
        self.register_as(MASTER_ID, None);
    }

    /// Registers under `id`, once the next master has taken this one's place. A route with no master would stay with a
    /// client for 30 s.
    pub fn give_way(&self, id: i64) {
        self.register_as(id, Some(Instant::now() + GIVE_WAY_PATIENCE));
    }

    fn register_as(&self, id: i64, awaits_successor_until: Option<Instant>) {
        self.broker_id.set(id);
        for link in self.links.borrow().iter() {
            link.awaits_successor_until.set(awaits_successor_until);
        }
        self.ask_every_link(|link| &link.wants_everything);
    }

    /// Registers again without any topic, to keep this broker's place and to hear of the master.
    pub fn remind(&self) {
        self.ask_every_link(|link| &link.wants_reminder);
    }

    pub fn master_replication_addr(&self) -> Option<String> {
        self.master.borrow().clone()
    }

    /// Each name server's address, and whether it has this broker's routes now.
    pub fn name_servers(&self) -> Vec<(String, bool)> {
        let describe =
            |link: &Rc<Link>| (link.address.clone(), link.phase.get() == Phase::Registered);
        self.links.borrow().iter().map(describe).collect()
    }

    /// Whether there are name servers, and all are silent. It means something only to a caller that [reminds](Self::remind) them.
    pub fn is_cut_off(&self) -> bool {
        let links = self.links.borrow();
        let last = links.iter().filter_map(|it| it.silent_from.get()).max();
        last.is_some_and(|it| it <= Instant::now())
    }

    /// Unregisters from every name server that answers within a short wait.
    pub async fn stop(&self) {
        self.tasks.begin_stop();
        self.links.borrow().iter().for_each(|link| link.close());
        let ended = self.until_every_link(|link| link.phase.get() == Phase::Ended);
        runtime::timeout(LIFECYCLE_WAIT, ended).await;
    }

    fn config(&self) -> Arc<BrokerConfig> {
        self.config.borrow().clone()
    }

    /// Registers with the addresses that are new, and leaves those that are no longer listed.
    fn set_name_servers(self: &Rc<Self>, addresses: &[String], source: &Rc<dyn TopicSource>) {
        if self.tasks.is_stopping() {
            return;
        }
        let mut links = self.links.take();
        for unlisted in links.extract_if(.., |link| !addresses.contains(&link.address)) {
            unlisted.close();
        }
        for address in addresses {
            if !links.iter().any(|link| link.address == *address) {
                let link = Rc::new(Link {
                    address: address.clone(),
                    silent_from: Some(Instant::now() + CHANGE_WAIT).into(),
                    ..Link::default()
                });
                runtime::spawn_background(session::run(self.clone(), link.clone(), source.clone()));
                links.push(link);
            }
        }
        self.links.replace(links);
        self.progress.notify();
    }

    /// Name servers do not share their KV tables, so only one is followed.
    fn is_source_of_order_topics(&self, link: &Rc<Link>) -> bool {
        let links = self.links.borrow();
        let first_up = links.iter().find(|link| link.phase.get() != Phase::Down);
        first_up.is_some_and(|first| Rc::ptr_eq(first, link))
    }

    fn ask_every_link(&self, flag: fn(&Link) -> &Cell<bool>) {
        for link in self.links.borrow().iter() {
            flag(link).set(true);
            link.work.notify();
        }
    }

    async fn until_every_link(&self, condition: impl Fn(&Link) -> bool) {
        let holds = || self.links.borrow().iter().all(|link| condition(link));
        self.progress.until(holds).await;
    }
}
