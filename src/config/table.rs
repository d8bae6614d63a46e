//! The machinery behind a table of keys.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::error::{ConfigError, Origin};
use super::overrides::Overrides;
use super::properties::Entry;

/// Whether a key can be changed on a running server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    Live,
    Restart,
}

pub(super) enum DefaultValue {
    Text(&'static str),
    /// Worked out from the machine; the words are for the reference.
    Computed(&'static str, fn() -> String),
}

impl DefaultValue {
    pub fn text(&self) -> String {
        match self {
            Self::Text(text) => (*text).to_owned(),
            Self::Computed(_, compute) => compute(),
        }
    }
}

pub(super) struct Key<C> {
    pub name: &'static str,
    pub section: &'static str,
    pub doc: &'static str,
    pub default: DefaultValue,
    pub change: Change,
    pub allowed: fn() -> String,
    pub get: fn(&C) -> String,
    pub set: fn(&mut C, &str) -> Option<()>,
}

impl<C> Key<C> {
    /// RocketMQ calls its percentages ratios, and people write the sign.
    pub fn without_unit<'a>(&self, text: &'a str) -> &'a str {
        let number = text
            .strip_suffix('%')
            .filter(|_| self.name.ends_with("Ratio"));
        number.map_or(text, str::trim_end)
    }
}

/// How a config came to have its values.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct History {
    /// The keys that the file, the flags or the environment set: their place and rendered value.
    pub configured: BTreeMap<&'static str, (Origin, String)>,
    pub overrides: Overrides,
}

pub(super) trait Table: Clone + 'static {
    const KEYS: &'static [Key<Self>];

    fn history(&self) -> &History;
    fn history_mut(&mut self) -> &mut History;

    fn key(name: &str) -> Option<&'static Key<Self>> {
        Self::KEYS.iter().find(|key| key.name == name)
    }

    /// Sets the key and returns its value as it is rendered.
    fn assign(&mut self, key: &Key<Self>, entry: &Entry) -> Result<String, ConfigError> {
        let done = (key.set)(self, key.without_unit(&entry.value));
        done.ok_or_else(|| entry.wrong_value((key.allowed)()))?;
        Ok((key.get)(self))
    }

    fn is_configured(&self, name: &str) -> bool {
        assert!(Self::key(name).is_some(), "{name} is not a key");
        self.history().configured.contains_key(name)
    }

    /// Sets the key called `name` as the operator's choice. Says whether there is such a key.
    fn configure(&mut self, name: &str, entry: &Entry) -> Result<bool, ConfigError> {
        let Some(key) = Self::key(name) else {
            return Ok(false);
        };
        let setting = (entry.origin.clone(), self.assign(key, entry)?);
        self.history_mut().configured.insert(key.name, setting);
        Ok(true)
    }

    fn conflict(&self, key: &str, problem: impl Display) -> ConfigError {
        let configured = self.history().configured.get(key);
        let origin = configured.map_or(Origin::Default, |(origin, _)| origin.clone());
        origin.conflict(key, problem)
    }

    /// A key's value as it is rendered. It is empty if there is no such key.
    fn value(&self, name: &str) -> String {
        Self::key(name).map_or_else(String::new, |key| (key.get)(self))
    }

    fn pairs(&self) -> impl Iterator<Item = (&'static str, String)> {
        Self::KEYS.iter().map(|key| (key.name, (key.get)(self)))
    }
}

/// Declares a config struct and its [`Table`]. Each row is
/// `field: Type = "key", kind, default, Live or Restart;` under a doc comment for the reference.
macro_rules! table {
    (
        $(#[$meta:meta])*
        pub struct $config:ident { $($extra:ident: $extra_type:ty = $extra_default:expr,)* }
        $(
            [$section:literal]
            $(
                $(#[doc = $doc:literal])+
                $field:ident: $type:ty = $name:literal, $kind:expr, $default:expr, $change:ident;
            )+
        )+
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $config {
            $($($(#[doc = $doc])+ pub $field: $type,)+)+
            $(pub(super) $extra: $extra_type,)*
            history: $crate::config::table::History,
        }

        impl Default for $config {
            fn default() -> Self {
                Self {
                    $($($field: $kind.parse(&$default.text()).expect(concat!("a valid default for ", $name)),)+)+
                    $($extra: $extra_default,)*
                    history: Default::default(),
                }
            }
        }

        impl $crate::config::table::Table for $config {
            const KEYS: &'static [$crate::config::table::Key<Self>] = &[$($(
                $crate::config::table::Key {
                    name: $name,
                    section: $section,
                    doc: concat!($($doc),+),
                    default: $default,
                    change: $crate::config::table::Change::$change,
                    allowed: || $kind.allowed(),
                    get: |config| $kind.render(&config.$field),
                    set: |config, text| $kind.parse(text).map(|value| config.$field = value),
                },
            )+)+];

            fn history(&self) -> &$crate::config::table::History {
                &self.history
            }

            fn history_mut(&mut self) -> &mut $crate::config::table::History {
                &mut self.history
            }
        }
    };
}
pub(super) use table;
