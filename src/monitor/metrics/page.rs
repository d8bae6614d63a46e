//! One scrape's series, and their text. The encoder escapes the labels.

use std::fmt::Display;
use std::time::Duration;

use corestage_shards::{LatencyHistogram, runtime};
use indexmap::IndexMap;
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use super::families::Family;

/// The values of a family's labels, in the order of their names.
pub(super) type Labels<'a> = &'a [&'a dyn Display];

#[derive(Default)]
pub(super) struct Page {
    /// Every new series starts with these.
    node: Vec<LabelPair>,
    families: IndexMap<&'static str, MetricFamily>,
}

impl Page {
    pub fn set_node(&mut self, labels: &[(&str, &str)]) {
        self.node = Vec::from_iter(labels.iter().map(|(name, value)| label(name, value)));
    }

    /// For a family with no labels of its own.
    pub fn set(&mut self, family: Family, value: impl Into<f64>) {
        self.put(family, &[], value.into());
    }

    pub fn put(&mut self, family: Family, labels: Labels<'_>, value: f64) {
        if family.name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            self.add(family, MetricType::COUNTER, labels)
                .set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            self.add(family, MetricType::GAUGE, labels).set_gauge(gauge);
        }
    }

    /// The bounds and the sum are counted in `unit`s.
    pub fn put_times(
        &mut self,
        family: Family,
        labels: Labels<'_>,
        times: &LatencyHistogram,
        unit: Duration,
    ) {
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
        self.add(family, MetricType::HISTOGRAM, labels)
            .set_histogram(histogram);
    }

    pub async fn encode(self) -> String {
        let mut text = String::new();
        for family in self.families.into_values() {
            let encoded = TextEncoder::new().encode_utf8(&[family], &mut text);
            encoded.expect("the family has a name and a series");
            runtime::yield_if_needed().await;
        }
        text
    }

    fn add(&mut self, family: Family, kind: MetricType, labels: Labels<'_>) -> &mut Metric {
        debug_assert_eq!(labels.len(), family.labels.len(), "{}", family.name);
        let own = family.labels.iter().zip(labels);
        let own = own.map(|(name, value)| label(name, value));
        let mut metric = Metric::default();
        metric.set_label(self.node.iter().cloned().chain(own).collect());
        let entry = self.families.entry(family.name).or_insert_with(|| {
            let mut new = MetricFamily::default();
            new.set_field_type(kind);
            new.set_name(family.name.to_owned());
            new.set_help(family.help.to_owned());
            new
        });
        entry.mut_metric().push(metric);
        entry.mut_metric().last_mut().expect("one was just added")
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
        let family = Family {
            name: "g",
            labels: &["topic"],
            help: "Help.",
        };
        let name = "a\"} 1\nforged{b=\"\\";
        page.put(family, &[&name], 2.0);
        assert_eq!(
            runtime::block_on(page.encode()).unwrap(),
            "# HELP g Help.\n# TYPE g gauge\ng{topic=\"a\\\"} 1\\nforged{b=\\\"\\\\\"} 2\n"
        );
    }
}
