//! How a Raft member stops without its clients noticing. All of this runs on the control core.

use std::time::Duration;

use corestage_shards::replica::Fitness;
use corestage_shards::runtime;

use super::forwarding::HOLD_MAX;
use super::{Replication, fitness};
use crate::config::Part;
use crate::logging::LIFECYCLE;
use crate::router::Serving;

const CHECK_PERIOD: Duration = Duration::from_millis(100);

/// Passes on whatever this broker leads, now and from here on. It waits briefly.
pub async fn hand_over(replication: &Replication) {
    if replication.part == Part::Member {
        let requests = &replication.requests;
        requests.is_leaving.set(true);
        fitness::tell_shards(replication, Fitness::Leaving).await;
        replication.leaders_changed.notify();
        replication
            .leaders_changed
            .until(|| requests.has_left.get())
            .await;
    }
}

/// Waits while clients may still come to this member, and it has somebody to forward them to.
pub async fn keep_forwarding(replication: &Replication, has_clients: impl Fn() -> bool) {
    let time = replication.router.config().shutdown_forwarding_time;
    let last_master_time = replication.requests.last_master_time.get();
    // Then it is still in the routes of producers that have not connected yet.
    let was_master = last_master_time.is_some_and(|it| it.elapsed() < time);
    let is_wanted = || has_somebody_to_forward_to(replication) && (was_master || has_clients());
    if is_wanted() && !time.is_zero() {
        tracing::info!(target: LIFECYCLE, "forwarding to the new master for up to {time:?}, while clients have this member in their routes");
        let unwanted = async {
            while is_wanted() {
                runtime::sleep(CHECK_PERIOD).await;
            }
        };
        runtime::timeout(time, unwanted).await;
    }
}

fn has_somebody_to_forward_to(replication: &Replication) -> bool {
    let (log, contacts) = (replication.control_log(), replication.contacts());
    let peers = log
        .zip(contacts.members.as_ref())
        .map(|(log, it)| log.shard.links.count(it));
    match replication.router.role.serving() {
        _ if peers.unwrap_or(0) == 0 => false,
        Serving::Here => false,
        Serving::Leader(_) => true,
        Serving::Nowhere(since) => since.elapsed() < HOLD_MAX,
    }
}
