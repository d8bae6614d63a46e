//! Runs seeds in child processes, a few dozen in each.
//!
//! A broker's parts refer to each other and are never freed, since its process ends with them. So only the end of a
//! process gives back the memory and the files of the brokers that a seed has stopped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::Command;
use std::sync::Mutex;
use std::{env, panic, thread};

use crate::scenario;

/// The seeds that this process is to run for its parent.
const BATCH_VARIABLE: &str = "SIM_BATCH";
const BATCH_SEEDS: u64 = 50;
const FAILURES_MAX: usize = 20;

/// How often each thing happened.
pub type Tally = BTreeMap<String, u64>;

#[derive(Default)]
pub struct Report {
    /// Of the seeds that passed.
    pub digests: Vec<(u64, u64)>,
    failures: BTreeMap<u64, String>,
    tally: Tally,
}

pub fn parse_range(text: &str) -> Option<Range<u64>> {
    let (first, end) = text.split_once("..")?;
    Some(first.parse().ok()?..end.parse().ok()?)
}

/// In a child, runs its seeds and prints the lines that [`run`] reads. False in any other process.
pub fn run_if_asked() -> bool {
    let Ok(batch) = env::var(BATCH_VARIABLE) else {
        return false;
    };
    panic::set_hook(Box::new(|panic| {
        println!("sim: panic {}", panic.to_string().replace('\n', " "));
    }));
    for seed in parse_range(&batch).unwrap() {
        println!("\nsim: seed {seed}");
        if let Ok((digest, tally)) = panic::catch_unwind(|| scenario::run(seed)) {
            println!("sim: digest {digest}");
            let counts = tally
                .0
                .iter()
                .map(|(what, count)| format!("{what}={count}"));
            println!("sim: counts {}", Vec::from_iter(counts).join(";"));
        }
    }
    true
}

/// Runs the seeds in one child.
pub fn run(seeds: Range<u64>) -> Report {
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "every_seed_keeps_the_promises", "--nocapture"])
        .env(BATCH_VARIABLE, format!("{seeds:?}"))
        .output()
        .unwrap();
    let (mut report, mut seed) = (Report::default(), seeds.start);
    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines();
    for line in lines.filter_map(|it| it.strip_prefix("sim: ")?.split_once(' ')) {
        match line {
            ("seed", number) => seed = number.parse().unwrap(),
            ("digest", digest) => report.digests.push((seed, digest.parse().unwrap())),
            ("panic", text) => drop(report.failures.entry(seed).or_insert(text.to_owned())),
            (_, counts) => {
                for (what, count) in counts.split(';').filter_map(|it| it.split_once('=')) {
                    *report.tally.entry(what.to_owned()).or_default() +=
                        count.parse::<u64>().unwrap();
                }
            }
        }
    }
    let finished = (report.digests.len() + report.failures.len()) as u64;
    if !output.status.success() || finished != seeds.end - seeds.start {
        let errors = String::from_utf8_lossy(&output.stderr);
        let text = format!("its process ended with {}: {errors}", output.status);
        report.failures.entry(seed).or_insert(text);
    }
    report
}

/// Runs the seeds on every core, and prints what they reached. It fails if any of them does.
pub fn run_all(seeds: Range<u64>) -> Tally {
    let starts = Mutex::new(seeds.clone().step_by(BATCH_SEEDS as usize));
    let total = Mutex::new(Report::default());
    let next = || {
        let start = starts.lock().unwrap().next();
        start.filter(|_| total.lock().unwrap().failures.len() < FAILURES_MAX)
    };
    let work = || {
        while let Some(start) = next() {
            let report = run(start..seeds.end.min(start + BATCH_SEEDS));
            let mut total = total.lock().unwrap();
            for (seed, text) in &report.failures {
                println!("seed {seed} {text}");
            }
            total.failures.extend(report.failures);
            for (what, count) in report.tally {
                *total.tally.entry(what).or_default() += count;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let total = total.into_inner().unwrap();
    for (what, count) in &total.tally {
        println!("{count:>12} {what}");
    }
    assert!(
        total.failures.is_empty(),
        "seeds {:?} failed; set SIM_SEEDS to one of them for its trace",
        total.failures.keys()
    );
    println!("seeds {seeds:?} passed");
    total.tally
}
