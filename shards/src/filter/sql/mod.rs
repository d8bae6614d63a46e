//! RocketMQ's SQL92 subset: a condition on a message's properties.
//!
//! - It compiles what Apache RocketMQ compiles and matches what that matches, oddities included,
//!   because a subscription that changed its meaning would silently change what is consumed.
//!   `tests/interop/sql92` compares the two.
//! - Parsing, evaluating and dropping recurse, and [`DEPTH_MAX`] bounds all three.

mod expr;
mod lexer;
mod number;
mod parser;
mod program;
#[cfg(test)]
mod tests;
mod value;

use super::FilterError;
use program::Program;

/// The deepest nesting of parentheses and operators. A run of `AND` or of `OR` is one level.
pub const DEPTH_MAX: usize = 64;

/// A compiled condition.
#[derive(Debug)]
pub struct Selector(Program);

impl Selector {
    pub(super) fn compile(text: &str) -> Result<Self, FilterError> {
        let program = Program::of(&parser::parse(text)?).map(Self);
        program.ok_or(FilterError::TooLong { bytes: text.len() })
    }

    pub(super) fn count_nodes(&self) -> usize {
        self.0.count_nodes()
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.0.memory_bytes()
    }

    /// Only TRUE matches: FALSE, NULL and a property of the wrong type do not.
    pub(super) fn matches(&self, properties: &[u8]) -> bool {
        self.0.truth(properties) == Ok(Some(true))
    }
}
