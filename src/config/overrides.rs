//! Changes made over the wire, and how they rank against the operator's own config.
//!
//! - Only a key marked `Live` is ever changed, by a request or by the saved file.
//! - The later edit wins. Each override remembers what the operator had configured for its key;
//!   once that is different, the override is dropped.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::error::{ConfigError, Note, Origin};
use super::kinds::items;
use super::properties::{self, Entry};
use super::replication::MASK;
use super::table::{Change, Key, Table};
use crate::durable::{self, SaveError};

/// Far more than every key at once needs.
const REQUEST_BYTES_MAX: usize = 64 << 10;

pub(super) type Overrides = BTreeMap<String, Override>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Override {
    value: String,
    /// What the config file or a flag said when the change was made, if anything.
    configured: Option<String>,
}

pub(super) fn apply_request<C: Table>(config: &C, request: &[u8]) -> Result<C, ConfigError> {
    if request.len() > REQUEST_BYTES_MAX {
        let problem = "the request is larger than 64 KiB";
        return Err(ConfigError::Syntax(Origin::Request, problem));
    }
    let black_list = config.value("configBlackList");
    let mut config = config.clone();
    for entry in properties::parse(request, |_| Origin::Request)? {
        // A tool that sends back what it was shown means to leave the secret as it is.
        if entry.value == MASK && config.value(&entry.key) == MASK {
            continue;
        }
        let key = tunable::<C>(&entry.key).ok_or_else(|| not_tunable::<C>(&entry.key))?;
        if items(&black_list).any(|it| it == key.name) {
            let problem = "is in configBlackList; change it in the config file, and restart";
            return Err(Origin::Request.conflict(key.name, problem));
        }
        apply(&mut config, key, entry)?;
    }
    Ok(config)
}

pub(super) fn save<C: Table>(config: &C, path: &Path) -> Result<(), SaveError> {
    let overrides = &config.history().overrides;
    if overrides.is_empty() && !path.exists() {
        return Ok(());
    }
    let json = serde_json::to_vec_pretty(overrides).expect("a map of strings is valid JSON");
    // A start saves too, and must not need space: retention can free some only afterwards.
    if std::fs::read(path).is_ok_and(|saved| saved == json) {
        return Ok(());
    }
    durable::save(path, &json)
}

pub(super) fn load<C: Table>(config: &mut C, path: &Path) -> Result<Vec<Note>, ConfigError> {
    let saved: Option<Overrides> = durable::load(path, |json| serde_json::from_slice(json))?;
    let file = path.display();
    let mut notes = Vec::new();
    for (name, Override { value, configured }) in saved.unwrap_or_default() {
        let change = format!("{name}={value}, which was set over the wire,");
        notes.push(match tunable::<C>(&name) {
            None => Note::Warning(format!("{file}: {change} is dropped: not a tunable key")),
            Some(key) if configured_value(config, key) != configured => Note::Warning(format!(
                "{change} is dropped: the key's configuration was edited since, and it is now {}",
                (key.get)(config)
            )),
            Some(key) => {
                let replaced = (key.get)(config);
                let entry = Entry::new(&name, &value, Origin::Saved(path.to_owned()));
                apply(config, key, entry)?;
                Note::Info(format!(
                    "{change} replaces {replaced}; it is kept in {file}"
                ))
            }
        });
    }
    Ok(notes)
}

fn apply<C: Table>(config: &mut C, key: &Key<C>, entry: Entry) -> Result<(), ConfigError> {
    let value = config.assign(key, &entry)?;
    let configured = configured_value(config, key);
    let overrides = &mut config.history_mut().overrides;
    if configured.as_ref() == Some(&value) {
        overrides.remove(key.name);
    } else {
        overrides.insert(entry.key, Override { value, configured });
    }
    Ok(())
}

fn configured_value<C: Table>(config: &C, key: &Key<C>) -> Option<String> {
    let configured = config.history().configured.get(key.name);
    configured.map(|(_, value)| value.clone())
}

fn tunable<C: Table>(name: &str) -> Option<&'static Key<C>> {
    C::key(name).filter(|key| key.change == Change::Live)
}

fn not_tunable<C: Table>(name: &str) -> ConfigError {
    let live = C::KEYS.iter().filter(|key| key.change == Change::Live);
    ConfigError::NotTunable {
        key: name.to_owned(),
        tunables: live.map(|key| key.name).collect::<Vec<_>>().join(", "),
    }
}
