//! Connections that carry frames, for the name server, the broker and their clients.
//!
//! [`bind`] opens a port, [`accept`] hands each new socket to a core, and that core's [`Server`]
//! reads it and calls a [`Service`]. The service answers through a [`Responder`], at once or later.
//!
//! - A connection lives on one core, and its requests reach the service in the order of arrival.
//! - Whatever one peer sends, or fails to read, stalls or closes only its own connection.
//! - An idle connection holds no buffer, and the others share their core's [`Memory`].

mod allowance;
pub mod blocking;
mod body;
mod buffers;
mod calls;
mod client;
mod connection;
mod driver;
mod listen;
mod memory;
mod server;
mod service;
#[cfg(test)]
mod tests;

pub use allowance::Share;
pub use body::{has_long_body, read_body};
pub use calls::Calls;
pub use client::{Client, resolve};
pub use connection::{CallError, Connection, ConnectionId};
pub use listen::{Accepted, BindError, ConnectionLimit, ConnectionPermit, accept, bind, bind_once};
pub use memory::{Memory, SMALL_BYTES, STUCK_BYTES, STUCK_TIME};
pub use server::Server;
pub use service::{Flow, Responder, Service};
