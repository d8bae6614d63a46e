//! A master's slaves over all its shards, and the choice of the one that confirms a `SYNC_MASTER`'s sends.
//!
//! - One slave confirms at a time, on every shard and on the control log. So that slave has all that got `SEND_OK`.
//! - Another takes its place only once it has all that was confirmed. Nothing is confirmed while that is checked.
//! - The control log names the slave before it confirms a send, so the slaves can tell which it was once the master
//!   is gone. A slave that has this record also has every topic and group before it.
//! - A slave that does not confirm a change of topics or groups loses its place, before any send can depend on the change.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::replica::{Confirmer, SlaveId};
use corestage_shards::signal::Semaphore;
use corestage_shards::{Timestamp, runtime};
use serde::{Deserialize, Serialize};

use super::Replication;
use super::control_log::ControlLog;

const CHECK_PERIOD: Duration = Duration::from_millis(50);
/// A slave that keeps a send waiting this long, or for a quarter of `slaveTimeout`, gives way to one that is further.
const STALL_PATIENCE: Duration = Duration::from_millis(500);
/// How long nothing is confirmed while the next slave gets what the last one has confirmed.
const SWITCH_PATIENCE: Duration = Duration::from_millis(500);
const SWITCH_CHECK_PERIOD: Duration = Duration::from_millis(5);
/// For this many checks sends wait for a slave that is not connected on every shard. Each shard dials by itself.
const CONNECTING_CHECKS_MAX: u32 = 40;

/// The slave that has all that got `SEND_OK`. Its JSON form is part of the store format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConfirmingSlave {
    pub broker_id: i64,
    /// Later than that of any slave before it, whatever the clock does.
    pub since: Timestamp,
}

/// A slave that is connected on at least one shard.
#[derive(Clone, Copy)]
pub(super) struct Slave {
    pub id: SlaveId,
    /// Over all shards and the control log. `None` unless it is connected on them all.
    pub lag_bytes: Option<u64>,
    pub has_all_confirmed: bool,
}

/// In the order of their broker ids. May be called on any core.
pub(super) async fn connected(replication: &Replication) -> Vec<Slave> {
    let list = |it: &Rc<Replication>| {
        let shards = it.shards().into_iter();
        Vec::from_iter(shards.map(|shard| shard.replica.shard().slave_progress()))
    };
    let mut by_slave = BTreeMap::<_, Vec<_>>::new();
    for mut shard in replication.router.ask_all(list).await.concat() {
        shard.sort_by_key(|it| (it.id, it.lag_bytes));
        shard.dedup_by_key(|it| it.id);
        for progress in shard {
            by_slave.entry(progress.id).or_default().push(progress);
        }
    }
    let slaves = by_slave.into_iter().map(|(id, shards)| {
        let is_everywhere = shards.len() > replication.router.shard_count;
        Slave {
            id,
            lag_bytes: is_everywhere.then(|| shards.iter().map(|it| it.lag_bytes).sum()),
            has_all_confirmed: is_everywhere && shards.iter().all(|it| it.has_all_confirmed),
        }
    });
    slaves.collect()
}

/// What the control core has told the shards.
pub(super) struct Choice {
    confirmer: Cell<Confirmer>,
    /// Held while it is changed.
    turn: Semaphore,
}

impl Choice {
    pub fn new() -> Self {
        Self {
            confirmer: Cell::default(),
            turn: Semaphore::new(1),
        }
    }

    pub fn confirmer(&self) -> Confirmer {
        self.confirmer.get()
    }

    /// On return no slave confirms a send, until it has all that the control log holds now.
    pub async fn revoke(&self, replication: &Replication) {
        let _turn = self.turn.acquire().await;
        if matches!(self.confirmer.get(), Confirmer::Slave(_)) {
            self.set(replication, Confirmer::Undecided).await;
        }
    }

    /// Runs on a `SYNC_MASTER` from when its first slave calls.
    pub async fn keep_choosing(replication: Rc<Replication>, log: Rc<ControlLog>) {
        let (choice, mut connecting_checks) = (&replication.choice, 0u32);
        while replication.tasks.sleep(CHECK_PERIOD).await {
            let _turn = choice.turn.acquire().await;
            let (config, slaves) = (replication.router.config(), connected(&replication).await);
            let confirmer = choice.confirmer.get();
            let current = slaves
                .iter()
                .find(|it| confirmer == Confirmer::Slave(it.id));
            let lag_to_beat = match current.and_then(|it| it.lag_bytes) {
                Some(_) if !is_stalled(&replication).await => continue,
                lag => lag.unwrap_or(u64::MAX),
            };
            let lag_to_beat = lag_to_beat.min(config.ha_slave_fallbehind_max.max(1));
            let lags = slaves.iter().filter_map(|it| Some((it.lag_bytes?, it.id)));
            let best = lags.min().filter(|&(lag, _)| lag < lag_to_beat);
            connecting_checks = match best.is_some() || slaves.is_empty() {
                true => 0,
                false => connecting_checks.saturating_add(1),
            };
            match best {
                Some((_, id)) if log.is_complete() => choice.switch(&replication, &log, id).await,
                _ if current.is_some() => {}
                _ if connecting_checks > CONNECTING_CHECKS_MAX => {
                    choice.set(&replication, Confirmer::Nobody).await
                }
                _ => choice.set(&replication, Confirmer::Undecided).await,
            }
        }
    }

    async fn switch(&self, replication: &Replication, log: &ControlLog, id: SlaveId) {
        let before = self.confirmer.get();
        self.set(replication, Confirmer::Undecided).await;
        let has_all = async {
            let is_ready = |it: &Slave| it.id == id && it.has_all_confirmed;
            while !connected(replication).await.iter().any(is_ready) {
                runtime::sleep(SWITCH_CHECK_PERIOD).await;
            }
        };
        if runtime::timeout(SWITCH_PATIENCE, has_all).await.is_none() {
            return self.set(replication, before).await;
        }
        log.shard
            .replica
            .shard()
            .set_confirmer(Confirmer::Slave(id));
        if !log.name_confirming_slave(id.broker_id).await {
            return self.set(replication, Confirmer::Undecided).await;
        }
        self.set(replication, Confirmer::Slave(id)).await;
        tracing::info!(
            "the slave with brokerId {} confirms sends from now on, and has all that got SEND_OK",
            id.broker_id
        );
    }

    async fn set(&self, replication: &Replication, confirmer: Confirmer) {
        if let Some(log) = replication.control_log() {
            // An image is written in many appends, and no slave is chosen before its end.
            let is_waiting_useless = confirmer == Confirmer::Undecided && !log.is_complete();
            log.shard
                .replica
                .shard()
                .set_confirmer(match is_waiting_useless {
                    true => Confirmer::Nobody,
                    false => confirmer,
                });
        }
        if self.confirmer.replace(confirmer) != confirmer {
            let router = &replication.router;
            router
                .ask_shards(move |it| it.set_confirmer(confirmer))
                .await;
        }
    }
}

async fn is_stalled(replication: &Replication) -> bool {
    let waits = replication.router.ask_shards(|it| it.slave_wait()).await;
    let patience = STALL_PATIENCE.min(replication.router.config().slave_timeout / 4);
    waits.into_iter().any(|wait| wait > patience)
}
