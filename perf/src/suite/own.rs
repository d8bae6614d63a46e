//! The rows that put Corestage beside itself.

use std::rc::Rc;
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use corestage_shards::{QueueKey, ShardId};

use super::contest::Contest;
use super::figure::{Figure, Sample};
use super::host::{Host, Server};
use super::results::{Part, Series};
use super::rows::{MANY_CONNECTIONS, Own, SEND, SEND_TO_MANY_QUEUES, SINGLE};
use super::tuning::Bed;
use super::work::{self, BODY_BYTES, Job, QUEUES, RUN_BYTES_MAX, Work};
use super::{Context, in_process};
use crate::load::{Limit, SendPlan, Shape};
use crate::server::Layout;

/// The drain starts this long before the sends, and outlasts them by as much.
const DRAIN_MARGIN: Duration = Duration::from_millis(100);
const LOWEST_PRIORITY: i32 = 19;
/// An executor with a smaller share of the broker's time took no part in a load.
const IDLE_SHARE_MAX: f64 = 0.1;
const PROBE_MESSAGES: u64 = 5000;

pub fn enter<'a>(own: Own, contest: &mut Contest<'a>, context: &'a Context) -> Result<()> {
    let (bench, length) = (&context.bench, context.length);
    let start = |layout: &Layout| Host::start(bench, &bench.corestage, layout).map(Rc::new);
    let lanes = |subject, reference| {
        [(subject, Part::Subject), (reference, Part::Reference)]
            .map(|(name, part): (&str, _)| (Series::new(name, part), part == Part::Subject))
    };
    let warmed = |layout: &Layout, work| {
        let host = start(layout)?;
        let job = host.turn(|server| Job::prepare(context, work, server))?;
        host.turn(|server| job.run(server, length / 4))?;
        anyhow::Ok(move || host.turn(|server| job.run(server, length)))
    };
    let sleeping = Layout {
        settings: &["flushDiskType=ASYNC_FLUSH", "busyPollMicros=0"],
        ..Bed::Async.layout()
    };
    match own {
        Own::ManyQueues => {
            for (series, many) in lanes("10,000 queues", "16 queues") {
                let work = if many { SEND_TO_MANY_QUEUES } else { SEND };
                let run = warmed(&Bed::Async.layout(), work)?;
                contest.enter(series, || Ok(Box::new(run)));
            }
        }
        Own::Polling => {
            let polling = Bed::Async.layout();
            for (series, polls) in lanes("default", "busyPollMicros=0") {
                let run = warmed(if polls { &polling } else { &sleeping }, SINGLE)?;
                contest.enter(series, || Ok(Box::new(run)));
            }
        }
        Own::DoingNothing => {
            let (layout, work) = (Bed::Async.layout(), MANY_CONNECTIONS);
            let [(ours, _), (null, _)] = lanes("Corestage", "doing nothing");
            let (run, security) = (warmed(&layout, work)?, layout.security());
            contest.enter(ours, || Ok(Box::new(run)));
            let run = move || {
                let rate = work.rate_of_null(context, security, length)?;
                Ok(Sample::default().with(Figure::Rate, rate.context("it takes no sends")?))
            };
            contest.enter(null, || Ok(Box::new(run)));
        }
        Own::WhileDraining => {
            let host = start(&Bed::Async.layout())?;
            let jobs =
                [Work::Backlog, SEND].map(|it| host.turn(|on| Job::prepare(context, it, on)));
            let [backlog, sends] = jobs;
            let jobs = Rc::new((backlog?, sends?));
            for (series, drains) in lanes("while draining", "alone") {
                let (host, jobs) = (host.clone(), jobs.clone());
                let run = move || {
                    let plan = context.paced(&jobs.1.queues, length);
                    host.turn(|server| {
                        send_beside(server, &plan, drains.then_some(&jobs.0), length)
                    })
                };
                contest.enter(series, || Ok(Box::new(run)));
            }
        }
        Own::TwoShards { body_bytes } => {
            let cpus = two_cpus(context)?;
            for (series, both) in lanes("two shards", "one shard") {
                let count = 1 + usize::from(both);
                let run = move || in_process::run(bench, &cpus[..count], body_bytes, length);
                contest.enter(series, || Ok(Box::new(run)));
            }
        }
        Own::CrossCore => {
            let cpus = two_cpus(context)?;
            let host = start(&Layout {
                cores: Some(&format!("{},{}", cpus[0], cpus[1])),
                ..sleeping
            })?;
            // Executors and shards are numbered in the order of their cores.
            let home = u8::from(cpus[0] > cpus[1]);
            for (series, crosses) in lanes("other core", "same core") {
                let host = host.clone();
                let run = move || host.turn(|server| send_from(server, home, crosses, length));
                contest.enter(series, || Ok(Box::new(run)));
            }
        }
    }
    Ok(())
}

/// The servers' first core, and their second or else the generator's.
fn two_cpus(context: &Context) -> Result<[usize; 2]> {
    let mut cpus = context.bench.server_cpus()?;
    cpus.push(context.bench.generator_core);
    ensure!(cpus[0] != cpus[1], "this row needs two cores");
    Ok([cpus[0], cpus[1]])
}

fn send_beside(
    server: &Server,
    plan: &SendPlan,
    backlog: Option<&Job>,
    length: Duration,
) -> Result<Sample> {
    let generator = server.generator;
    let starts = generator.admin()?.ends(plan.queues)?;
    let (sent, mut sample) = thread::scope(|scope| {
        let drain = backlog.map(
            |Job {
                 queues,
                 starts,
                 ends,
                 ..
             }| {
                scope.spawn(move || {
                    // On Linux this sets one thread's priority, which the threads that it starts inherit.
                    let thread = Some(rustix::thread::gettid());
                    rustix::process::setpriority_process(thread, LOWEST_PRIORITY)?;
                    generator.pull(
                        &work::repeating(queues, length + 2 * DRAIN_MARGIN),
                        starts,
                        ends,
                    )
                })
            },
        );
        thread::sleep(DRAIN_MARGIN);
        let (sent, mut sample) = work::send_unchecked(server, generator, plan)?;
        if let Some(drain) = drain {
            let drained = drain.join().expect("the drain panicked")?;
            sample = sample.with(Figure::DrainRate, drained.messages_per_second());
        }
        anyhow::Ok((sent, sample))
    })?;
    generator.read_back(plan.queues, &starts, &sent)?;
    // The drain's CPU time is not that of the sends.
    sample
        .figures
        .retain(|&(figure, _)| backlog.is_none() || figure != Figure::Cpu);
    Ok(sample)
}

/// Sends on a connection that lives on executor `home`, to its own shard or to the other one.
///
/// A broker deals connections to its executors in turn, so one probe tells where the next lands.
/// Which executors then worked shows that it did.
fn send_from(server: &Server, home: u8, crosses: bool, length: Duration) -> Result<Sample> {
    let (generator, away) = (server.generator, 1 - home);
    let mut admin = generator.admin()?;
    let all = admin.create_topic("suite", 2 * QUEUES)?;
    let on = |shard| -> Vec<QueueKey> {
        let queues = all.iter().filter(|queue| queue.shard(2) == ShardId(shard));
        queues.cloned().collect()
    };
    let (queues, shape) = (
        on(if crosses { away } else { home }),
        Shape::plain(BODY_BYTES),
    );
    let probe_queue = admin.create_topic("suite-probe", 2)?.into_iter();
    let probe_queue: Vec<_> = probe_queue
        .filter(|it| it.shard(2) == ShardId(home))
        .collect();
    let starts = admin.ends(&queues)?;

    let probe = || work::fill(generator, &probe_queue, shape, PROBE_MESSAGES);
    if with_shares(server, probe)?.1[usize::from(away)] < IDLE_SHARE_MAX {
        generator.admin()?.ends(&probe_queue)?;
    }
    let limit = Limit::Either(length, RUN_BYTES_MAX / BODY_BYTES as u64);
    let plan = SendPlan::new(&queues, shape, limit);
    let ((sent, sample), shares) =
        with_shares(server, || work::send_unchecked(server, generator, &plan))?;
    ensure!(
        shares.iter().all(|&share| share >= IDLE_SHARE_MAX) == crosses,
        "the connection did not live on executor {home}: the executors had {shares:.2?} of the work"
    );
    generator.read_back(&queues, &starts, &sent)?;
    Ok(sample)
}

/// Also gives each executor's share of the CPU time that `work` cost the two.
fn with_shares<T>(server: &Server, work: impl FnOnce() -> Result<T>) -> Result<(T, [f64; 2])> {
    let broker = server.pids.first().context("the broker has no process")?;
    let time = |name| broker.threads_cpu_time(|thread| thread == name);
    let before = [time("core-0")?, time("core-1")?];
    let value = work()?;
    let spent = [
        time("core-0")?.saturating_sub(before[0]),
        time("core-1")?.saturating_sub(before[1]),
    ];
    Ok((
        value,
        spent.map(|own| own.div_duration_f64(spent[0] + spent[1])),
    ))
}
