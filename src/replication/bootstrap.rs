//! Which store a broker starts with, and whether it may use that store in the part that it is given.
//!
//! | Part | Store | Then |
//! |---|---|---|
//! | master or slave | a member's | refused, until the operator has taken it out of its group |
//! | master | any other, or none | it starts; after another part, it first applies its control log |
//! | slave | any other | it starts; the handshake and the stream refuse a master that it does not continue |
//! | slave | none | it waits for its master, and adopts that one's manifest |
//! | member | its own in this group | it starts; the handshake refuses a peer from another founding of the group |
//! | member | another member's | refused: the votes in it were not this member's |
//! | member | none | it adopts its peers' manifest and epoch; if no member has a store, the first in the list founds the group |
//! | member | a master's | it founds the group if all the others are empty, and is refused otherwise |
//! | member | a slave's | refused: only a master can finish what the store has received in part |

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::replica::MemberId;
use corestage_shards::runtime;
use corestage_shards::store::{FORMAT_VERSION, Manifest, StoreId};
use futures_lite::future::or;
use futures_util::future::join_all;
use smol_str::SmolStr;

use super::handshake::{self, Holding, Identity, SharedStore};
use super::listener::{Caller, ReplicaListener};
use super::saved_role::{Epoch, SavedRole};
use super::{CONTROL_SHARD, ReplicationError, control_log, format_1, stream};
use crate::auth::Security;
use crate::config::{BrokerConfig, Part};
use crate::logging::LIFECYCLE;
use crate::model::TopicConfig;
use crate::net;
use crate::protocol::body::KvTable;
use crate::registration::{Registration, TopicSource};
use crate::warnings::RepeatedWarnings;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Peers that are started together need this long to find each other, and get no warning for it.
const QUIET_START: Duration = Duration::from_secs(2);

/// What [`start`](super::start) must do once, before it records the part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FirstStart {
    TakeOver,
    Found,
}

/// A broker's way into its group, from before it has a store.
pub struct Bootstrap {
    config: Arc<BrokerConfig>,
    security: Security,
    pub(super) listener: Option<runtime::Listener>,
    /// `None` while there is no store.
    saved_role: Option<SavedRole>,
    adopted: Option<Manifest>,
    /// A new one, unless the store is a member's or joins a group.
    pub(super) epoch: Epoch,
}

impl Bootstrap {
    /// Takes the replication port. It blocks, and writes nothing.
    pub fn new(
        config: &BrokerConfig,
        security: Security,
        has_store: bool,
    ) -> Result<Self, ReplicationError> {
        let load = || SavedRole::load(&config.store_path_root_dir);
        let saved_role = has_store.then(load).transpose()?;
        saved_role
            .iter()
            .try_for_each(|it| check_part(config, it))?;
        let epoch = match saved_role {
            Some(SavedRole::Member { epoch, .. }) => epoch,
            _ if config.part() == Part::Member => Epoch::draw(),
            _ => Epoch::default(),
        };
        Ok(Self {
            listener: listen(config)?,
            config: Arc::new(config.clone()),
            security,
            saved_role,
            adopted: None,
            epoch,
        })
    }

    /// Whether [`consult`](Self::consult) must come before the store is opened.
    pub fn needs_peers(&self) -> bool {
        match self.config.part() {
            Part::Master => false,
            Part::Slave => self.saved_role.is_none(),
            Part::Member => !matches!(self.saved_role, Some(SavedRole::Member { .. })),
        }
    }

    /// Waits for the peers for as long as it takes. Nothing else may run on this executor.
    pub async fn consult(mut self) -> Result<Self, ReplicationError> {
        let waiter = Waiter::new();
        let shared = match self.config.part() {
            Part::Member => self.ask_members(&waiter).await?,
            _ => Some(self.ask_master(&waiter).await),
        };
        if let Some(SharedStore { manifest, epoch }) = shared {
            // A peer may write a later format than the one that the two have agreed on.
            let format_version = FORMAT_VERSION;
            self.adopted = Some(Manifest {
                format_version,
                ..manifest
            });
            self.epoch = epoch;
            // Before the store: a crash in between must not leave one that looks like a master's.
            self.save_role()?;
        }
        Ok(self)
    }

    /// The manifest that a new store must have.
    pub fn adopted(&self) -> Option<Manifest> {
        self.adopted
    }

    /// Call this with the store locked, before a shard is opened. It blocks.
    pub fn store_opened(&mut self) -> Result<(), ReplicationError> {
        let is_stale =
            self.saved_role.is_none() && SavedRole::exists(&self.config.store_path_root_dir);
        match (self.config.part(), &self.saved_role) {
            (Part::Slave, Some(SavedRole::Master)) => {
                tracing::warn!(
                    target: LIFECYCLE,
                    "this store was a master's; its topics and groups give way to its new master's"
                );
                // A master writes that log only while it has a slave, so it may be behind the catalog.
                control_log::remove(&self.config)?;
                self.save_role()
            }
            _ if is_stale => SavedRole::Master.save(&self.config.store_path_root_dir),
            _ => Ok(()),
        }
    }

    /// Brings what a replica of an earlier format has to this one. Call it before the store is marked as upgraded.
    pub fn upgrade(&self, store: StoreId) -> Result<(), ReplicationError> {
        match &self.saved_role {
            None | Some(SavedRole::Master) => Ok(()),
            Some(role) => format_1::merge_offsets(
                &self.config,
                store,
                matches!(role, SavedRole::Slave { .. }),
            ),
        }
    }

    /// Whether the store was a replica's, and is now to have a log of its own.
    pub fn takes_over(&self) -> bool {
        self.first_start() == Some(FirstStart::TakeOver)
    }

    /// What the store is once it has the config's part.
    pub(super) fn role(&self) -> SavedRole {
        match self.config.part() {
            Part::Master => SavedRole::Master,
            Part::Slave => SavedRole::Slave {
                copying: self.adopted.is_some(),
            },
            Part::Member => SavedRole::Member {
                id: self.config.dleger_self_id.clone(),
                members: self.config.member_names(),
                epoch: self.epoch,
            },
        }
    }

    fn save_role(&mut self) -> Result<(), ReplicationError> {
        let role = self.saved_role.insert(self.role());
        role.save(&self.config.store_path_root_dir)
    }

    /// Whether the store has begun to copy a master from nothing, and has not caught up.
    pub(super) fn is_copying(&self) -> bool {
        self.saved_role == Some(SavedRole::Slave { copying: true })
    }

    pub(super) fn first_start(&self) -> Option<FirstStart> {
        match (self.config.part(), &self.saved_role) {
            (Part::Master, Some(SavedRole::Slave { .. })) => Some(FirstStart::TakeOver),
            (Part::Member, _) if self.needs_peers() => Some(FirstStart::Found),
            _ => None,
        }
    }

    /// A master without a secret accepts only registered brokers, so this registers meanwhile.
    async fn ask_master(&self, waiter: &Waiter) -> SharedStore {
        let registration = Registration::new(self.config.clone(), self.security.tls.clone());
        registration.start(Rc::new(NoTopics)).await;
        let shared = loop {
            match stream::dial_master(&self.config, &self.security, &registration).await {
                Ok(shared) => break shared,
                Err(cause) => waiter.wait("its master", &cause).await,
            }
        };
        registration.stop().await;
        shared
    }

    /// `None` means that this member founds the group.
    async fn ask_members(&self, waiter: &Waiter) -> Result<Option<SharedStore>, ReplicationError> {
        let holding = match self.saved_role {
            Some(_) => Holding::Unshared,
            None => Holding::Nothing,
        };
        let listener = self.listener.as_ref().expect("a member listens");
        let listener = listener.try_clone().map_err(ReplicationError::Socket)?;
        let (config, security) = (self.config.clone(), self.security.clone());
        let on_call = move |caller: Caller| {
            let (config, security) = (config.clone(), security.clone());
            let ours = Identity::new(&config, holding);
            // The caller reports what goes wrong.
            runtime::spawn(async move {
                drop(handshake::answer(&config, &security, &ours, &caller).await)
            });
        };
        let answer = async {
            let port =
                ReplicaListener::new(self.config.clone(), self.security.tls.clone(), Vec::new);
            port.serve(listener, std::future::pending(), on_call).await;
            unreachable!("the port is never told to stop")
        };
        or(self.survey(holding, waiter), answer).await
    }

    async fn survey(
        &self,
        holding: Holding,
        waiter: &Waiter,
    ) -> Result<Option<SharedStore>, ReplicationError> {
        let (config, ours) = (&self.config, Identity::new(&self.config, holding));
        let ask = async |(id, address): (MemberId, String)| {
            let asked = async {
                let dial = handshake::dial(config, &self.security, &ours, &address, CONTROL_SHARD);
                let (_, theirs) = dial.await?;
                theirs.check_member(id).map(|()| theirs.holding)
            };
            (asked.await, address)
        };
        loop {
            let (mut shared, mut cause) = (Vec::new(), None);
            for (answer, address) in join_all(config.other_members().map(ask)).await {
                match (holding, answer) {
                    (_, Ok(Holding::Nothing)) => {}
                    (Holding::Nothing, Ok(Holding::Shared(store))) => shared.push(store),
                    (Holding::Nothing, Ok(Holding::Unshared)) => {
                        cause = Some(format!("{address} is about to found the group"));
                    }
                    (_, Ok(_)) => {
                        let root = config.store_path_root_dir.clone();
                        return Err(ReplicationError::SecondStore { root, address });
                    }
                    (_, Err(error)) => cause = Some(format!("{address}: {error}")),
                }
            }
            let may_found = holding == Holding::Unshared || config.member_id() == Some(MemberId(1));
            let cause = match (shared.first(), cause) {
                (Some(first), _) if shared.iter().all(|it| it.check(first).is_ok()) => {
                    return Ok(Some(*first));
                }
                (Some(_), _) => {
                    "they do not hold the same store, or are from different foundings of the group"
                        .to_owned()
                }
                (None, Some(cause)) => cause,
                (None, None) if may_found => return Ok(None),
                (None, None) => "the first member is about to found the group".to_owned(),
            };
            waiter.wait("the other members", &cause).await;
        }
    }
}

/// Refuses a store that the config's part may not use.
fn check_part(config: &BrokerConfig, saved_role: &SavedRole) -> Result<(), ReplicationError> {
    let root = config.store_path_root_dir.clone();
    match (saved_role, config.part()) {
        (SavedRole::Member { id, .. }, Part::Master | Part::Slave) => {
            let id = id.clone();
            Err(ReplicationError::StillMember { root, id })
        }
        (SavedRole::Member { id, members, .. }, Part::Member)
            if *id != config.dleger_self_id || *members != config.member_names() =>
        {
            let (id, members) = (id.clone(), members.join(", "));
            Err(ReplicationError::OtherMember { root, id, members })
        }
        (SavedRole::Slave { .. }, Part::Member) => Err(ReplicationError::SlaveAsMember(root)),
        _ => Ok(()),
    }
}

fn listen(config: &BrokerConfig) -> Result<Option<runtime::Listener>, ReplicationError> {
    let key = match config.part() {
        Part::Slave => return Ok(None),
        Part::Master => "haListenPort",
        Part::Member => "dLegerPeers",
    };
    match net::bind(config.replication_addr(), config.server_socket_backlog, key) {
        Err(error) if !config.needs_replication_port() => {
            tracing::warn!(target: LIFECYCLE, "no slave can follow this broker: {error}");
            Ok(None)
        }
        bound => Ok(Some(bound?)),
    }
}

struct Waiter {
    since: Instant,
    has_announced: Cell<bool>,
    warnings: RepeatedWarnings,
}

impl Waiter {
    fn new() -> Self {
        Self {
            since: Instant::now(),
            has_announced: Cell::new(false),
            warnings: RepeatedWarnings::default(),
        }
    }

    async fn wait(&self, whom: &str, cause: &str) {
        if !self.has_announced.replace(true) {
            tracing::info!(target: LIFECYCLE, "this broker is new to its group, and waits for {whom}");
        }
        if self.since.elapsed() > QUIET_START {
            self.warnings
                .warn(format!("still waiting for {whom}: {cause}"));
        }
        runtime::sleep(RETRY_PAUSE).await;
    }
}

struct NoTopics;

impl TopicSource for NoTopics {
    fn topic_names(&self, _: Option<&str>, _: usize) -> Vec<SmolStr> {
        Vec::new()
    }

    fn topic(&self, _: &str) -> Option<TopicConfig> {
        None
    }

    fn order_topics_received(&self, _: KvTable) {}
}
