//! Which messages a subscription wants.
//!
//! - A message is delivered only if both [`Filter::admits_tag`] and [`Filter::admits_properties`] hold.
//! - The first needs only the queue index, so a message with another tag is never read.
//! - An expression is compiled once. Evaluating it takes no lock and cannot fail.

mod sql;
mod tag;

use std::sync::Arc;

use crate::properties;

pub use sql::{DEPTH_MAX, Selector};
pub use tag::{TagHash, TagSet};

/// The longest expression of either kind. It leaves room for a list of a few thousand ids.
pub const EXPRESSION_BYTES_MAX: usize = 64 * 1024;

/// How much [work](Filter::work) a task may do before it gives way. A unit takes some nanoseconds.
pub const WORK_AT_ONCE: usize = 32 * 1024;

/// A compiled subscription expression. Clones share it.
#[derive(Clone, Debug, Default)]
pub enum Filter {
    #[default]
    Everything,
    Tags(TagSet),
    Sql(Arc<Selector>),
}

impl Filter {
    /// Compiles `TagA || TagB`. An empty expression and `*` admit everything.
    pub fn tags(expression: &str) -> Result<Self, FilterError> {
        check_length(expression)?;
        match expression {
            "" | "*" => Ok(Self::Everything),
            _ => TagSet::parse(expression).map(Self::Tags),
        }
    }

    /// Compiles an SQL92 condition on a message's properties.
    pub fn sql(expression: &str) -> Result<Self, FilterError> {
        check_length(expression)?;
        Ok(Self::Sql(Arc::new(Selector::compile(expression)?)))
    }

    /// What all clones together take.
    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Everything => 0,
            Self::Tags(tags) => tags.memory_bytes(),
            Self::Sql(selector) => selector.memory_bytes(),
        }
    }

    /// A bound on the work of [`admits_properties`](Self::admits_properties), for a record of this size.
    pub fn work(&self, record_bytes: usize) -> usize {
        match self {
            Self::Sql(selector) => {
                selector.count_nodes() + record_bytes.min(properties::BYTES_MAX) / 4
            }
            Self::Everything | Self::Tags(_) => 0,
        }
    }

    /// Tags that share a hash all pass: the client compares the text.
    pub fn admits_tag(&self, tag: TagHash) -> bool {
        match self {
            Self::Tags(tags) => tags.contains(tag),
            Self::Everything | Self::Sql(_) => true,
        }
    }

    /// `properties` is in the stored form, `name 0x01 value 0x02` repeated.
    pub fn admits_properties(&self, properties: &[u8]) -> bool {
        match self {
            Self::Sql(selector) => selector.matches(properties),
            Self::Everything | Self::Tags(_) => true,
        }
    }
}

/// Why an expression was refused. No variant quotes the expression, so each is safe to log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FilterError {
    #[error("the expression has {bytes} bytes; the limit is {EXPRESSION_BYTES_MAX}")]
    TooLong { bytes: usize },
    #[error("the expression nests more than {DEPTH_MAX} levels deep")]
    TooDeep,
    #[error("the expression has separators but no tag")]
    NoTag,
    #[error("{problem} at byte {at} of the expression")]
    Invalid { at: usize, problem: &'static str },
}

fn check_length(expression: &str) -> Result<(), FilterError> {
    match expression.len() {
        bytes if bytes > EXPRESSION_BYTES_MAX => Err(FilterError::TooLong { bytes }),
        _ => Ok(()),
    }
}

/// Java's `String.trim`, which drops control characters and leaves Unicode spaces.
fn java_trim(text: &str) -> &str {
    text.trim_matches(|c| c <= ' ')
}
