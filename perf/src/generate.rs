//! The commands that put load on a broker which somebody else runs.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use corestage::protocol::signature::Credentials;
use corestage_shards::QueueKey;

use crate::client::Security;
use crate::clock;
use crate::load::{Delivery, Generator, Limit, PullPlan, Received, SendPlan, Sent, Shape};
use crate::report::{MIB, Report};
use crate::server::Pid;

#[derive(Args)]
pub struct SendArgs {
    #[command(flatten)]
    run: SendRun,
    /// Read everything back afterwards and compare. Nobody else may send to the topic.
    #[arg(long)]
    verify: bool,
}

#[derive(Args)]
pub struct EndToEndArgs {
    #[command(flatten)]
    run: SendRun,
}

#[derive(Args)]
pub struct PullArgs {
    #[command(flatten)]
    destination: Destination,
    /// The topic's queues to read.
    #[arg(long, default_value = "16")]
    queues: NonZeroU32,
    /// Connections, which share the queues.
    #[arg(long, default_value = "1")]
    connections: NonZeroU32,
    /// Pulls in flight on each connection, at most one for each queue.
    #[arg(long, default_value = "16")]
    in_flight: NonZeroU32,
    /// Messages to ask for in each pull.
    #[arg(long, default_value = "32")]
    batch: NonZeroU32,
    /// Pulls a second. Without it, as fast as the broker answers.
    #[arg(long)]
    rate: Option<NonZeroU32>,
    /// Read only this many of each queue's newest messages.
    #[arg(long, value_name = "MESSAGES")]
    last: Option<u64>,
}

#[derive(Args)]
struct Destination {
    /// The broker's address, not the name server's.
    #[arg(long, value_name = "HOST:PORT")]
    broker: String,
    /// The topic. Commands that send create it, or set its number of queues.
    #[arg(long, default_value = "corestage-perf")]
    topic: String,
    /// The generator's threads, which share the connections.
    #[arg(long, default_value = "1")]
    threads: NonZeroU32,
    /// Connect over TLS. The broker's certificate is not checked.
    #[arg(long)]
    tls: bool,
    /// Sign every request as this account.
    #[arg(long, value_name = "NAME", requires = "secret_key")]
    access_key: Option<String>,
    /// That account's secret.
    #[arg(
        long,
        value_name = "SECRET",
        env = "CORESTAGE_SECRET_KEY",
        hide_env_values = true
    )]
    secret_key: Option<String>,
}

/// The options that describe sends.
#[derive(Args)]
pub struct Traffic {
    /// Queues to send to, in turn.
    #[arg(long, default_value = "16")]
    pub queues: NonZeroU32,
    /// Bytes in each body, at least 16.
    #[arg(long, default_value = "1024", value_name = "BYTES")]
    size: usize,
    /// Messages in each request.
    #[arg(long, default_value = "1")]
    batch: NonZeroU32,
    /// Give each message a key, besides its unique key.
    #[arg(long)]
    keys: bool,
    /// Connections that send.
    #[arg(long, default_value = "1")]
    connections: NonZeroU32,
    /// Requests in flight on each connection.
    #[arg(long, default_value = "64")]
    in_flight: NonZeroU32,
}

#[derive(Args)]
struct SendRun {
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    traffic: Traffic,
    /// Messages a second. Without it, as fast as the broker answers.
    #[arg(long)]
    rate: Option<NonZeroU32>,
    /// How long to send.
    #[arg(long, default_value = "10", value_parser = clock::seconds)]
    seconds: Duration,
    /// Send this many messages instead, rounded up to whole batches.
    #[arg(long, conflicts_with = "seconds")]
    messages: Option<u64>,
    /// Run the same load for this long first, unmeasured.
    #[arg(long, value_name = "SECONDS", value_parser = clock::seconds, conflicts_with = "delivery")]
    warm_up: Option<Duration>,
    /// Send delayed messages of this level.
    #[arg(long, group = "delivery", value_name = "LEVEL")]
    delay_level: Option<NonZeroU32>,
    /// Send timer messages that are due this much later.
    #[arg(long, group = "delivery", value_name = "SECONDS", value_parser = clock::seconds)]
    timer: Option<Duration>,
    /// Send half messages, and commit each.
    #[arg(long, group = "delivery")]
    transactional: bool,
}

impl SendArgs {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let (generator, queues) = self.run.prepare()?;
        let plan = self.run.plan(&queues);
        if let Some(time) = self.run.warm_up {
            let starts = generator.admin()?.ends(&queues)?;
            let sent = generator.send(&SendPlan {
                limit: Limit::Time(time),
                ..plan
            })?;
            if self.verify {
                generator.await_ends(&queues, &starts, &sent)?;
            }
        }
        let starts = generator.admin()?.ends(&queues)?;
        let (sent, cpu) = Pid::own().cpu_during(|| generator.send(&plan))?;
        report_sent(report, &sent);
        report_generator(report, cpu, sent.elapsed);
        if self.verify {
            let received = generator.read_back(&queues, &starts, &sent)?;
            report.figure(
                "read back and verified",
                received.totals.messages as f64,
                "msg",
            );
        }
        Ok(())
    }
}

impl EndToEndArgs {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let (generator, queues) = self.run.prepare()?;
        let plan = self.run.plan(&queues);
        if let Some(time) = self.run.warm_up {
            generator.end_to_end(&[SendPlan {
                limit: Limit::Time(time),
                ..plan
            }])?;
        }
        let (outcomes, cpu) = Pid::own().cpu_during(|| generator.end_to_end(&[plan]))?;
        let (sent, received) = &outcomes[0];
        report_sent(report, sent);
        report_received(report, received, "end-to-end latency");
        report_generator(report, cpu, received.elapsed);
        Ok(())
    }
}

impl PullArgs {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let (generator, topic) = (self.destination.generator()?, &self.destination.topic);
        let queues: Vec<QueueKey> = (0..self.queues.get())
            .map(|id| QueueKey::new(topic, id))
            .collect();
        let mut admin = generator.admin()?;
        let (mut starts, ends) = (admin.starts(&queues)?, admin.ends(&queues)?);
        for (start, end) in starts.iter_mut().zip(&ends) {
            start.0 = start
                .0
                .max(end.0.saturating_sub(self.last.unwrap_or(u64::MAX)));
        }
        ensure!(
            starts != ends,
            "the topic {topic} has no messages to read; run `send` first"
        );
        let Self {
            connections,
            in_flight,
            batch,
            rate,
            ..
        } = self;
        let plan = PullPlan {
            queues: &queues,
            connections,
            in_flight,
            batch,
            rate,
            repeat_for: None,
        };
        let (received, cpu) = Pid::own().cpu_during(|| generator.pull(&plan, &starts, &ends))?;
        report_received(report, &received, "pull latency");
        report_generator(report, cpu, received.elapsed);
        Ok(())
    }
}

impl Destination {
    fn generator(&self) -> Result<Generator> {
        let account = self.access_key.as_ref().zip(self.secret_key.as_ref());
        let credentials = account.map(|(name, secret)| Box::new(Credentials::new(name, secret)));
        Ok(Generator {
            grpc: None,
            broker: resolve(&self.broker)?,
            security: Security {
                tls: self.tls,
                credentials: credentials.map(|credentials| &*Box::leak(credentials)),
            },
            threads: self.threads,
        })
    }
}

pub fn resolve(server: &str) -> Result<SocketAddr> {
    let found = server.to_socket_addrs().ok().and_then(|mut all| all.next());
    found.with_context(|| format!("cannot resolve {server:?}; expected HOST:PORT"))
}

impl Traffic {
    pub fn plan<'a>(&self, queues: &'a [QueueKey], limit: Limit) -> SendPlan<'a> {
        let shape = Shape {
            batch: self.batch,
            keyed: self.keys,
            ..Shape::plain(self.size)
        };
        SendPlan {
            connections: self.connections,
            in_flight: self.in_flight,
            ..SendPlan::new(queues, shape, limit)
        }
    }
}

impl SendRun {
    fn prepare(&self) -> Result<(Generator, Vec<QueueKey>)> {
        let generator = self.destination.generator()?;
        let queues = generator
            .admin()?
            .create_topic(&self.destination.topic, self.traffic.queues.get())?;
        Ok((generator, queues))
    }

    fn plan<'a>(&self, queues: &'a [QueueKey]) -> SendPlan<'a> {
        let limit = match self.messages {
            Some(count) => Limit::Requests(count.div_ceil(self.traffic.batch.get().into())),
            None => Limit::Time(self.seconds),
        };
        let mut plan = SendPlan {
            rate: self.rate,
            ..self.traffic.plan(queues, limit)
        };
        plan.shape.delivery = match (self.delay_level, self.timer) {
            (Some(level), _) => Delivery::Level(level),
            (_, Some(delay)) => Delivery::Timer {
                delay,
                spread: Duration::ZERO,
            },
            _ if self.transactional => Delivery::Transaction,
            _ => Delivery::Immediate,
        };
        plan
    }
}

fn report_sent(report: &mut Report, sent: &Sent) {
    report.figure("acknowledged", sent.totals.messages as f64, "msg");
    report.figure("refused as busy", sent.busy as f64, "msg");
    report.figure("send rate", sent.messages_per_second(), "msg/s");
    report.figure(
        "send bandwidth",
        sent.totals.body_bytes as f64 / MIB / sent.elapsed.as_secs_f64(),
        "MiB/s",
    );
    report.latencies("send latency", &sent.latencies);
}

fn report_received(report: &mut Report, received: &Received, latency: &str) {
    report.figure("received", received.totals.messages as f64, "msg");
    report.figure("expired unread", received.expired as f64, "msg");
    report.figure("receive rate", received.messages_per_second(), "msg/s");
    let mebibytes = received.totals.body_bytes as f64 / MIB;
    report.figure(
        "receive bandwidth",
        mebibytes / received.elapsed.as_secs_f64(),
        "MiB/s",
    );
    report.latencies(latency, &received.latencies);
}

/// Near 100% for each thread, the generator is the limit and not the broker.
fn report_generator(report: &mut Report, cpu: Duration, elapsed: Duration) {
    report.figure("generator CPU", 100.0 * cpu.div_duration_f64(elapsed), "%");
}
