//! What one core owns. This crate knows no socket and no request code.

mod cursor;
pub mod env;
pub mod filter;
mod ids;
pub mod mesh;
pub mod properties;
pub mod record;
pub mod runtime;
pub mod signal;
pub mod store;

pub use ids::*;
