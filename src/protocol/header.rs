//! The scanners for the two header encodings.
//!
//! Each is given a frame up to the end of its header, and every span that it records lies inside.

use super::frame::{FIELDS_MAX, FrameError, Header, PREFIX_BYTES};
use super::spans::Span;
use crate::json::text::{self, Cursor, Syntax, Token};
use crate::model::{Language, Version};

impl From<Syntax> for FrameError {
    fn from(Syntax { at, expected }: Syntax) -> Self {
        Self::Header { at, expected }
    }
}

impl From<Token> for Span {
    fn from(token: Token) -> Self {
        Self::new(token.start, token.end, token.escaped)
    }
}

pub(super) fn scan_json(frame: &[u8], header: &mut Header) -> Result<(), FrameError> {
    let cursor = &mut Cursor::new(frame, PREFIX_BYTES);
    cursor.require(b'{', "an object")?;
    let mut first = true;
    while cursor.next_element(&mut first, b'}')? {
        match next_member(cursor)? {
            Member::Code => header.code = integer(cursor)?,
            Member::Flag => header.flag = integer(cursor)?,
            Member::Opaque => {
                let start = cursor.position();
                header.opaque = integer(cursor)?;
                let digits = Span::new(start, cursor.position(), false);
                header.opaque_digits =
                    Some(digits).filter(|_| matches!(frame[start], b'-' | b'0'..=b'9'));
            }
            Member::Version => header.version = Version(integer(cursor)?),
            Member::Language => header.language = language(cursor)?,
            Member::Remark => header.remark = Some(cursor.scalar()?.into()),
            Member::Fields => {
                cursor.require(b'{', "an object")?;
                let mut first = true;
                while cursor.next_element(&mut first, b'}')? {
                    // C++ writes some values as numbers; their text serves as well.
                    if let Some(key) = member_key(cursor)? {
                        header
                            .fields
                            .push(frame, key.into(), cursor.scalar()?.into())?;
                    }
                    while let Some((key, value)) = cursor.next_lettered_string()? {
                        header.fields.push(frame, key.into(), value.into())?;
                    }
                }
            }
            Member::Unknown => *cursor = past_value(*cursor)?,
            Member::Passed => {}
        }
    }
    Ok(cursor.finish()?)
}

enum Member {
    Code,
    Flag,
    Opaque,
    Version,
    Language,
    Remark,
    Fields,
    Unknown,
    /// Its value says nothing, and has been read too.
    Passed,
}

/// Reads up to the value of one of the header's own members. The spellings that clients use take one comparison each.
#[inline(always)]
fn next_member(cursor: &mut Cursor<'_>) -> Result<Member, Syntax> {
    let member = if cursor.eat_all(br#""code":"#) {
        Member::Code
    } else if cursor.eat_all(br#""extFields":"#) {
        Member::Fields
    } else if cursor.eat_all(br#""flag":"#) {
        Member::Flag
    } else if cursor.eat_all(br#""language":"#) {
        Member::Language
    } else if cursor.eat_all(br#""opaque":"#) {
        Member::Opaque
    } else if cursor.eat_all(br#""version":"#) {
        Member::Version
    } else if cursor.eat_all(br#""serializeTypeCurrentRPC":"JSON""#) {
        return Ok(Member::Passed);
    } else {
        return Ok(match member_key(cursor)?.map(|key| cursor.raw(key)) {
            Some(b"code") => Member::Code,
            Some(b"extFields") => Member::Fields,
            Some(b"flag") => Member::Flag,
            Some(b"language") => Member::Language,
            Some(b"opaque") => Member::Opaque,
            Some(b"remark") => Member::Remark,
            Some(b"version") => Member::Version,
            Some(_) => Member::Unknown,
            None => Member::Passed,
        });
    };
    Ok(if cursor.eat_null() {
        Member::Passed
    } else {
        member
    })
}

/// By value, so that the caller's cursor can stay in registers.
fn past_value(mut cursor: Cursor<'_>) -> Result<Cursor<'_>, Syntax> {
    cursor.skip_value(1)?;
    Ok(cursor)
}

/// Reads up to a member's value; `None` if that is null, which counts as absent.
#[inline(always)]
fn member_key(cursor: &mut Cursor<'_>) -> Result<Option<Token>, Syntax> {
    let key = cursor.scalar()?;
    cursor.require(b':', "a colon")?;
    Ok((!cursor.eat_null()).then_some(key))
}

#[inline(always)]
fn integer(cursor: &mut Cursor<'_>) -> Result<i32, Syntax> {
    if let Some(number) = cursor.eat_i32() {
        return Ok(number);
    }
    let token = cursor.scalar()?;
    let number = text::parse_i64(cursor.raw(token)).and_then(|number| number.try_into().ok());
    number.ok_or_else(|| cursor.expected("a 32-bit integer"))
}

#[inline(always)]
fn language(cursor: &mut Cursor<'_>) -> Result<Language, Syntax> {
    if cursor.eat_all(br#""JAVA""#) {
        return Ok(Language::JAVA);
    }
    let token = cursor.scalar()?;
    let word = cursor.raw(token);
    let ordinal = text::parse_i64(word).and_then(|ordinal| ordinal.try_into().ok());
    Ok(ordinal.map_or_else(|| Language::from_name(word), Language))
}

pub(super) fn scan_binary(frame: &[u8], header: &mut Header) -> Result<(), FrameError> {
    let mut input = Binary {
        frame,
        at: PREFIX_BYTES,
    };
    header.code = i16::from_be_bytes(input.array()?).into();
    header.language = Language(u8::from_be_bytes(input.array()?));
    header.version = Version(i16::from_be_bytes(input.array()?).into());
    header.opaque = i32::from_be_bytes(input.array()?);
    header.flag = i32::from_be_bytes(input.array()?);
    let remark_bytes = input.length()?;
    header.remark = Some(input.span(remark_bytes)?);
    let fields_bytes = input.length()?;
    let start = input.at;
    input.span(fields_bytes)?;
    let mut input = Binary {
        frame: &frame[..input.at],
        at: start,
    };
    // A signing Java client writes each field of a send twice, and twice as many do not fit inline.
    // So a key of one letter keeps its first place.
    for _ in 0..FIELDS_MAX {
        if input.at == input.frame.len() {
            break;
        }
        let key_bytes = u16::from_be_bytes(input.array()?);
        let key = input.span(key_bytes.into())?;
        let value_bytes = input.length()?;
        let value = input.span(value_bytes)?;
        header.fields.put(frame, key, value)?;
    }
    if input.at < input.frame.len() {
        return Err(FrameError::TooManyFields);
    }
    Ok(())
}

struct Binary<'a> {
    frame: &'a [u8],
    at: usize,
}

impl Binary<'_> {
    fn ends_early(&self) -> FrameError {
        FrameError::Header {
            at: self.at,
            expected: "more bytes",
        }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], FrameError> {
        let bytes = *self.frame[self.at..]
            .first_chunk()
            .ok_or_else(|| self.ends_early())?;
        self.at += N;
        Ok(bytes)
    }

    fn length(&mut self) -> Result<usize, FrameError> {
        Ok(u32::from_be_bytes(self.array()?) as usize)
    }

    fn span(&mut self, bytes: usize) -> Result<Span, FrameError> {
        if bytes > self.frame.len() - self.at {
            return Err(self.ends_early());
        }
        self.at += bytes;
        Ok(Span::new(self.at - bytes, self.at, false))
    }
}
