//! The traffic of a topic, a group or the broker over the last minute, hour and day.

use corestage_shards::{Group, LatencyHistogram, Topic};
use serde::Serialize;

use crate::broker::{Admin, Broker};
use crate::model::{ErrorKind, Result, excerpt};
use crate::stats::counters::Volume;
use crate::stats::{LATENCY_SECONDS_MAX, Period, Periods, Sample, Subject};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    stats_day: Figure,
    stats_hour: Figure,
    stats_minute: Figure,
}

#[derive(Serialize)]
struct Figure {
    /// The average for each request.
    avgpt: f64,
    sum: u64,
    tps: f64,
}

type Measure = fn(Volume) -> u64;

impl Admin {
    /// `None` for a subject that has had no traffic since the start.
    pub async fn periods(&self, subjects: &[Subject]) -> Vec<Option<Periods>> {
        self.stats.periods(subjects).await
    }

    /// The traffic of each whole second of the last two minutes, and the latency of its sends.
    pub async fn last_seconds(&self) -> Vec<(Sample, LatencyHistogram)> {
        let history = self.stats.history(LATENCY_SECONDS_MAX).await;
        let mut latencies = self.stats.send_latency(0).await;
        let seconds = history.seconds.windows(2).map(|it| {
            let latency = latencies.remove(&it[0].uptime.as_secs());
            (it[1].since(&it[0]), latency.unwrap_or_default())
        });
        seconds.collect()
    }

    /// `name` and `key` are those of RocketMQ's statistics, such as `TOPIC_PUT_NUMS` and a topic.
    pub async fn traffic(&self, name: &str, key: &str) -> Result<Figures> {
        let unknown = || {
            let (name, key) = (excerpt(name), excerpt(key));
            ErrorKind::NotFound.because(format!("the broker has no figures {name:?} for {key:?}"))
        };
        let (subject, measure) = subject(self, name, key).ok_or_else(unknown)?;
        let periods = self
            .periods(&[subject])
            .await
            .remove(0)
            .ok_or_else(unknown)?;
        let figure = |period: Period| {
            let sum = measure(period.volume);
            Figure {
                avgpt: sum as f64 / period.volume.requests.max(1) as f64,
                sum,
                tps: period.rate(sum),
            }
        };
        Ok(Figures {
            stats_day: figure(periods.day),
            stats_hour: figure(periods.hour),
            stats_minute: figure(periods.minute),
        })
    }
}

fn subject(broker: &Broker, name: &str, key: &str) -> Option<(Subject, Measure)> {
    let (kind, measure): (_, Measure) = match name.rsplit_once('_')? {
        (kind, "NUMS") => (kind, |volume| volume.messages),
        (kind, "SIZE") => (kind, |volume| volume.bytes),
        _ => return None,
    };
    let names = key.split_once('@');
    let names = names.map(|(topic, group)| (Topic::new(topic), Group::new(group)));
    let is_cluster = key == broker.config().broker_cluster_name;
    let subject = match (kind, names) {
        ("TOPIC_PUT", None) => Subject::Sent(Topic::new(key)),
        ("GROUP_GET", Some((topic, group))) => Subject::Pulled(topic, group),
        ("SNDBCK_PUT", Some((topic, group))) => Subject::SentBack(topic, group),
        ("BROKER_PUT", _) if is_cluster => Subject::AllSent,
        ("BROKER_GET", _) if is_cluster => Subject::AllPulled,
        _ => return None,
    };
    Some((subject, measure))
}
