//! The broker at a glance. This is polled every second, so it reads no table of names.

use std::time::Duration;

use corestage_shards::{LatencyHistogram, ShardId, ShardStats};
use serde_json::{Value, json};

use crate::broker::Broker;
use crate::metadata::MetadataStore;
use crate::monitor;
use crate::monitor::metrics::Vitals;
use crate::stats::{self, History, Sample};

pub(super) async fn overview(broker: &Broker) -> Value {
    let (config, vitals) = (broker.config(), Vitals::take(broker).await);
    let history = broker.stats.history(stats::LATENCY_SECONDS_MAX).await;
    let latency = broker.stats.send_latency(0).await;
    let seconds = history.seconds.windows(2);
    let seconds =
        seconds.map(|it| second(&it[1].since(&it[0]), latency.get(&it[0].uptime.as_secs())));
    let shards = ShardId::all(broker.router.shard_count).zip(&vitals.shards);
    let loads: Vec<_> = broker
        .stats
        .history_by_core(1)
        .await
        .iter()
        .map(load)
        .collect();
    let shards = shards.map(|(id, stats)| {
        let core = broker.router.core_of(id).0;
        shard(id, core, loads[core], stats)
    });
    let metadata = broker.router.service::<MetadataStore>();
    let catalog = metadata.catalog();
    json!({
        "broker": config.broker_name,
        "cluster": config.broker_cluster_name,
        "address": config.advertised_addr(),
        "version": env!("CARGO_PKG_VERSION"),
        "uptimeSeconds": stats::uptime().as_secs_f64(),
        "problems": monitor::problems(broker, &vitals.shards, &vitals.replication),
        "replication": vitals.replication,
        "connections": vitals.connections,
        "topics": catalog.topics().len(),
        "groups": catalog.groups().len(),
        "disk": vitals.disk.map(|it| json!({"usedBytes": it.used_bytes, "freeBytes": it.free_bytes})),
        "seconds": Vec::from_iter(seconds),
        "shards": Vec::from_iter(shards),
    })
}

/// The share of the last whole second in which a core ran tasks.
fn load(history: &History) -> f64 {
    match &history.seconds[..] {
        [.., before, last] => last.since(before).busy.as_secs_f64().min(1.0),
        _ => 0.0,
    }
}

fn second(sample: &Sample, latency: Option<&LatencyHistogram>) -> Value {
    json!({
        "messagesIn": sample.sent.messages,
        "messagesOut": sample.pulled.messages,
        "bytesIn": sample.sent.bytes,
        "bytesOut": sample.pulled.bytes,
        "p50Millis": latency.and_then(|it| quantile_millis(it, 0.5)),
        "p99Millis": latency.and_then(|it| quantile_millis(it, 0.99)),
    })
}

fn shard(id: ShardId, core: usize, load: f64, stats: &ShardStats) -> Value {
    json!({
        "id": id,
        "core": core,
        "load": load,
        "messages": stats.queued_messages,
        "logBytes": stats.log_end - stats.log_start,
        "queues": stats.queues,
        "syncP99Millis": quantile_millis(&stats.sync_latency, 0.99),
        "cacheHits": stats.tail_hits + stats.block_hits,
        "cacheMisses": stats.block_misses,
        "parkedPulls": stats.parked_pulls,
        "pendingTimers": stats.pending_timers,
        "openTransactions": stats.open_transactions,
        "damageReports": stats.damage_reports,
    })
}

fn quantile_millis(times: &LatencyHistogram, share: f64) -> Option<f64> {
    Some(
        times
            .quantile(share)?
            .div_duration_f64(Duration::from_millis(1)),
    )
}
