//! A first backup of a running broker: beside a plain copy of its store, and beside its sends.

use std::fs;
use std::num::NonZeroU32;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::fill;
use super::import::measure;
use crate::clock;
use crate::generate::Traffic;
use crate::latency::{median, peak};
use crate::load::Limit;
use crate::report::{MIB, Report, Target};
use crate::server::{Setup, disk_bytes};

#[derive(Args)]
pub struct Backup {
    /// The store is filled to at least this size.
    #[arg(long, default_value = "4096")]
    store_mib: NonZeroU32,
    /// Pairs of a copy and a backup, and pairs of rounds of sends.
    #[arg(long, default_value = "3")]
    rounds: NonZeroU32,
    /// The length of a round of sends.
    #[arg(long, default_value = "2", value_parser = clock::seconds)]
    seconds: Duration,
    /// The `--rate` of the backups that run beside sends.
    #[arg(long, value_name = "BYTES")]
    backup_rate: Option<String>,
    #[command(flatten)]
    traffic: Traffic,
    #[command(flatten)]
    setup: Setup,
}

impl Backup {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let bench = self.setup.prepare()?;
        let (cluster, scratch) = (bench.start_corestage(&[])?, bench.directory()?);
        let (store, target) = (cluster.store(), scratch.path().join("target"));
        let queues = cluster.create_topic("backup", self.traffic.queues.get())?;
        let plan = self.traffic.plan(&queues, Limit::Time(self.seconds));
        let round = || anyhow::Ok(fill(&cluster, &plan)?.messages_per_second());
        while disk_bytes(&store)? < u64::from(self.store_mib.get()) << 20 {
            round()?;
        }
        report.figure("store", disk_bytes(&store)? as f64 / MIB, "MiB");
        let backup = || {
            let mut command = Command::new(format!("/proc/{}/exe", cluster.broker.pid().0));
            command.args(["backup", "--set", "brokerIP1=127.0.0.1", "--set"]);
            command
                .arg(format!("storePathRootDir={}", store.display()))
                .arg("--to")
                .arg(&target);
            command
        };

        let (mut copies, mut backups, mut memory) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..self.rounds.get() {
            let mut copy = Command::new("cp");
            copy.args(["-r", "--reflink=never"]).args([&store, &target]);
            copies.push(measure(&mut copy, &store, &target)?.seconds);
            let run = measure(&mut backup(), &store, &target)?;
            backups.push(run.seconds);
            memory.push(run.memory_mib);
        }
        report.series("copy", &copies);
        report.series("backup", &backups);
        report.figure("copy, median", median(&copies), "s");
        report.figure("backup, median", median(&backups), "s");
        report.judge(
            "speed against the copy's",
            median(&copies) / median(&backups),
            "x",
            Target::AtLeast(0.7),
        );
        report.judge("peak memory", peak(&memory), "MiB", Target::Under(256.0));

        let mut shares = Vec::new();
        for _ in 0..self.rounds.get() {
            let (alone, mut command) = (round()?, backup());
            command.args(self.backup_rate.iter().flat_map(|it| ["--rate", it]));
            let mut running = command.stdout(Stdio::null()).spawn()?;
            let (beside, has_ended) = (round(), running.try_wait()?.is_some());
            running.kill().and_then(|()| running.wait())?;
            ensure!(
                !has_ended,
                "the backup ended before the sends; raise --store-mib"
            );
            shares.push(beside? / alone);
            fs::remove_dir_all(&target)?;
            rustix::fs::syncfs(fs::File::open(&store)?)?;
        }
        report.series("send rate during a backup, against that alone", &shares);
        report.judge(
            "send rate during a backup",
            median(&shares),
            "x",
            Target::AtLeast(0.8),
        );
        Ok(())
    }
}
