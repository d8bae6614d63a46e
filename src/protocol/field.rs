//! Header values. On the wire each is text; here they get their types.

use std::borrow::Cow;
use std::fmt;

use corestage_shards::{PhysicalOffset, QueueId, QueueOffset, Timestamp};
use smol_str::SmolStr;

use crate::json::text;
use crate::model::{MessageId, excerpt};

/// A key or a value of a received header, still in the frame.
#[derive(Clone, Copy, Default)]
pub struct Value<'a> {
    raw: &'a [u8],
    escaped: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FieldError {
    #[error("the header has no field {key}")]
    Missing { key: &'static str },
    #[error("the header field {key} is {value:?}, which is not {expected}")]
    Invalid {
        key: &'static str,
        value: String,
        expected: &'static str,
    },
}

impl<'a> Value<'a> {
    pub(super) fn new(raw: &'a [u8], escaped: bool) -> Self {
        Self { raw, escaped }
    }

    /// The text; it is copied only if it holds escapes or is not UTF-8.
    #[inline]
    pub fn text(self) -> Cow<'a, str> {
        text::decode(self.raw, self.escaped)
    }

    /// The bytes, which need not be UTF-8.
    #[inline]
    pub fn bytes(self) -> Cow<'a, [u8]> {
        if !self.escaped {
            return Cow::Borrowed(self.raw);
        }
        let mut plain = Vec::with_capacity(self.raw.len());
        self.append_to(&mut plain);
        Cow::Owned(plain)
    }

    /// Appends [`Self::bytes`] to a buffer that the caller can reuse.
    #[inline]
    pub fn append_to(self, out: &mut Vec<u8>) {
        if self.escaped {
            text::unescape_into(self.raw, out)
        } else {
            out.extend_from_slice(self.raw)
        }
    }

    #[inline(always)]
    fn integer(self) -> Option<i64> {
        match self.escaped {
            false => text::parse_i64(self.raw),
            true => self.escaped_integer(),
        }
    }

    #[cold]
    fn escaped_integer(self) -> Option<i64> {
        text::parse_i64(&self.bytes())
    }

    /// The value as a `T`; `key` names it in the error.
    #[inline(always)]
    pub fn parse<T: FromField<'a>>(self, key: &'static str) -> Result<T, FieldError> {
        T::from_field(self).ok_or_else(|| self.invalid(key, T::EXPECTED))
    }

    #[cold]
    fn invalid(self, key: &'static str, expected: &'static str) -> FieldError {
        FieldError::Invalid {
            key,
            value: excerpt(&self.text()),
            expected,
        }
    }
}

impl<'a> From<&'a [u8]> for Value<'a> {
    fn from(plain: &'a [u8]) -> Self {
        Self::new(plain, false)
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text().fmt(f)
    }
}

/// A type that a header value can be read as.
pub trait FromField<'a>: Sized {
    /// Completes "which is not ...".
    const EXPECTED: &'static str = "text";

    fn from_field(value: Value<'a>) -> Option<Self>;
}

/// A type that can be written as a header value.
pub trait ToField {
    /// Whether the text never needs escaping.
    const PLAIN: bool = false;

    fn with_text(&self, write: impl FnOnce(&[u8]));
}

macro_rules! integer_fields {
    ($($type:ty: $expected:literal,)*) => {$(
        impl FromField<'_> for $type {
            const EXPECTED: &'static str = $expected;

            #[inline(always)]
            fn from_field(value: Value<'_>) -> Option<Self> {
                value.integer()?.try_into().ok()
            }
        }

        impl ToField for $type {
            const PLAIN: bool = true;

            #[inline]
            fn with_text(&self, write: impl FnOnce(&[u8])) {
                write(itoa::Buffer::new().format(*self).as_bytes());
            }
        }
    )*};
}

integer_fields! {
    i32: "a 32-bit integer",
    i64: "a 64-bit integer",
    u32: "a 32-bit integer of 0 or more",
    u64: "a 64-bit integer of 0 or more",
    usize: "an integer of 0 or more",
}

macro_rules! typed_integer_fields {
    ($($type:ident($inner:ty)),*) => {$(
        impl FromField<'_> for $type {
            const EXPECTED: &'static str = <$inner>::EXPECTED;

            fn from_field(value: Value<'_>) -> Option<Self> {
                <$inner>::from_field(value).map(Self)
            }
        }

        impl ToField for $type {
            const PLAIN: bool = true;

            #[inline]
            fn with_text(&self, write: impl FnOnce(&[u8])) {
                self.0.with_text(write);
            }
        }
    )*};
}

typed_integer_fields!(
    PhysicalOffset(i64),
    QueueId(u32),
    QueueOffset(u64),
    Timestamp(i64)
);

/// As in Java, anything unknown is false. Old C++ clients write true as `1`.
impl FromField<'_> for bool {
    #[inline(always)]
    fn from_field(value: Value<'_>) -> Option<Self> {
        let is_true = |word: &[u8]| word.eq_ignore_ascii_case(b"true") || word == b"1";
        Some(match value.escaped {
            false => is_true(value.raw),
            true => is_true(&value.bytes()),
        })
    }
}

impl ToField for bool {
    const PLAIN: bool = true;

    #[inline(always)]
    fn with_text(&self, write: impl FnOnce(&[u8])) {
        write(if *self { b"true" } else { b"false" });
    }
}

macro_rules! text_fields {
    ($($type:ty),*) => {$(
        impl<'a> FromField<'a> for $type {
            #[inline]
            fn from_field(value: Value<'a>) -> Option<Self> {
                Some(value.text().into())
            }
        }

        impl<'a> ToField for $type {
            fn with_text(&self, write: impl FnOnce(&[u8])) {
                write(self.as_bytes());
            }
        }
    )*};
}

text_fields!(Cow<'a, str>, SmolStr, String);

impl ToField for str {
    fn with_text(&self, write: impl FnOnce(&[u8])) {
        write(self.as_bytes());
    }
}

impl ToField for Value<'_> {
    fn with_text(&self, write: impl FnOnce(&[u8])) {
        write(&self.bytes());
    }
}

impl<T: ToField + ?Sized> ToField for &T {
    const PLAIN: bool = T::PLAIN;

    fn with_text(&self, write: impl FnOnce(&[u8])) {
        (**self).with_text(write);
    }
}

/// A field picked up in one pass over a header, to be given its type afterwards.
#[derive(Clone, Copy, Default)]
pub(super) struct Slot<'a>(pub Option<Value<'a>>);

impl<'a> Slot<'a> {
    #[inline(always)]
    pub fn optional<T: FromField<'a>>(self, key: &'static str) -> Result<Option<T>, FieldError> {
        // Java reads an empty value of a binary header as absent.
        self.0
            .filter(|value| !value.raw.is_empty())
            .map(|value| value.parse(key))
            .transpose()
    }

    #[inline(always)]
    pub fn or_default<T: FromField<'a> + Default>(
        self,
        key: &'static str,
    ) -> Result<T, FieldError> {
        self.optional(key).map(Option::unwrap_or_default)
    }

    #[inline(always)]
    pub fn required<T: FromField<'a>>(self, key: &'static str) -> Result<T, FieldError> {
        self.0.ok_or(FieldError::Missing { key })?.parse(key)
    }
}

impl FromField<'_> for MessageId {
    const EXPECTED: &'static str = "an offset message id";

    fn from_field(value: Value<'_>) -> Option<Self> {
        value.text().parse().ok()
    }
}

impl ToField for MessageId {
    const PLAIN: bool = true;

    fn with_text(&self, write: impl FnOnce(&[u8])) {
        MessageId::with_text(self, write);
    }
}
