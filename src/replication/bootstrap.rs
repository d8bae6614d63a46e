//! Which store a broker starts with, and whether it may use that store in the part that it is given.
//!
//! | Part | Store | Then |
//! |---|---|---|
//! | master or slave | a member's | refused, until the operator has taken it out of its group |
//! | master | any other, or none | it starts; after another part, it first applies its control log |
//! | slave | any other | it starts; the handshake and the stream refuse a master that it does not continue |
//! | slave | none | it waits for its master, and adopts that one's manifest |
//! | member | its own in this group | it starts; the handshake refuses a peer from another founding of the group |
//! | member | another member's, or that of one that was removed | refused: the votes in it are not this member's |
//! | member | none, a master's or a slave's | it [asks the others](super::survey) |

use std::rc::Rc;
use std::sync::Arc;

use corestage_shards::replica::Past;
use corestage_shards::runtime;
use corestage_shards::store::{FORMAT_VERSION, Manifest, Store, StoreId};
use smol_str::SmolStr;

use super::contacts::{Contacts, with_configured_addresses};
use super::identity::{Holding, SharedStore};
use super::saved_role::{Membership, Origin, SavedRole};
use super::survey::{Survey, Waiter};
use super::{ReplicationError, control_log, format_1, stream};
use crate::auth::Security;
use crate::config::{BrokerConfig, Part};
use crate::logging::LIFECYCLE;
use crate::model::TopicConfig;
use crate::net;
use crate::protocol::body::KvTable;
use crate::registration::{Registration, TopicSource};

/// What [`start`](super::start) must do once, before it records the part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FirstStart {
    TakeOver,
    Found,
    /// Both, as the only member of a new group.
    Recover,
    /// Nothing, since the shards have moved their queues on as they opened.
    Restore,
}

/// A broker's way into its group, from before it has a store.
pub struct Bootstrap {
    config: Arc<BrokerConfig>,
    security: Security,
    pub(super) listener: Option<runtime::Listener>,
    /// `None` while there is no store.
    saved_role: Option<SavedRole>,
    adopted: Option<Manifest>,
    /// Once a member knows its group.
    pub(super) membership: Option<Membership>,
    run: u64,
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
        let membership = match &saved_role {
            Some(SavedRole::Member(own)) => Some(check_member(config, own.clone())?),
            _ => None,
        };
        Ok(Self {
            listener: listen(config)?,
            config: Arc::new(config.clone()),
            security,
            saved_role,
            adopted: None,
            membership,
            run: fastrand::u64(..1 << 53),
        })
    }

    /// Whether [`consult`](Self::consult) must come before the store is opened.
    pub fn needs_peers(&self) -> bool {
        match self.config.part() {
            Part::Master => false,
            Part::Slave => self.saved_role.is_none(),
            Part::Member => self.membership.is_none(),
        }
    }

    /// Waits for the peers for as long as it takes. Nothing else may run on this executor.
    pub async fn consult(mut self) -> Result<Self, ReplicationError> {
        let shared = match self.config.part() {
            Part::Member => self.ask_members().await?,
            _ => Some(self.ask_master().await),
        };
        if let (Some(SharedStore { manifest, .. }), None) = (shared, &self.saved_role) {
            // A peer may write a later format than the one that the two have agreed on.
            let format_version = FORMAT_VERSION;
            self.adopted = Some(Manifest {
                format_version,
                ..manifest
            });
            // Before the store: a crash in between must not leave one that looks like a master's.
            self.save_role()?;
        }
        Ok(self)
    }

    /// The manifest that a new store must have.
    pub fn adopted(&self) -> Option<Manifest> {
        self.adopted
    }

    /// The id that this broker registers with while it is not the master.
    pub fn broker_id(&self) -> i64 {
        let number = self.membership.as_ref().map(|it| it.number.0 as i64);
        number.unwrap_or(self.config.broker_id)
    }

    pub fn contacts(&self, config: Arc<BrokerConfig>, manifest: Manifest) -> Contacts {
        let group = self.membership.as_ref().map(|it| it.group.clone());
        let epoch = group.as_ref().map(|it| it.epoch).unwrap_or_default();
        Contacts {
            members: group.map(|it| Arc::new(with_configured_addresses(it, &config))),
            config,
            security: self.security.clone(),
            store: SharedStore { manifest, epoch },
            run: self.run,
        }
    }

    /// Call this with the store locked, before a shard is opened. It blocks.
    pub fn store_opened(&mut self) -> Result<(), ReplicationError> {
        let is_stale =
            self.saved_role.is_none() && SavedRole::exists(&self.config.store_path_root_dir);
        match (self.config.part(), &self.saved_role) {
            (Part::Slave, Some(SavedRole::Master | SavedRole::Restored)) => {
                tracing::warn!(
                    target: LIFECYCLE,
                    "this store was a master's; its topics and groups give way to its new master's"
                );
                // A master writes that log only while it has a slave, so it may be behind the catalog.
                control_log::remove(&self.config)?;
                self.save_role()
            }
            (Part::Member, Some(SavedRole::Slave { .. })) => {
                tracing::info!(target: LIFECYCLE, "this store was a slave's, and joins its master's group");
                // The founder has begun that log anew.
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
        matches!(
            self.first_start(),
            Some(FirstStart::TakeOver | FirstStart::Recover)
        )
    }

    /// Whether the store may lack messages that consumers have seen.
    pub fn may_lack_messages(&self) -> bool {
        self.takes_over() || self.saved_role == Some(SavedRole::Restored)
    }

    /// What the store is once it has the config's part.
    pub(super) fn role(&self) -> SavedRole {
        match (self.membership.clone(), self.config.part()) {
            (Some(mut own), _) => {
                if own.origin == Origin::Survivor {
                    own.origin = Origin::Plain;
                }
                SavedRole::Member(own)
            }
            (None, Part::Slave) => SavedRole::Slave {
                copying: self.adopted.is_some(),
            },
            (None, _) => SavedRole::Master,
        }
    }

    pub(super) fn past(&self) -> Past {
        let Some(own) = &self.membership else {
            return Past::Unknown;
        };
        let first_run = own.group.get(own.number).and_then(|it| it.first_run);
        match own.origin {
            Origin::Slave => Past::Slave,
            _ if self.first_start().is_some() || first_run == Some(self.run) => Past::Nothing,
            _ => Past::Unknown,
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
            (Part::Master, Some(SavedRole::Restored)) => Some(FirstStart::Restore),
            (Part::Member, None | Some(SavedRole::Master | SavedRole::Restored)) => {
                Some(FirstStart::Found)
            }
            (_, Some(SavedRole::Member(own))) if own.origin == Origin::Survivor => {
                Some(FirstStart::Recover)
            }
            _ => None,
        }
    }

    /// A master without a secret accepts only registered brokers, so this registers meanwhile.
    async fn ask_master(&self) -> SharedStore {
        let registration = Registration::new(self.config.clone(), self.security.tls.clone());
        let waiter = Waiter::new();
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
    async fn ask_members(&mut self) -> Result<Option<SharedStore>, ReplicationError> {
        let (holding, origin) = match self.saved_role {
            None => (Holding::Nothing, Origin::Plain),
            Some(SavedRole::Slave { .. }) => (Holding::Copy, Origin::Slave),
            Some(_) => (Holding::Unshared, Origin::Plain),
        };
        let listener = self.listener.as_ref().expect("a member listens");
        let listener = listener.try_clone().map_err(ReplicationError::Socket)?;
        let survey = Survey {
            config: self.config.clone(),
            security: self.security.clone(),
            holding,
            store: Store::id_in(&self.config.store_path_root_dir)?,
            run: self.run,
        };
        let (shared, group) = survey.run(listener).await?;
        let id = self.config.dleger_self_id.clone();
        let number = group
            .named(&id)
            .expect("a survey ends with this member listed")
            .id;
        self.membership = Some(Membership {
            id,
            number,
            group,
            origin,
        });
        Ok(shared)
    }
}

/// Refuses a member's store that the config may not use.
fn check_member(config: &BrokerConfig, own: Membership) -> Result<Membership, ReplicationError> {
    let (root, id) = (config.store_path_root_dir.clone(), own.id.clone());
    if config.part() != Part::Member {
        Err(ReplicationError::StillMember { root, id })
    } else if id != config.dleger_self_id {
        Err(ReplicationError::OtherMember { root, id })
    } else if own.group.get(own.number).is_none() || own.number.0 == 0 {
        Err(ReplicationError::Removed(root, id))
    } else {
        Ok(own)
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
