//! The Corestage node: everything between a socket and a shard.

pub mod config;
pub mod durable;
pub mod logging;
pub mod namesrv;
pub mod net;
pub mod protocol;
pub mod registration;
