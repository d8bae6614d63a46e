//! Loads with large messages and stuck clients, each on a new broker with two shards.
//!
//! The figure is the growth of the broker's peak resident size. Beside the stuck clients, a healthy one sends and pulls.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use corestage::protocol::{Envelope, FRAME_BYTES_MAX, PullHeader, RequestCode, SendHeader};
use corestage_shards::QueueKey;
use corestage_shards::record::Record;

use super::parked::park;
use super::{BODY_BYTES, MEMORY_MIB};
use crate::client::{Connection, GROUP};
use crate::report::{Report, Target};
use crate::server::{Cluster, Setup};

/// RocketMQ's largest message.
const LARGE_BYTES: usize = 4 << 20;
/// Clients give a request 3 s.
const HEALTHY_SECONDS: Target = Target::Under(3.0);
/// How long the half-sent frames get to leave their clients.
const SENDING_TIME: Duration = Duration::from_secs(2);

type Load = fn(&Cluster, &[QueueKey], &mut Report) -> Result<()>;

#[derive(Args)]
pub struct Memory {
    #[command(flatten)]
    setup: Setup,
}

impl Memory {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let bench = self.setup.prepare()?;
        let loads: [(&str, Load); 4] = [
            ("one message of 4 MiB to 300 waiting consumers", fan_out),
            ("200 producers of such messages", large_sends),
            ("120 consumers that stop reading", stuck_consumers),
            ("250 half-sent frames of 16 MiB", half_sent_frames),
        ];
        for (name, load) in loads {
            let cluster = bench.start_corestage(&["shardCount=2"])?;
            let queues = cluster.create_topic("large", 4)?;
            let broker = cluster.broker.pid();
            let before_mib = broker.memory_mib()?;
            load(&cluster, &queues, report).context(name)?;
            let growth = broker.peak_memory_mib()? - before_mib;
            report.judge(format!("memory for {name}"), growth, "MiB", MEMORY_MIB);
        }
        Ok(())
    }
}

fn fan_out(cluster: &Cluster, queues: &[QueueKey], _: &mut Report) -> Result<()> {
    let mut consumers = connect(cluster, 300)?;
    for consumer in &mut consumers {
        park(consumer, &queues[0])?;
    }
    send(&mut connect(cluster, 1)?[0], &queues[0], LARGE_BYTES)?;
    at_once(consumers, |_, mut it| take_message(&mut it, LARGE_BYTES))
}

fn large_sends(cluster: &Cluster, queues: &[QueueKey], _: &mut Report) -> Result<()> {
    at_once(connect(cluster, 200)?, |number, mut producer| {
        let queue = &queues[number % queues.len()];
        (0..2).try_for_each(|_| send(&mut producer, queue, LARGE_BYTES))
    })
}

fn stuck_consumers(cluster: &Cluster, queues: &[QueueKey], report: &mut Report) -> Result<()> {
    send(&mut connect(cluster, 1)?[0], &queues[0], LARGE_BYTES)?;
    let mut consumers = connect(cluster, 120)?;
    for consumer in &mut consumers {
        (0..8).try_for_each(|_| start_pull(consumer, &queues[0]))?;
        consumer.flush()?;
    }
    judge_healthy_client(cluster, queues, "stuck consumers", report)
}

fn half_sent_frames(cluster: &Cluster, queues: &[QueueKey], report: &mut Report) -> Result<()> {
    let mut half = vec![0; FRAME_BYTES_MAX / 2];
    half[..4].copy_from_slice(&u32::try_from(FRAME_BYTES_MAX - 4)?.to_be_bytes());
    let open = |_| TcpStream::connect(cluster.generator.broker);
    let senders = Result::<Vec<_>, _>::from_iter((0..250).map(open))?;
    at_once(Vec::from_iter(&senders), |_, mut sender| {
        sender.set_write_timeout(Some(SENDING_TIME))?;
        // The broker may stop reading it, or close the connection.
        let _ = sender.write(&half);
        Ok(())
    })?;
    judge_healthy_client(cluster, queues, "half-sent frames", report)
}

fn judge_healthy_client(
    cluster: &Cluster,
    queues: &[QueueKey],
    beside: &str,
    report: &mut Report,
) -> Result<()> {
    let client = &mut connect(cluster, 1)?[0];
    for (queue, bytes) in queues[1..].iter().zip([BODY_BYTES, LARGE_BYTES]) {
        let start = Instant::now();
        send(client, queue, bytes)?;
        start_pull(client, queue)?;
        take_message(client, bytes)?;
        let name = format!("a send and a pull of {} KiB beside {beside}", bytes >> 10);
        report.judge(name, start.elapsed().as_secs_f64(), "s", HEALTHY_SECONDS);
    }
    Ok(())
}

fn connect(cluster: &Cluster, count: usize) -> Result<Vec<Connection>> {
    Result::from_iter((0..count).map(|_| Connection::open(cluster.generator.broker)))
}

/// Runs each client on a thread of its own.
fn at_once<T: Send>(clients: Vec<T>, work: impl Fn(usize, T) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let work = &work;
        let start = |(number, client)| scope.spawn(move || work(number, client));
        let threads = Vec::from_iter(clients.into_iter().enumerate().map(start));
        (threads.into_iter()).try_for_each(|it| it.join().expect("a client has panicked"))
    })
}

fn send(connection: &mut Connection, queue: &QueueKey, bytes: usize) -> Result<()> {
    let (code, output) = (RequestCode::SEND_MESSAGE_V2, connection.output());
    SendHeader::new(GROUP, queue.topic.as_str(), queue.id.0.try_into()?)
        .write(output, code, Envelope::call(1))
        .finish(&vec![7; bytes]);
    connection.await_reply()?.success()?;
    Ok(())
}

fn start_pull(connection: &mut Connection, queue: &QueueKey) -> Result<()> {
    PullHeader::new(GROUP, queue.topic.as_str(), queue.id.0.try_into()?, 0)
        .encode(Envelope::call(1), connection.output());
    Ok(())
}

fn take_message(connection: &mut Connection, bytes: usize) -> Result<()> {
    let reply = connection.await_reply()?.success()?;
    let body = Record::parse(reply.body()).map(|record| record.body);
    ensure!(body == Some(&vec![7; bytes]), "a pull gave another message");
    Ok(())
}
