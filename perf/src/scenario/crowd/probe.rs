//! A broker, and what one piece of work costs it.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use corestage::net::blocking::Client;

use crate::client::PATIENCE;
use crate::report::{Report, Target};
use crate::scenario::MEMORY_MIB;
use crate::server::{Bench, Cluster};

pub struct Probe {
    pub cluster: Cluster,
    monitor: SocketAddr,
    turn_millis: Target,
}

impl Probe {
    pub fn start(bench: &Bench, turn_millis: f64) -> Result<Self> {
        let monitor = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let port = format!("metricsPromExporterPort={}", monitor.port());
        Ok(Self {
            cluster: bench.start_corestage(&[&port])?,
            monitor,
            turn_millis: Target::AtMost(turn_millis),
        })
    }

    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect(self.cluster.generator.broker, PATIENCE)?)
    }

    /// A page of the monitoring port.
    pub fn get(&self, path: &str) -> Result<String> {
        let (mut stream, mut answer) = (TcpStream::connect(self.monitor)?, String::new());
        stream.set_read_timeout(Some(PATIENCE))?;
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes())?;
        stream.read_to_string(&mut answer)?;
        let (head, body) = answer
            .split_once("\r\n\r\n")
            .context("the answer has no body")?;
        ensure!(head.starts_with("HTTP/1.1 200"), "{path} failed: {answer}");
        Ok(body.to_owned())
    }

    /// Reports the time that `work` takes, the broker's longest turn meanwhile, and how far its memory rises.
    pub fn measure<T>(
        &self,
        report: &mut Report,
        name: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let broker = self.cluster.broker.pid();
        // The peak starts again from the present size.
        fs::write(format!("/proc/{}/clear_refs", broker.0), "5")?;
        let (before_mib, start) = (broker.memory_mib()?, Instant::now());
        let result = work().with_context(|| name.to_owned())?;
        let time = start.elapsed();
        let mut longest = 0.0_f64;
        for core in self
            .get(&format!("/turns?millis={}", time.as_millis() + 1))?
            .lines()
        {
            let (_, seconds) = core.split_once(' ').context("a turn has no time")?;
            longest = longest.max(seconds.parse()?);
        }
        let growth = (broker.peak_memory_mib()? - before_mib).max(0.0);
        report.figure(format!("{name}: time"), time.as_secs_f64(), "s");
        report.judge(
            format!("{name}: longest turn"),
            longest * 1e3,
            "ms",
            self.turn_millis,
        );
        report.judge(format!("{name}: memory growth"), growth, "MiB", MEMORY_MIB);
        Ok(result)
    }
}
