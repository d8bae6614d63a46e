//! What watching a broker costs: the same sends with and without a scrape and an open console.
//!
//! Rounds come in pairs, each pair in the opposite order to the last, so that drift cancels out.
//! Retention deletes what was sent as the run goes, in both kinds of round alike.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;

use super::{EXPIRE_AT_ONCE, fill};
use crate::client::PATIENCE;
use crate::clock;
use crate::generate::Traffic;
use crate::latency::{median, peak};
use crate::load::Limit;
use crate::report::{Report, Target};
use crate::server::Setup;

/// Prometheus, and the console on its overview and on its list of groups, which it polls half as often.
const POLLED: [&str; 3] = ["/metrics", "/api/overview", "/api/groups"];
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Observed {
    /// Pairs of rounds.
    #[arg(long, default_value = "21")]
    rounds: NonZeroU32,
    /// The length of a round.
    #[arg(long, default_value = "2", value_parser = clock::seconds)]
    seconds: Duration,
    #[command(flatten)]
    traffic: Traffic,
    #[command(flatten)]
    setup: Setup,
}

impl Observed {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let port = format!("metricsPromExporterPort={}", address.port());
        let settings = [&EXPIRE_AT_ONCE[..], &["cleanResourceInterval=500", &port]].concat();
        let cluster = self.setup.prepare()?.start_corestage(&settings)?;
        let queues = cluster.create_topic("observed", self.traffic.queues.get())?;
        let plan = self.traffic.plan(&queues, Limit::Time(self.seconds));
        let round = || Ok(fill(&cluster, &plan)?.messages_per_second());
        round()?;

        let (mut alone, mut observed, mut poll_millis) = (Vec::new(), Vec::new(), Vec::new());
        for pair in 0..self.rounds.get() {
            for is_observed in [pair % 2 == 0, pair % 2 == 1] {
                if is_observed {
                    let broker = cluster.broker.pid();
                    let (rate, polls) = broker.watch(POLL_INTERVAL, |_| poll(address), round)?;
                    observed.push(rate);
                    poll_millis.extend(polls);
                } else {
                    alone.push(round()?);
                }
            }
        }

        let pairs = alone.iter().zip(&observed);
        let mut costs =
            Vec::from_iter(pairs.map(|(alone, observed)| 100.0 * (1.0 - observed / alone)));
        report.series("send rate alone", &alone);
        report.series("send rate observed", &observed);
        report.figure("send rate alone, median", median(&alone), "msg/s");
        report.figure("send rate observed, median", median(&observed), "msg/s");
        report.figure(
            "time to answer one poll of all, median",
            median(&poll_millis),
            "ms",
        );
        report.figure(
            "time to answer one poll of all, longest",
            peak(&poll_millis),
            "ms",
        );
        costs.sort_by(f64::total_cmp);
        report.figure(
            "cost, lower quartile of the pairs",
            costs[costs.len() / 4],
            "%",
        );
        report.figure(
            "cost, upper quartile of the pairs",
            costs[costs.len() * 3 / 4],
            "%",
        );
        report.judge(
            "cost, median of the pairs",
            median(&costs),
            "%",
            Target::Under(3.0),
        );
        Ok(())
    }
}

/// Asks for each route once, and gives the milliseconds that it took.
fn poll(address: SocketAddr) -> Result<f64> {
    let start = Instant::now();
    for path in POLLED {
        let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
        stream.set_read_timeout(Some(PATIENCE))?;
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes())?;
        stream.read_to_string(&mut answer)?;
        ensure!(
            answer.starts_with("HTTP/1.1 200"),
            "{path} failed: {answer}"
        );
    }
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
