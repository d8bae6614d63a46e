//! The broker's requests: from a frame on any core's connection to the shard that owns its queue.
//!
//! - Sends on one connection to one queue are stored in the order of their arrival.
//! - A request is answered with success only once its effect is as safe as the flush mode promises.
//! - Overload stops reading from the sockets that cause it. Nobody is told to come back later.
//!
//! `dispatch` has the table of requests. Sends and pulls have paths of their own; any other handler
//! is an `async fn(Call) -> Answer`, which runs as a task on its connection's core.

pub(crate) mod admin;
mod budget;
mod checker;
mod clients;
mod core;
pub mod counters;
mod delays;
mod dispatch;
mod filters;
mod follower;
pub(crate) mod hold;
pub mod hooks;
mod intake;
mod lifecycle;
mod offset_moved;
pub(crate) mod property;
mod pull;
pub(crate) mod query;
mod queues;
mod refusals;
mod reply;
mod retry;
mod send;
mod session;
mod transactions;
mod turns;

pub use self::core::{Core, shards_of};
pub use dispatch::{Answer, Call};
pub use lifecycle::{Listeners, shard_config, start, stop};
pub use session::{Peer, Session, Sessions};
