//! What one core knows about replication, and the tasks that it runs for it.

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt;
use std::rc::Rc;

use corestage_shards::replica::{Member, MemberId, Replica, SlaveId};
use corestage_shards::signal::{Semaphore, Signal};
use corestage_shards::{ShardError, ShardId};
use futures_util::future::join_all;

use super::CONTROL_SHARD;
use super::control_log::ControlLog;
use super::handshake::{self, HandshakeError, Holding, Identity, SharedStore};
use super::link::Link;
use super::peers::Links;
use super::slaves::Choice;
use crate::clients::ClientRegistry;
use crate::config::Part;
use crate::metadata::MetadataStore;
use crate::router::Router;
use crate::tasks::TaskGroup;
use crate::warnings::RepeatedWarnings;

pub struct Replication {
    pub(super) router: Rc<Router>,
    pub(super) part: Part,
    started: OnceCell<Started>,
    /// On the control core alone, and held while a master opens it.
    pub(super) control_log: OnceCell<Rc<ControlLog>>,
    pub(super) opening: Semaphore,
    /// On the control core of a `SYNC_MASTER`.
    pub(super) choice: Choice,
    /// On the control core of a slave: what its `role.json` says, and the turn to change that.
    pub(super) is_copying: Cell<bool>,
    pub(super) recording: Semaphore,
    /// The member that should lead every shard.
    pub(super) wanted_leader: Cell<Option<MemberId>>,
    /// A shard's leader, or the wanted leader, has changed.
    pub(super) leaders_changed: Signal,
    pub(super) warnings: RepeatedWarnings,
    failure: RefCell<Option<ShardError>>,
    failed: Signal,
    pub(super) tasks: TaskGroup,
    /// The task that picks the master. It stops first, and hands over as it does.
    pub(super) elector: TaskGroup,
}

struct Started {
    store: SharedStore,
    /// Tells this run of the broker from others.
    run: u64,
    shards: Vec<Rc<ReplicatedShard>>,
}

/// One replicated log.
pub(super) struct ReplicatedShard {
    pub id: ShardId,
    pub replica: Rc<Replica>,
    /// In a Raft group.
    pub member: OnceCell<Rc<Member>>,
    pub links: Rc<Links>,
    /// On a slave: why it does not follow.
    pub fault: RefCell<Option<String>>,
    pub has_diverged: Cell<bool>,
    /// On a slave: the last run of a master whose log was found to continue this one.
    pub agrees_with: Cell<Option<u64>>,
    /// On a slave: a run whose terms agree with this log's, but whose frames do not continue it, and how that showed.
    pub contradicted_by: RefCell<Option<(u64, String)>>,
}

impl ReplicatedShard {
    pub fn new(replica: Rc<Replica>) -> Rc<Self> {
        Rc::new(Self {
            id: replica.shard().id(),
            replica,
            member: OnceCell::new(),
            links: Rc::default(),
            fault: RefCell::default(),
            has_diverged: Cell::new(false),
            agrees_with: Cell::new(None),
            contradicted_by: RefCell::default(),
        })
    }
}

impl fmt::Display for ReplicatedShard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.id {
            CONTROL_SHARD => f.write_str("the control log"),
            id => write!(f, "shard {id}"),
        }
    }
}

impl Replication {
    pub fn new(router: &Rc<Router>) -> Rc<Self> {
        router.provide(Self {
            router: router.clone(),
            part: router.role.part,
            started: OnceCell::new(),
            control_log: OnceCell::new(),
            opening: Semaphore::new(1),
            choice: Choice::new(),
            is_copying: Cell::new(false),
            recording: Semaphore::new(1),
            wanted_leader: Cell::new(None),
            leaders_changed: Signal::default(),
            warnings: RepeatedWarnings::default(),
            failure: RefCell::new(None),
            failed: Signal::default(),
            tasks: TaskGroup::default(),
            elector: TaskGroup::default(),
        })
    }

    /// Only on the control core.
    pub(super) fn metadata(&self) -> Rc<MetadataStore> {
        self.router.service()
    }

    /// Only on the control core.
    pub(super) fn clients(&self) -> Rc<ClientRegistry> {
        self.router.service()
    }

    /// On the control core, once there is another replica.
    pub(super) fn control_log(&self) -> Option<&Rc<ControlLog>> {
        self.control_log.get()
    }

    /// On the control core, resolves if the control log fails. The process should then end.
    pub async fn failure(&self) -> ShardError {
        self.failed.until(|| self.failure.borrow().is_some()).await;
        self.failure.take().expect("it was just seen")
    }

    pub(super) fn fail(&self, error: ShardError) {
        self.failure.replace(Some(error));
        self.failed.notify();
    }

    pub(super) fn open_shards(&self, store: SharedStore, run: u64) {
        let replicas = self.router.replicas().iter().cloned();
        let shards = replicas.map(ReplicatedShard::new).collect();
        self.started.get_or_init(|| Started { store, run, shards });
    }

    pub(super) fn store(&self) -> SharedStore {
        self.started.get().expect("replication has started").store
    }

    /// Connects a shard to a peer that holds a copy of this store.
    pub(super) async fn dial(
        &self,
        address: &str,
        shard: ShardId,
    ) -> Result<(Link, Identity), HandshakeError> {
        let (config, ours) = (self.router.config(), self.identity());
        let dial = handshake::dial(&config, &self.router.security, &ours, address, shard);
        let (link, theirs) = dial.await?;
        theirs.store()?.check(&self.store())?;
        Ok((link, theirs))
    }

    pub(super) fn identity(&self) -> Identity {
        let config = self.router.config();
        let mut identity = Identity::new(&config, Holding::Shared(self.store()));
        identity.run = self.started.get().map(|it| it.run);
        let of_slave = identity.run.filter(|_| self.part == Part::Slave);
        identity.slave = of_slave.map(|run| SlaveId {
            broker_id: config.broker_id,
            run,
        });
        identity
    }

    pub(super) fn message_shards(&self) -> &[Rc<ReplicatedShard>] {
        self.started.get().map_or(&[], |it| &it.shards)
    }

    /// This core's, the control log included.
    pub(super) fn shards(&self) -> Vec<Rc<ReplicatedShard>> {
        let control = self.control_log().map(|log| &log.shard);
        self.message_shards()
            .iter()
            .chain(control)
            .cloned()
            .collect()
    }

    pub(super) fn shard(&self, id: ShardId) -> Option<Rc<ReplicatedShard>> {
        self.shards().into_iter().find(|shard| shard.id == id)
    }

    pub(super) async fn leave(&self) {
        self.elector.begin_stop();
        self.leaders_changed.notify();
        self.elector.ended().await;
    }

    pub(super) async fn stop(&self) {
        self.tasks.begin_stop();
        self.leaders_changed.notify();
        let shards = self.shards();
        let members = shards.iter().filter_map(|shard| shard.member.get());
        join_all(members.map(|member| member.stop())).await;
        self.tasks.ended().await;
    }
}
