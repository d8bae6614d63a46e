//! What a shard keeps about those who read its queues. None of it is in the log.

pub(crate) mod cursors;
pub(crate) mod locks;
pub(crate) mod offsets;
pub(crate) mod parked;
pub(crate) mod selections;
