//! The Corestage node: everything between a socket and a shard.

pub mod acl;
pub mod broker;
pub mod cli;
mod client;
mod complaints;
pub mod config;
mod console;
pub mod control;
pub mod durable;
mod http;
mod import;
pub mod logging;
mod metrics;
pub mod namesrv;
pub mod net;
mod node;
pub mod protocol;
pub mod registration;
pub mod replication;
pub mod stats;
mod thread;
mod time_zone;
pub mod tls;
