//! What can be wrong with settings, in words for the operator.

use std::fmt::{self, Display};
use std::io;
use std::path::PathBuf;

use crate::durable;

/// Where a setting was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    File { path: PathBuf, line: usize },
    Flag(&'static str),
    Environment(&'static str),
    Saved(PathBuf),
    Request,
    Default,
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::Flag(flag) => f.write_str(flag),
            Self::Environment(name) => write!(f, "${name}"),
            Self::Saved(path) => write!(f, "{}", path.display()),
            Self::Request => f.write_str("config update"),
            Self::Default => f.write_str("default config"),
        }
    }
}

impl Origin {
    pub(super) fn conflict(self, key: &str, problem: impl Display) -> ConfigError {
        ConfigError::Conflict(self, format!("{key} {problem}"))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Acl(Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot read the config file {}: {source}; check the path given to -c", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{0}: {1}")]
    Syntax(Origin, &'static str),
    #[error("{origin}: {key} cannot be {value:?}; it must be {allowed}")]
    WrongValue {
        origin: Origin,
        key: String,
        value: String,
        allowed: String,
    },
    #[error("{origin}: {key} is {value:?}, but Corestage does not support {feature}; {remedy}")]
    Unsupported {
        origin: Origin,
        key: String,
        value: String,
        feature: &'static str,
        remedy: String,
    },
    /// A value that its key takes, but that does not fit with other keys or with the machine.
    #[error("{0}: {1}")]
    Conflict(Origin, String),
    #[error(
        "{origin}: {written:?} is no key, but is nearly {meant}, which guards data or access; \
         correct it, or remove the line"
    )]
    NearMiss {
        origin: Origin,
        written: String,
        meant: &'static str,
    },
    #[error("{key:?} cannot be changed on a running server; these keys can: {tunables}")]
    NotTunable { key: String, tunables: String },
    #[error(transparent)]
    Overrides(#[from] durable::LoadError),
}

/// Something that the operator should hear at start-up, though it does not stop it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    Info(String),
    Warning(String),
}

pub trait Notes {
    fn warn(&mut self, text: impl Display);
}

impl Notes for Vec<Note> {
    fn warn(&mut self, text: impl Display) {
        self.push(Note::Warning(text.to_string()));
    }
}
