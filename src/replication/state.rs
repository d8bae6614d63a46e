//! What one core knows about replication, and the tasks that it runs for it.

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt;
use std::rc::Rc;

use corestage_shards::replica::{Member, MemberId, Replica};
use corestage_shards::signal::{Semaphore, Signal};
use corestage_shards::store::Manifest;
use corestage_shards::{ShardError, ShardId};
use futures_util::future::join_all;

use super::CONTROL_SHARD;
use super::control_log::ControlLog;
use super::peers::Links;
use crate::clients::ClientRegistry;
use crate::config::Part;
use crate::metadata::MetadataStore;
use crate::router::Router;
use crate::tasks::TaskGroup;
use crate::warnings::RepeatedWarnings;

pub struct Replication {
    pub(super) router: Rc<Router>,
    pub(super) part: Part,
    store: OnceCell<(Manifest, Vec<Rc<ReplicatedShard>>)>,
    /// On the control core alone, and held while a master opens it.
    pub(super) control_log: OnceCell<Rc<ControlLog>>,
    pub(super) opening: Semaphore,
    /// The member that should lead every shard.
    pub(super) wanted_leader: Cell<Option<MemberId>>,
    /// A shard has changed hands, or the wanted leader has changed.
    pub(super) news: Signal,
    pub(super) warnings: RepeatedWarnings,
    failure: RefCell<Option<ShardError>>,
    failed: Signal,
    pub(super) tasks: TaskGroup,
    /// The task that picks the master. It stops first, and hands over as it does.
    pub(super) elector: TaskGroup,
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
            store: OnceCell::new(),
            control_log: OnceCell::new(),
            opening: Semaphore::new(1),
            wanted_leader: Cell::new(None),
            news: Signal::default(),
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

    pub(super) fn open_shards(&self, manifest: Manifest, replicas: &[Rc<Replica>]) {
        let shards = replicas.iter().cloned().map(ReplicatedShard::new).collect();
        self.store.get_or_init(|| (manifest, shards));
    }

    pub(super) fn manifest(&self) -> Manifest {
        self.store.get().expect("replication has started").0
    }

    pub(super) fn message_shards(&self) -> &[Rc<ReplicatedShard>] {
        self.store.get().map_or(&[], |(_, shards)| shards)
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
        self.news.notify();
        self.elector.ended().await;
    }

    pub(super) async fn stop(&self) {
        self.tasks.begin_stop();
        self.news.notify();
        let shards = self.shards();
        let members = shards.iter().filter_map(|shard| shard.member.get());
        join_all(members.map(|member| member.stop())).await;
        self.tasks.ended().await;
    }
}
