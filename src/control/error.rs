//! Why control said no.

use std::io;
use std::sync::Arc;

use corestage_shards::{Group, QueueOffset, Refusal as StoreRefusal, ShardError, Topic};
use smol_str::SmolStr;

use super::limits::Limit;
use super::metadata::JournalError;
use crate::durable::{LoadError, SaveError};
use crate::protocol::attributes::AttributeError;
use crate::protocol::names::NameError;
use crate::protocol::{Refusal, ResponseCode};

/// One failure can answer many requests, so it can be cloned.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ControlError {
    #[error(transparent)]
    Name(#[from] NameError),
    #[error("{name}: {cause}")]
    Attribute {
        name: SmolStr,
        cause: AttributeError,
    },
    #[error(transparent)]
    Limit(#[from] Limit),
    #[error(
        "the topic {0} does not exist on this broker, and a send may not create it; create it first"
    )]
    NoTopic(Topic),
    #[error("the consumer group {0} does not exist on this broker; create it first")]
    NoGroup(Group),
    #[error(
        "the topic {topic} is deleted, but its queues are not yet removed: {cause}; the broker keeps trying, and the topic cannot be created until then"
    )]
    Purging { topic: Topic, cause: String },
    #[error("this broker is not the master of its group")]
    NotMaster,
    #[error("entry {0} of the control log cannot be read; run the same version on every replica")]
    UnreadableEntry(QueueOffset),
    #[error("the broker is stopping")]
    Stopping,
    #[error(transparent)]
    Journal(Arc<JournalError>),
    #[error(transparent)]
    Load(Arc<LoadError>),
    #[error(transparent)]
    Save(Arc<SaveError>),
    #[error(transparent)]
    Store(#[from] ShardError),
    #[error("cannot start a thread: {0}")]
    Thread(Arc<io::Error>),
}

impl ControlError {
    pub fn code(&self) -> ResponseCode {
        match self {
            Self::NoTopic(_) => ResponseCode::TOPIC_NOT_EXIST,
            Self::NoGroup(_) => ResponseCode::SUBSCRIPTION_GROUP_NOT_EXIST,
            Self::Stopping | Self::NotMaster => ResponseCode::SERVICE_NOT_AVAILABLE,
            Self::Journal(error) if error.is_disk_full() => ResponseCode::SERVICE_NOT_AVAILABLE,
            _ => ResponseCode::SYSTEM_ERROR,
        }
    }
}

impl From<JournalError> for ControlError {
    fn from(error: JournalError) -> Self {
        Self::Journal(error.into())
    }
}

impl From<LoadError> for ControlError {
    fn from(error: LoadError) -> Self {
        Self::Load(error.into())
    }
}

impl From<SaveError> for ControlError {
    fn from(error: SaveError) -> Self {
        Self::Save(error.into())
    }
}

impl From<StoreRefusal> for ControlError {
    fn from(refusal: StoreRefusal) -> Self {
        ShardError::Refused(refusal).into()
    }
}

impl From<ControlError> for Refusal {
    fn from(error: ControlError) -> Self {
        Self::new(error.code(), error)
    }
}

impl From<Limit> for Refusal {
    fn from(limit: Limit) -> Self {
        ControlError::from(limit).into()
    }
}
