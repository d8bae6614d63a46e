//! Values that refer to something else: `${user.home}`, `${anotherKey}`, `${VARIABLE}` and a leading `$VARIABLE`.
//!
//! - Only a value that its key refuses as it stands is changed, so a name or a secret never is.
//! - What cannot be replaced stays, and the key then refuses it.

use std::collections::HashMap;
use std::path::Path;

use super::error::ConfigError;
use super::kinds::items;
use super::properties::Entry;
use super::table::Table;
use super::{BrokerConfig, NamesrvConfig, TlsConfig, host};

/// References to references could otherwise double a value on each line.
const VALUE_BYTES_MAX: usize = 16 << 10;

/// These take any text, and are read as paths only once access control is on.
const LATE_PATHS: [&str; 2] = ["rocketmqHome", "rocketmq.acl.plain.file"];

/// Replaces the references in each entry. An entry sees the replacements made before it.
pub(super) fn replace_all(entries: &mut [Entry]) -> Result<(), ConfigError> {
    let last = entries.iter().enumerate();
    let last: HashMap<_, _> = last.map(|(index, it)| (it.key.clone(), index)).collect();
    for index in 0..entries.len() {
        let entry = &entries[index];
        let is_refused = entry.value.contains('$')
            && last[&entry.key] == index
            && (LATE_PATHS.contains(&&*entry.key)
                || refuses::<BrokerConfig>(entry)
                || refuses::<NamesrvConfig>(entry)
                || refuses::<TlsConfig>(entry));
        let look_up = |name: &str| match last.get(name) {
            Some(&other) if other != index => Some(entries[other].value.clone()),
            _ if name == "user.home" => host::home().to_str().map(str::to_owned),
            // An empty variable would move a path to the root directory.
            _ => std::env::var(name).ok().filter(|it| !it.is_empty()),
        };
        if is_refused && let Some(meant) = replace(&entry.value, look_up) {
            refuse_literal_folder(entry, &meant)?;
            entries[index].value = meant;
        }
    }
    Ok(())
}

fn refuses<C: Table + Default>(entry: &Entry) -> bool {
    C::key(&entry.key).is_some_and(|key| (key.set)(&mut C::default(), &entry.value).is_none())
}

pub fn replace(text: &str, look_up: impl Fn(&str) -> Option<String>) -> Option<String> {
    let (mut done, mut rest) = (String::new(), text);
    if let Some(bare) = text.strip_prefix('$').filter(|it| !it.starts_with('{')) {
        rest = bare.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        done = look_up(&bare[..bare.len() - rest.len()])?;
    }
    while let Some((before, reference)) = rest.split_once("${") {
        let (name, after) = reference.split_once('}')?;
        done.extend([before, &look_up(name)?]);
        if done.len() > VALUE_BYTES_MAX {
            return None;
        }
        rest = after;
    }
    Some(done + rest)
}

/// RocketMQ makes a folder that is really called `${user.home}`, and the messages are then there.
fn refuse_literal_folder(entry: &Entry, meant: &str) -> Result<(), ConfigError> {
    let mut literals = items(&entry.value).filter(|it| it.contains('$'));
    let Some(literal) = literals.find(|it| Path::new(it).exists()) else {
        return Ok(());
    };
    let literal = std::path::absolute(literal).unwrap_or_else(|_| literal.into());
    let problem = format!(
        "means {meant}, but {} exists, where an earlier start took it literally; \
         move it to the path that is meant, or to another that you then name",
        literal.display()
    );
    Err(entry.origin.clone().conflict(&entry.key, problem))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_text_gives_a_bounded_value_or_none(text in "[${}a/é]{0,64}") {
            let value = replace(&text, |_| Some("x".repeat(4096)));
            prop_assert!(value.is_none_or(|it| it.len() <= VALUE_BYTES_MAX + text.len()));
        }
    }
}
