//! Whether a replica knows what its group has stored, so that "none" or "0" from it is a true answer.
//!
//! A master always does. A slave does once it has caught up with its master, and from then on also across restarts.
//! A Raft member has to catch up at each start, since it does not know how much of its log is committed.

use std::rc::Rc;
use std::time::Duration;

use corestage_shards::runtime;

use super::Replication;
use super::saved_role::SavedRole;

const CHECK_PERIOD: Duration = Duration::from_millis(50);

/// May be called on any core.
pub async fn has_caught_up(replication: &Replication) -> bool {
    let here = |it: &Rc<Replication>| !it.is_copying.get() && logs_have_caught_up(it);
    replication.router.role.is_master() || !replication.router.ask_all(here).await.contains(&false)
}

/// Keeps `role.json` of a slave saying whether it is copying its master from nothing. It runs on the control core.
pub(super) async fn keep_recording(replication: Rc<Replication>) {
    while replication.tasks.sleep(CHECK_PERIOD).await {
        if let Err(error) = record(replication.clone()).await {
            replication.warnings.warn(error);
        }
    }
}

/// Brings `role.json` up to date. It runs on the control core.
pub(super) async fn record(replication: Rc<Replication>) -> Result<(), String> {
    let _turn = replication.recording.acquire().await;
    let caught_up = replication.router.ask_all(logs_have_caught_up).await;
    let copying = caught_up.contains(&false);
    if copying != replication.is_copying.get() {
        let root = replication.router.config().store_path_root_dir.clone();
        let save = move || SavedRole::Slave { copying }.save(&root);
        let saved = runtime::blocking(save).await;
        saved.map_err(|error| error.to_string())?;
        replication.is_copying.set(copying);
    }
    Ok(())
}

fn logs_have_caught_up(replication: &Rc<Replication>) -> bool {
    let mut replicas = replication.router.replicas().iter();
    replicas.all(|it| it.has_caught_up())
        && replication
            .control_log()
            .is_none_or(|it| it.has_caught_up())
}
