//! Machines, their processes and the network between them. Nothing here knows what a broker does.
//!
//! All of it runs on one thread, and no real socket is opened. The shards' directories are simulated disks. A store's
//! other files are real, so each piece of blocking work on them happens whole and survives any fault.

mod backend;
mod host;
mod network;
mod process;
mod system_calls;

pub use backend::Simulation;
pub use host::{CLOCK_SKEW_MAX, Host};
pub use network::{Cut, Network};
pub use process::{Process, running_host};
