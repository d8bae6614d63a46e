//! Writes a frame straight into an output buffer.
//!
//! The buffer holds a valid frame only once [`FrameWriter::finish`] has run. Whoever sends it
//! checks its size against [`super::FRAME_BYTES_MAX`].

use bytes::BufMut;

use super::frame::{FLAG_ONE_WAY, FLAG_RESPONSE, PREFIX_BYTES};
use super::{Encoding, ReplyTo, RequestCode, ResponseCode, ToField};
use crate::json::text::escape_into;
use crate::model::{Language, Version};

/// Clients before 4.9.4 have no name for Rust, and some fail on a language they do not know.
const LANGUAGE: Language = Language::JAVA;
/// The last member only repeats the prefix, but rocketmq-rust hangs up on a header without it.
const JSON_END: &[u8] = br#"},"serializeTypeCurrentRPC":"JSON"}"#;
const KNOWN_KEY_BYTES_MAX: usize = 27;

#[must_use = "the frame is incomplete until it is finished"]
pub struct FrameWriter<'a> {
    out: &'a mut Vec<u8>,
    encoding: Encoding,
    frame_start: usize,
    fields_start: usize,
}

/// How a request travels.
#[derive(Debug, Clone, Copy)]
pub struct Envelope {
    pub opaque: i32,
    pub encoding: Encoding,
    pub one_way: bool,
}

impl Envelope {
    /// A JSON request that expects a response.
    pub fn call(opaque: i32) -> Self {
        Self {
            opaque,
            encoding: Encoding::Json,
            one_way: false,
        }
    }

    /// A JSON request that gets no response.
    pub fn one_way(opaque: i32) -> Self {
        Self {
            one_way: true,
            ..Self::call(opaque)
        }
    }
}

impl<'a> FrameWriter<'a> {
    pub fn request(out: &'a mut Vec<u8>, code: RequestCode, envelope: Envelope) -> Self {
        let flag = if envelope.one_way { FLAG_ONE_WAY } else { 0 };
        Self::begin(out, envelope.encoding, code.0, envelope.opaque, flag, "")
    }

    /// An empty remark is left out.
    #[inline]
    pub fn response(out: &'a mut Vec<u8>, to: ReplyTo, code: ResponseCode, remark: &str) -> Self {
        Self::begin(out, to.encoding, code.0, to.opaque, FLAG_RESPONSE, remark)
    }

    #[inline(always)]
    fn begin(
        out: &'a mut Vec<u8>,
        encoding: Encoding,
        code: i32,
        opaque: i32,
        flag: i32,
        remark: &str,
    ) -> Self {
        let frame_start = out.len();
        out.extend_from_slice(&[0; PREFIX_BYTES]);
        let encoding = match (encoding, i16::try_from(code)) {
            (Encoding::Binary, Ok(code)) => {
                out.put_i16(code);
                out.put_u8(LANGUAGE.0);
                out.put_i16(Version::OURS.0 as i16);
                out.put_i32(opaque);
                out.put_i32(flag);
                out.put_u32(remark.len() as u32);
                out.extend_from_slice(remark.as_bytes());
                out.put_u32(0);
                Encoding::Binary
            }
            // The codes of POP do not fit a binary header.
            _ => {
                if (code, flag) == (ResponseCode::SUCCESS.0, FLAG_RESPONSE) {
                    number_member(
                        out,
                        br#"{"code":0,"flag":1,"language":"JAVA","opaque":"#,
                        opaque,
                    );
                } else {
                    number_member(out, br#"{"code":"#, code);
                    number_member(out, br#","flag":"#, flag);
                    number_member(out, br#","language":"JAVA","opaque":"#, opaque);
                }
                number_member(out, br#","version":"#, Version::OURS.0);
                if !remark.is_empty() {
                    out.extend_from_slice(br#","remark":""#);
                    escape_into(remark.as_bytes(), out);
                    out.push(b'"');
                }
                out.extend_from_slice(br#","extFields":{"#);
                Encoding::Json
            }
        };
        Self {
            fields_start: out.len(),
            out,
            encoding,
            frame_start,
        }
    }

    #[inline]
    pub fn field<V: ToField>(mut self, key: &str, value: V) -> Self {
        self.key(key);
        self.value(value)
    }

    /// [`field`](Self::field) for the replies that are most frequent. `key` must be short and need no escaping.
    #[inline(always)]
    pub(super) fn known_field<V: ToField>(mut self, key: &'static str, value: V) -> Self {
        match self.encoding {
            Encoding::Json => {
                // With a constant key, this is one check for room and a few stores.
                let mut text = [b'"'; KNOWN_KEY_BYTES_MAX + 5];
                (text[0], text[key.len() + 3]) = (b',', b':');
                text[2..][..key.len()].copy_from_slice(key.as_bytes());
                match self.out.len() > self.fields_start {
                    true => self.out.extend_from_slice(&text[..key.len() + 5]),
                    false => self.out.extend_from_slice(&text[1..key.len() + 5]),
                }
            }
            Encoding::Binary => self.key(key),
        }
        self.value(value)
    }

    #[inline(always)]
    fn value<V: ToField>(self, value: V) -> Self {
        let (out, encoding) = (&mut *self.out, self.encoding);
        value.with_text(|text| match encoding {
            Encoding::Json => {
                if V::PLAIN {
                    out.extend_from_slice(text)
                } else {
                    escape_into(text, out)
                }
                out.push(b'"');
            }
            Encoding::Binary => {
                out.put_u32(text.len() as u32);
                out.extend_from_slice(text);
            }
        });
        self
    }

    #[inline]
    pub fn optional_field(self, key: &str, value: Option<impl ToField>) -> Self {
        match value {
            Some(value) => self.field(key, value),
            None => self,
        }
    }

    fn key(&mut self, key: &str) {
        match self.encoding {
            Encoding::Json => {
                if self.out.len() > self.fields_start {
                    self.out.push(b',');
                }
                self.out.push(b'"');
                escape_into(key.as_bytes(), self.out);
                self.out.extend_from_slice(b"\":\"");
            }
            Encoding::Binary => {
                self.out.put_u16(key.len() as u16);
                self.out.extend_from_slice(key.as_bytes());
            }
        }
    }

    #[inline]
    pub fn finish(self, body: &[u8]) {
        self.finish_with(|out| out.extend_from_slice(body));
    }

    /// Ends the frame with whatever `write_body` appends.
    #[inline]
    pub fn finish_with(self, write_body: impl FnOnce(&mut Vec<u8>)) {
        let Self {
            out,
            encoding,
            frame_start,
            fields_start,
        } = self;
        match encoding {
            Encoding::Json => out.extend_from_slice(JSON_END),
            Encoding::Binary => patch_length(out, fields_start - 4),
        }
        patch_length(out, frame_start + 4);
        out[frame_start + 4] = encoding as u8;
        write_body(out);
        patch_length(out, frame_start);
    }
}

#[inline(always)]
fn number_member<const N: usize>(out: &mut Vec<u8>, start: &[u8; N], number: i32) {
    out.extend_from_slice(start);
    number.with_text(|digits| out.extend_from_slice(digits));
}

/// Writes at `at` how many bytes follow those four.
#[inline]
fn patch_length(out: &mut [u8], at: usize) {
    let length = (out.len() - at - 4) as u32;
    out[at..at + 4].copy_from_slice(&length.to_be_bytes());
}
