//! Every speed target in one run: Corestage beside Apache RocketMQ, and beside itself.
//!
//! - Only one server runs at a time. The others are paused, which keeps their JVMs warm.
//! - The results are written after each row. A row that fails is recorded, and the rest go on.

mod charts;
mod contest;
mod context;
mod discarding;
mod figure;
mod host;
mod in_process;
mod java;
mod own;
mod pops;
mod results;
mod rows;
mod stable;
mod steal;
mod table;
mod tuning;
mod versus;
mod work;

use std::fs;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser};

use crate::clock;
use crate::generate::resolve;
use crate::load::Generator;
use crate::report::Report;
use crate::server::{Apache, Pid, Product, Setup, clean_up_on_interrupt, halt_if_interrupted};
use contest::Contest;
use context::Context;
use host::Host;
use results::{Measured, Results};
use rows::{Kind, Own, ROWS, Row};
use stable::Stable;
use steal::Ticks;
use work::Work;

/// The newest of each line for which Maven Central has both servers and all that they need.
const APACHE_VERSIONS: [&str; 2] = ["4.9.7", "5.5.0"];
const CORESTAGE: &str = "corestage";
const RESULTS: &str = "results.json";

#[derive(Args)]
pub struct Suite {
    /// The rows to measure, separated by commas [default: all].
    #[arg(long, value_name = "ROWS", value_delimiter = ',', value_parser = row_names())]
    rows: Vec<String>,
    /// `corestage` and versions of Apache RocketMQ, separated by commas.
    #[arg(long, value_delimiter = ',', default_values_t = [CORESTAGE, APACHE_VERSIONS[0], APACHE_VERSIONS[1]].map(String::from))]
    servers: Vec<String>,
    /// Leave Apache RocketMQ out, make three runs, and write no files unless --out is given.
    #[arg(long, conflicts_with_all = ["servers", "merge"])]
    quick: bool,
    /// Also measure this Corestage binary.
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// Also measure this running broker, in the rows that need only its address.
    #[arg(long, value_name = "NAME=HOST:PORT")]
    running: Option<String>,
    /// That broker's process, for its CPU time.
    #[arg(long, value_name = "PID", requires = "running")]
    running_pid: Option<u32>,
    /// Where results.json, results.md and the charts go [default: perf-results beside this program].
    #[arg(long, value_name = "DIRECTORY")]
    out: Option<PathBuf>,
    /// Keep the other rows of the results that are there.
    #[arg(long)]
    merge: bool,
    /// Measure nothing: make the table and the charts anew from results.json.
    #[arg(long, conflicts_with_all = ["rows", "quick", "merge"])]
    redraw: bool,
    /// Runs of each server in each row [default: 5].
    #[arg(long)]
    runs: Option<NonZeroUsize>,
    /// The length of a run. Rows without a target take two thirds of it.
    #[arg(long, default_value = "1.2", value_parser = clock::seconds)]
    seconds: Duration,
    /// The longest that a JVM is first warmed up. A row with a target adds at most half.
    #[arg(long, default_value = "20", value_name = "SECONDS", value_parser = clock::seconds)]
    warm_up: Duration,
    /// Messages a second for the rows at a fixed rate [default: half of Apache's top rate].
    #[arg(long)]
    rate: Option<NonZeroU32>,
    /// The bodies in a backlog.
    #[arg(long, default_value = "512")]
    backlog_mib: NonZeroU32,
    /// The bodies in the store that is restarted.
    #[arg(long, default_value = "2048")]
    stored_mib: NonZeroU32,
    #[command(flatten)]
    setup: Setup,
}

fn row_names() -> PossibleValuesParser {
    PossibleValuesParser::new(
        ROWS.iter()
            .map(|row| PossibleValue::new(row.id).help(row.title)),
    )
}

impl Suite {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let beside = std::env::current_exe()?.with_file_name("perf-results");
        let out = (self.out.clone()).or((!self.quick).then_some(beside));
        let mut results = match &out {
            Some(out) if self.merge || self.redraw => Results::read(&out.join(RESULTS))?,
            _ => Results::default(),
        };
        if !self.redraw {
            self.measure(&mut results, out.as_deref())?;
        }
        if let Some(out) = &out {
            write(&results, out)?;
            eprintln!(
                "The results, the table and the charts are in {}",
                out.display()
            );
        }
        println!("{}", table::summary(&results));
        let mut failed = Vec::new();
        for row in &results.rows {
            for goal in row.goals.iter().filter(|goal| goal.met.is_some()) {
                if let Some((target, ratio)) = goal.target.zip(goal.ratio) {
                    report.judge(
                        format!("{}, {}", row.id, goal.figure.name()),
                        ratio,
                        "x",
                        target,
                    );
                }
            }
            failed.extend(
                row.errors
                    .iter()
                    .map(|error| format!("{}: {error}", row.id)),
            );
        }
        ensure!(
            failed.is_empty(),
            "rows have failed:\n{}",
            failed.join("\n")
        );
        Ok(())
    }

    fn measure(self, results: &mut Results, out: Option<&Path>) -> Result<()> {
        ensure!(
            self.seconds >= Duration::from_millis(30),
            "--seconds must be at least 0.03"
        );
        let is_asked_for =
            |row: &&Row| self.rows.is_empty() || self.rows.iter().any(|id| id == row.id);
        let mut rows: Vec<&Row> = ROWS.iter().filter(is_asked_for).collect();
        let runs = self
            .runs
            .map_or(if self.quick { 3 } else { 5 }, NonZeroUsize::get);
        let merges = self.merge;
        let context = self.prepare()?;
        rows.retain(|row| context.measures_corestage || !matches!(row.kind, Kind::Own(_)));
        if let Some(out) = out {
            fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
            if !merges && out.join(RESULTS).exists() {
                fs::rename(out.join(RESULTS), out.join("results.previous.json"))?;
            }
        }
        clean_up_on_interrupt()?;

        let (occasion, start) = (context.describe(), Instant::now());
        let announce = |what: &str| eprintln!("[{:>4} s] {what}", start.elapsed().as_secs());
        for group in rows.chunk_by(|a, b| a.bed() == b.bed()) {
            let mut stable = Stable::default();
            if let Some(bed) = group[0].bed().filter(|_| !context.apaches.is_empty()) {
                announce("Preparing Apache RocketMQ");
                stable = Stable::prepare(&context, bed, group);
            }
            for (index, row) in group.iter().enumerate() {
                announce(&format!("{}: {}", row.id, row.title));
                if let Some(rate) = results.reference_rate(ROWS[0].id) {
                    context.top_rate.store(rate as u32, Ordering::Relaxed);
                }
                let (mut measured, began) = (Measured::new(row, occasion.clone()), Instant::now());
                if let Err(error) = stable.keep_for(&group[index..]) {
                    measured
                        .notes
                        .push(format!("Apache's disk could not be freed: {error:#}"));
                }
                measure_row(row, &context, &stable, runs, &mut measured);
                measured.seconds_taken = began.elapsed().as_secs_f64().round();
                halt_if_interrupted();
                results.put(measured);
                out.map_or(Ok(()), |out| write(results, out))?;
            }
        }
        announce("Done");
        Ok(())
    }

    fn prepare(self) -> Result<Context> {
        let mut apaches: Vec<(String, Product)> = Vec::new();
        for version in self
            .servers
            .iter()
            .filter(|&it| it != CORESTAGE && !self.quick)
        {
            if !version.starts_with(['4', '5']) {
                bail!(
                    "{version:?} is neither `corestage` nor a version of Apache RocketMQ, such as 5.5.0"
                );
            }
            let name = format!("Apache {version}");
            if apaches.iter().all(|(known, _)| *known != name) {
                apaches.push((name, Product::Apache(Apache::fetch_version(version)?)));
            }
        }
        let running = self.running.map(|running| {
            let (name, address) = running
                .split_once('=')
                .context("--running takes NAME=HOST:PORT")?;
            let generator = Generator::new(resolve(address)?);
            generator.admin()?;
            anyhow::Ok((
                name.to_owned(),
                Host::Running(generator, self.running_pid.map(Pid)),
            ))
        });
        Ok(Context {
            measures_corestage: self.servers.iter().any(|server| server == CORESTAGE),
            baseline: self
                .baseline
                .as_deref()
                .map(Product::corestage)
                .transpose()?,
            apaches,
            running: running.transpose()?,
            length: self.seconds,
            warm_up: self.warm_up,
            backlog_mib: self.backlog_mib.get().into(),
            stored_mib: self.stored_mib.get().into(),
            rate: self.rate,
            top_rate: 0.into(),
            top_grpc_rate: 0.into(),
            client_version: APACHE_VERSIONS[1].into(),
            java: OnceLock::new(),
            bench: self.setup.prepare()?,
        })
    }
}

fn measure_row(
    row: &Row,
    context: &Context,
    stable: &Stable,
    runs: usize,
    measured: &mut Measured,
) {
    measured.notes.extend(sizes(row, context));
    let mut contest = Contest::new(measured);
    match row.kind {
        Kind::Load {
            bed,
            work,
            tuned_by,
        } => {
            let (length, warm_up) = match work {
                _ if row.has_target() => (context.length, context.warm_up / 2),
                // The client has yet to warm up when its first row begins.
                Work::Java { .. } => (context.length * 2 / 3, context.warm_up / 2),
                _ => (context.length * 2 / 3, context.warm_up / 5),
            };
            versus::Load {
                bed,
                work,
                tuned_by,
                length,
                warm_up,
            }
            .enter(&mut contest, context, stable);
        }
        Kind::Start => versus::enter_starts(&mut contest, context),
        Kind::Restart => versus::enter_restarts(&mut contest, context),
        Kind::Own(own) => {
            if let Err(error) = own::enter(own, &mut contest, context) {
                contest.row.fail("Corestage", &error);
            }
        }
    }
    let before = Ticks::now();
    contest.hold(runs);
    let stolen = before.and_then(|before| Ticks::now()?.note_since(before));
    measured.notes.extend(stolen);
    measured.judge();
}

/// What the options make of a row.
fn sizes(row: &Row, context: &Context) -> Option<String> {
    let (rate, origin) = match row.bed() {
        Some(tuning::Bed::Proxy) => context.fixed_grpc_rate(),
        _ => context.fixed_rate(),
    };
    let rate = figure::three_digits(rate.get().into());
    let paced =
        format!("{rate} sends a second, {origin}. Latency counts from the intended send time.");
    let backlog = format!("The backlog has {} MiB of bodies.", context.backlog_mib);
    Some(match row.kind {
        Kind::Load {
            work: Work::Delivery | Work::GrpcDelivery,
            ..
        } => paced,
        Kind::Load {
            work: Work::Backlog,
            ..
        } => backlog,
        Kind::Load {
            work: Work::Java { .. },
            ..
        } => {
            format!(
                "The client is version {}, on the generator's core.",
                context.client_version
            )
        }
        Kind::Own(Own::WhileDraining) => format!("{paced} {backlog}"),
        Kind::Restart => format!("The store has {} MiB of bodies.", context.stored_mib),
        _ => return None,
    })
}

/// Each file is replaced whole, so that an interrupt leaves none half written.
fn write(results: &Results, out: &Path) -> Result<()> {
    let files = [
        (RESULTS, serde_json::to_string_pretty(results)? + "\n"),
        ("results.md", table::page(results)),
        ("throughput.svg", charts::throughput(results)?),
        ("latency.svg", charts::latency(results)?),
    ];
    for (name, text) in files {
        let (path, temporary) = (out.join(name), out.join(format!("{name}.tmp")));
        fs::write(&temporary, text)
            .and_then(|()| fs::rename(&temporary, &path))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
