//! The figures whose number follows only the cores and the shards.

use std::path::PathBuf;
use std::time::Duration;

use corestage_shards::{ShardStats, runtime};

use crate::broker::Broker;
use crate::replication;
use crate::retention::Disk;
use crate::stats::counters::Totals;

pub struct Vitals {
    /// Of all cores.
    pub totals: Totals,
    pub connections: usize,
    /// How long each core has run tasks.
    pub busy: Vec<Duration>,
    pub shards: Vec<ShardStats>,
    pub replication: replication::Status,
    /// The fullest of the shards' filesystems. `None` if they do not tell.
    pub disk: Option<Disk>,
}

impl Vitals {
    pub async fn take(broker: &Broker) -> Self {
        let histories = broker.stats.history_by_core(0).await;
        let directories = broker
            .router
            .ask_shards(|shard| shard.directory().to_owned())
            .await;
        Self {
            totals: broker.stats.totals().await,
            connections: broker.stats.load().await.connections,
            replication: replication::status(&broker.replication).await,
            busy: Vec::from_iter(histories.iter().map(|it| it.now.busy)),
            shards: broker.router.ask_shards(|shard| shard.stats()).await,
            disk: runtime::blocking(move || fullest_disk(&directories)).await,
        }
    }
}

fn fullest_disk(directories: &[PathBuf]) -> Option<Disk> {
    let disks = directories
        .iter()
        .filter_map(|it| crate::retention::disk(it).ok()?);
    let used = |it: &Disk| it.used_bytes as f64 / (it.used_bytes as f64 + it.free_bytes as f64);
    disks.max_by(|first, second| used(first).total_cmp(&used(second)))
}
