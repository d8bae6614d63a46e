//! The tree that the parser builds. A [program](super::program) is made of it.

use std::cmp::Ordering;

use super::value::Number;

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

    pub(super) fn operands(&self) -> &[Self] {
        match self {
            Self::Minus(operand) | Self::Not(operand) => std::slice::from_ref(operand),
            Self::All(terms) | Self::Any(terms) => terms,
            Self::Equal(sides) | Self::Order(_, sides) => &sides[..],
            Self::Between(parts) => &parts[..],
            _ => &[],
        }
    }

    /// The number of operators on the longest path to a leaf.
    pub(super) fn height(&self) -> usize {
        let heights = self.operands().iter().map(|operand| operand.height() + 1);
        heights.max().unwrap_or(0)
    }

    /// Adds the name of each property that it reads.
    pub(super) fn add_names<'a>(&'a self, names: &mut Vec<&'a str>) {
        match self {
            Self::Property(name) | Self::Bare(name) | Self::In { name, .. } => names.push(name),
            _ => self.operands().iter().for_each(|it| it.add_names(names)),
        }
    }
}

impl Relation {
    pub(super) fn holds(self, ordering: Ordering) -> bool {
        match self {
            Self::Less => ordering.is_lt(),
            Self::LessOrEqual => ordering.is_le(),
            Self::Greater => ordering.is_gt(),
            Self::GreaterOrEqual => ordering.is_ge(),
        }
    }
}
