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
#[cfg(test)]
mod tests;
mod value;

use super::FilterError;
use expr::Expr;

/// The deepest nesting of parentheses and operators. A run of `AND` or of `OR` is one level.
pub const DEPTH_MAX: usize = 64;

/// A compiled condition.
#[derive(Debug)]
pub struct Selector(Expr);

impl Selector {
    pub(super) fn compile(text: &str) -> Result<Self, FilterError> {
        parser::parse(text).map(Self)
    }

    /// Only TRUE matches: FALSE, NULL and a property of the wrong type do not.
    pub(super) fn matches(&self, properties: &[u8]) -> bool {
        self.0.truth(properties) == Ok(Some(true))
    }
}
