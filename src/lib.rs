//! The Corestage node: everything between a socket and a shard.
