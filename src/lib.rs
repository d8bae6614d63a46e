//! The Corestage node: everything between a socket and a shard.
//!
//! The modules form layers, and imports point down only. `tests/layers.rs` lists them and enforces it.

pub mod auth;
pub mod broker;
pub mod cli;
pub mod clients;
pub mod config;
pub mod durable;
pub mod grpc;
pub mod json;
pub mod logging;
pub mod metadata;
pub mod model;
mod monitor;
pub mod namesrv;
pub mod net;
pub mod node;
pub mod protocol;
pub mod registration;
pub mod remoting;
pub mod replication;
mod retention;
pub mod router;
pub mod stats;
mod steps;
mod tasks;
mod thread;
pub mod tls;
pub mod tools;
mod warnings;
