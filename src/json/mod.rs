//! The JSON that RocketMQ speaks, for any serde type.
//!
//! Java's fastjson writes map keys as they are: integers without quotes, objects as objects. It
//! reads nearly anything, and the Go and C++ clients rely on that.
//!
//! - Whatever the writer emits, the reader accepts.
//! - No input makes the reader panic or recurse deeper than [`DEPTH_MAX`].
//! - Fields are written in the order of their declaration; a field that is `None` is left out.

mod read;
pub(crate) mod text;
mod write;

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// How deep arrays and objects may nest. The deepest real body has 7 levels.
pub const DEPTH_MAX: usize = 64;

/// Why a text is not the JSON that was expected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("invalid JSON at byte {at}: {problem}")]
pub struct Error {
    pub at: usize,
    pub problem: String,
}

/// Reads one value. Beyond standard JSON it accepts keys without quotes, objects as keys, numbers
/// and booleans in quotes and the reverse, field and enum names in any case, enums as ordinals,
/// and `null` in place of an absent field.
pub fn from_slice<'de, T: Deserialize<'de>>(text: &'de [u8]) -> Result<T, Error> {
    read::Reader::new(text, usize::MAX).document()
}

/// As [`from_slice`], for a peer's text. Three bytes of it can stand for an element of hundreds, so it fails as
/// soon as its lists and maps outgrow [`list_bytes_max`].
pub fn from_peer<'de, T: Deserialize<'de>>(text: &'de [u8]) -> Result<T, Error> {
    from_peer_within(text, list_bytes_max(text.len()))
}

/// As [`from_peer`], where real lists can take more.
pub fn from_peer_within<'de, T: Deserialize<'de>>(
    text: &'de [u8],
    list_bytes_max: usize,
) -> Result<T, Error> {
    read::Reader::new(text, list_bytes_max).document()
}

/// A client's lists take under twice their text, and ones that are written by hand with a single field, ten times.
pub fn list_bytes_max(text_bytes: usize) -> usize {
    (text_bytes.saturating_mul(16)).clamp(64 << 10, 32 << 20)
}

/// Compact, with keys as fastjson writes them: the form of a body on the wire.
pub fn to_vec<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    write::document(value, write::Style::Compact)
}

/// As [`to_vec`], indented with tabs: the form of a metadata file.
pub fn to_vec_pretty<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    write::document(value, write::Style::Pretty)
}

/// Compact, with integer keys in quotes.
pub fn to_vec_standard<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    write::document(value, write::Style::Standard)
}

/// As [`to_vec`], for JSON that travels inside a header field.
pub fn to_string<T: Serialize + ?Sized>(value: &T) -> String {
    String::from_utf8_lossy(&to_vec(value)).into_owned()
}

impl serde::de::Error for Error {
    fn custom<T: Display>(problem: T) -> Self {
        // serde quotes the offending value, which can be as long as the frame.
        Self {
            at: 0,
            problem: excerpt(&problem.to_string()),
        }
    }
}

impl serde::ser::Error for Error {
    fn custom<T: Display>(problem: T) -> Self {
        serde::de::Error::custom(problem)
    }
}

/// The start of a peer's text, short enough to quote in an error.
pub fn excerpt(text: &str) -> String {
    const CHARS_MAX: usize = 200;
    match text.char_indices().nth(CHARS_MAX) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
