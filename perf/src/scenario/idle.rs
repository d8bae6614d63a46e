//! What a name server and a broker use while nothing happens.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;

use crate::clock;
use crate::report::{Report, Target};
use crate::server::{Apache, Cluster, Product, Setup};

#[derive(Args)]
pub struct Idle {
    /// How long to measure. A quarter of this time passes first.
    #[arg(long, default_value = "20", value_parser = clock::seconds)]
    seconds: Duration,
    /// Measure Apache RocketMQ too, and compare memory.
    #[arg(long)]
    apache: bool,
    #[command(flatten)]
    setup: Setup,
}

struct Usage {
    broker_cpu_percent: f64,
    name_server_cpu_percent: f64,
    broker_mib: f64,
    name_server_mib: f64,
}

impl Idle {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let apache = self.apache.then(Apache::fetch).transpose()?;
        let bench = self.setup.prepare()?;
        let ours = Usage::of(&bench.start_corestage(&[])?, self.seconds)?;
        report.judge(
            "Corestage broker CPU",
            ours.broker_cpu_percent,
            "%",
            Target::Under(2.0),
        );
        ours.summarise("Corestage", report);
        if let Some(apache) = apache {
            let theirs = Usage::of(&bench.start(&Product::Apache(apache), &[])?, self.seconds)?;
            report.figure("Apache broker CPU", theirs.broker_cpu_percent, "%");
            theirs.summarise("Apache", report);
            let ratio = (ours.broker_mib + ours.name_server_mib)
                / (theirs.broker_mib + theirs.name_server_mib);
            report.judge("ratio of memory", ratio, "x", Target::AtMost(0.25));
        }
        Ok(())
    }
}

impl Usage {
    fn of(cluster: &Cluster, length: Duration) -> Result<Self> {
        let (broker, name_server) = (cluster.broker.pid(), cluster.name_server.pid());
        thread::sleep(length / 4);
        let start = Instant::now();
        let (((), name_server_cpu), broker_cpu) = broker.cpu_during(|| {
            name_server.cpu_during(|| {
                thread::sleep(length);
                Ok(())
            })
        })?;
        let percent = |cpu: Duration| 100.0 * cpu.div_duration_f64(start.elapsed());
        Ok(Self {
            broker_cpu_percent: percent(broker_cpu),
            name_server_cpu_percent: percent(name_server_cpu),
            broker_mib: broker.peak_memory_mib()?,
            name_server_mib: name_server.peak_memory_mib()?,
        })
    }

    fn summarise(&self, name: &str, report: &mut Report) {
        report.figure(
            format!("{name} name server CPU"),
            self.name_server_cpu_percent,
            "%",
        );
        report.figure(format!("{name} broker peak memory"), self.broker_mib, "MiB");
        report.figure(
            format!("{name} name server peak memory"),
            self.name_server_mib,
            "MiB",
        );
    }
}
