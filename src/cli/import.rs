//! `import`: from flags to a new store, with a progress bar and counts.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use super::failure::{Done, Exit, Failure};
use super::output::{Output, counted, row, tell};
use crate::config::{Note, Sources};
use crate::tools::import::{self, Report, Request, Uncommitted};

const BAR: &str = "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

#[derive(Args)]
pub(super) struct ImportArgs {
    /// The stopped broker's storePathRootDir; nothing there is changed
    #[arg(long, value_name = "STORE")]
    from: PathBuf,
    /// The stopped broker's storePathCommitLog, if it set one
    #[arg(long, value_name = "DIRS", value_delimiter = ',')]
    from_commit_log: Vec<PathBuf>,
    /// The new broker's config file, which says where the new store goes and how many shards it has
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Set a config key, whatever the file says; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// What to do with the last entries of a DLedger log, if its member did not know them to be committed
    #[arg(long, value_name = "CHOICE")]
    uncommitted: Option<Uncommitted>,
    /// Print the counts as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: ImportArgs) -> Done {
    let sources = Sources {
        file: args.config,
        assignments: args.set,
        ..Sources::default()
    };
    let loaded = sources.load_broker();
    let loaded = loaded.map_err(|error| Failure::new(Exit::Failed, error))?;
    for note in loaded.notes {
        // A mistyped key would put the store elsewhere, or give it another shard count.
        match note {
            Note::Warning(text) if !text.contains("NAMESRV_ADDR") => {
                tell(format_args!("warning: {text}"))
            }
            _ => {}
        }
    }
    let request = Request {
        root: args.from,
        log_directories: args.from_commit_log,
        uncommitted: args.uncommitted,
    };

    // It draws only on a terminal.
    let style = ProgressStyle::with_template(BAR).expect("the template is valid");
    let (bar, started) = (ProgressBar::no_length().with_style(style), Instant::now());
    let outcome = import::run(&request, &loaded.config, &|done, total| {
        bar.set_length(total);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    let report = outcome.map_err(|error| match error.remedy() {
        Some(remedy) => Failure::new(Exit::Failed, error).remedy(remedy),
        None => Failure::new(Exit::Failed, error),
    })?;

    let json = serde_json::to_value(&report).expect("a report is plain data");
    Output::new(args.json).result(json, |out| {
        out.line(format_args!(
            "Read {}: {} of log.",
            report.source,
            HumanBytes(report.log_bytes)
        ))?;
        print_counts(out, &report)?;
        for note in &report.notes {
            out.line(format_args!("Note: {note}."))?;
        }
        out.line(format_args!(
            "Imported into {} with {}, read back and verified, in {:.1} s.",
            loaded.config.store_path_root_dir.display(),
            counted(report.shards, "shard"),
            started.elapsed().as_secs_f64()
        ))
    })
}

fn print_counts(out: &mut Output, report: &Report) -> Done {
    let kept = [
        row!["messages", report.messages],
        row!["pending delays", report.pending_delays],
        row!["open transactions", report.open_transactions],
        row!["queues", report.queues],
        row!["topics", report.topics],
        row!["groups", report.groups],
        row!["consumer offsets", report.consumer_offsets],
    ];
    out.line("")?;
    out.table(["KEPT", ">COUNT"], kept)?;
    out.line("")?;
    let left_out = [
        ("messages of deleted topics", report.left_out.deleted),
        (
            "records of settled delays and transactions",
            report.left_out.settled,
        ),
        (
            "transactions that the old broker had abandoned",
            report.left_out.abandoned,
        ),
        ("uncommitted messages", report.left_out.uncommitted),
    ];
    let mut rows = left_out.iter().filter(|it| it.1 > 0).peekable();
    if rows.peek().is_some() {
        out.table(["LEFT OUT", ">COUNT"], rows.map(|it| row![it.0, it.1]))?;
        out.line("")?;
    }
    Ok(())
}
