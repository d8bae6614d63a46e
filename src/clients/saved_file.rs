//! A JSON file whose content heartbeats bring again, so that a damaged one does not stop the broker.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;

use corestage_shards::runtime;
use corestage_shards::signal::Semaphore;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::metadata::{MetadataError, off_executor};
use crate::{durable, json, thread};

pub(super) struct SavedFile<T> {
    path: PathBuf,
    turn: Semaphore,
    /// What the file holds.
    pub content: RefCell<Arc<T>>,
}

impl<T: Default + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static> SavedFile<T> {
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
            content: RefCell::new(Arc::new(loaded.ok().flatten().unwrap_or_default())),
        }
    }

    /// Writes what `next` makes of the content, if that differs. Saves take turns, and work off the executor.
    pub async fn save(
        &self,
        next: impl FnOnce(&T) -> T + Send + 'static,
    ) -> Result<(), MetadataError> {
        let _turn = self.turn.acquire().await;
        let (path, content) = (self.path.clone(), self.content.borrow().clone());
        let save = move || {
            let next = Some(next(&content)).filter(|it| *it != *content);
            if let Some(next) = &next {
                durable::save(&path, &json::to_vec_pretty(next))?;
            }
            Ok(next)
        };
        if let Some(next) = off_executor(save).await? {
            thread::discard(self.content.replace(Arc::new(next)));
        }
        Ok(())
    }
}
