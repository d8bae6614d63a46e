//! How a member that is in no Raft group yet finds its own, by asking those that `dLegerPeers` names.
//!
//! | It holds | The others hold | Then |
//! |---|---|---|
//! | nothing, or a slave's copy | a group's store | it joins, as soon as that group lists its name |
//! | nothing | nothing | the first in the list founds the group, and all vote; unless a member that is not in the list calls |
//! | a master's store | nothing, or slaves' copies | it founds the group as its only voter, so that it serves at once |
//! | a master's store | any other store | it is refused |

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::replica::Members;
use corestage_shards::runtime;
use corestage_shards::store::StoreId;
use futures_lite::future::or;
use futures_util::future::join_all;

use super::handshake::{self, HandshakeError};
use super::identity::{Holding, Identity, SharedStore};
use super::listener::{Caller, ReplicaListener};
use super::saved_role::new_epoch;
use super::{CONTROL_SHARD, ReplicationError};
use crate::auth::Security;
use crate::config::{BrokerConfig, GroupMember};
use crate::logging::LIFECYCLE;
use crate::warnings::RepeatedWarnings;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Peers that are started together need this long to find each other, and get no warning for it.
const QUIET_START: Duration = Duration::from_secs(2);
/// The members of an existing group call each other at least once a second.
const CALL_PATIENCE: Duration = Duration::from_millis(2500);

#[derive(Clone)]
pub(super) struct Survey {
    pub config: Arc<BrokerConfig>,
    pub security: Security,
    pub holding: Holding,
    pub store: Option<StoreId>,
    pub run: u64,
}

/// The group, with its store unless this member founds it.
type Found = (Option<SharedStore>, Members);

impl Survey {
    /// It answers the others meanwhile, and ends only with a group that lists this member.
    pub async fn run(&self, listener: runtime::Listener) -> Result<Found, ReplicationError> {
        let last_call = Rc::new(Cell::new(None));
        let (own, called) = (self.clone(), last_call.clone());
        let on_call = move |caller: Caller| {
            let (own, called) = (own.clone(), called.clone());
            // The caller reports what goes wrong.
            runtime::spawn(async move {
                let ours = own.identity();
                let answered = handshake::answer(&own.config, &own.security, &ours, &caller).await;
                if answered.is_ok_and(|(_, theirs)| theirs.store().is_ok()) {
                    called.set(Some(caller.ip));
                }
            });
        };
        let answer = async {
            let (config, tls) = (self.config.clone(), self.security.tls.clone());
            let name_servers = config.namesrv_addr.clone();
            let port = ReplicaListener::new(config, tls, move || name_servers.clone(), Vec::new);
            port.serve(listener, std::future::pending(), on_call).await;
            unreachable!("the port is never told to stop")
        };
        let ask = async {
            let waiter = Waiter::new();
            if self.holding == Holding::Nothing && self.config.members().count() == 1 {
                runtime::sleep(CALL_PATIENCE).await;
            }
            loop {
                match (self.ask_all().await?, last_call.get()) {
                    (Ok((None, _)), Some(ip)) if self.holding == Holding::Nothing => {
                        let cause = format!(
                            "a member at {ip} calls from a group that exists already; name that member in dLegerPeers"
                        );
                        waiter.wait("the other members", &cause).await;
                    }
                    (Ok(found), _) => return Ok(found),
                    (Err(cause), _) => waiter.wait("the other members", &cause).await,
                }
            }
        };
        or(ask, answer).await
    }

    fn identity(&self) -> Identity {
        let mut identity = Identity::new(&self.config, self.holding);
        identity.run = Some(self.run);
        identity
    }

    async fn ask(&self, member: &GroupMember) -> Result<Identity, HandshakeError> {
        let ours = self.identity();
        let dial = handshake::dial(
            &self.config,
            &self.security,
            &ours,
            &member.address,
            CONTROL_SHARD,
        );
        let (_, theirs) = dial.await?;
        theirs.check_name(&member.name)?;
        if theirs.store().is_err() {
            theirs.check_founders(&ours)?;
        }
        Ok(theirs)
    }

    /// The inner error is why it must ask again.
    async fn ask_all(&self) -> Result<Result<Found, String>, ReplicationError> {
        let (config, name) = (&self.config, &self.config.dleger_self_id);
        let others = Vec::from_iter(config.members().filter(|it| it.name != *name));
        let answers = join_all(others.iter().map(|it| self.ask(it))).await;
        let (mut groups, mut cause) = (Vec::new(), None);
        for (GroupMember { address, .. }, answer) in others.into_iter().zip(answers) {
            let is_ours = |it: SharedStore| self.store.is_none_or(|id| id == it.manifest.store_id);
            match (self.holding, answer.map(|it| (it.holding, it.members))) {
                (_, Err(error)) => cause = Some(format!("{address}: {error}")),
                (_, Ok((Holding::Nothing, _))) | (Holding::Unshared, Ok((Holding::Copy, _))) => {}
                (Holding::Nothing | Holding::Copy, Ok((Holding::Shared(store), Some(members))))
                    if is_ours(store) =>
                {
                    groups.push((store, members));
                }
                (Holding::Nothing | Holding::Copy, Ok((Holding::Unshared | Holding::Copy, _))) => {
                    cause = Some(format!(
                        "{address} has a store, whose master is to found the group"
                    ));
                }
                _ => {
                    let (root, address) = (config.store_path_root_dir.clone(), address.clone());
                    return Err(ReplicationError::SecondStore { root, address });
                }
            }
        }
        let is_first = config.members().next().is_some_and(|it| it.name == *name);
        let latest = groups.iter().max_by_key(|it| it.1.version);
        Ok(match (latest, cause, self.holding) {
            (Some((store, _)), ..) if groups.iter().any(|it| it.0.check(store).is_err()) => Err(
                "they do not hold the same store, or are from different foundings of the group".to_owned(),
            ),
            (Some((store, members)), ..) if members.is_sound() && members.named(name).is_some() => {
                Ok((Some(*store), members.clone()))
            }
            (Some(_), ..) => Err(self.how_to_be_added()),
            (None, Some(cause), _) => Err(format!("{cause}. If the group exists already, {}", self.how_to_be_added())),
            (None, None, Holding::Copy) => Err(
                "this store was a slave's or has left a Raft group. To found a group from it, first start it once as a master".to_owned(),
            ),
            (None, None, Holding::Nothing) if !is_first => Err("the first member is about to found the group".to_owned()),
            (None, None, _) => Ok((None, self.founding())),
        })
    }

    fn how_to_be_added(&self) -> String {
        let own = self
            .config
            .members()
            .find(|it| it.name == self.config.dleger_self_id);
        let (own, broker) = (
            own.map(GroupMember::to_string).unwrap_or_default(),
            &self.config.broker_name,
        );
        format!("add this member with `corestage member add {own} --broker {broker}`")
    }

    fn founding(&self) -> Members {
        let founders = self
            .config
            .members()
            .map(|it| (it.name.clone(), it.address.clone()));
        let mut members = Members::founding(new_epoch(), founders);
        for listing in &mut members.list {
            listing.is_voter =
                self.holding == Holding::Nothing || listing.name == self.config.dleger_self_id;
        }
        members
    }
}

pub(super) struct Waiter {
    since: Instant,
    has_announced: Cell<bool>,
    warnings: RepeatedWarnings,
}

impl Waiter {
    pub fn new() -> Self {
        Self {
            since: Instant::now(),
            has_announced: Cell::new(false),
            warnings: RepeatedWarnings::default(),
        }
    }

    pub async fn wait(&self, whom: &str, cause: &str) {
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
