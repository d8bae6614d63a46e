//! Apache's Java client as the generator. One JVM on the generator's core serves every server.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use corestage_shards::QueueKey;
use tempfile::TempDir;

use super::figure::Sample;
use super::host::Server;
use super::work::{BODY_BYTES, Meter};
use crate::latency::Latencies;
use crate::load::{PullPlan, Sent};
use crate::server::{Apache, Bench, Pid};

const FLAGS: [&str; 3] = ["-Xms1g", "-Xmx1g", "-XX:+UseParallelGC"];

pub struct JavaClient {
    child: Child,
    answers: Mutex<BufReader<ChildStdout>>,
    directory: TempDir,
}

impl JavaClient {
    pub fn start(bench: &Bench, apache: &Apache) -> Result<Self> {
        let directory = bench.directory()?;
        let source = directory.path().join("Sends.java");
        fs::write(&source, include_str!("../../apache/Sends.java"))?;
        let mut child = apache
            .java(directory.path())
            .args(FLAGS)
            .arg(source)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(directory.path().with_extension("client.log"))?)
            .spawn()
            .context("cannot run java; install a JDK of version 17")?;
        let answers = BufReader::new(child.stdout.take().context("java has no output")?);
        Ok(Self {
            child,
            answers: Mutex::new(answers),
            directory,
        })
    }

    pub fn pid(&self) -> Pid {
        Pid(self.child.id())
    }

    /// Afterwards the queues must have grown by exactly what was acknowledged, all of it intact.
    pub fn run(
        &self,
        server: &Server,
        queues: &[QueueKey],
        in_flight: u32,
        length: Duration,
    ) -> Result<Sample> {
        let (generator, topic) = (server.generator, queues[0].topic.as_str());
        // This makes the broker register, in case its route has gone during a pause.
        generator
            .admin()?
            .create_topic(topic, queues.len().try_into()?)?;
        let starts = generator.admin()?.ends(queues)?;
        self.ask(&format!(
            "ready {} {topic} {BODY_BYTES}",
            server.name_server()?
        ))?;

        let meter = Meter::start(server, self.pid())?;
        let times = self.ask(&format!("run {in_flight} {}", length.as_millis()))?;
        let (&elapsed, sends) = times.split_first().context("the client sent nothing")?;
        let mut latencies = Latencies::default();
        sends.iter().for_each(|&time| latencies.record(time));
        let messages = sends.len() as u64;
        let sample = meter.stop(Sample::of(messages, elapsed, latencies), messages)?;

        let mut sent = Sent::default();
        sent.totals.messages = messages + 1;
        let ends = generator.await_ends(queues, &starts, &sent)?;
        let read = generator.pull(&PullPlan::new(queues), &starts, &ends)?;
        ensure!(
            read.totals.body_bytes == sent.totals.messages * BODY_BYTES as u64,
            "the messages that were read differ from those that were acknowledged"
        );
        Ok(sample)
    }

    fn ask(&self, command: &str) -> Result<Vec<Duration>> {
        let mut answers = self.answers.lock().expect("a panic ends the suite");
        let input = self.child.stdin.as_ref();
        _ = writeln!(input.context("java has no input")?, "{command}");
        // The client's libraries print too.
        for line in answers.by_ref().lines() {
            match line?.split_once(' ') {
                Some(("done", times)) => {
                    let nanos = times.split_whitespace().map(str::parse);
                    return nanos.map(|it| Ok(Duration::from_nanos(it?))).collect();
                }
                Some(("failed", error)) => bail!("the Java client failed: {error}"),
                _ => {}
            }
        }
        let log = self.directory.path().with_extension("client.log");
        bail!("the Java client has ended; see {}", log.display())
    }
}

impl Drop for JavaClient {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
