//! The JSON bodies that servers, clients and metadata files share.
//!
//! - Fields are declared in alphabetical order, the order in which Apache RocketMQ writes them.
//! - A missing field takes its default and an unknown one is ignored, so other versions can be read.
//! - Read and write them with [`super::json`]: some have keys that `serde_json` refuses.

mod client;
mod group;
mod metadata;
mod register;
mod route;

pub use client::*;
pub use group::*;
pub use metadata::*;
pub use register::*;
pub use route::*;
