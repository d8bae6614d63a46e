//! The loads, and what is taken down during one run of each. All that a run sends is read back.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use corestage_shards::{QueueKey, QueueOffset};

use super::figure::{Figure, Sample};
use super::host::{Server, compiler_time};
use super::{Context, pops};
use crate::client::Security;
use crate::load::{Generator, Limit, NullBroker, PullPlan, SendPlan, Sent, Shape};
use crate::server::{Pid, cpu_set, evict};

pub const BODY_BYTES: usize = 1024;
pub const QUEUES: u32 = 16;
pub const MESSAGES_PER_MIB: u64 = (1 << 20) / BODY_BYTES as u64;
/// A run ends early once it has sent this much, which bounds the disk that a row takes.
pub const RUN_BYTES_MAX: u64 = 1 << 30;
const MANY_QUEUES: u32 = 10_000;
const QUEUES_PER_TOPIC: u32 = 100;
const TAIL_MESSAGES_PER_QUEUE: u64 = 1000;
/// Written behind a backlog, to push it out of whatever a broker keeps of its newest messages.
const FILLER: (usize, u64) = (64 << 10, 2048);
const DISK_SHARE_MIN: f64 = 0.9;
const SLICE: Duration = Duration::from_millis(500);
/// A JVM is warm once it compiles for less than this share of the time.
const COMPILER_SHARE_MAX: f64 = 0.04;

#[derive(Clone, Copy)]
pub enum Work {
    Send(Sends),
    /// Sends at the fixed rate, each to a consumer that waits for it.
    Delivery,
    Tail,
    Backlog,
    Java {
        in_flight: u32,
    },
    GrpcSend,
    GrpcDelivery,
    /// Pops of messages that have just been sent, and their acks.
    Pop {
        by_grpc: bool,
    },
}

#[derive(Clone, Copy)]
pub struct Sends {
    pub body_bytes: usize,
    pub batch: u32,
    pub connections: u32,
    pub in_flight: u32,
    pub many_queues: bool,
    pub tls: bool,
}

/// A work, made ready on one server.
pub struct Job<'a> {
    context: &'a Context,
    work: Work,
    pub queues: Vec<QueueKey>,
    /// What pulls read: where it starts, where it ends, and what it is.
    pub starts: Vec<QueueOffset>,
    pub ends: Vec<QueueOffset>,
    stock: Sent,
    /// Of the last run of pops. It decides how much the next is given.
    pop_rate: Cell<f64>,
}

impl Work {
    pub fn needs_own_server(self) -> bool {
        matches!(self, Self::Backlog | Self::Java { .. }) || self.needs_tls()
    }

    pub fn needs_tls(self) -> bool {
        matches!(self, Self::Send(Sends { tls: true, .. }))
    }

    /// The generator's rate against a server that does nothing, where that can be told.
    pub fn ceiling(self, context: &Context, security: Security) -> Result<Option<f64>> {
        self.rate_of_null(context, security, SLICE.min(context.length) / 2)
    }

    pub fn rate_of_null(
        self,
        context: &Context,
        security: Security,
        length: Duration,
    ) -> Result<Option<f64>> {
        let null = NullBroker::start(cpu_set(&context.bench.server_cpus()?), BODY_BYTES)?;
        let generator = Generator {
            security,
            ..null.generator()
        };
        let queues: Vec<_> = (0..QUEUES).map(|id| QueueKey::new("null", id)).collect();
        Ok(Some(match self {
            Self::Send(sends) if !sends.tls => generator
                .send(&sends.plan(&queues, length))?
                .messages_per_second(),
            Self::Tail | Self::Backlog => {
                let [starts, ends] = [0, 1 << 20].map(|at| [QueueOffset(at); QUEUES as usize]);
                let plan = repeating(&queues, length);
                generator.pull(&plan, &starts, &ends)?.messages_per_second()
            }
            _ => return Ok(None),
        }))
    }
}

impl Sends {
    fn plan(self, queues: &[QueueKey], length: Duration) -> SendPlan<'_> {
        let count = |count| NonZeroU32::new(count).expect("rows have no count of zero");
        let shape = Shape {
            batch: count(self.batch),
            ..Shape::plain(self.body_bytes)
        };
        let requests = RUN_BYTES_MAX / (self.body_bytes as u64 * u64::from(self.batch));
        SendPlan {
            connections: count(self.connections),
            in_flight: count(self.in_flight),
            ..SendPlan::new(queues, shape, Limit::Either(length, requests))
        }
    }
}

impl<'a> Job<'a> {
    pub fn prepare(context: &'a Context, work: Work, server: &Server) -> Result<Self> {
        let generator = server.generator;
        let mut admin = generator.admin()?;
        let mut queues = Vec::new();
        if let Work::Send(Sends {
            many_queues: true, ..
        }) = work
        {
            for topic in 0..MANY_QUEUES / QUEUES_PER_TOPIC {
                queues.extend(admin.create_topic(&format!("suite-{topic}"), QUEUES_PER_TOPIC)?);
            }
        } else {
            let is_backlog = matches!(work, Work::Backlog);
            queues =
                admin.create_topic(if is_backlog { "suite-backlog" } else { "suite" }, QUEUES)?;
        }
        let messages = match work {
            Work::Tail => TAIL_MESSAGES_PER_QUEUE * u64::from(QUEUES),
            Work::Backlog => context.backlog_mib * MESSAGES_PER_MIB,
            // A broker may make a queue only for its first message.
            _ => queues.len() as u64,
        };
        let starts = admin.ends(&queues)?;
        let stock = fill(generator, &queues, Shape::plain(BODY_BYTES), messages)?;
        let ends = generator.await_ends(&queues, &starts, &stock)?;
        match work {
            Work::Backlog => {
                let queues = admin.create_topic("suite-filler", 1)?;
                fill(generator, &queues, Shape::plain(FILLER.0), FILLER.1)?;
            }
            _ => _ = generator.read_back(&queues, &starts, &stock)?,
        }
        Ok(Self {
            context,
            work,
            queues,
            starts,
            ends,
            stock,
            pop_rate: Cell::new(0.0),
        })
    }

    pub fn run(&self, server: &Server, length: Duration) -> Result<Sample> {
        let (generator, queues) = (server.generator, &self.queues[..]);
        match self.work {
            Work::Send(sends) => {
                let mut secured = generator;
                secured.security.tls = sends.tls;
                send(server, secured, &sends.plan(queues, length))
            }
            Work::Delivery => {
                let meter = Meter::start(server, Pid::own())?;
                let plan = self.context.paced(queues, length);
                let (sent, received) = generator.end_to_end(&[plan])?.remove(0);
                let messages = received.totals.messages;
                let sample = Sample::of(messages, received.elapsed, received.latencies);
                Ok(meter
                    .stop(sample, messages)?
                    .with(Figure::Busy, sent.busy as f64))
            }
            Work::Tail => {
                let meter = Meter::start(server, Pid::own())?;
                let read = generator.pull(&repeating(queues, length), &self.starts, &self.ends)?;
                ensure!(read.expired == 0, "retention has deleted the messages");
                let messages = read.totals.messages;
                meter.stop(Sample::of(messages, read.elapsed, read.latencies), messages)
            }
            Work::Backlog => self.drain(server),
            Work::Java { in_flight } => self.context.java()?.run(server, queues, in_flight, length),
            Work::GrpcSend => pops::send(server, queues, length),
            Work::GrpcDelivery => pops::deliver(self.context, server, queues, length),
            Work::Pop { by_grpc } => {
                let messages = (self.pop_rate.get() * length.as_secs_f64()) as u64;
                let sample = pops::pop(server, queues, messages, by_grpc)?;
                self.pop_rate.set(sample.get(Figure::Rate).unwrap_or(0.0));
                Ok(sample)
            }
        }
    }

    /// Runs `jobs` in turn until no JVM compiles much any more, or `time_max` has passed.
    pub fn warm_up(jobs: &[Self], server: &Server, time_max: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            let mut is_warm = true;
            for job in jobs {
                let mut jvms = server.pids.clone();
                if let Work::Java { .. } = job.work {
                    jvms.push(job.context.java()?.pid());
                }
                let compiled = || {
                    jvms.iter()
                        .map(|&jvm| compiler_time(jvm))
                        .sum::<Result<Duration>>()
                };
                let (before, began) = (compiled()?, Instant::now());
                job.run(server, SLICE.min(job.context.length))?;
                let spent = compiled()?.saturating_sub(before);
                is_warm &= spent.div_duration_f64(began.elapsed()) < COMPILER_SHARE_MAX;
            }
            if is_warm || start.elapsed() > time_max {
                return Ok(());
            }
            // A compiler that has the core to itself gets through its queue far sooner.
            while start.elapsed() < time_max && is_compiling(server)? {}
        }
    }

    fn drain(&self, server: &Server) -> Result<Sample> {
        let cluster = server.cluster()?;
        let broker = cluster.broker.pid();
        evict(broker, &cluster.store())?;
        let (read_before, meter) = (broker.disk_read_bytes()?, Meter::start(server, Pid::own())?);
        let plan = PullPlan::new(&self.queues);
        let read = server.generator.pull(&plan, &self.starts, &self.ends)?;
        let messages = read.totals.messages;
        let sample = meter.stop(Sample::of(messages, read.elapsed, read.latencies), messages)?;
        self.stock.totals.reconcile(&read.totals)?;
        let share =
            (broker.disk_read_bytes()? - read_before) as f64 / read.totals.body_bytes as f64;
        ensure!(
            share >= DISK_SHARE_MIN,
            "only {:.0}% of the backlog came from the disk; raise --backlog-mib above the broker's cache",
            100.0 * share
        );
        Ok(sample)
    }
}

/// Sends through `generator`, and reads all of it back.
pub fn send(server: &Server, generator: Generator, plan: &SendPlan) -> Result<Sample> {
    let starts = server.generator.admin()?.ends(plan.queues)?;
    let (sent, sample) = send_unchecked(server, generator, plan)?;
    server.generator.read_back(plan.queues, &starts, &sent)?;
    Ok(sample)
}

pub fn send_unchecked(
    server: &Server,
    generator: Generator,
    plan: &SendPlan,
) -> Result<(Sent, Sample)> {
    let meter = Meter::start(server, Pid::own())?;
    let mut sent = generator.send(plan)?;
    let messages = sent.totals.messages;
    ensure!(messages > 0, "the broker acknowledged nothing");
    let sample = Sample::of(messages, sent.elapsed, std::mem::take(&mut sent.latencies));
    let sample = meter
        .stop(sample, messages)?
        .with(Figure::Busy, sent.busy as f64);
    Ok((sent, sample))
}

pub fn fill(
    generator: Generator,
    queues: &[QueueKey],
    shape: Shape,
    requests: u64,
) -> Result<Sent> {
    let sent = generator.send(&SendPlan::new(queues, shape, Limit::Requests(requests)))?;
    ensure!(
        sent.busy == 0,
        "the broker refused {} messages as busy",
        sent.busy
    );
    Ok(sent)
}

pub fn repeating(queues: &[QueueKey], length: Duration) -> PullPlan<'_> {
    PullPlan {
        repeat_for: Some(length),
        ..PullPlan::new(queues)
    }
}

fn is_compiling(server: &Server) -> Result<bool> {
    let (before, span) = (server.compiler_time()?, SLICE / 10);
    std::thread::sleep(span);
    Ok(server.compiler_time()?.saturating_sub(before) > span / 4)
}

/// The CPU time of the server, of its compiler and of the generator during a run.
pub struct Meter<'a> {
    server: &'a Server<'a>,
    generator: Pid,
    start: Instant,
    before: [Duration; 3],
}

impl<'a> Meter<'a> {
    pub fn start(server: &'a Server, generator: Pid) -> Result<Self> {
        Ok(Self {
            server,
            generator,
            before: [
                server.compiler_time()?,
                server.cpu_time()?,
                generator.cpu_time()?,
            ],
            start: Instant::now(),
        })
    }

    pub fn stop(self, mut sample: Sample, messages: u64) -> Result<Sample> {
        let (elapsed, [compiler, server, generator]) = (self.start.elapsed(), self.before);
        let percent = |time: Duration| 100.0 * time.div_duration_f64(elapsed);
        sample = sample.with(
            Figure::GeneratorCpu,
            percent(self.generator.cpu_time()? - generator),
        );
        if !self.server.pids.is_empty() {
            let micros = (self.server.cpu_time()? - server).as_secs_f64() * 1e6;
            sample = sample.with(Figure::Cpu, micros / messages as f64);
        }
        if !compiler.is_zero() {
            let compiled = self.server.compiler_time()?.saturating_sub(compiler);
            sample = sample.with(Figure::CompilerCpu, percent(compiled));
        }
        Ok(sample)
    }
}
