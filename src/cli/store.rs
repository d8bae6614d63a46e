//! `store verify`, `dump`, `repair`, `leave-group` and `recover-group`: the tools for a store whose broker is stopped.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use corestage_shards::inspect::{Inspector, Severity};
use corestage_shards::store::{Store, StoreError, StoreOptions};
use corestage_shards::{ShardError, ShardId, runtime};

use super::config_flags::ConfigFlags;
use super::failure::Failure;
use super::output::Output;
use super::store_dump::DumpArgs;
use super::store_report::{self, OfShard};
use crate::config::BrokerConfig;
use crate::replication;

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
    /// Take a Raft member's store out of its group for good, so that it can run as a master
    LeaveGroup(Location),
    /// Make this member the only one of its Raft group, after the majority has been lost for good
    RecoverGroup(Location),
}

#[derive(Args)]
struct Location {
    /// The store's directory [default: the config's storePathRootDir]
    store: Option<String>,
    #[command(flatten)]
    config: ConfigFlags,
}

#[derive(Args)]
struct Target {
    #[command(flatten)]
    location: Location,
    /// Only this shard
    #[arg(long, value_name = "N")]
    shard: Option<u8>,
    /// Print JSON: one document, or for dump one line for each entry
    #[arg(long)]
    json: bool,
}

/// The worst that is wrong with the store once a tool has run.
pub(super) type Worst = Result<Option<Severity>, Failure>;

pub(super) fn run(StoreArgs { tool }: StoreArgs) -> ExitCode {
    let run = |config: BrokerConfig| {
        runtime::choose_io_backend(config.io_backend.into()).map_err(Failure::failed)?;
        runtime::block_on(tool.run(config)).map_err(Failure::failed)?
    };
    match tool.location().load().and_then(run) {
        Ok(None | Some(Severity::Notice)) => ExitCode::SUCCESS,
        Ok(Some(Severity::Damaged)) => ExitCode::from(3),
        Ok(Some(Severity::Corrupt)) => ExitCode::from(4),
        // A closed output fails too, because 0 would say that the store is sound.
        Err(failure) => {
            failure.print();
            ExitCode::FAILURE
        }
    }
}

impl Tool {
    fn location(&self) -> &Location {
        match self {
            Self::Verify(it) | Self::Dump { target: it, .. } | Self::Repair { target: it, .. } => {
                &it.location
            }
            Self::LeaveGroup(location) | Self::RecoverGroup(location) => location,
        }
    }

    async fn run(&self, config: BrokerConfig) -> Worst {
        let store = open(config)?;
        let target = match self {
            Self::Verify(target) | Self::Dump { target, .. } | Self::Repair { target, .. } => {
                target
            }
            Self::LeaveGroup(_) => return leave_group(&store),
            Self::RecoverGroup(_) => return recover_group(&store),
        };
        let mut shards = target.shards(&store)?;
        let out = &mut Output::new(target.json);
        let worst = match self {
            Self::Verify(_) => {
                let reports = each(&store, shards, async |it| it.verify().await).await?;
                store_report::verification(out, &reports)?
            }
            Self::Dump { args, .. } => {
                shards.retain(|&shard| args.wants(shard, store.manifest().shard_count));
                args.begin(out)?;
                let mut worst = None;
                for shard in shards {
                    let inspector = inspector(&store, shard).await?;
                    worst = worst.max(args.list(out, shard, &inspector).await?);
                }
                worst
            }
            &Self::Repair { dry_run, .. } => {
                let repair = async |it: Inspector| match dry_run {
                    true => it.plan_repair().await,
                    false => it.repair().await,
                };
                store_report::repair(out, dry_run, &each(&store, shards, repair).await?)?
            }
            Self::LeaveGroup(_) | Self::RecoverGroup(_) => None,
        };
        out.flush().map(|()| worst)
    }
}

fn leave_group(store: &Store) -> Worst {
    let id = replication::leave_group(store).map_err(Failure::failed)?;
    let out = &mut Output::new(false);
    out.line(format_args!("The store of the member {id} has left its group, and can never rejoin it. Start it without enableDLegerCommitLog."))?;
    out.flush().map(|()| None)
}

fn recover_group(store: &Store) -> Worst {
    let id = replication::recover_group(store).map_err(Failure::failed)?;
    let out = &mut Output::new(false);
    out.line(format_args!("{id} is now the only member of its group, and may lack the latest messages. Start it as before."))?;
    out.line("Never start another of the old members on its store. Start it empty, and add it with `corestage member add`.")?;
    out.flush().map(|()| None)
}

impl Location {
    fn load(&self) -> Result<BrokerConfig, Failure> {
        let mut sources = self.config.sources();
        if let Some(path) = &self.store {
            sources.assignments.push(format!("storePathRootDir={path}"));
        }
        Ok(sources.load_broker().map_err(Failure::failed)?.config)
    }
}

/// Takes the store's lock.
fn open(config: BrokerConfig) -> Result<Store, Failure> {
    let store = Store::open_existing(StoreOptions {
        root: config.store_path_root_dir,
        log_directories: config.store_path_commit_log,
        shard_count: None,
        shard_count_default: 1,
    });
    store.map_err(Failure::failed)
}

impl Target {
    fn shards(&self, store: &Store) -> Result<Vec<ShardId>, Failure> {
        let last = store.manifest().shard_count - 1;
        let shards = match self.shard {
            None => store.shards().collect(),
            Some(shard) if usize::from(shard) <= last => vec![ShardId(shard)],
            Some(shard) => {
                let problem = format!("the store has no shard {shard}; its shards are 0 to {last}");
                return Err(Failure::failed(problem));
            }
        };
        Ok(shards)
    }
}

async fn each<T>(
    store: &Store,
    shards: Vec<ShardId>,
    inspect: impl AsyncFn(Inspector) -> Result<T, ShardError>,
) -> Result<Vec<OfShard<T>>, Failure> {
    let mut reports = Vec::new();
    for shard in shards {
        let report = inspect(inspector(store, shard).await?).await;
        let report = report.map_err(Failure::failed)?;
        reports.push(OfShard { shard, report });
    }
    Ok(reports)
}

async fn inspector(store: &Store, shard: ShardId) -> Result<Inspector, Failure> {
    let path = store.shard_directory(shard);
    let env = runtime::env(&path).await;
    let env = env.map_err(|source| Failure::failed(StoreError::Unwritable { path, source }))?;
    let opened = Inspector::open(&env, store.manifest().store_id, shard).await;
    opened.map_err(Failure::failed)
}
