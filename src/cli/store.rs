//! `store verify`, `dump` and `repair`: the tools for a store whose broker is stopped.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Subcommand};
use corestage_shards::inspect::{Inspector, Severity};
use corestage_shards::runtime::{self, RuntimeError};
use corestage_shards::store::{Store, StoreError, StoreOptions};
use corestage_shards::{ShardError, ShardId};

use super::store_dump::DumpArgs;
use super::store_report::{self, OfShard};
use crate::config::{ConfigError, Sources};
use crate::logging::escape_controls;

const EXIT_CODES: &str = "Exit codes:
  0  the store is sound, or has been repaired
  1  the command could not do its work
  2  the command line is wrong
  3  an index or another file that holds no message is damaged
  4  the log is damaged";

#[derive(Args)]
#[command(after_help = EXIT_CODES)]
pub(super) struct StoreArgs {
    #[command(subcommand)]
    tool: Tool,
}

#[derive(Subcommand)]
enum Tool {
    /// Read every log, index and snapshot, and name each fault; changes nothing
    #[command(after_help = EXIT_CODES)]
    Verify(Target),
    /// List the entries of the log
    #[command(after_help = EXIT_CODES)]
    Dump {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        args: DumpArgs,
    },
    /// Give up what is damaged, so that the broker serves the rest, and say which messages are gone
    #[command(after_help = EXIT_CODES)]
    Repair {
        #[command(flatten)]
        target: Target,
        /// Say what a repair would do, change nothing, and exit as verify does
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
struct Target {
    /// The store's directory [default: the config's storePathRootDir]
    store: Option<String>,
    /// The broker's config file
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Set a config key, whatever the file says; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Only this shard
    #[arg(long, value_name = "N")]
    shard: Option<u8>,
    /// Print JSON: one document, or for dump one line for each entry
    #[arg(long)]
    json: bool,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Runtime(#[from] RuntimeError),
    #[error(transparent)]
    Shard(#[from] ShardError),
    #[error("the store has no shard {shard}; its shards are 0 to {last}")]
    NoSuchShard { shard: u8, last: usize },
    #[error("cannot print: {0}")]
    Output(#[from] io::Error),
}

pub(super) fn run(StoreArgs { tool }: StoreArgs) -> ExitCode {
    let mut out = BufWriter::new(io::stdout().lock());
    let outcome = runtime::block_on(tool.run(&mut out))
        .map_err(Error::from)
        .and_then(|outcome| outcome);
    let flushed = out.flush().map_err(Error::from);
    match outcome.and_then(|severity| flushed.map(|()| severity)) {
        Ok(None | Some(Severity::Notice)) => ExitCode::SUCCESS,
        Ok(Some(Severity::Damaged)) => ExitCode::from(3),
        Ok(Some(Severity::Corrupt)) => ExitCode::from(4),
        // Whoever stopped reading has had enough, but no verdict.
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {}", escape_controls(&error.to_string()));
            ExitCode::FAILURE
        }
    }
}

impl Tool {
    /// Gives the worst that is wrong with the store afterwards.
    async fn run(self, out: &mut impl Write) -> Result<Option<Severity>, Error> {
        let (Self::Verify(target) | Self::Dump { target, .. } | Self::Repair { target, .. }) =
            &self;
        let (store, shards) = target.open()?;
        match &self {
            Self::Verify(_) => {
                let mut reports = Vec::new();
                for shard in shards {
                    let report = inspector(&store, shard).await?.verify().await?;
                    reports.push(OfShard { shard, report });
                }
                store_report::verification(out, target.json, &reports)
            }
            Self::Dump { args, .. } => {
                let mut worst = None;
                args.begin(out, target.json)?;
                for shard in shards
                    .into_iter()
                    .filter(|&shard| args.wants(shard, store.manifest().shard_count))
                {
                    let inspector = inspector(&store, shard).await?;
                    worst = worst.max(args.list(out, target.json, shard, &inspector).await?);
                }
                Ok(worst)
            }
            &Self::Repair { dry_run, .. } => {
                let mut reports = Vec::new();
                for shard in shards {
                    let inspector = inspector(&store, shard).await?;
                    let report = match dry_run {
                        true => inspector.plan_repair().await?,
                        false => inspector.repair().await?,
                    };
                    reports.push(OfShard { shard, report });
                }
                store_report::repair(out, target.json, dry_run, &reports)
            }
        }
    }
}

impl Target {
    /// Takes the store's lock.
    fn open(&self) -> Result<(Store, Vec<ShardId>), Error> {
        let root = self
            .store
            .iter()
            .map(|path| format!("storePathRootDir={path}"));
        let sources = Sources {
            file: self.config.clone(),
            assignments: self.set.iter().cloned().chain(root).collect(),
            ..Sources::default()
        };
        let config = sources.load_broker()?.config;
        let store = Store::open_existing(StoreOptions {
            root: config.store_path_root_dir,
            log_directories: config.store_path_commit_log,
            shard_count: None,
            shard_count_default: 1,
        })?;
        let count = store.manifest().shard_count;
        let shards = match self.shard {
            None => store.shards().collect(),
            Some(shard) if usize::from(shard) < count => vec![ShardId(shard)],
            Some(shard) => {
                return Err(Error::NoSuchShard {
                    shard,
                    last: count - 1,
                });
            }
        };
        Ok((store, shards))
    }
}

async fn inspector(store: &Store, shard: ShardId) -> Result<Inspector, Error> {
    let path = store.shard_directory(shard);
    let env = runtime::env(&path).await;
    let env = env.map_err(|source| StoreError::Unwritable { path, source })?;
    Ok(Inspector::open(&env, store.manifest().store_id, shard).await?)
}
