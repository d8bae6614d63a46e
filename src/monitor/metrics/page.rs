//! One scrape's families, and their text. The encoder escapes the labels.

use std::fmt::Display;
use std::time::Duration;

use corestage_shards::{LatencyHistogram, runtime};
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

pub(super) type Labels<'a> = &'a [(&'a str, &'a dyn Display)];

#[derive(Default)]
pub(super) struct Page {
    /// Every new series starts with these.
    node: Vec<LabelPair>,
    families: Vec<MetricFamily>,
}

/// The family that was opened last.
pub(super) struct Family<'a> {
    node: &'a [LabelPair],
    family: &'a mut MetricFamily,
}

impl Page {
    pub fn set_node(&mut self, labels: &[(&str, &str)]) {
        let labels = labels.iter().map(|(name, value)| label(name, value));
        self.node = labels.collect();
    }

    pub fn counter(&mut self, name: &str, help: &str) -> Family<'_> {
        self.open(MetricType::COUNTER, name, help)
    }

    pub fn gauge(&mut self, name: &str, help: &str) -> Family<'_> {
        self.open(MetricType::GAUGE, name, help)
    }

    pub fn histogram(&mut self, name: &str, help: &str) -> Family<'_> {
        self.open(MetricType::HISTOGRAM, name, help)
    }

    pub async fn encode(self) -> String {
        let mut text = String::new();
        for family in self.families {
            // The encoder refuses a family with no series, and nothing else that is made here.
            if !family.get_metric().is_empty() {
                let encoded = TextEncoder::new().encode_utf8(&[family], &mut text);
                encoded.expect("the family has a name and a series");
            }
            runtime::yield_if_needed().await;
        }
        text
    }

    fn open(&mut self, kind: MetricType, name: &str, help: &str) -> Family<'_> {
        let mut family = MetricFamily::default();
        family.set_field_type(kind);
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        self.families.push(family);
        Family {
            node: &self.node,
            family: self.families.last_mut().expect("one was just added"),
        }
    }
}

impl Family<'_> {
    pub fn put(&mut self, labels: Labels<'_>, value: f64) {
        let mut metric = Metric::default();
        if self.family.get_field_type() == MetricType::COUNTER {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        self.push(labels, metric);
    }

    /// The bounds and the sum are counted in `unit`s.
    pub fn put_times(&mut self, labels: Labels<'_>, times: &LatencyHistogram, unit: Duration) {
        let buckets = times.buckets().map(|(bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound.div_duration_f64(unit));
            bucket.set_cumulative_count(count);
            bucket
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(times.count());
        histogram.set_sample_sum(times.total.div_duration_f64(unit));
        let mut metric = Metric::default();
        metric.set_histogram(histogram);
        self.push(labels, metric);
    }

    fn push(&mut self, labels: Labels<'_>, mut metric: Metric) {
        let own = labels.iter().map(|(name, value)| label(name, value));
        metric.set_label(self.node.iter().cloned().chain(own).collect());
        self.family.mut_metric().push(metric);
    }
}

fn label(name: &str, value: impl Display) -> LabelPair {
    let mut label = LabelPair::default();
    label.set_name(name.to_owned());
    label.set_value(value.to_string());
    label
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_start_another_series() {
        let mut page = Page::default();
        page.gauge("empty", "Left out.");
        let name = "a\"} 1\nforged{b=\"\\";
        page.gauge("g", "Help.").put(&[("topic", &name)], 2.0);
        assert_eq!(
            runtime::block_on(page.encode()).unwrap(),
            "# HELP g Help.\n# TYPE g gauge\ng{topic=\"a\\\"} 1\\nforged{b=\\\"\\\\\"} 2\n"
        );
    }
}
