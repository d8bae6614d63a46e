//! A received frame: a request or a response, with either header encoding.
//!
//! - Decoding copies nothing and, for the fields of a send or a pull, allocates nothing: a field is a
//!   pair of ranges in the frame's bytes.
//! - Every key keeps its last value as it was received, known or not: a signature covers them all.
//! - A frame keeps the whole buffer that it was read into alive. Whoever waits for long copies out
//!   what it needs and drops the frame.

use std::borrow::Cow;
use std::fmt;

use bytes::{Bytes, BytesMut};
use serde::Deserialize;

use super::field::{FieldError, FromField, Slot, Value};
use super::spans::{Fields, Span};
use super::{RecentHeaders, Refusal, RequestCode, ResponseCode, header};
use crate::json;
use crate::model::{Language, Version};

pub use crate::model::limits::FRAME_BYTES_MAX;
/// The most fields in one header. A signed 5.x send has about 20.
pub const FIELDS_MAX: usize = 256;

/// The length, the encoding and the header's length.
pub(super) const PREFIX_BYTES: usize = 8;
pub(super) const FLAG_RESPONSE: i32 = 1;
pub(super) const FLAG_ONE_WAY: i32 = 2;

#[derive(Clone)]
pub struct Frame {
    bytes: Bytes,
    body_start: usize,
    encoding: Encoding,
    header: Header,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// Every client's default, and the only one that C++ clients read.
    Json = 0,
    Binary = 1,
}

/// All that is needed to answer a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReplyTo {
    pub opaque: i32,
    pub encoding: Encoding,
}

/// Why a byte stream cannot be read any further.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame announces {bytes} bytes; it must have {PREFIX_BYTES} to {FRAME_BYTES_MAX}")]
    Length { bytes: u64 },
    #[error("a frame has the unknown header encoding {0}")]
    Encoding(u8),
    #[error("a frame of {frame_bytes} bytes announces a header of {header_bytes}")]
    HeaderLength {
        frame_bytes: usize,
        header_bytes: usize,
    },
    #[error("a header is malformed at byte {at} of its frame: expected {expected}")]
    Header { at: usize, expected: &'static str },
    #[error("a header has more than {FIELDS_MAX} fields")]
    TooManyFields,
}

#[derive(Clone)]
pub(super) struct Header {
    pub code: i32,
    pub language: Language,
    pub version: Version,
    pub opaque: i32,
    /// Only as the scanner found them in a JSON header.
    pub opaque_digits: Option<Span>,
    pub flag: i32,
    pub remark: Option<Span>,
    pub fields: Fields,
}

impl Default for Header {
    #[inline]
    fn default() -> Self {
        Self {
            code: 0,
            language: Language::JAVA,
            version: Version(0),
            opaque: 0,
            opaque_digits: None,
            flag: 0,
            remark: None,
            fields: Fields::default(),
        }
    }
}

impl Frame {
    /// The whole length of the frame at the start of `stream`, once its first bytes are there.
    /// Whatever those bytes show to be wrong is reported without waiting for the rest.
    #[inline]
    pub fn announced_bytes(stream: &[u8]) -> Result<Option<usize>, FrameError> {
        let Some(length) = stream.first_chunk() else {
            return Ok(None);
        };
        let bytes = u64::from(u32::from_be_bytes(*length)) + 4;
        if !(PREFIX_BYTES as u64..=FRAME_BYTES_MAX as u64).contains(&bytes) {
            return Err(FrameError::Length { bytes });
        }
        match stream.get(4) {
            Some(&encoding @ 2..) => Err(FrameError::Encoding(encoding)),
            _ => Ok(Some(bytes as usize)),
        }
    }

    /// Takes the first frame off `stream`, or nothing if it has not fully arrived.
    pub fn decode(stream: &mut BytesMut) -> Result<Option<Self>, FrameError> {
        Self::decode_by(stream, header::scan_json)
    }

    /// Gives what [`decode`](Self::decode) does, and is faster for a header that is like a recent one.
    #[inline]
    pub fn decode_with(
        stream: &mut BytesMut,
        recent: &mut RecentHeaders,
    ) -> Result<Option<Self>, FrameError> {
        Self::decode_by(stream, |text, header| recent.scan(text, header))
    }

    #[inline(always)]
    fn decode_by(
        stream: &mut BytesMut,
        scan_json: impl FnOnce(&[u8], &mut Header) -> Result<(), FrameError>,
    ) -> Result<Option<Self>, FrameError> {
        let frame_bytes = match Self::announced_bytes(stream)? {
            Some(bytes) if bytes <= stream.len() => bytes,
            _ => return Ok(None),
        };
        let header_bytes = u32::from_be_bytes([0, stream[5], stream[6], stream[7]]) as usize;
        let body_start = PREFIX_BYTES + header_bytes;
        if body_start > frame_bytes {
            return Err(FrameError::HeaderLength {
                frame_bytes,
                header_bytes,
            });
        }
        let mut header = Header::default();
        let encoding = if stream[4] == 0 {
            Encoding::Json
        } else {
            Encoding::Binary
        };
        match encoding {
            Encoding::Json => scan_json(&stream[..body_start], &mut header)?,
            Encoding::Binary => header::scan_binary(&stream[..body_start], &mut header)?,
        }
        let bytes = stream.split_to(frame_bytes).freeze();
        Ok(Some(Self {
            bytes,
            body_start,
            encoding,
            header,
        }))
    }

    pub fn request_code(&self) -> RequestCode {
        RequestCode(self.header.code)
    }

    pub fn response_code(&self) -> ResponseCode {
        ResponseCode(self.header.code)
    }

    pub fn is_response(&self) -> bool {
        self.header.flag & FLAG_RESPONSE != 0
    }

    pub fn is_one_way(&self) -> bool {
        self.header.flag & FLAG_ONE_WAY != 0
    }

    pub fn language(&self) -> Language {
        self.header.language
    }

    pub fn version(&self) -> Version {
        self.header.version
    }

    pub fn opaque(&self) -> i32 {
        self.header.opaque
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Where the answer goes; `None` for a one-way request, which gets none.
    pub fn reply_to(&self) -> Option<ReplyTo> {
        (!self.is_one_way()).then_some(ReplyTo {
            opaque: self.opaque(),
            encoding: self.encoding,
        })
    }

    /// The remark; empty if there is none.
    pub fn remark(&self) -> Cow<'_, str> {
        self.header
            .remark
            .map(|span| span.of(&self.bytes).text())
            .unwrap_or_default()
    }

    /// The size on the wire.
    pub fn frame_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The whole frame, as it was received.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// A copy that keeps no read buffer alive.
    pub fn detached(&self) -> Self {
        Self {
            bytes: Bytes::copy_from_slice(&self.bytes),
            ..self.clone()
        }
    }

    pub fn body(&self) -> &[u8] {
        &self.bytes[self.body_start..]
    }

    /// The body, without a copy.
    pub fn into_body(mut self) -> Bytes {
        bytes::Buf::advance(&mut self.bytes, self.body_start);
        self.bytes
    }

    /// A part of this frame's [body](Self::body), without a copy.
    #[inline]
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.bytes.slice_ref(part)
    }

    pub fn json_body<'a, T: Deserialize<'a>>(&'a self) -> Result<T, json::Error> {
        json::from_slice(self.body())
    }

    /// The `extFields` keys and values. Of equal keys the last counts, and the others may be left
    /// out: a Java client that signs a binary send or pull writes each field twice.
    #[inline]
    pub fn fields(&self) -> impl DoubleEndedIterator<Item = (Value<'_>, Value<'_>)> {
        let bytes = &*self.bytes;
        self.header
            .fields
            .as_slice()
            .iter()
            .map(move |(key, value)| (key.of(bytes), value.of(bytes)))
    }

    /// The field whose key is the letter at this place in the alphabet.
    #[inline(always)]
    pub(super) fn lettered(&self, place: usize) -> Slot<'_> {
        Slot(
            self.header
                .fields
                .lettered(place)
                .map(|it| it.of(&self.bytes)),
        )
    }

    pub fn field(&self, key: &str) -> Option<Value<'_>> {
        self.fields()
            .rfind(|(name, _)| *name.bytes() == *key.as_bytes())
            .map(|(_, value)| value)
    }

    /// A field as an integer, a `bool`, a `Cow<str>`, a `SmolStr` or a `String`.
    pub fn required<'a, T: FromField<'a>>(&'a self, key: &'static str) -> Result<T, FieldError> {
        self.optional(key)?.ok_or(FieldError::Missing { key })
    }

    pub fn optional<'a, T: FromField<'a>>(
        &'a self,
        key: &'static str,
    ) -> Result<Option<T>, FieldError> {
        self.field(key).map(|value| value.parse(key)).transpose()
    }

    /// This response if it says `SUCCESS`, or else its code and remark.
    pub fn success(self) -> Result<Self, Refusal> {
        match self.response_code() {
            ResponseCode::SUCCESS => Ok(self),
            code => Err(Refusal::new(code, self.remark())),
        }
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame")
            .field("code", &self.header.code)
            .field("opaque", &self.header.opaque)
            .field("flag", &self.header.flag)
            .field("remark", &self.remark())
            .field("fields", &self.fields().collect::<Vec<_>>())
            .field("body_bytes", &self.body().len())
            .finish()
    }
}
