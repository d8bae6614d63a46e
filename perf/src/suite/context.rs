//! What all rows of one run share.

use std::fs;
use std::num::NonZeroU32;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow};
use corestage_shards::QueueKey;

use super::host::Host;
use super::java::JavaClient;
use super::results::{Part, Series};
use super::tuning::Bed;
use super::work::BODY_BYTES;
use crate::load::{Limit, SendPlan, Shape};
use crate::server::{Apache, Bench, Product};

/// The fixed rate when Apache's top rate is not known.
const RATE_DEFAULT: NonZeroU32 = NonZeroU32::new(25_000).unwrap();
const GRPC_RATE_DEFAULT: NonZeroU32 = NonZeroU32::new(1000).unwrap();
/// At a fixed rate a stall must not keep further sends from leaving.
const PACED_IN_FLIGHT: NonZeroU32 = NonZeroU32::new(1024).unwrap();

pub struct Context {
    pub bench: Bench,
    pub measures_corestage: bool,
    pub baseline: Option<Product>,
    /// Each with its name.
    pub apaches: Vec<(String, Product)>,
    pub running: Option<(String, Host)>,
    /// Of one run.
    pub length: Duration,
    pub warm_up: Duration,
    pub backlog_mib: u64,
    pub stored_mib: u64,
    pub rate: Option<NonZeroU32>,
    /// Apache's best rate of sends, or 0 while that is not known.
    pub top_rate: AtomicU32,
    /// The same over gRPC.
    pub top_grpc_rate: AtomicU32,
    pub client_version: String,
    pub java: OnceLock<Result<JavaClient>>,
}

impl Context {
    pub fn corestages(&self) -> impl Iterator<Item = (Series, &Product)> {
        let ours = (
            Series::new("Corestage", Part::Subject),
            &self.bench.corestage,
        );
        let baseline = self.baseline.iter();
        (self.measures_corestage.then_some(ours).into_iter())
            .chain(baseline.map(|it| (Series::new("Baseline", Part::Other), it)))
    }

    pub fn apaches_for(&self, bed: Bed) -> impl Iterator<Item = &(String, Product)> + Send {
        (self.apaches.iter()).filter(move |it| it.1.can_run(&bed.layout()))
    }

    pub fn products(&self) -> impl Iterator<Item = (Series, &Product)> {
        let apaches = self.apaches.iter();
        self.corestages()
            .chain(apaches.map(|(name, it)| (Series::new(name, Part::Reference), it)))
    }

    /// Messages a second, and where that number comes from.
    pub fn fixed_rate(&self) -> (NonZeroU32, &'static str) {
        let half = NonZeroU32::new(self.top_rate.load(Ordering::Relaxed) / 2);
        match (self.rate, half) {
            (Some(rate), _) => (rate, "as asked for"),
            (_, Some(half)) => (half, "half of Apache's top rate"),
            _ => (RATE_DEFAULT, "as Apache's top rate is not known"),
        }
    }

    /// A delivery over gRPC takes three calls, so at half of the top rate of sends Apache would only fall behind.
    pub fn fixed_grpc_rate(&self) -> (NonZeroU32, &'static str) {
        match NonZeroU32::new(self.top_grpc_rate.load(Ordering::Relaxed) / 6) {
            Some(rate) => (rate, "a sixth of Apache's top rate of gRPC sends"),
            None => (GRPC_RATE_DEFAULT, "as Apache's top rate is not known"),
        }
    }

    pub fn paced<'a>(&self, queues: &'a [QueueKey], length: Duration) -> SendPlan<'a> {
        SendPlan {
            rate: Some(self.fixed_rate().0),
            in_flight: PACED_IN_FLIGHT,
            ..SendPlan::new(queues, Shape::plain(BODY_BYTES), Limit::Time(length))
        }
    }

    pub fn java(&self) -> Result<&JavaClient> {
        let start =
            || JavaClient::start(&self.bench, &Apache::fetch_version(&self.client_version)?);
        let client = self.java.get_or_init(start).as_ref();
        client.map_err(|error| anyhow!("{error:#}"))
    }

    /// The day, the machine and the settings.
    pub fn describe(&self) -> String {
        let field = |file, key: &str| {
            let text = fs::read_to_string(file).unwrap_or_default();
            let line = text.lines().find(|line| line.starts_with(key));
            let value = line.and_then(|line| line.split_once(':'));
            value.map_or("unknown".into(), |(_, value)| value.trim().to_owned())
        };
        let bench = &self.bench;
        let memory_kib = field("/proc/meminfo", "MemTotal")
            .replace(" kB", "")
            .parse();
        let mut text = format!(
            "{}: {}, {:.0} GiB, Linux {}; servers on core {}, generator on core {}; runs of {:?}",
            jiff::Timestamp::now().strftime("%Y-%m-%d %H:%M UTC"),
            field("/proc/cpuinfo", "model name"),
            memory_kib.unwrap_or(f64::NAN) / f64::from(1 << 20),
            rustix::system::uname().release().to_string_lossy(),
            bench.server_cores,
            bench.generator_core,
            self.length,
        );
        if !bench.settings.is_empty() {
            text += &format!("; set {}", bench.settings.join(", "));
        }
        if cfg!(debug_assertions) {
            text += "; a debug build, whose figures mean nothing";
        }
        text
    }
}
