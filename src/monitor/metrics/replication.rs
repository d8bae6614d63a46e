//! The broker's place in its group of replicas.

use super::Page;
use crate::replication::Status;

pub(super) fn write(page: &mut Page, status: &Status) {
    let mut roles = page.gauge(
        "corestage_replication_role",
        "1 for the role that the broker has now.",
    );
    for role in Status::ROLES {
        roles.put(&[("role", &role)], (role == status.role).into());
    }
    let mut gauge = |name, help, value| page.gauge(name, help).put(&[], value);
    gauge(
        "corestage_replication_term",
        "The highest of the shards' terms.",
        status.term as f64,
    );
    gauge(
        "corestage_replication_peers",
        "Other replicas that every shard is connected to.",
        status.peers as f64,
    );
    gauge(
        "corestage_replication_diverged",
        "1 while this slave holds messages that its master does not.",
        status.has_diverged.into(),
    );
    let help = "How far this replica, a master's best slave or a leader's last follower is behind; NaN if unknown.";
    gauge(
        "corestage_replication_lag_bytes",
        help,
        status.lag_bytes.map_or(f64::NAN, |lag| lag as f64),
    );
}
