//! The figures whose number follows only the cores and the shards.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::{LatencyHistogram, ShardStats, runtime};

use crate::broker::Broker;
use crate::replication;
use crate::retention::Disk;
use crate::stats::Stats;
use crate::stats::counters::{Requests, Totals};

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
        let cores = broker
            .router
            .ask_all(|it: &Rc<Stats>| it.counters.read().totals.clone());
        let histories = broker.stats.history_by_core(0).await;
        let directories = broker
            .router
            .ask_shards(|shard| shard.directory().to_owned())
            .await;
        let mut vitals = Self {
            totals: Totals::default(),
            connections: broker.stats.load().await.connections,
            replication: replication::status(&broker.replication).await,
            busy: Vec::from_iter(histories.iter().map(|it| it.now.busy)),
            shards: broker.router.ask_shards(|shard| shard.stats()).await,
            disk: runtime::blocking(move || fullest_disk(&directories)).await,
        };
        for totals in cores.await {
            let sum = &mut vitals.totals;
            add_requests(&mut sum.sends, totals.sends);
            add_requests(&mut sum.pulls, totals.pulls);
            add_requests(&mut sum.send_backs, totals.send_backs);
            add_times(&mut sum.send_latency, &totals.send_latency);
        }
        vitals
    }
}

fn fullest_disk(directories: &[PathBuf]) -> Option<Disk> {
    let disks = directories
        .iter()
        .filter_map(|it| crate::retention::disk(it).ok()?);
    let used = |it: &Disk| it.used_bytes as f64 / (it.used_bytes as f64 + it.free_bytes as f64);
    disks.max_by(|first, second| used(first).total_cmp(&used(second)))
}

fn add_requests(sum: &mut Requests, more: Requests) {
    sum.in_flight += more.in_flight;
    sum.moved += more.moved;
    sum.empty += more.empty;
    for (code, count) in more.refused {
        *sum.refused.entry(code).or_default() += count;
    }
}

fn add_times(sum: &mut LatencyHistogram, more: &LatencyHistogram) {
    sum.total += more.total;
    for (sum, more) in sum.counts.iter_mut().zip(more.counts) {
        *sum += more;
    }
}
