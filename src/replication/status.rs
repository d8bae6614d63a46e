//! How this broker stands in its group, for operators.

use std::rc::Rc;

use serde::Serialize;

use super::ReplicatedShard;
use crate::config::Part;
use crate::model::MASTER_ID;
use crate::replication::Replication;
use crate::router::CONTROL_CORE;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// One of [`Status::ROLES`].
    pub role: &'static str,
    /// The id that the broker registers with now.
    pub broker_id: i64,
    /// The highest of the shards' terms.
    pub term: u64,
    /// Over all shards: how far a slave or follower is behind, a master's best slave, or a leader's
    /// last follower. `None` while some shard has nobody to compare itself with.
    pub lag_bytes: Option<u64>,
    /// The other replicas that every shard is connected to.
    pub peers: usize,
    /// Why a slave does not follow its master, or the control log is not being applied or written.
    pub fault: Option<String>,
    /// This slave holds messages that its master does not.
    pub has_diverged: bool,
}

impl Status {
    pub const ROLES: [&str; 4] = ["master", "slave", "leader", "follower"];
}

struct LaneStatus {
    term: u64,
    lag_bytes: Option<u64>,
    peers: usize,
    fault: Option<String>,
    has_diverged: bool,
}

/// May be called on any core.
pub async fn status(replication: &Replication) -> Status {
    let look = |replication: &Rc<Replication>| {
        let shards = replication.message_shards();
        Vec::from_iter(shards.iter().map(|shard| look_at(shard, replication.part)))
    };
    let shards = Vec::from_iter(replication.router.ask_all(look).await.into_iter().flatten());
    let control_fault = |replication: &Rc<Replication>| replication.control_log()?.fault();
    let control_fault = replication.router.ask(CONTROL_CORE, control_fault).await;
    let [master, slave, leader, follower] = Status::ROLES;
    let is_master = replication.router.role.is_master();
    let worst = shards
        .iter()
        .max_by_key(|it| (it.has_diverged, it.fault.is_some()));
    Status {
        role: match (replication.part, is_master) {
            (Part::Master, _) => master,
            (Part::Slave, _) => slave,
            (Part::Member, true) => leader,
            (Part::Member, false) => follower,
        },
        broker_id: match is_master {
            true => MASTER_ID,
            false => replication.router.config().broker_id,
        },
        term: shards.iter().map(|shard| shard.term).max().unwrap_or(0),
        lag_bytes: shards.iter().map(|shard| shard.lag_bytes).sum(),
        peers: shards.iter().map(|shard| shard.peers).min().unwrap_or(0),
        fault: worst
            .and_then(|shard| shard.fault.clone())
            .or(control_fault),
        has_diverged: worst.is_some_and(|shard| shard.has_diverged),
    }
}

fn look_at(shard: &ReplicatedShard, part: Part) -> LaneStatus {
    let progress = shard.replica.progress();
    let (term, lag_bytes, peers) = match (shard.member.get(), part) {
        (Some(member), _) => {
            let status = member.status();
            let lag_bytes = status.leader.map(|_| status.lag_bytes);
            (status.term, lag_bytes, shard.links.count())
        }
        (None, Part::Slave) => {
            let peers = progress.lag_bytes.iter().count();
            (progress.term, progress.lag_bytes, peers)
        }
        (None, _) => (progress.term, progress.lag_bytes, progress.slaves),
    };
    LaneStatus {
        term,
        lag_bytes,
        peers,
        fault: shard.fault.borrow().clone(),
        has_diverged: shard.has_diverged.get(),
    }
}
