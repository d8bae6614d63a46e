use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use super::{Ports, sandbox, scratch_dir, wait_for, wait_until};

/// The last line of start-up holds this.
const READY: &str = "Corestage is ready";

fn blocks_io_uring() -> bool {
    std::env::var_os("CORESTAGE_TEST_BLOCK_IO_URING").is_some()
}

/// The binary, cut off from the user's home directory and name servers.
pub fn corestage(home: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_corestage"));
    command.env("HOME", home).env_remove("NAMESRV_ADDR");
    command.env_remove("JAVA_OPT").env_remove("JAVA_OPT_EXT");
    command.current_dir(home).stdin(Stdio::null());
    if blocks_io_uring() {
        sandbox::block_io_uring(&mut command);
    }
    command
}

/// One server with its ports and its directory. They outlive the process, so that it can be
/// restarted. Dropping it kills the process, and prints its log if the test is failing.
pub struct Node {
    subcommand: &'static str,
    settings: BTreeMap<String, String>,
    pub ports: Ports,
    dir: TempDir,
    process: Option<Child>,
}

impl Node {
    /// A name server and a broker called `broker-a`, with two shards.
    pub fn serve() -> Self {
        let node = Self::new("serve").with_broker();
        let port = node.namesrv_addr().port();
        node.set("namesrvListenPort", port).set("grpcServerPort", 0)
    }

    pub fn namesrv() -> Self {
        let node = Self::new("namesrv");
        let port = node.namesrv_addr().port();
        node.set("listenPort", port)
    }

    /// A broker called `broker-a`, with two shards.
    pub fn broker(name_servers: &[SocketAddr]) -> Self {
        let list: Vec<_> = name_servers.iter().map(SocketAddr::to_string).collect();
        let node = Self::new("broker").with_broker();
        node.set("namesrvAddr", list.join(";"))
    }

    fn new(subcommand: &'static str) -> Self {
        let node = Self {
            subcommand,
            settings: BTreeMap::new(),
            ports: Ports::claim(),
            dir: scratch_dir(),
            process: None,
        };
        let metrics_port = node.ports.metrics().port();
        node.set("bindAddress", "127.0.0.1")
            .set("metricsPromExporterPort", metrics_port)
    }

    /// Small files keep tests quick, and going by free bytes frees them from the disk's fill level.
    fn with_broker(self) -> Self {
        let (port, store) = (self.broker_addr().port(), self.store());
        self.set("listenPort", port)
            .set("storePathRootDir", store.display())
            .set("brokerName", "broker-a")
            .set("shardCount", 2)
            .set("mappedFileSizeCommitLog", 16 << 20)
            .set("stagingRingBytes", 1 << 20)
            .set("diskMinFreeBytes", 1)
            .set("shutdownForwardingTime", 0)
    }

    pub fn set(mut self, key: &str, value: impl ToString) -> Self {
        self.configure(key, value);
        self
    }

    /// Sets a key for the next start.
    pub fn configure(&mut self, key: &str, value: impl ToString) {
        self.settings.insert(key.to_owned(), value.to_string());
    }

    pub fn unset(mut self, key: &str) -> Self {
        self.settings.remove(key);
        self
    }

    #[track_caller]
    pub fn start(mut self) -> Self {
        self.restart();
        self
    }

    /// Starts the stopped server again and waits until it is ready.
    #[track_caller]
    pub fn restart(&mut self) {
        self.spawn(self.command());
        self.wait_until_ready();
    }

    /// Starts the stopped server again, and does not wait.
    pub fn spawn_again(&mut self) {
        self.spawn(self.command());
    }

    /// The command that starts this server, for a test to alter and hand to [`Self::spawn`].
    pub fn command(&self) -> Command {
        let mut command = corestage(self.dir());
        command.arg(self.subcommand);
        for (key, value) in &self.settings {
            command.arg("--set").arg(format!("{key}={value}"));
        }
        command
    }

    /// Starts the process with an empty log, and does not wait.
    pub fn spawn(&mut self, mut command: Command) {
        assert!(self.process.is_none(), "the server is still running");
        // A test may have made a command of its own.
        if blocks_io_uring() {
            sandbox::block_io_uring(&mut command);
        }
        command.stderr(File::create(self.log_path()).unwrap());
        self.process = Some(command.spawn().unwrap());
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        wait_until("the server to be ready", || {
            let status = self.process.as_mut().unwrap().try_wait().unwrap();
            assert_eq!(status, None, "the server stopped while starting");
            self.is_ready()
        });
        assert!(!blocks_io_uring() || self.log().contains("epoll"));
    }

    pub fn is_running(&mut self) -> bool {
        let process = self.process.as_mut();
        process.is_some_and(|it| it.try_wait().unwrap().is_none())
    }

    pub fn is_ready(&self) -> bool {
        self.log().contains(READY)
    }

    /// kill -9.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait_for_exit();
    }

    /// SIGTERM.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait_for_exit()
    }

    /// After SIGSTOP it waits, since the threads go on serving until one of them has taken the signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
        if signal == Signal::STOP {
            let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            wait_for("every thread of the server to stop", || {
                waitid(WaitId::Pid(self.pid()), options).unwrap()
            });
        }
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        let process = self.process.as_mut().expect("a running server");
        let status = wait_for("the server to exit", || process.try_wait().unwrap());
        self.process = None;
        status
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.process.as_ref().expect("a running server"))
    }

    /// What the latest run has written to standard error.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(text, || self.log().contains(text));
    }

    pub fn broker_addr(&self) -> SocketAddr {
        self.ports.broker()
    }

    pub fn namesrv_addr(&self) -> SocketAddr {
        self.ports.namesrv()
    }

    /// The server's home and working directory.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn store(&self) -> PathBuf {
        self.dir().join("data")
    }

    fn log_path(&self) -> PathBuf {
        self.dir().join("stderr.log")
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
        if std::thread::panicking() {
            eprintln!("--- corestage {} ---\n{}", self.subcommand, self.log());
        }
    }
}
