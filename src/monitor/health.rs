//! `/healthz` says whether a restart might help, and `/readyz` whether clients are served in full.
//! Both ask the executors at the time of the request.

use std::time::Duration;

use corestage_shards::runtime;

use super::reply::PLAIN_TEXT;
use super::{Failure, Reply, Site, reply};
use crate::broker::admin::stuck_shards;

/// How long an executor has to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A restart seldom cures a disk, so it gets far longer here than before the broker counts as not ready.
const DISK_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn liveness(site: &Site) -> Result<Reply, Failure> {
    ask_namesrv(site).await?;
    // A broker that is still recovering is alive.
    let Ok(Some(monitor)) = site.monitor() else {
        return answer(Vec::new());
    };
    let shards = in_time(monitor.admin.shard_stats()).await?;
    answer(stuck_shards(&shards, DISK_TIMEOUT).collect())
}

pub(super) async fn readiness(site: &Site) -> Result<Reply, Failure> {
    ask_namesrv(site).await?;
    match site.monitor()? {
        Some(monitor) => answer(in_time(monitor.admin.health()).await?.problems),
        None => answer(Vec::new()),
    }
}

/// For `corestage backup`. The first line has `listenPort`, since the caller may have meant another broker on this machine.
pub(super) async fn staleness(site: &Site) -> Result<Reply, Failure> {
    let monitor = site
        .monitor()?
        .ok_or_else(|| Failure::unavailable("this is no broker"))?;
    let cause = in_time(monitor.admin.health()).await?.staleness();
    let port = monitor.admin.config().listen_port;
    Ok(reply(
        PLAIN_TEXT,
        format!("{port}\n{}", cause.unwrap_or_default()),
    ))
}

async fn in_time<T>(answer: impl Future<Output = T>) -> Result<T, Failure> {
    let late = || Failure::unavailable(format!("a core gave no answer in {ANSWER_TIMEOUT:?}"));
    let answer = runtime::timeout(ANSWER_TIMEOUT, answer).await;
    answer.ok_or_else(late)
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
