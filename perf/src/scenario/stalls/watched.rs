//! A broker whose longest turn is read after each phase of a load.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use corestage::protocol::{Envelope, Frame, PullHeader, Request, RequestCode};

use crate::client::{Connection, PATIENCE};
use crate::report::{Report, Target};
use crate::server::{Bench, Cluster};

const IN_FLIGHT: usize = 128;
/// Under the two minutes after which a broker closes a silent connection.
const PARK_MILLIS: i64 = 100_000;
const PULL: i32 = 1;
const OTHER: i32 = 2;

pub struct Watched {
    pub cluster: Cluster,
    monitor: SocketAddr,
    target: Target,
    settle: Duration,
}

impl Watched {
    pub fn start(bench: &Bench, target: Target, settle: Duration) -> Result<Self> {
        let monitor = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let port = format!("metricsPromExporterPort={}", monitor.port());
        Ok(Self {
            cluster: bench.start_corestage(&[&port, "enablePropertyFilter=true"])?,
            monitor,
            target,
            settle,
        })
    }

    pub fn phase(
        &self,
        report: &mut Report,
        name: &str,
        load: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        load().with_context(|| format!("in the phase \"{name}\""))?;
        sleep(self.settle);
        let millis = self.longest_turn_since(start)?.as_secs_f64() * 1e3;
        report.judge(format!("longest turn: {name}"), millis, "ms", self.target);
        Ok(())
    }

    fn longest_turn_since(&self, start: Instant) -> Result<Duration> {
        let (mut stream, mut answer) = (TcpStream::connect(self.monitor)?, String::new());
        stream.set_read_timeout(Some(PATIENCE))?;
        let path = format!("/turns?millis={}", start.elapsed().as_millis() + 1);
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes())?;
        stream.read_to_string(&mut answer)?;
        ensure!(
            answer.starts_with("HTTP/1.1 200"),
            "{path} failed: {answer}"
        );
        let (_, cores) = answer.split_once("\r\n\r\n").context("no body")?;
        let seconds =
            |line: &str| Duration::try_from_secs_f64(line.split_once(' ')?.1.parse().ok()?).ok();
        let turns: Option<Vec<_>> = cores.lines().map(seconds).collect();
        let longest = turns.and_then(|turns| turns.into_iter().max());
        longest.with_context(|| format!("{path} gave {cores:?}"))
    }

    /// Pipelines the requests, each of which must succeed.
    pub fn call_all(&self, requests: impl IntoIterator<Item = Request>) -> Result<()> {
        let mut connection = Connection::open(self.cluster.generator.broker)?;
        let mut requests = requests.into_iter().peekable();
        while requests.peek().is_some() {
            let send = |it: Request| it.encode(Envelope::call(OTHER), connection.output());
            for _ in 0..requests.by_ref().take(IN_FLIGHT).map(send).count() {
                connection.await_reply()?.success()?;
            }
        }
        Ok(())
    }
}

/// Sends the pulls as long polls, and gives the answers of those that did not wait.
pub fn park<'a>(
    connection: &mut Connection,
    pulls: impl Iterator<Item = PullHeader<'a>>,
) -> Result<Vec<Frame>> {
    let (mut pulls, mut answered) = (pulls.peekable(), Vec::new());
    while let Some(next) = pulls.peek() {
        // A parked pull gets no answer, so a request for the same queue shows when the broker has read it.
        let follow_up = Request::new(RequestCode::GET_MAX_OFFSET)
            .field("topic", &*next.topic)
            .field("queueId", next.queue_id);
        for mut pull in pulls.by_ref().take(IN_FLIGHT) {
            pull.suspend_timeout_millis = Some(PARK_MILLIS);
            pull.encode(Envelope::call(PULL), connection.output());
        }
        follow_up.encode(Envelope::call(OTHER), connection.output());
        loop {
            match connection.await_reply()? {
                reply if reply.opaque() == OTHER => break,
                reply => answered.push(reply),
            }
        }
    }
    Ok(answered)
}
