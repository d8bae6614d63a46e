//! `role.json`: the part that a store was last used in. A store without it has only ever been a master's.
//!
//! All of this blocks.

use std::path::{Path, PathBuf};

use corestage_shards::replica::{Epoch, MemberId, Members};
use corestage_shards::store::Store;
use serde::{Deserialize, Serialize};

use super::{ReplicationError, format_1};
use crate::durable;

const FILE: &str = "role.json";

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
    Member(Membership),
    /// From a backup, so clients may know offsets that it lacks. Apart from that it is a master's.
    Restored,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Membership {
    /// Its `dLegerSelfId`.
    pub id: String,
    pub number: MemberId,
    /// As the control log last had them. A start needs them before that log is open.
    pub group: Members,
    pub origin: Origin,
}

/// What the store was before it was this group's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Origin {
    /// Empty, or the founder's.
    Plain,
    Slave,
    /// The last of a group that has lost its majority. It has yet to take over.
    Survivor,
}

/// Within what a JSON reader with doubles reads exactly. A group that was founded in store format 1 has 0.
pub(super) fn new_epoch() -> Epoch {
    Epoch(fastrand::u64(1..1 << 53))
}

impl SavedRole {
    pub fn load(root: &Path) -> Result<Self, ReplicationError> {
        Ok(durable::load(&path(root), Self::parse)?.unwrap_or(Self::Master))
    }

    fn parse(json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json).or_else(|error| format_1::member(json).ok_or(error))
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
    let Membership { id, .. } = membership(store)?;
    SavedRole::Slave { copying: false }.save(store.root())?;
    Ok(id)
}

/// Makes a member's store the only member of a new group, and gives the member's id. Its next start is a take-over.
pub fn recover_group(store: &Store) -> Result<String, ReplicationError> {
    let mut own = membership(store)?;
    own.group.list.retain(|it| it.id == own.number);
    let Some(listing) = own.group.list.first_mut() else {
        return Err(ReplicationError::Removed(store.root().to_owned(), own.id));
    };
    (listing.is_voter, own.group.epoch, own.group.version) = (true, new_epoch(), 1);
    own.origin = Origin::Survivor;
    SavedRole::Member(own.clone()).save(store.root())?;
    Ok(own.id)
}

/// Has the store's next start move its queues past every offset that may have been given out since its backup.
pub fn mark_restored(store: &Store) -> Result<(), ReplicationError> {
    SavedRole::Restored.save(store.root())
}

/// Whether a start as the master would move the store's queues on.
pub fn may_lack_messages(store: &Store) -> Result<bool, ReplicationError> {
    let role = SavedRole::load(store.root())?;
    Ok(matches!(
        role,
        SavedRole::Restored | SavedRole::Slave { .. }
    ))
}

/// Whether the store follows another's, and so may be behind.
pub fn is_replica(store: &Store) -> Result<bool, ReplicationError> {
    match SavedRole::load(store.root())? {
        SavedRole::Slave { copying: true } => {
            Err(ReplicationError::StillCopying(store.root().to_owned()))
        }
        role => Ok(matches!(
            role,
            SavedRole::Slave { .. } | SavedRole::Member(_)
        )),
    }
}

fn membership(store: &Store) -> Result<Membership, ReplicationError> {
    match SavedRole::load(store.root())? {
        SavedRole::Member(membership) => Ok(membership),
        _ => Err(ReplicationError::NoMember(store.root().to_owned())),
    }
}

fn path(root: &Path) -> PathBuf {
    root.join(FILE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roles_of_format_1_are_read() {
        let read = |json: &str| SavedRole::parse(json.as_bytes()).unwrap();
        assert_eq!(
            read(r#"{"role":"slave"}"#),
            SavedRole::Slave { copying: false }
        );
        let SavedRole::Member(own) = read(r#"{"role":"member","id":"n1","members":["n0","n1"]}"#)
        else {
            panic!("it is a member's");
        };
        assert_eq!((own.number, own.group.epoch), (MemberId(2), Epoch(0)));
        assert!(own.group.voters().eq([1, 2].map(MemberId)));
    }
}
