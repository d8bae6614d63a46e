//! Who is connected, by language and version. Clients choose both, so the series are bounded.

use std::collections::BTreeMap;

use corestage_shards::runtime;

use super::families::*;
use super::names::{NAMED_SERIES_MAX, OTHERS, is_system_group};
use super::page::{Labels, Page};
use crate::broker::Admin;
use crate::model::{ConsumeType, Language, Version};

pub(super) async fn write_producers(page: &mut Page, admin: &Admin) {
    let mut counts = LabelCounts::default();
    for it in admin.all_producers().await.into_values().flatten() {
        counts.count([
            it.language.to_ascii_lowercase(),
            version_name(Version(it.version)),
            it.protocol.to_owned(),
        ]);
        runtime::yield_if_needed().await;
    }
    for ([language, version, protocol], &count) in &counts.0 {
        let labels: Labels = &[language, version, protocol];
        page.put(rocketmq_producer_connections, labels, count as f64);
        runtime::yield_if_needed().await;
    }
}

pub(super) async fn write_consumers(page: &mut Page, admin: &Admin) {
    let (mut counts, mut mismatched, mut shared_ids) = (LabelCounts::default(), 0, 0);
    for (name, group) in admin.online_groups().await {
        mismatched += u32::from(group.mismatch.is_some());
        shared_ids += group.shared_ids.len();
        for member in group.members.values() {
            counts.count([
                name.to_string(),
                language_name(member.client.language),
                version_name(member.client.version),
                consume_mode(group.consume_type).to_owned(),
                member.client.protocol.to_owned(),
            ]);
            runtime::yield_if_needed().await;
        }
    }
    for ([group, language, version, mode, protocol], &count) in &counts.0 {
        let is_system = is_system_group(group);
        let labels: Labels = &[group, language, version, mode, protocol, &is_system];
        page.put(rocketmq_consumer_connections, labels, count as f64);
        runtime::yield_if_needed().await;
    }
    page.set(corestage_mismatched_groups, mismatched);
    page.set(corestage_shared_client_ids, shared_ids as f64);
}

/// Counts by the values of `N` labels.
#[derive(Default)]
struct LabelCounts<const N: usize>(BTreeMap<[String; N], u64>);

impl<const N: usize> LabelCounts<N> {
    fn count(&mut self, mut labels: [String; N]) {
        if self.0.len() >= NAMED_SERIES_MAX && !self.0.contains_key(&labels) {
            labels.fill(OTHERS.to_owned());
        }
        *self.0.entry(labels).or_default() += 1;
    }
}

pub fn consume_mode(kind: Option<ConsumeType>) -> &'static str {
    match kind {
        Some(ConsumeType::ConsumeActively) => "pull",
        Some(ConsumeType::ConsumePassively) => "push",
        None => "unknown",
    }
}

pub fn language_name(language: Language) -> String {
    language.name().unwrap_or("OTHER").to_ascii_lowercase()
}

/// From 4.0.0 on, every release from x.0.0 to x.9.9 has an ordinal, after that of its snapshot.
pub fn version_name(version: Version) -> String {
    const V4_0_0_SNAPSHOT: i32 = 212;
    const V5_9_9: i32 = 611;
    match version.0 {
        ..V4_0_0_SNAPSHOT => "lower_version".to_owned(),
        ordinal @ V4_0_0_SNAPSHOT..=V5_9_9 => {
            let release = 400 + (ordinal - V4_0_0_SNAPSHOT) / 2;
            let suffix = if ordinal % 2 == 0 { "_snapshot" } else { "" };
            format!(
                "v{}_{}_{}{suffix}",
                release / 100,
                release / 10 % 10,
                release % 10
            )
        }
        _ => "higher_version".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_have_rocketmqs_names() {
        assert_eq!(
            [i32::MIN, 213, 400, 401, 479, i32::MAX].map(|it| version_name(Version(it))),
            [
                "lower_version",
                "v4_0_0",
                "v4_9_4_snapshot",
                "v4_9_4",
                "v5_3_3",
                "higher_version"
            ]
        );
    }

    #[test]
    fn a_full_table_counts_newcomers_together() {
        let mut counts = LabelCounts::default();
        (0..NAMED_SERIES_MAX + 5).for_each(|number| counts.count([number.to_string()]));
        assert_eq!(counts.0.len(), NAMED_SERIES_MAX + 1);
        assert_eq!(counts.0[&[OTHERS.to_owned()]], 5);
    }
}
