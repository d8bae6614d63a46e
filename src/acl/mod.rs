//! Access control, as RocketMQ's ACL 1.0.
//!
//! - A request is refused unless [`table`] names what its code needs, and its account has that.
//! - The check reads a request through the same parsers as its handler, so both see the same names.
//! - Each core has its own [`Guard`], with its own copy of the rules. The [`Keeper`] of the files is
//!   shared, and no send or pull touches it.
//! - A secret leaves this module only for its file. No error quotes the text of a file.

mod address;
mod change;
mod file;
mod guard;
mod keeper;
mod rules;
pub mod signature;
pub mod table;
mod yaml;

pub use change::Change;
pub use file::read_credentials;
pub use guard::{Guard, Pass, Refused};
pub use keeper::{AclError, Files, Keeper, POLL_INTERVAL};
pub use rules::{Access, Rules};

/// How the remark of every refusal begins.
pub const DENIED: &str = "access denied: ";
