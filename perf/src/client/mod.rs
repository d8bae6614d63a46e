//! Talking to a broker or a name server.

mod admin;
mod connection;
pub mod grpc;
mod tls;

use std::net::SocketAddr;
use std::time::Duration;

use corestage::protocol::signature::Credentials;

pub use admin::Admin;
pub use connection::Connection;

/// The producer group and the consumer group of all load.
pub const GROUP: &str = "corestage-perf";

/// How long a server may stay silent before a run fails. It exceeds a long poll.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A server, and how to talk to it.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub security: Security,
}

#[derive(Clone, Copy, Default)]
pub struct Security {
    pub tls: bool,
    /// The account that signs every request.
    pub credentials: Option<&'static Credentials>,
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self {
            address,
            security: Security::default(),
        }
    }
}
