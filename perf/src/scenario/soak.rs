//! A long mixed load at a modest rate, with consumers, while retention deletes each sealed segment.
//!
//! Use rises and falls with every segment, and caches fill at first. So a resource counts as flat
//! when its mean in the last third of the run is about that in the middle third.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::{BODY_BYTES, EXPIRE_AT_ONCE, QUEUES_PER_TOPIC};
use crate::clock;
use crate::latency::peak;
use crate::load::{Delivery, Limit, SendPlan, Shape};
use crate::report::{MIB, Report, Target};
use crate::server::{Pid, Setup, disk_bytes};

const SAMPLES: u32 = 1800;
/// How many of the samples are summed up in one line of text.
const SAMPLES_PER_LINE: usize = 180;

/// Each kind of message, with its tenths of the rate.
const MIX: [(&str, Delivery, u32); 4] = [
    ("plain", Delivery::Immediate, 7),
    ("delayed", Delivery::Level(NonZeroU32::new(2).unwrap()), 1),
    (
        "timer",
        Delivery::Timer {
            delay: Duration::from_secs(1),
            spread: Duration::from_secs(10),
        },
        1,
    ),
    ("transactional", Delivery::Transaction, 1),
];

/// What is sampled: its name, its unit, and the growth in percent that still counts as flat.
const RESOURCES: [(&str, &str, f64); 3] = [
    ("memory", "MiB", 5.0),
    ("open files", "", 10.0),
    ("disk use", "MiB", 10.0),
];

#[derive(Args)]
pub struct Soak {
    /// How long to send.
    #[arg(long, default_value = "1800", value_parser = clock::seconds)]
    seconds: Duration,
    /// Messages of 1 KiB a second, of all kinds together.
    #[arg(long, default_value = "5000", value_parser = clap::value_parser!(u32).range(10..))]
    rate: u32,
    #[command(flatten)]
    setup: Setup,
}

impl Soak {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let cluster = self.setup.prepare()?.start_corestage(&EXPIRE_AT_ONCE)?;
        let mut topics = Vec::new();
        for (name, ..) in MIX {
            topics.push(cluster.create_topic(name, QUEUES_PER_TOPIC)?);
        }
        let plans = topics
            .iter()
            .zip(MIX)
            .map(|(queues, (_, delivery, tenths))| SendPlan {
                rate: NonZeroU32::new(self.rate / 10 * tenths),
                ..SendPlan::new(
                    queues,
                    Shape {
                        delivery,
                        ..Shape::plain(BODY_BYTES)
                    },
                    Limit::Time(self.seconds),
                )
            });
        let plans: Vec<SendPlan> = plans.collect();

        let (store, start) = (cluster.store(), clock::now());
        let sample = |broker: Pid| {
            let use_now = [
                broker.memory_mib()?,
                broker.open_files()?,
                disk_bytes(&store)? as f64 / MIB,
            ];
            Ok((clock::now() - start, use_now))
        };
        let load = || cluster.generator.end_to_end(&plans);
        let (outcomes, mut samples) =
            cluster
                .broker
                .pid()
                .watch(self.seconds / SAMPLES, sample, load)?;
        samples.retain(|&(time, _)| time <= self.seconds);

        for ((name, ..), (sent, received)) in MIX.iter().zip(&outcomes) {
            ensure!(
                sent.busy == 0,
                "the broker refused {} {name} messages as busy",
                sent.busy
            );
            report.figure(
                format!("{name} messages consumed"),
                received.totals.messages as f64,
                "msg",
            );
            report.figure(
                format!("{name} messages expired unread"),
                received.expired as f64,
                "msg",
            );
            report.figure(
                format!("{name} send latency p99"),
                sent.latencies.percentile_millis(99.0),
                "ms",
            );
        }
        let deleted: u64 = cluster
            .generator
            .admin()?
            .starts(&topics[0])?
            .iter()
            .map(|start| start.0)
            .sum();
        let deleted_percent = 100.0 * deleted as f64 / outcomes[0].0.totals.messages as f64;
        report.judge(
            "plain messages deleted by retention",
            deleted_percent,
            "%",
            Target::AtLeast(50.0),
        );

        let seconds: Vec<f64> = samples.iter().map(|(time, _)| time.as_secs_f64()).collect();
        report.series("seconds", &seconds);
        for (column, (name, unit, growth_max)) in RESOURCES.into_iter().enumerate() {
            let values: Vec<f64> = samples.iter().map(|(_, row)| row[column]).collect();
            for (values, seconds) in values
                .chunks(SAMPLES_PER_LINE)
                .zip(seconds.chunks(SAMPLES_PER_LINE))
            {
                report.figure(
                    format!("{name}, peak until {:.0} s", peak(seconds)),
                    peak(values),
                    unit,
                );
            }
            report.judge(
                format!("{name}, growth"),
                growth_percent(&values),
                "%",
                Target::AtMost(growth_max),
            );
            report.series(name, &values);
        }
        report.figure(
            "peak memory",
            cluster.broker.pid().peak_memory_mib()?,
            "MiB",
        );
        Ok(())
    }
}

fn growth_percent(samples: &[f64]) -> f64 {
    let settled = &samples[samples.len() / 3..];
    let (middle, last) = settled.split_at(settled.len() / 2);
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    100.0 * (mean(last) / mean(middle) - 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sawtooth_after_a_ramp_is_flat_and_a_leak_under_it_is_not() {
        let use_at = |time: u32| f64::from(time.min(100) + time % 20);
        let flat: Vec<f64> = (0..600).map(use_at).collect();
        let leaking: Vec<f64> = (0..600)
            .map(|time| use_at(time) + f64::from(time) / 5.0)
            .collect();
        assert_eq!(growth_percent(&flat), 0.0);
        assert!(growth_percent(&leaking) > 15.0);
        assert!(growth_percent(&[1.0]).is_nan());
    }
}
