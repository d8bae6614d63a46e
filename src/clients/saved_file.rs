//! A JSON file whose content heartbeats bring again, so that a damaged one does not stop the broker.

use std::cell::RefCell;
use std::path::PathBuf;

use corestage_shards::runtime;
use corestage_shards::signal::Semaphore;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::metadata::{MetadataError, off_executor};
use crate::{durable, json};

pub(super) struct SavedFile<T> {
    path: PathBuf,
    turn: Semaphore,
    /// What the file holds.
    pub content: RefCell<T>,
}

impl<T: Default + PartialEq + Serialize + DeserializeOwned + Send + 'static> SavedFile<T> {
    /// `consequence` ends the warning about a file that cannot be read.
    pub async fn load(path: PathBuf, consequence: &str) -> Self {
        let from = path.clone();
        let load = move || durable::load(&from, |content| json::from_slice::<T>(content));
        let loaded = runtime::blocking(load).await.inspect_err(|error| {
            tracing::warn!("{} {}; {consequence}", error.path.display(), error.fault);
        });
        Self {
            path,
            turn: Semaphore::new(1),
            content: RefCell::new(loaded.ok().flatten().unwrap_or_default()),
        }
    }

    /// Writes what `next` makes of the content, if that differs. Saves take turns.
    pub async fn save(&self, next: impl FnOnce(&T) -> Option<T>) -> Result<(), MetadataError> {
        let _turn = self.turn.acquire().await;
        let next = next(&self.content.borrow());
        if let Some(next) = next.filter(|it| *it != *self.content.borrow()) {
            let path = self.path.clone();
            let save =
                move || Ok(durable::save(&path, &json::to_vec_pretty(&next)).map(|()| next)?);
            self.content.replace(off_executor(save).await?);
        }
        Ok(())
    }
}
