//! Producers and long-polling consumers together, for long enough to pass through seals and retention.
//!
//! Apache RocketMQ runs first, and then Corestage. Only the messages that reach a consumer count.

use std::fs::File;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::EXPIRE_AT_ONCE;
use crate::clock;
use crate::generate::Traffic;
use crate::load::Limit;
use crate::report::Report;
use crate::server::{Apache, Cluster, Product, Setup};

/// Both then have segments of the same size.
const SEGMENTS: &str = "mappedFileSizeCommitLog=134217728";

#[derive(Args)]
pub struct Sustained {
    /// How long each broker is measured.
    #[arg(long, default_value = "60", value_parser = clock::seconds)]
    seconds: Duration,
    /// Unmeasured load for Apache RocketMQ, whose retention also begins only after a minute.
    #[arg(long, default_value = "60", value_name = "SECONDS", value_parser = clock::seconds)]
    warm_up: Duration,
    #[command(flatten)]
    traffic: Traffic,
    #[command(flatten)]
    setup: Setup,
}

impl Sustained {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let apache = Product::Apache(Apache::fetch()?);
        let bench = self.setup.prepare()?;
        let settings = [&EXPIRE_AT_ONCE[..], &[SEGMENTS]].concat();
        let mut rates = Vec::new();
        for (name, product, warm_up) in [
            ("Apache", &apache, self.warm_up),
            ("Corestage", &bench.corestage, Duration::from_secs(1)),
        ] {
            let cluster = bench.start(product, &settings)?;
            let times = [warm_up, self.seconds];
            rates.push(measure(name, &cluster, &self.traffic, times, report)?);
        }
        report.figure("ratio of delivery rates", rates[1] / rates[0], "x");
        Ok(())
    }
}

/// Gives the messages that were delivered in a second.
fn measure(
    name: &str,
    cluster: &Cluster,
    traffic: &Traffic,
    [warm_up, length]: [Duration; 2],
    report: &mut Report,
) -> Result<f64> {
    let queues = cluster.create_topic("sustained", traffic.queues.get())?;
    let (generator, broker) = (cluster.generator, cluster.broker.pid());
    let run = |time| generator.end_to_end(&[traffic.plan(&queues, Limit::Time(time))]);
    run(warm_up)?;
    rustix::fs::syncfs(File::open(cluster.store())?)?;
    let ends = generator.admin()?.ends(&queues)?;
    let (mut outcomes, cpu) = broker.cpu_during(|| run(length))?;
    let (sent, received) = outcomes.remove(0);
    ensure!(
        generator.admin()?.starts(&queues)?[0] > ends[0],
        "{name}'s retention deleted nothing of the run; make it longer"
    );
    let (rate, delivered) = (received.messages_per_second(), received.totals.messages);
    report.figure(format!("{name} delivery rate"), rate, "msg/s");
    let cpu_micros = cpu.as_secs_f64() * 1e6 / delivered as f64;
    report.figure(format!("{name} CPU per message"), cpu_micros, "µs");
    report.figure(
        format!("{name} expired unread"),
        received.expired as f64,
        "msg",
    );
    report.figure(format!("{name} refused as busy"), sent.busy as f64, "msg");
    report.latencies(&format!("{name} send latency"), &sent.latencies);
    report.latencies(&format!("{name} delivery latency"), &received.latencies);
    Ok(rate)
}
