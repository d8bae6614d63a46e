//! Runs the real binary for black-box tests, on loopback ports and in directories of its own.
//!
//! ```ignore
//! let mut node = Node::serve().set("flushDiskType", "SYNC_FLUSH").start();
//! let address = node.broker_addr();
//! node.kill();
//! node.restart();
//! assert!(node.terminate().success());
//! ```
//!
//! With `CORESTAGE_TEST_BLOCK_IO_URING` set, the servers and tools find io_uring blocked, as in Docker.

// Each test binary uses a different part of this module.
#![allow(dead_code, unused_imports)]

mod node;
mod ports;
pub mod sandbox;

use std::time::{Duration, Instant};

pub use node::{Node, corestage};
pub use ports::Ports;

/// Long enough for a machine that is badly overloaded. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// A directory on the disk that holds the build, since `/tmp` may not support O_DIRECT.
pub fn scratch_dir() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}
