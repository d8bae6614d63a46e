//! Apache RocketMQ's warmed servers for one bed, and the trials that choose among their tunings.
//!
//! Each tuning is a server of its own. They warm up two at a time, on the servers' cores and on the
//! generator's, but every trial runs alone on the servers' cores.

use std::sync::Mutex;
use std::thread;

use anyhow::{Result, anyhow};

use super::Context;
use super::host::Host;
use super::results::Trial;
use super::rows::{Kind, ROWS, Row};
use super::tuning::{Bed, Tuning};
use super::work::{Job, Work};
use crate::server::{Layout, Product, Topology, release_old_logs};

const TRIAL_ROUNDS: usize = 2;

#[derive(Default)]
pub struct Stable {
    candidates: Vec<Candidate>,
    trials: Vec<Trial>,
}

struct Candidate {
    server: String,
    tuning: &'static Tuning,
    host: Result<Host>,
}

impl Stable {
    pub fn prepare(context: &Context, bed: Bed, rows: &[&Row]) -> Self {
        let is_needed = |trial: &&Row| {
            rows.iter().any(|row| match row.kind {
                // The fixed rate follows from the top rate.
                Kind::Load {
                    work: Work::Delivery,
                    ..
                } if trial.id == ROWS[0].id => true,
                Kind::Load { tuned_by, .. } => tuned_by == trial.id,
                _ => false,
            })
        };
        let trials: Vec<(&Row, Work)> = (ROWS.iter().filter(is_needed))
            .filter_map(|row| match row.kind {
                Kind::Load { work, .. } => Some((row, work)),
                _ => None,
            })
            .collect();
        let works: Vec<Work> = trials.iter().map(|&(_, work)| work).collect();
        let mut stable = Self {
            candidates: start_all(context, bed, &works),
            trials: Vec::new(),
        };
        for (row, work) in trials {
            stable.try_all(context, row, work);
        }
        stable
    }

    /// The server's best tuning for the row `tuned_by`.
    pub fn chosen(&self, server: &str, tuned_by: &str) -> Result<(&'static Tuning, &Host)> {
        let mut failures = Vec::new();
        for candidate in self.candidates.iter().filter(|it| it.server == server) {
            match &candidate.host {
                Ok(host) if self.has_won(candidate, tuned_by) => {
                    return Ok((candidate.tuning, host));
                }
                Ok(_) => {}
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        Err(anyhow!("no tuning ran: {}", failures.join("; ")))
    }

    pub fn trials(&self, row: &str) -> Vec<Trial> {
        let trials = self.trials.iter().filter(|trial| trial.row == row);
        trials.cloned().collect()
    }

    /// Ends the servers that none of `rows` needs, and frees the disk of the others.
    pub fn keep_for(&mut self, rows: &[&Row]) -> Result<()> {
        let mut candidates = std::mem::take(&mut self.candidates);
        candidates.retain(|candidate| {
            let needs = |row: &&Row| {
                matches!(row.kind, Kind::Load { tuned_by, .. } if self.has_won(candidate, tuned_by))
            };
            candidate.host.is_err() || rows.iter().any(needs)
        });
        self.candidates = candidates;
        for candidate in &self.candidates {
            if let Ok(Host::Started(cluster)) = &candidate.host {
                release_old_logs(&cluster.store())?;
            }
        }
        Ok(())
    }

    fn has_won(&self, candidate: &Candidate, row: &str) -> bool {
        self.trials.iter().any(|trial| {
            trial.chosen
                && (trial.row.as_str(), &trial.server) == (row, &candidate.server)
                && trial.tuning == candidate.tuning.name
        })
    }

    /// Each tuning counts with the better of its runs.
    fn try_all(&mut self, context: &Context, row: &Row, work: Work) {
        let figure = row.goals[0].0;
        let better = |a: &f64, b: &f64| figure.rank(*a).total_cmp(&figure.rank(*b));
        let mut values = vec![Vec::new(); self.candidates.len()];
        for _ in 0..TRIAL_ROUNDS {
            for (candidate, values) in self.candidates.iter().zip(&mut values) {
                let Ok(host) = &candidate.host else { continue };
                let length = context.length / 3;
                match host.turn(|it| Job::prepare(context, work, it)?.run(it, length)) {
                    Ok(sample) => values.extend(sample.get(figure)),
                    Err(error) => eprintln!("  A trial of {} failed: {error:#}", candidate.server),
                }
            }
        }
        let first = self.trials.len();
        for (candidate, values) in self.candidates.iter().zip(values) {
            let value = values.into_iter().min_by(better);
            let shown = value.map_or("failed".into(), |value| figure.show(value));
            let (server, tuning) = (candidate.server.clone(), candidate.tuning.name);
            eprintln!("  Trial for {}: {server}, {tuning}: {shown}", row.id);
            self.trials.push(Trial {
                row: row.id.into(),
                server,
                tuning: tuning.into(),
                figure,
                value,
                chosen: false,
            });
        }
        for (server, _) in &context.apaches {
            let own = self.trials[first..]
                .iter_mut()
                .filter(|it| it.server == *server);
            let scored = own.filter_map(|trial| Some((trial.value?, trial)));
            if let Some((value, best)) = scored.min_by(|a, b| better(&a.0, &b.0)) {
                best.chosen = true;
                let top = match work {
                    Work::GrpcSend => &context.top_grpc_rate,
                    _ if row.id == ROWS[0].id => &context.top_rate,
                    _ => continue,
                };
                top.fetch_max(value as u32, std::sync::atomic::Ordering::Relaxed);
            }
        }
    }
}

fn start_all(context: &Context, bed: Bed, works: &[Work]) -> Vec<Candidate> {
    let all = (context.apaches_for(bed))
        .flat_map(|it| bed.tunings().iter().map(move |tuning| (it, tuning)));
    let waiting = Mutex::new(all.enumerate());
    let take = || waiting.lock().expect("taking one cannot panic").next();
    let work_on = |cores: &str| {
        let mut started = Vec::new();
        while let Some((place, ((server, product), tuning))) = take() {
            eprintln!("  Warming up {server}: {}", tuning.name);
            let host = start(context, bed, product, tuning, cores, works)
                .inspect_err(|error| eprintln!("  {server} failed: {error:#}"));
            let server = server.clone();
            started.push((
                place,
                Candidate {
                    server,
                    tuning,
                    host,
                },
            ));
        }
        started
    };
    let mut started = thread::scope(|scope| {
        let other = scope.spawn(|| work_on(&context.bench.generator_core.to_string()));
        let mut started = work_on(&context.bench.server_cores);
        started.extend(other.join().expect("a warm-up panicked"));
        started
    });
    started.sort_by_key(|&(place, _)| place);
    started.into_iter().map(|(_, it)| it).collect()
}

fn start(
    context: &Context,
    bed: Bed,
    product: &Product,
    tuning: &Tuning,
    cores: &str,
    works: &[Work],
) -> Result<Host> {
    let bench = &context.bench;
    let settings = [bed.layout().settings, tuning.settings].concat();
    // A JVM sizes its pools by the cores that it starts on.
    let is_one_core = bench.server_cpus()?.len() == 1;
    let layout = Layout {
        tls: bed == Bed::Async,
        cores: is_one_core.then_some(cores),
        settings: &settings,
        ..bed.layout()
    };
    let host = Host::start(bench, product, &layout)?;
    let time_max = match layout.topology {
        Topology::Single => context.warm_up,
        _ => context.warm_up * 3 / 2,
    };
    host.turn(|server| {
        let jobs = works
            .iter()
            .map(|&work| Job::prepare(context, work, server));
        Job::warm_up(&jobs.collect::<Result<Vec<_>>>()?, server, time_max)
    })?;
    if let Host::Started(cluster) = &host {
        cluster.pin(&bench.server_cores)?;
    }
    Ok(host)
}
