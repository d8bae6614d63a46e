//! How values of different types compare. Every property is text, and is read as the type of
//! what it is compared with.

use std::cell::OnceCell;
use std::cmp::Ordering;

use super::number::{parse_double, parse_long};

#[derive(Clone, Copy, Debug)]
pub(super) enum Value<'a> {
    Bool(bool),
    Number(Number),
    Text(Text<'a>),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Text<'a> {
    pub bytes: &'a [u8],
    /// A property has them, since thousands of terms may compare it.
    pub readings: Option<&'a Readings>,
}

/// What a text has turned out to be as a number.
#[derive(Clone, Debug, Default)]
pub(super) struct Readings {
    long: OnceCell<Option<i64>>,
    double: OnceCell<Option<f64>>,
}

impl Text<'_> {
    fn read<T: Copy>(
        self,
        reading: Option<&OnceCell<Option<T>>>,
        parse: fn(&str) -> Option<T>,
    ) -> Option<T> {
        let read = || parse(str::from_utf8(self.bytes).ok()?);
        reading.map_or_else(read, |it| *it.get_or_init(read))
    }
}

/// Width matters: text that is compared with an `Int` must itself fit in 32 bits.
#[derive(Clone, Copy, Debug)]
pub(super) enum Number {
    Int(i32),
    Long(i64),
    Double(f64),
}

/// Text could not be read as the type that a comparison needs.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Mismatch;

impl Value<'_> {
    pub(super) fn negated(self) -> Option<Self> {
        match self {
            Self::Number(number) => Some(Self::Number(number.negated())),
            Self::Bool(_) | Self::Text(_) => None,
        }
    }

    pub(super) fn equals(self, other: Self) -> Result<bool, Mismatch> {
        match (self, other) {
            (Self::Text(left), Self::Text(right)) => Ok(left.bytes == right.bytes),
            (Self::Bool(left), Self::Bool(right)) => Ok(left == right),
            (Self::Text(text), Self::Bool(truth)) => {
                Ok(text.bytes.eq_ignore_ascii_case(b"true") == truth)
            }
            (Self::Bool(_), Self::Number(_)) | (Self::Number(_), Self::Bool(_)) => Ok(false),
            _ => self.order(other).map(Ordering::is_eq),
        }
    }

    pub(super) fn order(self, other: Self) -> Result<Ordering, Mismatch> {
        let (left, right) = match (self, other) {
            (Self::Number(left), Self::Number(right)) => (left, right),
            (Self::Number(left), Self::Text(right)) => (left, left.read_alike(right)?),
            (Self::Text(left), Self::Number(right)) => (right.read_alike(left)?, right),
            (Self::Text(left), Self::Text(right)) => {
                let double = Number::Double(0.0);
                (double.read_alike(left)?, double.read_alike(right)?)
            }
            (Self::Bool(_), _) | (_, Self::Bool(_)) => return Err(Mismatch),
        };
        Ok(left.compare(right))
    }
}

impl Number {
    /// Java's order: -0.0 is below 0.0, and NaN is above everything.
    pub(super) fn compare(self, other: Self) -> Ordering {
        match (self.whole(), other.whole()) {
            (Some(left), Some(right)) => left.cmp(&right),
            _ => self.double().total_cmp(&other.double()),
        }
    }

    fn negated(self) -> Self {
        match self {
            Self::Int(int) => Self::Int(int.wrapping_neg()),
            Self::Long(long) => Self::Long(long.wrapping_neg()),
            Self::Double(double) => Self::Double(-double),
        }
    }

    /// Reads `text` as a number of the same type as `self`.
    fn read_alike(self, text: Text<'_>) -> Result<Self, Mismatch> {
        let long = || text.read(text.readings.map(|it| &it.long), parse_long);
        let double = || text.read(text.readings.map(|it| &it.double), parse_double);
        match self {
            Self::Int(_) => long().and_then(|long| long.try_into().ok()).map(Self::Int),
            Self::Long(_) => long().map(Self::Long),
            Self::Double(_) => double().map(Self::Double),
        }
        .ok_or(Mismatch)
    }

    fn whole(self) -> Option<i64> {
        match self {
            Self::Int(int) => Some(int.into()),
            Self::Long(long) => Some(long),
            Self::Double(_) => None,
        }
    }

    fn double(self) -> f64 {
        match self {
            Self::Int(int) => int.into(),
            Self::Long(long) => long as f64,
            Self::Double(double) => double,
        }
    }
}
