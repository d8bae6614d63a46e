//! What the commands are made of: a blocking client, and the import of another store.

pub mod client;
pub mod import;
