//! The rows that put Corestage beside other servers.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use corestage::protocol::Refusal;

use super::Context;
use super::contest::{Contest, Run};
use super::figure::{Figure, Sample};
use super::host::Host;
use super::results::{Part, Series};
use super::stable::Stable;
use super::tuning::Bed;
use super::work::{BODY_BYTES, Job, MESSAGES_PER_MIB, QUEUES, Work, fill};
use crate::load::Shape;
use crate::server::{Layout, Topology};

const IDLE_TIME: Duration = Duration::from_secs(2);
/// A store is filled in batches, which takes Apache a fraction of the time.
const FILL_BATCH: u32 = 32;
/// What is sent just before each kill, and must be there after it.
const MESSAGES_BEFORE_KILL: u64 = 1000;

pub struct Load {
    pub bed: Bed,
    pub work: Work,
    pub tuned_by: &'static str,
    pub length: Duration,
    pub warm_up: Duration,
}

impl Load {
    /// Corestage gets a new store for each row, which bounds the disk. It has no JIT to lose.
    pub fn enter<'a>(&self, contest: &mut Contest<'a>, context: &'a Context, stable: &'a Stable) {
        let layout = Layout {
            tls: self.work.needs_tls(),
            ..self.bed.layout()
        };
        let (work, security) = (self.work, layout.security());
        contest.ceiling = Some(Box::new(move || work.ceiling(context, security)));
        for (series, product) in context.corestages() {
            contest.enter(series, || {
                self.lane(
                    context,
                    Box::new(Host::start(&context.bench, product, &layout)?),
                )
            });
        }
        for (name, _) in context.apaches_for(self.bed) {
            let chosen = stable.chosen(name, self.tuned_by);
            let series = Series {
                tuning: chosen.as_ref().ok().map(|(tuning, _)| tuning.name.into()),
                ..Series::new(name, Part::Reference)
            };
            contest.enter(series, || self.lane(context, chosen?.1));
        }
        contest.row.trials = stable.trials(self.tuned_by);
        if let Some((name, host)) = &context.running
            && self.bed == Bed::Async
            && !self.work.needs_own_server()
        {
            contest.enter(Series::new(name, Part::Other), || self.lane(context, host));
        }
    }

    fn lane<'a>(
        &self,
        context: &'a Context,
        host: impl std::ops::Deref<Target = Host> + 'a,
    ) -> Result<Run<'a>> {
        let (work, length) = (self.work, self.length);
        let is_group = self.bed.layout().topology != Topology::Single;
        let job = host.turn(|server| {
            let jobs = [Job::prepare(context, work, server)?];
            Job::warm_up(&jobs, server, self.warm_up)?;
            if is_group {
                server.cluster()?.check_replication(server.generator)?;
            }
            let [job] = jobs;
            Ok(job)
        })?;
        let attempt = move || {
            host.turn(|server| {
                if is_group {
                    // The group may have elected another leader, which lacks the topic.
                    server
                        .generator
                        .admin()?
                        .create_topic(job.queues[0].topic.as_str(), QUEUES)?;
                }
                job.run(server, length)
            })
        };
        Ok(Box::new(move || match attempt() {
            // An election that the pause has caused may come late.
            Err(error) if is_group && error.is::<Refusal>() => {
                eprintln!("  Repeating a run: {error:#}");
                attempt()
            }
            outcome => outcome,
        }))
    }
}

/// From starting the name server, with no store, until the broker acknowledges a send.
pub fn enter_starts<'a>(contest: &mut Contest<'a>, context: &'a Context) {
    for (series, product) in context.products() {
        let run = move || {
            let start = Instant::now();
            let cluster = context.bench.start(product, &[])?;
            let seconds = start.elapsed().as_secs_f64();
            thread::sleep(IDLE_TIME);
            let mib =
                cluster.broker.pid().memory_mib()? + cluster.name_server.pid().memory_mib()?;
            Ok(Sample::default()
                .with(Figure::Seconds, seconds)
                .with(Figure::Memory, mib))
        };
        contest.enter(series, || Ok(Box::new(run)));
    }
}

pub fn enter_restarts<'a>(contest: &mut Contest<'a>, context: &'a Context) {
    for (series, product) in context.products() {
        contest.enter(series, || {
            let mut cluster = context.bench.start_as(product, &Bed::Async.layout())?;
            let (generator, queues) = (cluster.generator, cluster.create_topic("suite", QUEUES)?);
            let plain = Shape::plain(BODY_BYTES);
            let batches = Shape {
                batch: FILL_BATCH.try_into()?,
                ..plain
            };
            let requests = context.stored_mib * MESSAGES_PER_MIB / u64::from(FILL_BATCH);
            let starts = generator.admin()?.ends(&queues)?;
            generator.await_ends(
                &queues,
                &starts,
                &fill(generator, &queues, batches, requests)?,
            )?;
            cluster.pause()?;
            Ok(Box::new(move || {
                rustix::fs::syncfs(std::fs::File::open(cluster.store())?)?;
                cluster.resume()?;
                let starts = generator.admin()?.ends(&queues)?;
                let sent = fill(generator, &queues, plain, MESSAGES_BEFORE_KILL)?;
                let seconds = cluster.crash_and_restart()?.as_secs_f64();
                generator.read_back(&queues, &starts, &sent)?;
                cluster.pause()?;
                Ok(Sample::default().with(Figure::Seconds, seconds))
            }))
        });
    }
}
