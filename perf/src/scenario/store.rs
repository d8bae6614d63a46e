//! One store, grown in three steps, with what is measured at each size.
//!
//! Sizes count bodies, so the store on disk is somewhat larger than each of them.

use std::num::NonZeroU32;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use corestage_shards::QueueKey;
use corestage_shards::record::Record;

use super::{BODY_BYTES, MEMORY_MIB, QUEUES_PER_TOPIC, fill};
use crate::latency::{median, peak};
use crate::load::{Limit, SendPlan, Sent, Shape, Stamp, StampId};
use crate::report::{MIB, Report, Target};
use crate::server::{Cluster, Setup, disk_bytes, drop_cached_pages};

const TOPIC: &str = "store";
const MESSAGES_PER_MIB: u64 = (1 << 20) / BODY_BYTES as u64;
/// A restart's time depends on how full the last segment is. This share of the small size is
/// written before each restart, so that five of them cover about a whole segment.
const STEP_DIVISOR: u64 = 100;

#[derive(Args)]
pub struct Store {
    /// The size at which restarts are first timed.
    #[arg(long, default_value = "2048")]
    small_mib: NonZeroU32,
    /// What one process then writes and reads back, before keys are queried.
    #[arg(long, default_value = "10240")]
    read_back_mib: NonZeroU32,
    /// The size at which restarts are timed again.
    #[arg(long, default_value = "20480")]
    large_mib: NonZeroU32,
    /// Restarts at each of the two sizes.
    #[arg(long, default_value = "5")]
    restarts: NonZeroU32,
    #[command(flatten)]
    setup: Setup,
}

struct Growing {
    cluster: Cluster,
    queues: Vec<QueueKey>,
    messages: u64,
}

impl Store {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let [small, read_back, large] = [self.small_mib, self.read_back_mib, self.large_mib]
            .map(|mib| u64::from(mib.get()) * MESSAGES_PER_MIB);
        ensure!(
            large >= small + read_back,
            "--large-mib must be at least the sum of the other two sizes"
        );
        let cluster = self.setup.prepare()?.start_corestage(&[])?;
        let queues = cluster.create_topic(TOPIC, QUEUES_PER_TOPIC)?;
        let mut store = Growing {
            cluster,
            queues,
            messages: 0,
        };
        let step = small / STEP_DIVISOR;

        let oldest = store.write(small)?.first_ids[0];
        let small_restart = store.time_restarts("small", self.restarts, step, report)?;

        let generator = store.cluster.generator;
        let starts = generator.admin()?.ends(&store.queues)?;
        let sent = store.write(read_back)?;
        report.figure("written", sent.totals.body_bytes as f64 / MIB, "MiB");
        report.figure("send rate", sent.messages_per_second(), "msg/s");
        let received = generator.read_back(&store.queues, &starts, &sent)?;
        report.figure("read-back rate", received.messages_per_second(), "msg/s");
        let memory = store.cluster.broker.pid().peak_memory_mib()?;
        report.judge(
            "peak memory, writing and reading back",
            memory,
            "MiB",
            MEMORY_MIB,
        );

        let first = sent.first_ids[0];
        let mut query_millis = Vec::new();
        for (name, id, stored) in [
            ("oldest", oldest, true),
            ("middle", first.plus(read_back / 2), true),
            ("newest", first.plus(read_back - 1), true),
            ("absent", first.plus(read_back), false),
        ] {
            let millis = store.time_cold_query(id, stored)?;
            report.figure(format!("cold query, {name} key"), millis, "ms");
            query_millis.push(millis);
        }
        report.judge(
            "cold query, slowest",
            peak(&query_millis),
            "ms",
            Target::Under(100.0),
        );

        store.write(large.saturating_sub(store.messages))?;
        let large_restart = store.time_restarts("large", self.restarts, step, report)?;
        report.judge(
            "ratio of restart times",
            large_restart / small_restart,
            "x",
            Target::AtMost(1.5),
        );
        Ok(())
    }
}

impl Growing {
    fn write(&mut self, messages: u64) -> Result<Sent> {
        self.messages += messages;
        let shape = Shape {
            keyed: true,
            ..Shape::plain(BODY_BYTES)
        };
        fill(
            &self.cluster,
            &SendPlan::new(&self.queues, shape, Limit::Requests(messages)),
        )
    }

    /// Returns the median, in seconds. No restart may lose anything.
    fn time_restarts(
        &mut self,
        size: &str,
        count: NonZeroU32,
        step: u64,
        report: &mut Report,
    ) -> Result<f64> {
        let generator = self.cluster.generator;
        let mut seconds = Vec::new();
        for _ in 0..count.get() {
            let starts = generator.admin()?.ends(&self.queues)?;
            let sent = self.write(step)?;
            seconds.push(self.cluster.crash_and_restart()?.as_secs_f64());
            generator.read_back(&self.queues, &starts, &sent)?;
        }
        let oldest = generator.admin()?.starts(&self.queues)?;
        ensure!(
            oldest.iter().all(|start| start.0 == 0),
            "retention has shrunk the store; the disk is too full"
        );
        report.figure(
            format!("{size} store, on disk"),
            disk_bytes(&self.cluster.store())? as f64 / MIB,
            "MiB",
        );
        report.figure(
            format!("{size} store, ready after kill -9, median"),
            median(&seconds),
            "s",
        );
        report.series(format!("{size} store, ready after kill -9"), &seconds);
        Ok(median(&seconds))
    }

    /// Cold is the first query of a new process, with none of the store in the page cache.
    fn time_cold_query(&mut self, id: StampId, stored: bool) -> Result<f64> {
        self.cluster.crash_and_restart()?;
        drop_cached_pages(&self.cluster.store())?;
        let mut admin = self.cluster.generator.admin()?;
        let start = Instant::now();
        let records = admin.query(TOPIC, &id.to_string())?;
        let millis = start.elapsed().as_secs_f64() * 1e3;

        let found: Vec<Option<StampId>> = Record::parse_all(&records)
            .map(|record| Some(Stamp::of(record?.body)?.id))
            .collect();
        let expected = if stored { vec![Some(id)] } else { Vec::new() };
        ensure!(
            found == expected,
            "the query for the key {id} found {found:?}"
        );
        Ok(millis)
    }
}
