//! What a broker with a store needs in order to call the other replicas. It exists before the shards are open.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use corestage_shards::env::{Env, Io};
use corestage_shards::replica::{Copies, MemberId, Members, Replica, SlaveId, Wire};
use corestage_shards::store::StoreId;
use corestage_shards::{ShardConfig, ShardError, ShardId};

use super::handshake::{self, HandshakeError};
use super::identity::{Holding, Identity, Purpose, SharedStore};
use super::link::Link;
use crate::auth::Security;
use crate::config::{BrokerConfig, Part};
use crate::tls::Transport;

#[derive(Clone)]
pub struct Contacts {
    pub(super) config: Arc<BrokerConfig>,
    pub(super) security: Security,
    pub(super) store: SharedStore,
    /// Tells this run of the broker from others.
    pub(super) run: u64,
    /// In a Raft group: the last that the control log is known to have committed.
    pub(super) members: Option<Arc<Members>>,
}

/// The other copies of one shard.
pub(super) struct ShardCopies(pub Rc<Contacts>, pub ShardId);

impl Contacts {
    /// Opens a shard. A member first fetches whatever damage would keep that from opening.
    pub async fn open(&self, env: Env, config: ShardConfig) -> Result<Rc<Replica>, ShardError> {
        let copies = ShardCopies(Rc::new(self.clone()), config.id);
        let ids = self.members.iter().flat_map(|it| it.ids());
        let others = Vec::from_iter(ids.filter(|&id| Some(id) != self.config.member_id()));
        match others.is_empty() {
            true => Replica::open(env, config).await,
            false => Replica::open_healing(env, config, &copies, &others).await,
        }
    }

    pub fn store_id(&self) -> StoreId {
        self.store.manifest.store_id
    }

    pub(super) fn identity(&self, purpose: Purpose) -> Identity {
        let mut identity = Identity::new(&self.config, Holding::Shared(self.store));
        (identity.run, identity.purpose) = (Some(self.run), purpose);
        identity.slave = (self.config.part() == Part::Slave).then_some(SlaveId {
            broker_id: self.config.broker_id,
            run: self.run,
        });
        identity
    }

    pub(super) fn address_of(&self, member: MemberId) -> Option<&str> {
        Some(&self.members.as_ref()?.get(member)?.address)
    }

    /// For the log.
    pub(super) fn name_of(&self, member: MemberId) -> String {
        let listing = self.members.as_ref().and_then(|it| it.get(member));
        listing.map_or_else(|| format!("number {member}"), |it| it.name.clone())
    }

    /// Connects to a peer that holds a copy of this store.
    pub(super) async fn dial(
        &self,
        address: &str,
        shard: ShardId,
        purpose: Purpose,
    ) -> Result<(Transport, Identity), HandshakeError> {
        let ours = self.identity(purpose);
        let dial = handshake::dial(&self.config, &self.security, &ours, address, shard);
        let (stream, theirs) = dial.await?;
        theirs.store()?.check(&self.store)?;
        Ok((stream, theirs))
    }

    pub(super) async fn dial_member(
        &self,
        member: MemberId,
        shard: ShardId,
        purpose: Purpose,
    ) -> Result<Transport, HandshakeError> {
        let address = self.address_of(member).ok_or(HandshakeError::NotJoined)?;
        let (stream, theirs) = self.dial(address, shard, purpose).await?;
        theirs.check_member(member).map(|()| stream)
    }
}

impl Copies for ShardCopies {
    fn connect(&self, to: MemberId) -> Io<'_, Box<dyn Wire>> {
        Box::pin(async move {
            let dialled = self.0.dial_member(to, self.1, Purpose::Fetch).await;
            let link = Link::new(dialled.map_err(io::Error::other)?, Part::Member);
            Ok(Box::new(link) as Box<dyn Wire>)
        })
    }
}

/// `dLegerPeers` has the last word on the address of each member that it names.
pub(super) fn with_configured_addresses(mut members: Members, config: &BrokerConfig) -> Members {
    for listing in &mut members.list {
        if let Some(configured) = config.members().find(|it| it.name == listing.name) {
            listing.address.clone_from(&configured.address);
        }
    }
    members
}
