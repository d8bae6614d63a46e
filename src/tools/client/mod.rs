//! A client of a RocketMQ cluster, for the operator's commands. It uses threads and no executor.
//!
//! - It speaks only the wire protocol, so the servers may be Corestage's or Apache's.
//! - It dials only the name servers that it was given and the brokers that those name.
//! - Every wait for a server has a timeout.

mod admin;
mod cluster;
mod consumer;
mod delivery;
mod links;
mod producer;
mod route;
mod selection;

use std::fmt::Display;

use smol_str::SmolStr;

pub use self::admin::{Member, Members, Position, Progress, QueueRange};
pub use self::cluster::Cluster;
pub use self::consumer::{Consumer, Event};
pub use self::delivery::Delivery;
pub use self::producer::{BODY_BYTES_MAX, Fate, Message, Mode, Outcome, Producer};
pub use self::route::{Broker, Queue, Route};
pub use self::selection::Selection;
use crate::auth;
use crate::model::excerpt;
use crate::protocol::{Refusal, ResponseCode};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Holds each address with what happened there.
    #[error("no name server answers: {0}")]
    NoNameServer(String),
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: SmolStr, cause: String },
    #[error("{address} answered {}: {}", refusal.code, reason(refusal))]
    Refused { address: SmolStr, refusal: Refusal },
    #[error("cannot read the answer of {address}: {problem}")]
    Malformed { address: SmolStr, problem: String },
    #[error("{0} has no master")]
    NoMaster(SmolStr),
    #[error("the topic {0} does not exist, or its brokers are down")]
    NoTopic(SmolStr),
    #[error("no queue of the topic {topic} is {wanted}")]
    NoQueue {
        topic: SmolStr,
        wanted: &'static str,
    },
}

impl Error {
    fn unreachable(address: &str, cause: impl Display) -> Self {
        Self::Unreachable {
            address: address.into(),
            cause: cause.to_string(),
        }
    }

    fn refused(address: &str, refusal: Refusal) -> Self {
        let address = address.into();
        Self::Refused { address, refusal }
    }

    fn malformed(address: &str, problem: impl Display) -> Self {
        Self::Malformed {
            address: address.into(),
            problem: problem.to_string(),
        }
    }

    /// Whether a Corestage broker's access control said no.
    pub fn is_denial(&self) -> bool {
        matches!(self, Self::Refused { refusal, .. } if refusal.remark.starts_with(auth::DENIED))
    }

    /// The code with which a server refused, if one did.
    pub fn code(&self) -> Option<ResponseCode> {
        match self {
            Self::Refused { refusal, .. } => Some(refusal.code),
            _ => None,
        }
    }
}

/// Apache's remarks go on, after their first line, with links and stack frames.
fn reason(refusal: &Refusal) -> String {
    let first = refusal.remark.trim().lines().next();
    excerpt(first.unwrap_or("no reason given"))
}

/// Turns the refusal that means "there is none" into `None`.
fn absent_on<T>(code: ResponseCode, result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.code() == Some(code) => Ok(None),
        other => other.map(Some),
    }
}
