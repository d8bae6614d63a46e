//! The codes with which the store's errors, and the checks that several handlers share, are answered.

use std::fmt::Display;

use corestage_shards::{Refusal as StoreRefusal, ShardError};

use crate::protocol::{Refusal, ResponseCode, excerpt};

pub fn illegal(why: impl Display) -> Refusal {
    Refusal::new(ResponseCode::MESSAGE_ILLEGAL, why)
}

pub fn forbidden(why: impl Display) -> Refusal {
    Refusal::new(ResponseCode::NO_PERMISSION, why)
}

pub fn no_such_topic(topic: &str) -> Refusal {
    let remark = format_args!(
        "the topic {:?} does not exist on this broker",
        excerpt(topic)
    );
    Refusal::new(ResponseCode::TOPIC_NOT_EXIST, remark)
}

impl From<StoreRefusal> for Refusal {
    fn from(refusal: StoreRefusal) -> Self {
        match refusal {
            StoreRefusal::Illegal(_) => illegal(refusal),
            // Producers answer this code by trying another broker.
            _ => Self::new(ResponseCode::SERVICE_NOT_AVAILABLE, refusal),
        }
    }
}

impl From<ShardError> for Refusal {
    fn from(error: ShardError) -> Self {
        match error {
            ShardError::Refused(refusal) => refusal.into(),
            error => Self::system_error(error),
        }
    }
}
