//! Clients that act as Apache's Java client does, and speak its protocol over the simulated network.

mod consumer;
mod instance;
mod locks;
mod offsets;
mod pops;
mod producer;
mod pulls;
mod rebalance;
mod recalls;

pub use consumer::{Consumer, OffsetFile};
pub use instance::{Instance, queue_request};
pub use producer::Producer;
pub use pulls::pull_request;
pub use recalls::TIMER_DELAY_MAX;
