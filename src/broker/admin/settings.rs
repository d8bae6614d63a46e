//! Reading and changing the broker's config.
//!
//! - Changes take turns on the control core, so none is lost to another.
//! - A change is on disk before any core uses it, and every core uses it before it is acknowledged.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use corestage_shards::runtime;

use crate::broker::{Admin, Broker};
use crate::model::{DataVersion, ErrorKind, Result, limits};
use crate::router::CONTROL_CORE;
use crate::{logging, stats};

impl Admin {
    /// The config as a properties file, with its secrets masked.
    pub async fn render_config(&self) -> (DataVersion, String) {
        let read = |broker: &Rc<Broker>| (version(broker), broker.config());
        let (version, config) = self.router.ask(CONTROL_CORE, read).await;
        // Counting the CPUs reads files.
        (version, runtime::blocking(move || config.render()).await)
    }

    /// Takes a properties file of tunables, and gives the lines of the config that are new.
    pub async fn update_config(&self, changes: Bytes) -> Result<Vec<String>> {
        limits::check_list_text(changes.len())?;
        self.router
            .call(CONTROL_CORE, |broker| change(broker, changes))
            .await
    }
}

async fn change(broker: Rc<Broker>, changes: Bytes) -> Result<Vec<String>> {
    let _turn = broker.admin.config_turn.acquire().await;
    let old = broker.config();
    let current = old.clone();
    let new = runtime::blocking(move || current.with_tunables(&changes)).await;
    let new = new.map_err(|error| ErrorKind::InvalidArgument.because(error))?;
    let saved = runtime::blocking(move || new.save_overrides().map(|()| Arc::new(new))).await;
    let new = saved.map_err(|error| ErrorKind::Store.because(error))?;
    broker.router.set_config(new.clone()).await;
    let version = version(&broker).next(corestage_shards::Timestamp::now().0);
    broker.admin.config_version.set(Some(version));
    logging::set_level(new.log_level);
    broker
        .on_store(async |it| it.config_changed().await)
        .await?;
    let (old, new) = (old.to_properties(), new.to_properties());
    let lines = new.lines().zip(old.lines()).filter(|(new, old)| new != old);
    Ok(lines.map(|(new, _)| new.to_owned()).collect())
}

fn version(broker: &Broker) -> DataVersion {
    broker.admin.config_version.get().unwrap_or(DataVersion {
        counter: 0,
        timestamp: stats::boot_time().0,
    })
}
