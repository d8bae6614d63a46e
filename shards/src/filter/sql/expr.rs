//! The compiled tree and its evaluation.
//!
//! Logic has three values, with `None` for unknown. Operands are evaluated from the left and only
//! as far as needed. That order is visible, because a [`Mismatch`] fails the whole expression.

use std::cmp::Ordering;

use super::value::{Mismatch, Number, Value};
use crate::properties;

type Truth = Result<Option<bool>, Mismatch>;

#[derive(Debug)]
pub(super) enum Expr {
    Null,
    Bool(bool),
    Number(Number),
    Text(Box<[u8]>),
    Property(Box<str>),
    /// A property where a condition belongs. Text is never true, not even `true`.
    Bare(Box<str>),
    Minus(Box<Expr>),
    Not(Box<Expr>),
    All(Vec<Expr>),
    Any(Vec<Expr>),
    Equal(Box<[Expr; 2]>),
    Order(Relation, Box<[Expr; 2]>),
    /// The value, the low bound and the high bound.
    Between(Box<[Expr; 3]>),
    /// `members` is sorted.
    In {
        name: Box<str>,
        members: Box<[Box<[u8]>]>,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Relation {
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Expr {
    pub(super) fn negated_if(self, negated: bool) -> Self {
        if negated {
            Self::Not(Box::new(self))
        } else {
            self
        }
    }

    /// The number of operators on the longest path to a leaf.
    pub(super) fn height(&self) -> usize {
        let operands: &[Self] = match self {
            Self::Minus(operand) | Self::Not(operand) => std::slice::from_ref(operand),
            Self::All(terms) | Self::Any(terms) => terms,
            Self::Equal(sides) | Self::Order(_, sides) => &sides[..],
            Self::Between(parts) => &parts[..],
            _ => &[],
        };
        operands
            .iter()
            .map(|operand| operand.height() + 1)
            .max()
            .unwrap_or(0)
    }

    pub(super) fn truth(&self, properties: &[u8]) -> Truth {
        Ok(match self.value(properties)? {
            Some(Value::Bool(truth)) => Some(truth),
            _ => None,
        })
    }

    fn value<'a>(&'a self, properties: &'a [u8]) -> Result<Option<Value<'a>>, Mismatch> {
        let property = |name| properties::get(properties, name);
        let truth = match self {
            Self::Null => None,
            Self::Bool(truth) => Some(*truth),
            Self::Number(number) => return Ok(Some(Value::Number(*number))),
            Self::Text(text) => return Ok(Some(Value::Text(text))),
            Self::Property(name) => return Ok(property(name).map(Value::Text)),
            Self::Minus(operand) => return Ok(operand.value(properties)?.and_then(Value::negated)),
            Self::Bare(name) => property(name).map(|_| false),
            Self::Not(operand) => operand.truth(properties)?.map(|truth| !truth),
            Self::All(terms) => decide(false, terms.iter().map(|term| term.truth(properties)))?,
            Self::Any(terms) => decide(true, terms.iter().map(|term| term.truth(properties)))?,
            Self::Equal(sides) => {
                match (sides[0].value(properties)?, sides[1].value(properties)?) {
                    (None, None) => Some(true),
                    (None, Some(_)) => None,
                    (Some(_), None) => Some(false),
                    (Some(left), Some(right)) => Some(left.equals(right)?),
                }
            }
            Self::Order(relation, sides) => {
                relation.test(sides[0].value(properties)?, &sides[1], properties)?
            }
            Self::Between(parts) => {
                let [value, low, high] = &**parts;
                let value = value.value(properties)?;
                let tests = [
                    (Relation::GreaterOrEqual, low),
                    (Relation::LessOrEqual, high),
                ];
                decide(
                    false,
                    tests
                        .iter()
                        .map(|(relation, bound)| relation.test(value, bound, properties)),
                )?
            }
            Self::In { name, members } => property(name).map(|text| {
                members
                    .binary_search_by(|member| (**member).cmp(text))
                    .is_ok()
            }),
        };
        Ok(truth.map(Value::Bool))
    }
}

impl Relation {
    fn test(self, left: Option<Value>, right: &Expr, properties: &[u8]) -> Truth {
        let Some(left) = left else { return Ok(None) };
        let Some(right) = right.value(properties)? else {
            return Ok(None);
        };
        Ok(Some(self.holds(left.order(right)?)))
    }

    fn holds(self, ordering: Ordering) -> bool {
        match self {
            Self::Less => ordering.is_lt(),
            Self::LessOrEqual => ordering.is_le(),
            Self::Greater => ordering.is_gt(),
            Self::GreaterOrEqual => ordering.is_ge(),
        }
    }
}

/// AND, which the first false term decides, or OR, which the first true term decides.
fn decide(decisive: bool, terms: impl Iterator<Item = Truth>) -> Truth {
    let mut undecided = Some(!decisive);
    for term in terms {
        match term? {
            Some(truth) if truth == decisive => return Ok(Some(decisive)),
            Some(_) => {}
            None => undecided = None,
        }
    }
    Ok(undecided)
}
