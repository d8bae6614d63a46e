//! Talking to a broker or a name server.

mod admin;
mod connection;

use std::time::Duration;

pub use admin::Admin;
pub use connection::Connection;

/// The producer group and the consumer group of all load.
pub const GROUP: &str = "corestage-perf";

/// How long a server may stay silent before a run fails. It exceeds a long poll.
pub const PATIENCE: Duration = Duration::from_secs(60);
