//! The servers that a scenario starts for itself.
//!
//! - Each has free loopback ports and a scratch directory, and runs on the server cores alone.
//! - Dropping one kills its processes and then deletes its directory. The logs stay beside it.

mod apache;
mod process;
mod usage;

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;
use corestage_shards::QueueKey;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

use crate::load::{Generator, Limit, STAMP_BYTES, SendPlan, Shape};
pub use apache::Apache;
use process::Process;
pub use usage::{Pid, disk_bytes, drop_cached_pages};

const PROBE_TOPIC: &str = "probe";

/// The options that all scenarios share.
#[derive(Args)]
#[command(next_help_heading = "Servers")]
pub struct Setup {
    /// The binary to measure [default: `corestage` beside this program].
    #[arg(long, value_name = "PATH")]
    corestage: Option<PathBuf>,
    /// A setting for every broker. It can be repeated.
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Where stores go: a directory on the disk to measure [default: beside this program].
    #[arg(long, value_name = "DIRECTORY")]
    scratch: Option<PathBuf>,
    /// The servers' cores, in the form that taskset takes [default: the first usable core].
    #[arg(long, value_name = "LIST")]
    server_cores: Option<String>,
    /// The generator's core [default: the last usable core].
    #[arg(long, value_name = "CORE")]
    generator_core: Option<usize>,
}

/// What a scenario starts its servers from.
pub struct Bench {
    pub corestage: Product,
    settings: Vec<String>,
    scratch: PathBuf,
    server_cores: String,
}

pub enum Product {
    Corestage(PathBuf),
    Apache(Apache),
}

#[derive(Clone, Copy)]
enum Role {
    NameServer,
    Broker,
}

/// A name server and a broker.
pub struct Cluster {
    pub generator: Generator,
    pub name_server_address: SocketAddr,
    pub broker: Process,
    pub name_server: Process,
    directory: TempDir,
}

impl Setup {
    /// Also pins this thread, and those that it will start, to the generator's core.
    pub fn prepare(self) -> Result<Bench> {
        let beside = env::current_exe()?.with_file_name("corestage");
        let scratch = self
            .scratch
            .unwrap_or_else(|| beside.with_file_name("perf-scratch"));
        fs::create_dir_all(&scratch)
            .with_context(|| format!("cannot create {}", scratch.display()))?;

        let usable = sched_getaffinity(None)?;
        let usable: Vec<usize> = (0..CpuSet::MAX_CPU)
            .filter(|&core| usable.is_set(core))
            .collect();
        let generator_core = self.generator_core.unwrap_or(usable[usable.len() - 1]);
        ensure!(
            usable.contains(&generator_core),
            "core {generator_core} is not one of the usable cores, {usable:?}"
        );
        let server_cores = self.server_cores.or_else(|| {
            usable
                .iter()
                .find(|&&core| core != generator_core)
                .map(usize::to_string)
        });
        let server_cores = server_cores
            .context("there is only one usable core; name it in --server-cores to share it")?;
        let mut pinned = CpuSet::new();
        pinned.set(generator_core);
        sched_setaffinity(None, &pinned)?;
        if cfg!(debug_assertions) {
            eprintln!("This is a debug build: its figures mean nothing.");
        }
        Ok(Bench {
            corestage: Product::corestage(&self.corestage.unwrap_or(beside))?,
            settings: self.settings,
            scratch: scratch.canonicalize()?,
            server_cores,
        })
    }
}

impl Product {
    pub fn corestage(binary: &Path) -> Result<Self> {
        let remedy = || {
            format!(
                "cannot find {}; run `cargo build --release --workspace`",
                binary.display()
            )
        };
        binary
            .canonicalize()
            .map(Self::Corestage)
            .with_context(remedy)
    }

    /// The command that runs one role with these `key=value` settings.
    fn command(&self, role: Role, directory: &Path, settings: &[String]) -> Result<Command> {
        let binary = match self {
            Self::Corestage(binary) => binary,
            Self::Apache(apache) => return apache.command(role, directory, settings),
        };
        let mut command = Command::new(binary);
        command.arg(role.name());
        for setting in ["bindAddress=127.0.0.1", "metricsPromExporterPort=0"] {
            command.args(["--set", setting]);
        }
        for setting in settings {
            command.args(["--set", setting]);
        }
        Ok(command)
    }
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::NameServer => "namesrv",
            Self::Broker => "broker",
        }
    }
}

impl Bench {
    pub fn start_corestage(&self, settings: &[&str]) -> Result<Cluster> {
        self.start(&self.corestage, settings)
    }

    /// Returns once the broker has acknowledged a send. The user's settings override `settings`.
    pub fn start(&self, product: &Product, settings: &[&str]) -> Result<Cluster> {
        let directory = TempDir::with_prefix_in("run-", &self.scratch)?;
        let path = directory.path();
        let [name_server_address, broker_address] = free_addresses()?;
        let spawn = |role: Role, settings: &[String]| {
            let command = product.command(role, path, settings)?;
            Process::spawn(
                &command,
                &self.server_cores,
                path.with_extension(format!("{}.log", role.name())),
            )
        };

        let name_server_settings = [
            format!("listenPort={}", name_server_address.port()),
            format!("kvConfigPath={}", path.join("kvConfig.json").display()),
        ];
        let mut name_server = spawn(Role::NameServer, &name_server_settings)?;
        name_server.await_ready(|| Ok(TcpStream::connect(name_server_address)?))?;

        let mut broker_settings = vec![
            format!("listenPort={}", broker_address.port()),
            format!("namesrvAddr={name_server_address}"),
            format!("storePathRootDir={}", path.join("store").display()),
            "brokerName=perf".into(),
            "brokerIP1=127.0.0.1".into(),
        ];
        broker_settings.extend(settings.iter().map(|&setting| setting.into()));
        broker_settings.extend_from_slice(&self.settings);
        let mut broker = spawn(Role::Broker, &broker_settings)?;
        let generator = Generator::new(broker_address);
        broker.await_ready(|| {
            generator.admin()?.create_topic(PROBE_TOPIC, 1)?;
            probe(generator)
        })?;
        Ok(Cluster {
            generator,
            name_server_address,
            broker,
            name_server,
            directory,
        })
    }
}

impl Cluster {
    pub fn store(&self) -> PathBuf {
        self.directory.path().join("store")
    }

    pub fn create_topic(&self, topic: &str, queue_count: u32) -> Result<Vec<QueueKey>> {
        self.generator.admin()?.create_topic(topic, queue_count)
    }

    /// Kills the broker with SIGKILL, and returns the time from then until it acknowledges a send.
    pub fn crash_and_restart(&mut self) -> Result<Duration> {
        let start = Instant::now();
        self.broker.kill_and_respawn()?;
        self.broker.await_ready(|| probe(self.generator))?;
        Ok(start.elapsed())
    }
}

fn probe(generator: Generator) -> Result<()> {
    let queues = [QueueKey::new(PROBE_TOPIC, 0)];
    let sent = generator.send(&SendPlan::new(
        &queues,
        Shape::plain(STAMP_BYTES),
        Limit::Requests(1),
    ))?;
    ensure!(sent.busy == 0, "the broker is busy");
    Ok(())
}

/// For a name server and a broker. A broker also takes the ports two below and one above its own.
/// All lie below the range for outgoing connections, so none is taken during a restart.
fn free_addresses() -> Result<[SocketAddr; 2]> {
    let address = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let is_free = |port| TcpListener::bind(address(port)).is_ok();
    let mut candidates = (0..100).map(|_| fastrand::u16(12_000..30_000));
    let first = candidates
        .find(|&first| (first..first + 5).all(is_free))
        .context("there are no free ports")?;
    Ok([address(first), address(first + 3)])
}
