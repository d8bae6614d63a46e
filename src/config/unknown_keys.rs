//! Keys that no table has: which key was meant, and whether ignoring it would be unsafe.
//!
//! - A key that any version of RocketMQ has is never a near miss.
//! - No message shows the value, which may be a secret.

use super::error::{ConfigError, Note};
use super::kinds::is_wildcard;
use super::load::NAMESRV_LISTEN_PORT;
use super::properties::Entry;
use super::table::{Key, Table};
use super::{BrokerConfig, NamesrvConfig, TlsConfig, apache_keys};

/// In letters, not counting their case.
const NEAR_MISS_DISTANCE_MAX: usize = 2;

/// Every key of these sections guards data or access, but for the [`UNGUARDED_KEYS`].
const GUARDED_SECTIONS: [&str; 5] = [
    "Access control",
    "Monitoring",
    "Replication",
    "Retention",
    "TLS",
];
const UNGUARDED_KEYS: [&str; 3] = ["brokerIP2", "logFormat", "logLevel"];
/// Those of other sections.
const GUARDED_KEYS: [&str; 12] = [
    "bindAddress",
    "brokerPermission",
    "configBlackList",
    "flushDiskType",
    "flushIntervalCommitLog",
    "kvConfigPath",
    "listenPort",
    "metricsExporterType",
    "metricsPromExporterHost",
    "metricsPromExporterPort",
    "storePathCommitLog",
    "storePathRootDir",
];

/// A key that must not be lost to a typing mistake.
pub(super) struct Guarded {
    pub name: &'static str,
    is_default: Box<dyn Fn(&str) -> bool>,
}

impl Guarded {
    /// The guarded keys of a table, with the defaults that the command gives them.
    pub fn all_of<C: Table>(defaults: &C) -> Vec<Self> {
        let is_guarded = |key: &&Key<C>| match GUARDED_SECTIONS.contains(&key.section) {
            true => !UNGUARDED_KEYS.contains(&key.name),
            false => GUARDED_KEYS.contains(&key.name),
        };
        let keys = C::KEYS.iter().filter(is_guarded);
        keys.map(|key| Self::new(key.name, key, defaults)).collect()
    }

    pub fn new<C: Table>(name: &'static str, key: &'static Key<C>, defaults: &C) -> Self {
        let defaults = defaults.clone();
        let is_default = Box::new(move |text: &str| {
            let (mut changed, default) = (defaults.clone(), (key.get)(&defaults));
            let is_same = (key.set)(&mut changed, key.without_unit(text)).is_some()
                && (key.get)(&changed) == default;
            is_same || (is_wildcard(text) && is_wildcard(&default))
        });
        Self { name, is_default }
    }

    /// The keys that ask for a protection that Corestage lacks.
    pub fn unsupported() -> impl Iterator<Item = Self> {
        let rows = apache_keys::UNSUPPORTED.iter().filter(|row| row.is_guard);
        rows.flat_map(|row| {
            row.keys.iter().map(move |name| Self {
                name,
                is_default: Box::new(move |text| row.is_harmless(text)),
            })
        })
    }
}

/// Accounts for an entry that the command has no use for. `is_set` tells of the other entries.
pub(super) fn check(
    entry: &Entry,
    guarded: &[Guarded],
    is_set: impl Fn(&str) -> bool,
) -> Result<Note, ConfigError> {
    let Entry { key, value, origin } = entry;
    let warning = |text| Ok(Note::Warning(format!("{origin}: {text}")));
    if known_keys().any(|known| known == key) {
        return warning(format!("{key} is ignored: it belongs to another command"));
    }
    // No key is this long, and the cost of a comparison follows the length.
    let shown: String = key.chars().take(64).collect();
    let lower_case = shown.to_lowercase();
    let distance = |known: &str| strsim::osa_distance(&known.to_lowercase(), &lower_case);
    let nearest = known_keys().min_by_key(|known| distance(known));
    let nearest = nearest.expect("there are keys");
    let reach = distance(nearest).min(NEAR_MISS_DISTANCE_MAX);
    let mut near = guarded.iter().filter(|it| distance(it.name) <= reach);
    match near.find(|it| !is_set(it.name) && !(it.is_default)(value)) {
        Some(meant) => Err(ConfigError::NearMiss {
            origin: origin.clone(),
            written: shown,
            meant: meant.name,
        }),
        None => warning(format!(
            "unknown key {shown:?} is ignored; the nearest known key is {nearest}"
        )),
    }
}

fn known_keys() -> impl Iterator<Item = &'static str> {
    let unsupported = apache_keys::UNSUPPORTED.iter().flat_map(|row| row.keys);
    (BrokerConfig::KEYS.iter().map(|key| key.name))
        .chain(NamesrvConfig::KEYS.iter().map(|key| key.name))
        .chain(TlsConfig::KEYS.iter().map(|key| key.name))
        .chain([NAMESRV_LISTEN_PORT])
        .chain(unsupported.copied())
        .chain(apache_keys::without_effect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_name_only_keys_and_sections_that_exist() {
        for name in GUARDED_KEYS.iter().chain(&UNGUARDED_KEYS) {
            let exists = BrokerConfig::key(name).is_some() || NamesrvConfig::key(name).is_some();
            assert!(exists, "{name}");
        }
        let sections = BrokerConfig::KEYS.iter().map(|key| key.section);
        let sections = Vec::from_iter(sections.chain([TlsConfig::KEYS[0].section]));
        for section in GUARDED_SECTIONS {
            assert!(sections.contains(&section), "{section}");
        }
    }
}
