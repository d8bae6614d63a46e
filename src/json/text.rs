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

    #[inline(always)]
    fn rest_of_string(&mut self) -> Result<Token, Syntax> {
        let (start, mut end, mut escaped) = (self.at, self.at, false);
        loop {
            end = find_quote_or_backslash(self.text, end)
                .ok_or_else(|| self.expected("a closing quote"))?;
            if self.text[end] == b'"' {
                self.at = end + 1;
                return Ok(Token {
                    start,
                    end,
                    escaped,
                });
            }
            escaped = true;
            end += 2;
        }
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

/// Looks at eight bytes at a time. Header strings are too short to repay a call to `memchr`.
#[inline(always)]
fn find_quote_or_backslash(text: &[u8], mut at: usize) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // The lowest bit set in the result marks the first byte of `word` that equals `byte`.
    let equal = |word: u64, byte: u8| {
        let difference = word ^ (ONES * u64::from(byte));
        difference.wrapping_sub(ONES) & !difference & (ONES << 7)
    };
    while let Some(chunk) = text.get(at..)?.first_chunk() {
        let word = u64::from_le_bytes(*chunk);
        let found = equal(word, b'"') | equal(word, b'\\');
        if found != 0 {
            return Some(at + found.trailing_zeros() as usize / 8);
        }
        at += 8;
    }
    Some(
        at + text[at..]
            .iter()
            .position(|byte| matches!(byte, b'"' | b'\\'))?,
    )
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
    while let Some(at) = find_quote_or_backslash(raw, 0) {
        out.extend_from_slice(&raw[..at]);
        // The separators of message properties.
        if let [
            b'\\',
            b'u',
            b'0',
            b'0',
            b'0',
            digit @ (b'1' | b'2'),
            rest @ ..,
        ] = &raw[at..]
        {
            out.push(digit - b'0');
            raw = rest;
            continue;
        }
        let Some(&kind) = raw.get(at + 1) else { return };
        raw = &raw[at + 2..];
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
    out.extend_from_slice(raw);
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
    while let Some(at) = text
        .iter()
        .position(|byte| matches!(byte, 0..0x20 | b'"' | b'\\'))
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
        sum.checked_mul(10)?.checked_add(digit.into())
    })?;
    if negative {
        0i64.checked_sub_unsigned(magnitude)
    } else {
        magnitude.try_into().ok()
    }
}
