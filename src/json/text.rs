//! JSON tokens, shared by the body reader and the header scanner.
//!
//! - A [`Cursor`] never moves backwards and never past the end of its text.
//! - Finding a token allocates nothing; escapes are resolved only when its value is asked for.
//! - The steps are always inlined: passing a cursor and its tokens through memory took a fifth of a send's time.

use std::borrow::Cow;

use super::DEPTH_MAX;

/// What was expected, and where.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Syntax {
    pub at: usize,
    pub expected: &'static str,
}

/// Where a string (without its quotes) or a bare word lies in the text.
#[derive(Debug, Clone, Copy)]
pub struct Token {
    pub start: usize,
    pub end: usize,
    pub escaped: bool,
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Cursor<'a> {
    #[inline]
    pub fn new(text: &'a [u8], at: usize) -> Self {
        assert!(at <= text.len(), "a cursor at {at} in {} bytes", text.len());
        Self { text, at }
    }

    pub fn position(&self) -> usize {
        self.at
    }

    #[inline(always)]
    pub fn expected(&self, expected: &'static str) -> Syntax {
        Syntax {
            at: self.at,
            expected,
        }
    }

    /// The next byte that is not white space.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.at)? {
                byte @ b'!'.. => return Some(byte),
                b' ' | b'\t' | b'\r' | b'\n' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    #[inline(always)]
    pub fn eat(&mut self, byte: u8) -> bool {
        if self.text.get(self.at) == Some(&byte) || self.peek() == Some(byte) {
            self.at += 1;
            return true;
        }
        false
    }

    /// Passes `bytes` if they come next, with no white space before them.
    #[inline(always)]
    pub fn eat_all<const N: usize>(&mut self, bytes: &[u8; N]) -> bool {
        let found = self.text[self.at..].first_chunk() == Some(bytes);
        if found {
            self.at += N;
        }
        found
    }

    /// A bare integer that ends a member. Anything else is left where it is.
    #[inline(always)]
    pub fn eat_i32(&mut self) -> Option<i32> {
        let (sign, digits) = match &self.text[self.at..] {
            [b'-', digits @ ..] => (-1, digits),
            digits => (1, digits),
        };
        let mut magnitude = 0i64;
        for (count, &byte) in digits.iter().enumerate().take(11) {
            match byte {
                b'0'..=b'9' => magnitude = magnitude * 10 + i64::from(byte - b'0'),
                b',' | b'}' if count > 0 => {
                    let number = (sign * magnitude).try_into().ok()?;
                    self.at = self.text.len() - digits.len() + count;
                    return Some(number);
                }
                _ => break,
            }
        }
        None
    }

    #[inline(always)]
    pub fn require(&mut self, byte: u8, expected: &'static str) -> Result<(), Syntax> {
        if self.eat(byte) {
            Ok(())
        } else {
            Err(self.expected(expected))
        }
    }

    #[inline(always)]
    pub fn eat_null(&mut self) -> bool {
        let found = self.peek() == Some(b'n') && self.text[self.at..].starts_with(b"null");
        self.at += 4 * usize::from(found);
        found
    }

    /// Steps to the next element of an array or object; false once `close` has been passed.
    #[inline(always)]
    pub fn next_element(&mut self, first: &mut bool, close: u8) -> Result<bool, Syntax> {
        if self.eat(close) {
            return Ok(false);
        }
        if !std::mem::take(first) {
            self.require(b',', "a comma or a closing bracket")?;
        }
        Ok(true)
    }

    #[inline(always)]
    pub fn finish(&mut self) -> Result<(), Syntax> {
        self.peek()
            .map_or(Ok(()), |_| Err(self.expected("the end of the text")))
    }

    /// A string, a number, a boolean or `null`.
    #[inline(always)]
    pub fn scalar(&mut self) -> Result<Token, Syntax> {
        if self.eat(b'"') {
            return self.rest_of_string();
        }
        let start = self.at;
        let in_word =
            |byte: &&u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.' | b'_');
        self.at += self.text[start..].iter().take_while(in_word).count();
        if self.at == start {
            return Err(self.expected("a string, a number or a boolean"));
        }
        Ok(Token {
            start,
            end: self.at,
            escaped: false,
        })
    }

    /// A string whose opening quote has been passed.
    #[inline(always)]
    pub fn rest_of_string(&mut self) -> Result<Token, Syntax> {
        let start = self.at;
        let unclosed = || self.expected("a closing quote");
        let mut end = find_any(self.text, start, *b"\"\\").ok_or_else(unclosed)?;
        let escaped = self.text[end] != b'"';
        if escaped {
            end = find_unescaped_quote(self.text, end).ok_or_else(unclosed)?;
        }
        self.at = end + 1;
        Ok(Token {
            start,
            end,
            escaped,
        })
    }

    /// The key and value of `,"k":"…"`, which is most of a send's header. Anything else is left where it is.
    #[inline(always)]
    pub fn next_lettered_string(&mut self) -> Result<Option<(Token, Token)>, Syntax> {
        let [b',', b'"', b'a'..=b'z', b'"', b':', b'"', ..] = self.text[self.at..] else {
            return Ok(None);
        };
        let key = Token {
            start: self.at + 2,
            end: self.at + 3,
            escaped: false,
        };
        self.at += 6;
        Ok(Some((key, self.rest_of_string()?)))
    }

    /// The token's bytes as written.
    #[inline(always)]
    pub fn raw(&self, token: Token) -> &'a [u8] {
        &self.text[token.start..token.end]
    }

    /// Passes over one value of any kind, which lies inside `depth` others.
    pub fn skip_value(&mut self, depth: usize) -> Result<(), Syntax> {
        let close = match self.peek() {
            Some(b'{') => b'}',
            Some(b'[') => b']',
            _ => return self.scalar().map(drop),
        };
        self.check_depth(depth)?;
        self.at += 1;
        let mut first = true;
        while self.next_element(&mut first, close)? {
            self.skip_value(depth + 1)?;
            if close == b'}' {
                self.require(b':', "a colon")?;
                self.skip_value(depth + 1)?;
            }
        }
        Ok(())
    }

    pub fn check_depth(&self, depth: usize) -> Result<(), Syntax> {
        if depth < DEPTH_MAX {
            Ok(())
        } else {
            Err(self.expected("less nesting"))
        }
    }
}

/// The place of the first of `word`'s bytes that is one of `wanted`.
#[inline(always)]
fn find_in_word<const N: usize>(word: [u8; 8], wanted: [u8; N]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // The lowest bit that this sets marks the first byte that equals `byte`.
    let mark = |marks: u64, byte: u8| {
        let difference = u64::from_le_bytes(word) ^ (ONES * u64::from(byte));
        marks | (difference.wrapping_sub(ONES) & !difference)
    };
    let marks = wanted.into_iter().fold(0, mark) & (ONES << 7);
    (marks != 0).then(|| marks.trailing_zeros() as usize / 8)
}

/// Looks at eight bytes at a time. Most header strings are too short to repay a call to `memchr`.
#[inline(always)]
fn find_any<const N: usize>(text: &[u8], mut at: usize, wanted: [u8; N]) -> Option<usize> {
    while let Some(&word) = text[at..].first_chunk() {
        if let Some(place) = find_in_word(word, wanted) {
            return Some(at + place);
        }
        at += 8;
    }
    Some(at + text[at..].iter().position(|byte| wanted.contains(byte))?)
}

/// No escape may be open at `at`.
fn find_unescaped_quote(text: &[u8], mut at: usize) -> Option<usize> {
    loop {
        let quote = at + memchr::memchr(b'"', &text[at..])?;
        let before = text[at..quote].iter().rev();
        if before.take_while(|&&byte| byte == b'\\').count() % 2 == 0 {
            return Some(quote);
        }
        at = quote + 1;
    }
}

/// The text of a token. As in Java, what is not UTF-8 becomes U+FFFD.
#[inline]
pub fn decode(raw: &[u8], escaped: bool) -> Cow<'_, str> {
    if escaped {
        let mut plain = Vec::with_capacity(raw.len());
        unescape_into(raw, &mut plain);
        return Cow::Owned(
            String::from_utf8(plain)
                .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
        );
    }
    str::from_utf8(raw).map_or_else(|_| String::from_utf8_lossy(raw), Cow::Borrowed)
}

/// Appends `raw` with its escapes resolved. A broken `\u` escape becomes U+FFFD.
pub fn unescape_into(mut raw: &[u8], out: &mut Vec<u8>) {
    out.reserve(raw.len());
    loop {
        // A whole word is copied with one store, and what does not belong is taken back.
        let plain = match raw.first_chunk() {
            Some(&word) => {
                let length = out.len();
                out.extend_from_slice(&word);
                let Some(plain) = find_in_word(word, *b"\\") else {
                    raw = &raw[8..];
                    continue;
                };
                out.truncate(length + plain);
                plain
            }
            None => {
                let plain = raw.iter().take_while(|&&byte| byte != b'\\').count();
                out.extend_from_slice(&raw[..plain]);
                plain
            }
        };
        let kind;
        (kind, raw) = match raw[plain..] {
            // The separators of message properties.
            [
                _,
                b'u',
                b'0',
                b'0',
                b'0',
                digit @ (b'1' | b'2'),
                ref rest @ ..,
            ] => {
                out.push(digit - b'0');
                raw = rest;
                continue;
            }
            [_, kind, ref rest @ ..] => (kind, rest),
            _ => return,
        };
        match kind {
            b'b' => out.push(0x08),
            b'f' => out.push(0x0C),
            b'n' => out.push(b'\n'),
            b'r' => out.push(b'\r'),
            b't' => out.push(b'\t'),
            b'u' => match unicode_escape(&mut raw).unwrap_or(char::REPLACEMENT_CHARACTER) {
                ascii if ascii.is_ascii() => out.push(ascii as u8),
                wide => out.extend_from_slice(wide.encode_utf8(&mut [0; 4]).as_bytes()),
            },
            other => out.push(other),
        }
    }
}

fn unicode_escape(raw: &mut &[u8]) -> Option<char> {
    let first = utf16_unit(raw)?;
    if !(0xD800..0xDC00).contains(&first) {
        return char::from_u32(first.into());
    }
    let mut rest = raw.strip_prefix(b"\\u")?;
    let pair = char::decode_utf16([first, utf16_unit(&mut rest)?])
        .next()?
        .ok()?;
    *raw = rest;
    Some(pair)
}

fn utf16_unit(raw: &mut &[u8]) -> Option<u16> {
    let (digits, rest) = raw.split_first_chunk::<4>()?;
    let add = |unit: u16, &digit: &u8| Some(unit << 4 | char::from(digit).to_digit(16)? as u16);
    let unit = digits.iter().try_fold(0, add)?;
    *raw = rest;
    Some(unit)
}

/// Appends `text` as the inside of a JSON string.
#[inline]
pub fn escape_into(mut text: &[u8], out: &mut Vec<u8>) {
    const HEX: &[u8; 16] = b"0123456789ABCDEF";
    const NEEDS_ESCAPE: [bool; 256] = {
        let (mut needs, mut control) = ([false; 256], 0);
        while control < 0x20 {
            needs[control] = true;
            control += 1;
        }
        (needs[b'"' as usize], needs[b'\\' as usize]) = (true, true);
        needs
    };
    while let Some(at) = text
        .iter()
        .position(|&byte| NEEDS_ESCAPE[usize::from(byte)])
    {
        out.extend_from_slice(&text[..at]);
        match text[at] {
            b'\n' => out.extend_from_slice(b"\\n"),
            b'\r' => out.extend_from_slice(b"\\r"),
            b'\t' => out.extend_from_slice(b"\\t"),
            byte @ (b'"' | b'\\') => out.extend_from_slice(&[b'\\', byte]),
            byte => {
                out.extend_from_slice(b"\\u00");
                out.extend_from_slice(&[HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
            }
        }
        text = &text[at + 1..];
    }
    out.extend_from_slice(text);
}

/// A decimal integer with an optional sign.
#[inline(always)]
pub fn parse_i64(text: &[u8]) -> Option<i64> {
    match *text {
        [digit @ b'0'..=b'9'] => Some((digit - b'0').into()),
        _ => parse_longer(text),
    }
}

fn parse_longer(text: &[u8]) -> Option<i64> {
    let (negative, digits) = match text {
        [b'-', digits @ ..] => (true, digits),
        [b'+', digits @ ..] | digits => (false, digits),
    };
    if digits.is_empty() {
        return None;
    }
    let magnitude = digits.iter().try_fold(0u64, |sum, digit| {
        let digit = digit.is_ascii_digit().then(|| digit - b'0')?;
        (sum <= i64::MAX as u64 / 10).then(|| sum * 10 + u64::from(digit))
    })?;
    if negative {
        0i64.checked_sub_unsigned(magnitude)
    } else {
        magnitude.try_into().ok()
    }
}
