//! The servers that a scenario starts for itself.
//!
//! - Each has free loopback ports and a scratch directory, and runs on the server cores alone.
//! - Dropping one kills its processes and then deletes its directory. The logs stay beside it.

mod apache;
mod cluster;
mod evict;
mod interrupt;
mod layout;
mod process;
mod usage;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

pub use apache::Apache;
pub use cluster::{BROKER_NAME, Cluster};
pub use evict::{evict, release_old_logs};
pub use interrupt::{clean_up_on_interrupt, halt_if_interrupted};
pub use layout::{Layout, Topology};
use process::Process;
pub use usage::{Pid, disk_bytes, drop_cached_pages};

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
    pub settings: Vec<String>,
    scratch: PathBuf,
    pub server_cores: String,
    pub generator_core: usize,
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
        sched_setaffinity(None, &cpu_set(&[generator_core]))?;
        if cfg!(debug_assertions) {
            eprintln!("This is a debug build: its figures mean nothing.");
        }
        Ok(Bench {
            corestage: Product::corestage(&self.corestage.unwrap_or(beside))?,
            settings: self.settings,
            scratch: scratch.canonicalize()?,
            server_cores,
            generator_core,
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

    pub fn can_run(&self, layout: &Layout) -> bool {
        !matches!(self, Self::Apache(it) if layout.grpc && it.is_4())
    }

    /// The command that runs one role with these `key=value` settings.
    fn command(
        &self,
        role: Role,
        home: &Path,
        layout: &Layout,
        settings: &[String],
    ) -> Result<Command> {
        let conf = home.join("conf");
        fs::create_dir_all(&conf)?;
        let binary = match self {
            Self::Corestage(binary) => binary,
            Self::Apache(apache) => return apache.command(role, home, layout, settings),
        };
        let mut command = Command::new(binary);
        command.arg(role.name());
        for setting in ["bindAddress=127.0.0.1", "metricsPromExporterPort=0"] {
            command.args(["--set", setting]);
        }
        let mut own = Vec::new();
        if let Role::Broker = role {
            own = layout.write_tls(&conf)?;
            if layout.acl {
                Layout::write_accounts(&conf)?;
                own.push("aclEnable=true".into());
                own.push(format!("rocketmqHome={}", home.display()));
            }
        }
        for setting in own.iter().chain(settings) {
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
        let layout = Layout {
            settings,
            ..Layout::default()
        };
        self.start_as(product, &layout)
    }

    pub fn start_as(&self, product: &Product, layout: &Layout) -> Result<Cluster> {
        Cluster::start(self, product, layout)
    }

    /// A directory on the disk to measure.
    pub fn directory(&self) -> Result<TempDir> {
        let directory = TempDir::with_prefix_in("run-", &self.scratch)?;
        interrupt::note_directory(directory.path());
        Ok(directory)
    }

    /// The servers' cores, as the kernel understands them.
    pub fn server_cpus(&self) -> Result<Vec<usize>> {
        let listed = Command::new("taskset")
            .args([
                "-c",
                &self.server_cores,
                "grep",
                "Cpus_allowed_list",
                "/proc/self/status",
            ])
            .output()
            .context("cannot run taskset; install util-linux")?;
        let listed = String::from_utf8_lossy(&listed.stdout);
        let list = listed.split_whitespace().nth(1);
        let list = list.with_context(|| format!("cannot use the cores {}", self.server_cores))?;
        let mut cpus = Vec::new();
        for range in list.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cpus.extend(first.parse::<usize>()?..=last.parse()?);
        }
        Ok(cpus)
    }
}

pub fn cpu_set(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    set
}
