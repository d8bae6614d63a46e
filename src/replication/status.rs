//! How this broker stands in its group, for operators.

use std::rc::Rc;

use corestage_shards::replica::Confirmer;
use serde::Serialize;

use super::{ConfirmingSlave, ReplicatedShard, slaves};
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
    /// Why this replica does not follow its master, or the control log is not being applied or written.
    pub fault: Option<String>,
    /// This slave holds messages that its master does not.
    pub has_diverged: bool,
    /// Until then it answers no question about offsets, locks or members.
    pub has_caught_up: bool,
    /// Whether a Raft member could serve as the master.
    pub is_fit: Option<bool>,
    /// A master's.
    pub slaves: Vec<SlaveStatus>,
    /// The last that this broker has heard of, in a group with a `SYNC_MASTER`.
    pub confirming_slave: Option<ConfirmingSlave>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SlaveStatus {
    pub broker_id: i64,
    /// Over all shards. `None` unless it follows on them all.
    pub lag_bytes: Option<u64>,
}

impl Status {
    pub const ROLES: [&str; 4] = ["master", "slave", "leader", "follower"];
}

struct ShardStatus {
    term: u64,
    lag_bytes: Option<u64>,
    peers: usize,
    fault: Option<String>,
    has_diverged: bool,
    is_fit: Option<bool>,
}

/// May be called on any core.
pub async fn status(replication: &Replication) -> Status {
    let router = &replication.router;
    let of_shards =
        |it: &Rc<Replication>| Vec::from_iter(it.message_shards().iter().map(|it| of_shard(it)));
    let shards = Vec::from_iter(router.ask_all(of_shards).await.into_iter().flatten());
    let of_log = async |it: Rc<Replication>| {
        let log = it.control_log()?;
        // A slave confirms the record before it reads it. If it cannot be read, the log has a fault to show.
        if it.part == Part::Slave {
            let _ = log.read_confirming_slave().await;
        }
        Some((log.fault(), log.confirming_slave()))
    };
    let (control_fault, confirming_slave) =
        router.call(CONTROL_CORE, of_log).await.unwrap_or_default();
    let confirmer = |it: &Rc<Replication>| it.choice.confirmer();
    let confirmer = router.ask(CONTROL_CORE, confirmer).await;
    let has_caught_up = super::has_caught_up(replication).await;
    let slaves = slaves::connected(replication).await;
    let slave_lags = slaves.iter().filter_map(|it| it.lag_bytes);
    let (lag_bytes, peers) = match replication.part {
        Part::Master => (slave_lags.clone().min(), slave_lags.count()),
        Part::Slave | Part::Member => (
            shards.iter().map(|it| it.lag_bytes).sum(),
            shards.iter().map(|it| it.peers).min().unwrap_or(0),
        ),
    };
    let [master, slave, leader, follower] = Status::ROLES;
    let is_master = router.role.is_master();
    let worst = shards
        .iter()
        .max_by_key(|it| (it.has_diverged, it.fault.is_some()));
    // The slave with that id may have been emptied since, and this may be it.
    let is_still_true = |named: &ConfirmingSlave| {
        let mut namesakes = slaves
            .iter()
            .filter(|it| it.id.broker_id == named.broker_id);
        has_caught_up
            && namesakes.all(|it| it.has_all_confirmed || confirmer == Confirmer::Slave(it.id))
    };
    let confirming_slave = confirming_slave.filter(is_still_true);
    // A slave that has restarted is there twice for a moment.
    let by_id = slaves.chunk_by(|a, b| a.id.broker_id == b.id.broker_id);
    let slaves = by_id.map(|runs| SlaveStatus {
        broker_id: runs[0].id.broker_id,
        lag_bytes: runs.iter().filter_map(|it| it.lag_bytes).max(),
    });
    Status {
        role: match (replication.part, is_master) {
            (Part::Master, _) => master,
            (Part::Slave, _) => slave,
            (Part::Member, true) => leader,
            (Part::Member, false) => follower,
        },
        broker_id: match is_master {
            true => MASTER_ID,
            false => router.config().broker_id,
        },
        term: shards.iter().map(|shard| shard.term).max().unwrap_or(0),
        lag_bytes,
        peers,
        fault: worst
            .and_then(|shard| shard.fault.clone())
            .or(control_fault),
        has_diverged: worst.is_some_and(|shard| shard.has_diverged),
        has_caught_up,
        is_fit: shards.first().and_then(|it| it.is_fit),
        slaves: slaves.collect(),
        confirming_slave,
    }
}

fn of_shard(shard: &ReplicatedShard) -> ShardStatus {
    let progress = shard.replica.progress();
    let (term, lag_bytes, peers) = match shard.member.get().map(|it| it.status()) {
        Some(status) => (
            status.term,
            status.leader.map(|_| status.lag_bytes),
            shard.links.count(&status.members),
        ),
        None => (
            progress.term,
            progress.lag_bytes,
            progress.lag_bytes.iter().count(),
        ),
    };
    let is_stuck = progress.lacks_space && !shard.replica.shard().is_leading();
    let lacks_space = is_stuck.then(|| format!(
        "{shard} has no space for another segment, and cannot keep up; a replica deletes only what its master has deleted, so add space"
    ));
    ShardStatus {
        term,
        lag_bytes,
        peers,
        fault: lacks_space
            .filter(|_| !shard.has_diverged.get())
            .or(shard.fault.borrow().clone()),
        has_diverged: shard.has_diverged.get(),
        is_fit: shard.member.get().map(|it| it.is_fit()),
    }
}
