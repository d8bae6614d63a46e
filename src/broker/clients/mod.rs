//! What clients ask besides sending and pulling: membership, offsets and queue locks.

mod locks;
mod members;
mod offsets;

pub use locks::{lock_queues, unlock_queues};
pub use members::{consumer_list, heartbeat, unregister};
pub use offsets::{commit_offset, query_offset};
