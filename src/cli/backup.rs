//! `backup` with `list`, `verify` and `prune`, and `restore`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use corestage_shards::Timestamp;
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::json;

use super::config_flags::ConfigFlags;
use super::failure::{Done, Exit, Failure};
use super::output::{Output, counted, progress_bar, table, tell, tell_warnings};
use super::time;
use crate::config::BrokerConfig;
use crate::tools::backup::{self, Backup, Choice, Error, Progress, Target};

/// Without a terminal, the progress is a line this often.
const LINE_PERIOD: Duration = Duration::from_secs(10);
/// A backup gets about a tenth of a core that the broker wants all of.
const NICENESS: i32 = 10;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub(super) struct BackupArgs {
    #[command(subcommand)]
    tool: Option<Tool>,
    /// A directory, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "TARGET", required = true)]
    to: Option<String>,
    #[command(flatten)]
    flags: ConfigFlags,
    /// Back up a replica although it is behind, or follows no master
    #[arg(long)]
    allow_behind: bool,
    #[command(flatten)]
    rate: Rate,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Tool {
    /// List the backups in a target
    List(Source),
    /// Read every byte of the backups, and name what is damaged or missing
    Verify {
        #[command(flatten)]
        source: Source,
        /// Only this backup
        #[arg(long, value_name = "ID")]
        backup: Option<String>,
        #[command(flatten)]
        rate: Rate,
    },
    /// Delete all but the newest backups, and what interrupted ones have left
    Prune {
        #[command(flatten)]
        source: Source,
        /// How many to keep
        #[arg(long, value_name = "COUNT")]
        keep: NonZeroUsize,
        /// Say what would be deleted, and delete nothing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub(super) struct RestoreArgs {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    flags: ConfigFlags,
    /// This backup [default: the latest]
    #[arg(long, value_name = "ID")]
    backup: Option<String>,
    /// Go back to this moment: an age such as 10m, a local time such as '2030-01-31 08:00', or 2030-01-31T08:00:00Z
    #[arg(long, value_name = "TIME", value_parser = time::parse_moment, conflicts_with = "backup")]
    until: Option<Timestamp>,
    #[command(flatten)]
    rate: Rate,
}

#[derive(Args)]
struct Source {
    /// A directory, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "TARGET")]
    from: String,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
struct Common {
    /// Without other credentials for S3, ask the cloud's instance metadata service for the machine's own
    #[arg(long)]
    instance_metadata: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct Rate {
    /// The most bytes to copy in a second, such as 50MiB
    #[arg(long, value_name = "BYTES", value_parser = parse_rate)]
    rate: Option<NonZeroU64>,
}

fn parse_rate(text: &str) -> Result<NonZeroU64, &'static str> {
    let bytes = parse_size::parse_size(text.trim_end_matches("/s")).ok();
    bytes
        .and_then(NonZeroU64::new)
        .ok_or("write a size above 0, such as 50MiB or 1GB")
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::NoTarget(_) => Self::usage(error),
            Error::Empty(_) | Error::NoSuchBackup { .. } => Self::new(Exit::NotFound, error),
            _ => Self::failed(error),
        }
    }
}

impl Source {
    fn open(&self) -> Result<Target, Error> {
        Target::new(&self.from, self.common.instance_metadata)
    }
}

impl Common {
    fn print(&self, result: &impl Serialize, text: impl FnOnce(&mut Output) -> Done) -> Done {
        let json = serde_json::to_value(result).expect("a result is plain data");
        Output::new(self.json).result(json, text)
    }
}

impl Rate {
    fn with_progress<T>(&self, work: impl FnOnce(&Progress<'_>) -> T) -> T {
        let (bar, told) = (progress_bar(), Mutex::new(Instant::now()));
        let show = |done, total| {
            bar.set_length(total);
            bar.set_position(done);
            let mut told = told.lock().expect("no holder panics");
            if bar.is_hidden() && told.elapsed() >= LINE_PERIOD {
                *told = Instant::now();
                tell(format_args!(
                    "{} of {}",
                    HumanBytes(done),
                    HumanBytes(total)
                ));
            }
        };
        let outcome = work(&Progress::new(self.rate, &show));
        bar.finish_and_clear();
        outcome
    }
}

fn load(flags: &ConfigFlags) -> Result<BrokerConfig, Failure> {
    let loaded = flags.sources().load_broker().map_err(Failure::failed)?;
    // A mistyped key would name another store.
    tell_warnings(loaded.notes);
    Ok(loaded.config)
}

pub(super) fn run(args: BackupArgs) -> Done {
    match &args.tool {
        None => take(&args),
        Some(Tool::List(source)) => list(source),
        Some(Tool::Verify {
            source,
            backup,
            rate,
        }) => verify(source, backup.as_deref(), rate),
        Some(Tool::Prune {
            source,
            keep,
            dry_run,
        }) => prune(source, *keep, *dry_run),
    }
}

fn take(args: &BackupArgs) -> Done {
    let target = Target::new(
        args.to.as_deref().unwrap_or_default(),
        args.common.instance_metadata,
    )?;
    let (config, started) = (load(&args.flags)?, Instant::now());
    let _only_a_courtesy = rustix::process::nice(NICENESS);
    let taken = args
        .rate
        .with_progress(|it| backup::take(&config, &target, args.allow_behind, it))?;
    taken
        .warnings
        .iter()
        .for_each(|it| tell(format_args!("warning: {it}")));
    args.common.print(&taken, |out| {
        let (size, copied) = (HumanBytes(taken.summary.bytes), HumanBytes(taken.copied_bytes));
        let (id, seconds) = (&taken.summary.id, started.elapsed().as_secs_f64());
        out.line(format_args!("The backup {id} in {target} has {size}. Of that, {copied} were copied now, in {seconds:.1} s."))
    })
}

fn list(source: &Source) -> Done {
    let (target, mut summaries, mut outcome) = (source.open()?, Vec::new(), Ok(()));
    for backup in Backup::some(&target)? {
        match backup.load(&target) {
            Ok(manifest) => summaries.push(manifest.summary(&backup.id)),
            Err(error) => {
                Failure::from(error).print();
                outcome = Err(Failure::silent(Exit::Failed));
            }
        }
    }
    source.common.print(&json!({"backups": summaries}), |out| {
        out.table(table! { for it in &summaries;
            "ID" => it.id, "BROKER" => it.broker_name, "BEGAN" => time::to_second(it.began),
            ">SHARDS" => it.shards, ">SIZE" => HumanBytes(it.bytes),
        })
    })?;
    outcome
}

fn verify(source: &Source, id: Option<&str>, rate: &Rate) -> Done {
    let target = source.open()?;
    let backups = match id {
        Some(id) => vec![Backup::find(&target, id)?],
        None => Backup::some(&target)?,
    };
    let verified = rate.with_progress(|it| backup::verify(&target, &backups, it))?;
    let is_sound = verified.iter().all(|it| it.faults.is_empty());
    let printed = source
        .common
        .print(&json!({"ok": is_sound, "backups": verified}), |out| {
            for it in &verified {
                out.line(format_args!(
                    "{}: {}",
                    it.id,
                    if it.faults.is_empty() {
                        "sound"
                    } else {
                        "DAMAGED"
                    }
                ))?;
                it.faults
                    .iter()
                    .try_for_each(|fault| out.line(format_args!("  {fault}")))?;
            }
            Ok(())
        });
    match is_sound {
        true => printed,
        false => Err(Failure::silent(Exit::Failed)),
    }
}

fn prune(source: &Source, keep: NonZeroUsize, is_dry_run: bool) -> Done {
    let pruned = backup::prune(&source.open()?, keep, is_dry_run)?;
    source.common.print(&pruned, |out| {
        let (deleted, size) = (
            counted(pruned.deleted.len(), "backup"),
            HumanBytes(pruned.freed_bytes),
        );
        let verb = if is_dry_run {
            "Would delete"
        } else {
            "Deleted"
        };
        out.line(format_args!(
            "{verb} {deleted} and {size}, leaving {}.",
            counted(pruned.kept, "backup")
        ))
    })
}

pub(super) fn restore(args: RestoreArgs) -> Done {
    let (target, config) = (args.source.open()?, load(&args.flags)?);
    let choice = args
        .until
        .map(Choice::Until)
        .or(args.backup.map(Choice::Id));
    let choice = choice.unwrap_or(Choice::Latest);
    let restored = args
        .rate
        .with_progress(|it| backup::restore(&config, &target, choice, it))?;
    args.source.common.print(&restored, |out| {
        restored
            .notes
            .iter()
            .try_for_each(|it| out.line(format_args!("Note: {it}.")))?;
        let (id, root) = (&restored.summary.id, config.store_path_root_dir.display());
        let moment = time::to_millisecond(args.until.unwrap_or(restored.summary.began));
        out.line(format_args!(
            "Restored {root} as of {moment}, from the backup {id}. Every byte was verified."
        ))
    })
}
