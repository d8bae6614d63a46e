//! `role.json`: the part that a store was last used in. A store without it has only ever been a master's.
//!
//! All of this blocks.

use std::path::{Path, PathBuf};

use corestage_shards::store::Store;
use serde::{Deserialize, Serialize};

use super::ReplicationError;
use crate::durable;

const FILE: &str = "role.json";

/// Tells one founding of a Raft group from another, whose terms and positions name other frames. A group that was
/// founded in store format 1 has the epoch 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Epoch(u64);

impl Epoch {
    /// Within what a JSON reader with doubles reads exactly.
    pub fn draw() -> Self {
        Self(fastrand::u64(1..1 << 53))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "camelCase")]
pub(super) enum SavedRole {
    Master,
    /// Also a store that has left its Raft group.
    Slave {
        /// It began to copy its master from nothing, and has not caught up yet.
        #[serde(default)]
        copying: bool,
    },
    Member {
        id: String,
        members: Vec<String>,
        #[serde(default)]
        epoch: Epoch,
    },
}

impl SavedRole {
    pub fn load(root: &Path) -> Result<Self, ReplicationError> {
        let saved = durable::load(&path(root), |json| serde_json::from_slice(json))?;
        Ok(saved.unwrap_or(Self::Master))
    }

    pub fn exists(root: &Path) -> bool {
        path(root).exists()
    }

    pub fn save(&self, root: &Path) -> Result<(), ReplicationError> {
        let json = serde_json::to_vec_pretty(self).expect("a role is plain data");
        Ok(durable::save(&path(root), &json)?)
    }
}

/// Takes a member's store out of its Raft group for good, and gives the member's id. Its next start is a take-over.
pub fn leave_group(store: &Store) -> Result<String, ReplicationError> {
    let SavedRole::Member { id, .. } = SavedRole::load(store.root())? else {
        return Err(ReplicationError::NoMember(store.root().to_owned()));
    };
    SavedRole::Slave { copying: false }.save(store.root())?;
    Ok(id)
}

fn path(root: &Path) -> PathBuf {
    root.join(FILE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roles_of_format_1_are_read() {
        let read = |json| serde_json::from_str::<SavedRole>(json).unwrap();
        assert_eq!(
            read(r#"{"role":"slave"}"#),
            SavedRole::Slave { copying: false }
        );
        let member = read(r#"{"role":"member","id":"n0","members":["n0"]}"#);
        assert!(matches!(
            member,
            SavedRole::Member {
                epoch: Epoch(0),
                ..
            }
        ));
    }
}
