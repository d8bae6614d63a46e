//! A world made from one seed: an executor, virtual time, and any number of machines with a disk and a clock.
//!
//! - Every choice comes from the world's one generator, so the same seed gives the same run.
//! - Nothing here knows what a shard is.

mod disk;
mod executor;
mod inode;
mod machine;
mod trace;

pub use disk::{Fault, SimDisk};
pub use executor::World;
pub use machine::{Machine, Process};
pub(crate) use trace::trace;
pub use trace::{LogPrinter, Tally};
