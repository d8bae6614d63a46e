//! Who is connected, by language and version. Clients choose both, so the series are bounded.

use std::collections::BTreeMap;

use corestage_shards::Group;

use super::names::{NAMED_SERIES_MAX, OTHERS, is_system_group};
use super::{Pace, Page};
use crate::clients::ClientRegistry;
use crate::model::{ConsumeType, Language, Version};

pub(super) async fn write(page: &mut Page, registry: &ClientRegistry) {
    write_producers(page, registry).await;
    write_consumers(page, registry).await;
}

async fn write_producers(page: &mut Page, registry: &ClientRegistry) {
    let groups: Vec<Group> = registry.producers.borrow().groups().cloned().collect();
    let (mut census, mut pace) = (Census::default(), Pace::default());
    for group in groups {
        pace.step().await;
        for (_, member) in registry.producers.borrow().members(group.as_str()) {
            let client = &member.client;
            census.count([language_name(client.language), version_name(client.version)]);
        }
    }
    let help = "Producers, once for each group and connection.";
    let mut family = page.gauge("rocketmq_producer_connections", help);
    for ([language, version], count) in &census.0 {
        family.put(
            &[
                ("language", language),
                ("version", version),
                ("protocol_type", &"remoting"),
            ],
            *count as f64,
        );
    }
}

async fn write_consumers(page: &mut Page, registry: &ClientRegistry) {
    let names: Vec<Group> = registry
        .consumers
        .borrow()
        .groups()
        .map(|it| it.0.clone())
        .collect();
    let (mut census, mut mismatched, mut pace) = (Census::default(), 0, Pace::default());
    let mut shared_ids = 0;
    for name in names {
        pace.step().await;
        let consumers = registry.consumers.borrow();
        let Some(group) = consumers.group(name.as_str()) else {
            continue;
        };
        mismatched += u32::from(group.is_mismatched());
        shared_ids += group.shared_ids().count();
        for (_, member) in group.members() {
            census.count([
                name.to_string(),
                language_name(member.client.language),
                version_name(member.client.version),
                consume_mode(group.consume_type).to_owned(),
            ]);
        }
    }
    let help = "Consumers, once for each group and connection.";
    let mut family = page.gauge("rocketmq_consumer_connections", help);
    for ([group, language, version, mode], count) in &census.0 {
        family.put(
            &[
                ("consumer_group", group),
                ("language", language),
                ("version", version),
                ("consume_mode", mode),
                ("protocol_type", &"remoting"),
                ("is_system", &is_system_group(group)),
            ],
            *count as f64,
        );
    }
    let help = "Groups whose members subscribe differently.";
    page.gauge("corestage_mismatched_groups", help)
        .put(&[], mismatched.into());
    let help = "Client ids that several live consumers of one group have.";
    page.gauge("corestage_shared_client_ids", help)
        .put(&[], shared_ids as f64);
}

/// Counts by the values of `N` labels.
#[derive(Default)]
struct Census<const N: usize>(BTreeMap<[String; N], u64>);

impl<const N: usize> Census<N> {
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
    fn a_full_census_counts_newcomers_together() {
        let mut census = Census::default();
        (0..NAMED_SERIES_MAX + 5).for_each(|number| census.count([number.to_string()]));
        assert_eq!(census.0.len(), NAMED_SERIES_MAX + 1);
        assert_eq!(census.0[&[OTHERS.to_owned()]], 5);
    }
}
