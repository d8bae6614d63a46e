//! The series of each shard and each core.

use std::time::Duration;

use corestage_shards::{ShardId, ShardStats};

use super::page::Family;
use super::{Page, Vitals};
use crate::broker::Broker;

/// A family's name and help, and its value on one shard.
type Column = (&'static str, &'static str, fn(&ShardStats) -> f64);

#[rustfmt::skip]
const COUNTERS: [Column; 6] = [
    ("messages_total", "Messages that entered a queue.", |it| it.queued_messages as f64),
    ("message_bytes_total", "Bytes of the records that entered a queue.", |it| it.queued_bytes as f64),
    ("tail_hits_total", "Entries read from the log's tail in memory.", |it| it.tail_hits as f64),
    ("cache_hits_total", "Blocks found in the cache.", |it| it.block_hits as f64),
    ("cache_misses_total", "Blocks read from the disk.", |it| it.block_misses as f64),
    ("damage_reports_total", "Times that a segment or an index was found damaged.", |it| it.damage_reports as f64),
];

#[rustfmt::skip]
const GAUGES: [Column; 9] = [
    ("log_bytes", "Bytes in the log.", |it| (it.log_end - it.log_start) as f64),
    ("segments", "Segments of the log.", |it| it.segments as f64),
    ("queues", "Queues that have been written to.", |it| it.queues as f64),
    ("waiting_appends", "Appends that wait for the disk to catch up.", |it| it.waiting_appends as f64),
    ("append_wait_seconds", "How long the first waiting append has waited.", |it| it.longest_wait.as_secs_f64()),
    ("parked_pulls", "Long polls that wait for a message.", |it| it.parked_pulls as f64),
    ("pending_timers", "Delayed messages that are yet to be delivered.", |it| it.pending_timers as f64),
    ("open_transactions", "Half messages with no verdict.", |it| it.open_transactions as f64),
    ("unreadable_held_messages", "Delayed and half messages that could not be read, and are tried again.", |it| it.unreadable_held as f64),
];

pub(super) fn write(page: &mut Page, broker: &Broker, vitals: &Vitals) {
    let help = "Time that the core's executor has spent running tasks.";
    let mut family = page.counter("corestage_core_busy_seconds_total", help);
    for (id, busy) in vitals.busy.iter().enumerate() {
        family.put(&[("core", &id)], busy.as_secs_f64());
    }

    let shards = || ShardId::all(broker.router.shard_count).zip(&vitals.shards);
    let fill = |mut family: Family<'_>, value: fn(&ShardStats) -> f64| {
        for (id, stats) in shards() {
            family.put(
                &[("shard", &id), ("core", &broker.router.core_of(id).0)],
                value(stats),
            );
        }
    };
    for (name, help, value) in COUNTERS {
        fill(
            page.counter(&format!("corestage_shard_{name}"), help),
            value,
        );
    }
    for (name, help, value) in GAUGES {
        fill(page.gauge(&format!("corestage_shard_{name}"), help), value);
    }
    let help = "How long a sync of the log takes.";
    let mut family = page.histogram("corestage_shard_sync_duration_seconds", help);
    for (id, stats) in shards() {
        family.put_times(
            &[("shard", &id), ("core", &broker.router.core_of(id).0)],
            &stats.sync_latency,
            Duration::from_secs(1),
        );
    }
}
