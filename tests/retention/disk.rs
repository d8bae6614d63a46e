//! A small disk of a test's own.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::common::Node;

/// A tmpfs that holds the store, in a mount namespace that ends with the server.
pub struct SmallDisk {
    /// The mount, as seen from outside the namespace.
    root: PathBuf,
}

impl SmallDisk {
    pub const BYTES: usize = 16 << 20;

    /// Starts the node on it, or says why that cannot be done.
    pub fn start(node: &mut Node) -> Option<Self> {
        Self::start_at(node, &node.store(), Self::BYTES)
    }

    pub fn start_at(node: &mut Node, path: &Path, bytes: usize) -> Option<Self> {
        let (server, mut command) = (node.command(), Self::command(path, bytes)?);
        command.arg(server.get_program()).args(server.get_args());
        command.env("HOME", node.dir()).env_remove("NAMESRV_ADDR");
        node.spawn(command);
        node.wait_until_ready();
        let pid = node.pid().as_raw_nonzero();
        let root = format!("/proc/{pid}/root{}", path.display()).into();
        Some(Self { root })
    }

    /// A command that runs its arguments with such a disk at `path`.
    pub fn command(path: &Path, bytes: usize) -> Option<Command> {
        let mount = format!(r#"mount -t tmpfs -o size={bytes} tmpfs "$0" && exec "$@""#);
        fs::create_dir_all(path).unwrap();
        let in_namespace = || {
            let mut command = Command::new("unshare");
            command.args(["--user", "--map-root-user", "--mount", "sh", "-c", &mount]);
            command.arg(path).stdin(Stdio::null());
            command
        };
        let probe = in_namespace().arg("true").output();
        if probe.as_ref().is_ok_and(|probe| probe.status.success()) {
            return Some(in_namespace());
        }
        let notice = format!("a full disk is not tested, for want of a mount namespace: {probe:?}");
        assert!(std::env::var_os("CI").is_none(), "{notice}");
        // Not `eprintln!`, which the test harness would hide.
        let line = format!("SKIPPED: {notice}\n");
        io::stderr().write_all(line.as_bytes()).unwrap();
        None
    }

    /// Has another program's file take the disk to this percentage.
    pub fn fill_to(&self, percent: usize) {
        self.squeeze_to(Self::BYTES / 100 * (100 - percent));
    }

    /// Takes space until at most `free_bytes` are left.
    pub fn squeeze_to(&self, free_bytes: usize) {
        let mut options = File::options();
        let mut filler = options
            .create(true)
            .append(true)
            .open(self.filler())
            .unwrap();
        while self.free_bytes() > free_bytes && filler.write_all(&[1; 4096]).is_ok() {}
    }

    pub fn free_bytes(&self) -> usize {
        let stats = rustix::fs::statvfs(&self.root).unwrap();
        (stats.f_bavail * stats.f_frsize) as usize
    }

    /// Flips a bit in the last place where a file holds this text.
    pub fn damage(&self, file: &str, text: &str) {
        let path = self.root.join(file);
        let at = memchr::memmem::rfind(&fs::read(&path).unwrap(), text.as_bytes()).unwrap();
        let file = File::options().write(true).open(path).unwrap();
        file.write_all_at(&[text.as_bytes()[0] ^ 1], at as u64)
            .unwrap();
    }

    pub fn release(&self) {
        fs::remove_file(self.filler()).unwrap();
    }

    fn filler(&self) -> PathBuf {
        self.root.join("filler")
    }
}
