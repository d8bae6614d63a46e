//! `consumerDisagreement.json`: the subscriptions of the groups whose members select differently.
//!
//! After a restart one member commits before another's heartbeat has come. The offsets that were
//! held would be let go, so these subscriptions count as online until a silent member would expire.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use corestage_shards::signal::Semaphore;
use corestage_shards::{Group, Topic};

use super::members::SavedDisagreements;
use super::{ClientRegistry, Clients};
use crate::metadata::{MetadataError, off_executor};
use crate::{durable, json};

const FILE: &str = "consumerDisagreement.json";

pub(super) struct DisagreementFile {
    path: PathBuf,
    turn: Semaphore,
    saved: RefCell<SavedDisagreements>,
}

impl DisagreementFile {
    /// It blocks. The file exists only once a group has disagreed.
    pub fn load(directory: &Path) -> SavedDisagreements {
        let loaded = durable::load(&directory.join(FILE), |content| json::from_slice(content));
        let loaded = loaded.inspect_err(|error| {
            let (path, fault) = (error.path.display(), &error.fault);
            tracing::warn!("{path} {fault}; offsets are held only for members that are back");
        });
        loaded.ok().flatten().unwrap_or_default()
    }

    pub fn new(directory: &Path, saved: SavedDisagreements) -> Self {
        Self {
            path: directory.join(FILE),
            turn: Semaphore::new(1),
            saved: RefCell::new(saved),
        }
    }
}

impl ClientRegistry {
    /// Once it returns, no shard holds the group's offsets in `topic` for a member that is not back.
    pub async fn stop_expecting(&self, group: &Group, topic: &Topic) {
        self.consumers.borrow_mut().stop_expecting(group, topic);
        self.announce();
        self.router.ask_all(|_: &Rc<Clients>| ()).await;
    }

    pub(super) async fn save_disagreements(&self) -> Result<(), MetadataError> {
        let file = &self.disagreements;
        let _turn = file.turn.acquire().await;
        let (path, next) = (file.path.clone(), self.consumers.borrow().disagreements());
        if next != *file.saved.borrow() {
            let save =
                move || Ok(durable::save(&path, &json::to_vec_pretty(&next)).map(|()| next)?);
            file.saved.replace(off_executor(save).await?);
        }
        Ok(())
    }
}
