//! Which store a broker starts with, and whether it may use that store in the part that it is given.
//!
//! | Part | Store | Then |
//! |---|---|---|
//! | master | any, or none | it starts; after another part, it first applies its control log |
//! | slave | any | it starts; the handshake and the stream refuse a master that it does not continue |
//! | slave | none | it waits for its master, and adopts that one's manifest |
//! | member | its own in this group | it starts |
//! | member | another member's | refused: the votes in it were not this member's |
//! | member | none | it adopts a peer's manifest; if no member has a store, the first in the list founds the group |
//! | member | one that no group has | it founds the group if all the others are empty, and is refused otherwise |
//!
//! `role.json` records the part. A store without it has only ever been a master's.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::replica::MemberId;
use corestage_shards::runtime;
use corestage_shards::store::{Manifest, StoreId};
use futures_lite::future::or;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::handshake::{self, HandshakeError, Holding};
use super::listener::{Caller, ReplicaListener};
use super::{CONTROL_SHARD, ReplicationError, control_log, format_1, stream};
use crate::auth::Security;
use crate::config::{BrokerConfig, Part};
use crate::logging::LIFECYCLE;
use crate::model::TopicConfig;
use crate::protocol::body::KvTable;
use crate::registration::{Registration, TopicSource};
use crate::warnings::RepeatedWarnings;
use crate::{durable, net};

const ROLE_FILE: &str = "role.json";
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Peers that are started together need this long to find each other, and get no warning for it.
const QUIET_START: Duration = Duration::from_secs(2);

/// The part that a store was last used in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "camelCase")]
enum SavedRole {
    Master,
    Slave,
    Member { id: String, members: Vec<String> },
}

impl SavedRole {
    fn of(config: &BrokerConfig) -> Self {
        match config.part() {
            Part::Master => Self::Master,
            Part::Slave => Self::Slave,
            Part::Member => Self::Member {
                id: config.dleger_self_id.clone(),
                members: config.member_names(),
            },
        }
    }
}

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
}

impl Bootstrap {
    /// Takes the replication port. It blocks, and writes nothing.
    pub fn new(
        config: &BrokerConfig,
        security: Security,
        has_store: bool,
    ) -> Result<Self, ReplicationError> {
        let load = || durable::load(&role_path(config), |json| serde_json::from_slice(json));
        let saved_role = has_store.then(load).transpose()?;
        let saved_role = saved_role.map(|saved| saved.unwrap_or(SavedRole::Master));
        if let Some(was @ SavedRole::Member { id, members }) = &saved_role
            && config.part() == Part::Member
            && *was != SavedRole::of(config)
        {
            return Err(ReplicationError::OtherMember {
                root: config.store_path_root_dir.clone(),
                id: id.clone(),
                members: members.join(", "),
            });
        }
        Ok(Self {
            listener: listen(config)?,
            config: Arc::new(config.clone()),
            security,
            saved_role,
            adopted: None,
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
        self.adopted = match self.config.part() {
            Part::Member => self.ask_members(&waiter).await?,
            _ => Some(self.ask_master(&waiter).await),
        };
        if self.adopted.is_some() {
            // Before the store: a crash in between must not leave one that looks like a master's.
            record(&self.config)?;
            self.saved_role = Some(SavedRole::of(&self.config));
        }
        Ok(self)
    }

    /// The manifest that a new store must have.
    pub fn adopted(&self) -> Option<Manifest> {
        self.adopted
    }

    /// Call this with the store locked, before a shard is opened. It blocks.
    pub fn store_opened(&mut self) -> Result<(), ReplicationError> {
        let config = &self.config;
        if matches!(self.saved_role, Some(SavedRole::Member { .. }))
            && config.part() != Part::Member
        {
            tracing::warn!(
                target: LIFECYCLE,
                "this store leaves its Raft group for good; to rejoin the group, start the broker empty"
            );
            record_as(config, &SavedRole::Slave)?;
            self.saved_role = Some(SavedRole::Slave);
        }
        let is_stale = self.saved_role.is_none() && role_path(config).exists();
        match config.part() {
            Part::Slave if self.saved_role != Some(SavedRole::Slave) => {
                tracing::warn!(
                    target: LIFECYCLE,
                    "this store was a master's; its topics and groups give way to its new master's"
                );
                // A master writes that log only while it has a slave, so it may be behind the catalog.
                control_log::remove(config)?;
                record(config)
            }
            _ if is_stale => record_as(config, &SavedRole::Master),
            _ => Ok(()),
        }
    }

    /// Brings what a replica of an earlier format has to this one. Call it before the store is marked as upgraded.
    pub fn upgrade(&self, store: StoreId) -> Result<(), ReplicationError> {
        match &self.saved_role {
            None | Some(SavedRole::Master) => Ok(()),
            Some(role) => format_1::merge_offsets(&self.config, store, *role == SavedRole::Slave),
        }
    }

    /// Whether the store was a replica's, and is now to have a log of its own.
    pub fn takes_over(&self) -> bool {
        self.saved_role == Some(SavedRole::Slave) && self.first_start().is_some()
    }

    pub(super) fn first_start(&self) -> Option<FirstStart> {
        match (self.config.part(), &self.saved_role) {
            (Part::Master, Some(SavedRole::Slave)) => Some(FirstStart::TakeOver),
            (Part::Member, _) if self.needs_peers() => Some(FirstStart::Found),
            _ => None,
        }
    }

    /// A master without a secret accepts only registered brokers, so this registers meanwhile.
    async fn ask_master(&self, waiter: &Waiter) -> Manifest {
        let registration = Registration::new(self.config.clone(), self.security.tls.clone());
        registration.start(Rc::new(NoTopics)).await;
        let manifest = loop {
            match stream::dial_master(
                &self.config,
                &self.security,
                &registration,
                Holding::Nothing,
            )
            .await
            {
                Ok(Holding::Shared(manifest)) => break manifest,
                Ok(_) => {
                    waiter
                        .wait("its master", &HandshakeError::NotJoined.to_string())
                        .await
                }
                Err(cause) => waiter.wait("its master", &cause).await,
            }
        };
        registration.stop().await;
        manifest
    }

    /// `None` means that this member founds the group.
    async fn ask_members(&self, waiter: &Waiter) -> Result<Option<Manifest>, ReplicationError> {
        let holding = match self.saved_role {
            Some(_) => Holding::Unshared,
            None => Holding::Nothing,
        };
        let listener = self.listener.as_ref().expect("a member listens");
        let listener = listener.try_clone().map_err(ReplicationError::Socket)?;
        let (config, security) = (self.config.clone(), self.security.clone());
        let welcome = move |caller: Caller| {
            let (config, security) = (config.clone(), security.clone());
            // The caller reports what goes wrong.
            runtime::spawn(async move {
                drop(handshake::answer(&config, &security, holding, &caller).await)
            });
        };
        let answer = async {
            let port =
                ReplicaListener::new(self.config.clone(), self.security.tls.clone(), Vec::new);
            port.keep(listener, std::future::pending(), welcome).await;
            unreachable!("the port is never told to stop")
        };
        or(self.survey(holding, waiter), answer).await
    }

    async fn survey(
        &self,
        holding: Holding,
        waiter: &Waiter,
    ) -> Result<Option<Manifest>, ReplicationError> {
        let config = &self.config;
        let ask = async |(id, address): (MemberId, String)| {
            let asked = async {
                let (_, theirs) =
                    handshake::dial(config, &self.security, holding, &address, CONTROL_SHARD)
                        .await?;
                theirs.check_member(id).map(|()| theirs.holding)
            };
            (asked.await, address)
        };
        loop {
            let mut obstacle = None;
            for (answer, address) in join_all(config.other_members().map(ask)).await {
                match (holding, answer) {
                    (_, Ok(Holding::Nothing)) => {}
                    (Holding::Nothing, Ok(Holding::Shared(manifest))) => return Ok(Some(manifest)),
                    (Holding::Nothing, Ok(Holding::Unshared)) => {
                        obstacle = Some(format!("{address} is about to found the group"));
                    }
                    (_, Ok(_)) => {
                        let root = config.store_path_root_dir.clone();
                        return Err(ReplicationError::SecondStore { root, address });
                    }
                    (_, Err(error)) => obstacle = Some(format!("{address}: {error}")),
                }
            }
            let may_found = holding == Holding::Unshared || config.member_id() == Some(MemberId(1));
            let cause = match obstacle {
                None if may_found => return Ok(None),
                None => "the first member is about to found the group".to_owned(),
                Some(cause) => cause,
            };
            waiter.wait("the other members", &cause).await;
        }
    }
}

/// Records that the store now has the config's part. It blocks.
pub(super) fn record(config: &BrokerConfig) -> Result<(), ReplicationError> {
    record_as(config, &SavedRole::of(config))
}

fn record_as(config: &BrokerConfig, saved_role: &SavedRole) -> Result<(), ReplicationError> {
    let json = serde_json::to_vec_pretty(saved_role).expect("a role is plain data");
    Ok(durable::save(&role_path(config), &json)?)
}

fn role_path(config: &BrokerConfig) -> PathBuf {
    config.store_path_root_dir.join(ROLE_FILE)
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
    fn topic_names(&self) -> Vec<SmolStr> {
        Vec::new()
    }

    fn topic(&self, _: &str) -> Option<TopicConfig> {
        None
    }

    fn order_topics_received(&self, _: KvTable) {}
}
