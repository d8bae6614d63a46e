//! `/healthz` says whether a restart might help, and `/readyz` whether clients are served in full.
//! Both ask the executors at the time of the request.

use std::time::Duration;

use corestage_shards::{ShardStats, runtime};

use super::reply::PLAIN_TEXT;
use super::{Failure, Reply, Site, reply};
use crate::broker::Broker;
use crate::metadata::MetadataStore;
use crate::replication;

/// How long an executor has to answer.
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);
/// A shard counts as stuck once an append has waited this long for the disk.
const APPEND_PATIENCE: Duration = Duration::from_secs(30);

pub(super) async fn liveness(site: &Site) -> Result<Reply, Failure> {
    ask_namesrv(site).await?;
    // A broker that is still recovering is alive.
    let Ok(Some(monitor)) = site.monitor() else {
        return answer(Vec::new());
    };
    answer(stuck_shards(&ask_shards(&monitor.broker).await?).collect())
}

pub(super) async fn readiness(site: &Site) -> Result<Reply, Failure> {
    ask_namesrv(site).await?;
    let Some(monitor) = site.monitor()? else {
        return answer(Vec::new());
    };
    let shards = ask_shards(&monitor.broker).await?;
    let replication_status = in_time(replication::status(&monitor.broker.replication)).await?;
    answer(problems(&monitor.broker, &shards, &replication_status))
}

/// Why the broker is not ready, in sentences. Only on the control core.
pub fn problems(
    broker: &Broker,
    shards: &[ShardStats],
    replication_status: &replication::Status,
) -> Vec<String> {
    let mut problems: Vec<_> = stuck_shards(shards).collect();
    if broker.is_stopping() {
        problems.push("the broker is stopping".to_owned());
    }
    problems.extend(
        broker
            .retention
            .sends_refused()
            .map(|cause| cause.to_string()),
    );
    let full = shards.iter().enumerate().filter(|(_, it)| it.disk_full);
    problems.extend(full.map(|(id, _)| format!("shard {id} has no space for another segment")));
    // A replica that has only lost its master stays ready: that is when consumers need it.
    if replication_status.has_diverged {
        problems.push("this slave holds messages that its master does not".to_owned());
    }
    let name_servers = broker
        .router
        .service::<MetadataStore>()
        .registration
        .name_servers();
    if !name_servers.is_empty() && !name_servers.iter().any(|(_, has_routes)| *has_routes) {
        problems.push("no name server has this broker's routes".to_owned());
    }
    problems
}

fn stuck_shards(shards: &[ShardStats]) -> impl Iterator<Item = String> {
    let waits = shards.iter().map(|shard| shard.longest_wait).enumerate();
    let stuck = waits.filter(|(_, wait)| *wait >= APPEND_PATIENCE);
    stuck.map(|(id, wait)| format!("shard {id} has waited {} s for its disk", wait.as_secs()))
}

async fn ask_shards(broker: &Broker) -> Result<Vec<ShardStats>, Failure> {
    in_time(broker.router.ask_shards(|shard| shard.stats())).await
}

async fn in_time<T>(answer: impl Future<Output = T>) -> Result<T, Failure> {
    runtime::timeout(ANSWER_PATIENCE, answer)
        .await
        .ok_or_else(|| {
            Failure::unavailable(format_args!("a core gave no answer in {ANSWER_PATIENCE:?}"))
        })
}

async fn ask_namesrv(site: &Site) -> Result<(), Failure> {
    match &site.namesrv {
        Some(probe) if probe.census().await.is_none() => {
            Err(Failure::unavailable("the name server does not answer"))
        }
        _ => Ok(()),
    }
}

fn answer(problems: Vec<String>) -> Result<Reply, Failure> {
    match problems.is_empty() {
        true => Ok(reply(PLAIN_TEXT, "ok\n".to_owned())),
        false => Err(Failure::unavailable(problems.join("\n"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_wait_for_the_disk_counts_as_stuck() {
        let shards = [29, 31].map(|seconds| ShardStats {
            longest_wait: Duration::from_secs(seconds),
            ..ShardStats::default()
        });
        let stuck: Vec<_> = stuck_shards(&shards).collect();
        assert_eq!(stuck, ["shard 1 has waited 31 s for its disk"]);
    }
}
