//! The series of the broker as a whole.

use std::collections::BTreeMap;

use std::time::Duration;

use super::page::Labels;
use super::{Monitor, Page, Vitals};
use crate::metadata::MetadataStore;
use crate::protocol::code_label;
use crate::retention::Retention;
use crate::stats::counters::Totals;
use crate::{monitor, stats};

pub(super) fn write(page: &mut Page, monitor: &Monitor, vitals: &Vitals) {
    write_state(page, monitor, vitals);
    write_requests(page, &vitals.totals);
    write_storage(page, vitals);
}

fn write_state(page: &mut Page, monitor: &Monitor, vitals: &Vitals) {
    let (broker, config) = (&monitor.broker, monitor.broker.config());
    let metadata = broker.router.service::<MetadataStore>();
    page.gauge(
        "corestage_build_info",
        "Always 1; the label has the release.",
    )
    .put(&[("version", &env!("CARGO_PKG_VERSION"))], 1.0);
    let name_servers = metadata.registration.name_servers();
    let registered = name_servers.iter().filter(|(_, has_routes)| *has_routes);
    let is_ready = monitor::problems(broker, &vitals.shards, &vitals.replication).is_empty();
    let refuses =
        broker.retention.sends_refused().is_some() || vitals.shards.iter().any(|it| it.disk_full);
    let mut gauge = |name, help, value| page.gauge(name, help).put(&[], value);
    gauge(
        "corestage_start_time_seconds",
        "When the broker started, since the Unix epoch.",
        stats::boot_time().0 as f64 / 1e3,
    );
    gauge(
        "corestage_ready",
        "1 while the broker is ready.",
        is_ready.into(),
    );
    gauge(
        "corestage_disk_full",
        "1 while sends are refused for lack of space.",
        refuses.into(),
    );
    gauge(
        "corestage_connections",
        "Open client connections.",
        vitals.connections as f64,
    );
    gauge(
        "corestage_connections_max",
        "The setting maxConnections.",
        config.max_connections as f64,
    );
    gauge(
        "corestage_name_servers",
        "Name servers that the broker registers with.",
        name_servers.len() as f64,
    );
    gauge(
        "corestage_name_servers_registered",
        "Name servers that have the broker's routes.",
        registered.count() as f64,
    );
    gauge(
        "rocketmq_broker_permission",
        "The setting brokerPermission: 4 to read plus 2 to write.",
        config.broker_permission.into(),
    );
    gauge(
        "rocketmq_topic_number",
        "Topics.",
        metadata.catalog().topics().len() as f64,
    );
    gauge(
        "rocketmq_consumer_group_number",
        "Consumer groups.",
        metadata.catalog().groups().len() as f64,
    );
    let help = "Bytes of log that unread messages keep, while the disk is filling.";
    let mut family = page.gauge("corestage_retention_held_bytes", help);
    for (holder, bytes) in broker.router.service::<Retention>().space_holders() {
        let group = holder.group.as_ref().map_or("", |group| group.as_str());
        let labels: Labels = &[("topic", &holder.topic), ("consumer_group", &group)];
        family.put(labels, bytes as f64);
    }
}

fn write_requests(page: &mut Page, totals: &Totals) {
    let kinds = [
        ("send", &totals.sends),
        ("pull", &totals.pulls),
        ("send_back", &totals.send_backs),
    ];
    let help = "Requests that await their answer, long polls included.";
    let mut family = page.gauge("rocketmq_processor_watermark", help);
    for (kind, requests) in &kinds {
        family.put(&[("processor", kind)], requests.in_flight as f64);
    }
    let mut family = page.counter("corestage_requests_total", "Requests that were answered.");
    for (kind, requests) in &kinds {
        let refused = requests.refused.values().sum();
        let results = [
            ("success", requests.moved.requests),
            ("empty", requests.empty),
            ("refused", refused),
        ];
        for (result, count) in results {
            family.put(&[("request", kind), ("result", &result)], count as f64);
        }
    }
    let mut family = page.counter(
        "corestage_refusals_total",
        "Refused requests, by the code of the answer.",
    );
    for (kind, requests) in &kinds {
        let mut by_code = BTreeMap::<_, u64>::new();
        for (&error, count) in &requests.refused {
            *by_code.entry(code_label(error)).or_default() += count;
        }
        for (code, count) in &by_code {
            family.put(
                &[("request", kind), ("response_code", &code)],
                *count as f64,
            );
        }
    }
    let help = "From the arrival of a send until it is as safe as promised, in milliseconds.";
    page.histogram("rocketmq_rpc_latency", help).put_times(
        &[
            ("protocol_type", &"remoting"),
            ("request_code", &"send_message_v2"),
            ("response_code", &"success"),
            ("is_long_polling", &false),
            ("result", &"success"),
        ],
        &totals.send_latency,
        Duration::from_millis(1),
    );
}

fn write_storage(page: &mut Page, vitals: &Vitals) {
    let shards = || vitals.shards.iter();
    let kept: u64 = shards().map(|it| it.log_end - it.log_start).sum();
    let unsynced: u64 = shards().map(|it| it.log_end - it.log_synced).sum();
    let mut storage = |name, help, bytes: u64| {
        page.gauge(name, help).put(
            &[("storage_type", &"local"), ("storage_medium", &"disk")],
            bytes as f64,
        );
    };
    storage("rocketmq_storage_size", "Bytes in the logs.", kept);
    storage(
        "rocketmq_storage_flush_behind_bytes",
        "Bytes accepted and not yet synced.",
        unsynced,
    );
    if let Some(disk) = vitals.disk {
        page.gauge(
            "corestage_disk_used_bytes",
            "Used on the fullest of the logs' filesystems.",
        )
        .put(&[], disk.used_bytes as f64);
        page.gauge(
            "corestage_disk_free_bytes",
            "Available on the fullest of the logs' filesystems.",
        )
        .put(&[], disk.free_bytes as f64);
    }
}
