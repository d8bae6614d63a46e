//! Reading and changing the broker's config.
//!
//! - Changes take turns on the control core, so none is lost to another.
//! - A change is on disk before any core uses it, and every core uses it before it is acknowledged.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use corestage_shards::runtime;
use futures_util::future::join_all;

use crate::broker::{Answer, Call, Core};
use crate::control::{self, CONTROL_CORE};
use crate::protocol::body::DataVersion;
use crate::protocol::{Refusal, Response, json};
use crate::{logging, stats};

pub async fn config(call: Call) -> Answer {
    let read = call
        .core
        .mesh
        .ask(CONTROL_CORE, |core| (version(core), core.config()));
    let (version, config) = read.await;
    // Counting the CPUs reads files.
    let text = runtime::blocking(move || config.render()).await;
    Ok(Response::success()
        .field("version", json::to_string(&version))
        .body(text))
}

pub async fn update_config(call: Call) -> Answer {
    let (client, changes) = (call.session.address(), call.frame.into_body());
    let changed = call
        .core
        .mesh
        .call(CONTROL_CORE, |core| change(core, changes));
    for line in changed.await? {
        tracing::info!("the client at {client} has set {line}");
    }
    Ok(Response::success())
}

/// Gives the lines of the config that are new.
async fn change(core: Rc<Core>, changes: Bytes) -> Result<Vec<String>, Refusal> {
    let _turn = core.admin.config_turn.acquire().await;
    let old = core.config();
    let new = old.with_tunables(&changes).map_err(Refusal::system_error)?;
    let saved = runtime::blocking(move || new.save_overrides().map(|()| Arc::new(new))).await;
    let new = saved.map_err(Refusal::system_error)?;
    let hand_over = |id| {
        let new = new.clone();
        core.mesh.ask(id, |core| core.set_config(new))
    };
    join_all(core.mesh.cores().map(hand_over)).await;
    let version = version(&core).next(corestage_shards::Timestamp::now().0);
    core.admin.config_version.set(Some(version));
    logging::set_level(new.log_level);
    control::config_changed(&core).await?;
    let (old, new) = (old.to_properties(), new.to_properties());
    let lines = new.lines().zip(old.lines()).filter(|(new, old)| new != old);
    Ok(lines.map(|(new, _)| new.to_owned()).collect())
}

fn version(core: &Core) -> DataVersion {
    core.admin.config_version.get().unwrap_or(DataVersion {
        counter: 0,
        timestamp: stats::boot_time().0,
    })
}
