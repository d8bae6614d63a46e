//! Access control, as RocketMQ's ACL 1.0.
//!
//! - A front end authenticates a request, which gives a [`Principal`]. The operation then authorizes what it is
//!   about to do, with the very names that it goes on to use.
//! - Each core has its own [`Authorizer`], with its own copy of the rules. The [`AclFiles`] of the files is
//!   shared, and no send or pull touches it.
//! - A secret leaves this module only for its file. No error quotes the text of a file.

mod acl_files;
mod address;
mod authorizer;
mod change;
mod file;
mod rules;
mod security;
mod yaml;

pub use acl_files::{AclError, AclFiles, Files, POLL_INTERVAL};
pub use authorizer::{Authorizer, Denials, Origin, Principal};
pub use change::{Change, Fields};
pub use file::read_credentials;
pub use rules::{Access, Rules};
pub use security::Security;

/// How the remark of every refusal begins.
pub const DENIED: &str = "access denied: ";
