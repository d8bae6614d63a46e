//! A member of a Raft group, as its master reports it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberReport {
    pub name: String,
    /// Its `brokerId` while it does not lead.
    pub id: u64,
    /// For replication.
    pub address: String,
    pub role: MemberRole,
    pub connected: bool,
    /// Over all logs. `None` unless it is connected.
    pub lag_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MemberRole {
    Leader,
    Follower,
    /// It copies the logs, and does not vote yet.
    Learner,
    /// Some shard has yet to drop it.
    Removed,
}

impl MemberRole {
    pub fn name(self) -> &'static str {
        match self {
            Self::Leader => "leader",
            Self::Follower => "follower",
            Self::Learner => "learner",
            Self::Removed => "removed",
        }
    }
}
