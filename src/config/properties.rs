//! Java's `.properties` syntax, as editors and people really save it.
//!
//! - Lines are split as bytes and comments are never decoded, so they may be in any encoding.
//! - Unlike Java, space at the end of a line never counts: not in a value, and not behind the
//!   backslash that continues a line.

use std::borrow::Cow;
use std::fmt::Write;

use super::error::{ConfigError, Origin};

const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub key: String,
    pub value: String,
    pub origin: Origin,
}

/// Reads every entry in order. `origin` places a line number, counted from 1.
pub(super) fn parse(
    content: &[u8],
    origin: impl Fn(usize) -> Origin,
) -> Result<Vec<Entry>, ConfigError> {
    let content = without_utf16(content);
    let mut lines = lines(&content).zip(1..);
    let mut entries = Vec::new();
    while let Some((line, number)) = lines.next() {
        if is_blank_or_comment(line) {
            continue;
        }
        let syntax = |problem| ConfigError::Syntax {
            origin: origin(number),
            problem,
        };
        let mut text = decode(line).map_err(syntax)?.to_owned();
        while is_continued(&text) {
            text.pop();
            let Some((next, _)) = lines.next() else { break };
            text.push_str(decode(next).map_err(syntax)?);
        }
        if text.is_empty() {
            continue;
        }
        let (key, value) = split(&text);
        entries.push(Entry {
            key: unescape(key).map_err(syntax)?,
            value: unescape(value).map_err(syntax)?.trim().to_owned(),
            origin: origin(number),
        });
    }
    Ok(entries)
}

/// Appends a `key=value` line that both this reader and Java's read back unchanged.
pub(super) fn write_line(out: &mut String, key: &str, value: &str) {
    out.push_str(key);
    out.push('=');
    for unit in value.encode_utf16() {
        match u8::try_from(unit) {
            Ok(b'\\') => out.push_str("\\\\"),
            Ok(byte @ b' '..=b'~') => out.push(byte.into()),
            _ => write!(out, "\\u{unit:04X}").expect("a String takes any write"),
        }
    }
    out.push('\n');
}

/// Converts what Windows tools save as "Unicode", with or without a byte order mark.
fn without_utf16(content: &[u8]) -> Cow<'_, [u8]> {
    let unit_of: fn([u8; 2]) -> u16 = match content {
        [0xFF, 0xFE, ..] | [1..=0x7F, 0, ..] => u16::from_le_bytes,
        [0xFE, 0xFF, ..] | [0, 1..=0x7F, ..] => u16::from_be_bytes,
        _ => return content.into(),
    };
    let (pairs, _) = content.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit_of).collect();
    String::from_utf16_lossy(&units).into_bytes().into()
}

/// Splits at LF, CRLF and CR. Files that were joined with `cat` have a BOM on later lines too.
fn lines(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    content
        .split(|&byte| byte == b'\n')
        .flat_map(|line| line.trim_ascii_end().split(|&byte| byte == b'\r'))
        .map(|line| line.strip_prefix(UTF8_BOM).unwrap_or(line))
}

fn is_blank_or_comment(line: &[u8]) -> bool {
    let text = String::from_utf8_lossy(line);
    matches!(text.trim_start().chars().next(), None | Some('#' | '!'))
}

fn decode(line: &[u8]) -> Result<&str, &'static str> {
    if line.contains(&0) {
        return Err("this line holds zero bytes, so the file is damaged or is not text");
    }
    str::from_utf8(line).map(str::trim).map_err(|_| {
        "this line is not UTF-8; save the file as UTF-8, and keep comments on lines of their own"
    })
}

fn is_continued(line: &str) -> bool {
    line.bytes().rev().take_while(|&b| b == b'\\').count() % 2 == 1
}

/// The key ends at the first unescaped `=`, `:` or space. Chinese input methods type the first
/// two in their full-width forms.
fn split(line: &str) -> (&str, &str) {
    const SEPARATORS: [char; 4] = ['=', ':', '＝', '：'];
    let mut escaped = false;
    let key_end = line.find(|c: char| {
        let ends_key = !escaped && (SEPARATORS.contains(&c) || c.is_whitespace());
        escaped = !escaped && c == '\\';
        ends_key
    });
    let (key, rest) = line.split_at(key_end.unwrap_or(line.len()));
    let rest = rest.trim_start();
    (key, rest.strip_prefix(SEPARATORS).unwrap_or(rest))
}

fn unescape(text: &str) -> Result<String, &'static str> {
    const BAD_ESCAPE: &str =
        "\\u must be followed by the four hex digits of a character; write \\\\ for a backslash";
    let mut units = Vec::with_capacity(text.len());
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        let literal = match c {
            '\\' => match chars.next() {
                Some('t') => '\t',
                Some('n') => '\n',
                Some('r') => '\r',
                Some('f') => '\x0C',
                Some('u') => {
                    let unit = (0..4).try_fold(0, |unit: u16, _| {
                        Some(unit << 4 | chars.next()?.to_digit(16)? as u16)
                    });
                    units.push(unit.ok_or(BAD_ESCAPE)?);
                    continue;
                }
                Some(other) => other,
                None => break,
            },
            plain => plain,
        };
        units.extend_from_slice(literal.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&units).map_err(|_| BAD_ESCAPE)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(line: usize) -> Origin {
        let path = "f".into();
        Origin::File { path, line }
    }

    fn pairs(content: &[u8]) -> Vec<(String, String)> {
        let entries = parse(content, at).unwrap();
        entries.into_iter().map(|e| (e.key, e.value)).collect()
    }

    #[test]
    fn every_way_of_saving_reads_like_the_clean_file() {
        let clean = "a=x y\nb=h:1\n";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
            let text = format!("\u{FEFF}{clean}");
            text.encode_utf16().flat_map(bytes).collect()
        };
        let variants: [&[u8]; 11] = [
            b"a=x y\r\nb=h:1\r\n",
            b"a=x y\rb=h:1",
            b"\xEF\xBB\xBFa=x y\n\xEF\xBB\xBFb=h:1",
            b"a:x y\nb h:1",
            b"  a \t=  x y \t\n\n\tb : h\\:1  ",
            b"a=x \\\r\n    y\nb=\\  \n h:1\\",
            b"# \xD6\xD0\xCE\xC4 \x95\x5C\na=x y\n  ! \xFF\nb=h:1",
            b"\\u0061=x\\ y\nb=h:1",
            "a＝x y\u{A0}\n\u{3000}b：h:1".as_bytes(),
            &utf16(u16::to_le_bytes),
            &utf16(u16::to_be_bytes),
        ];
        let expected = [("a".into(), "x y".into()), ("b".into(), "h:1".into())];
        for variant in variants {
            assert_eq!(pairs(variant), expected, "{}", variant.escape_ascii());
        }
    }

    #[test]
    fn an_entry_is_placed_on_its_first_line() {
        let entries = parse(b"#\r\n\r\na=1\\\r\n2\r\nb=3", at).unwrap();
        let origins: Vec<_> = entries.into_iter().map(|e| e.origin).collect();
        assert_eq!(origins, [at(3), at(5)]);
    }

    #[test]
    fn unreadable_lines_are_refused_with_their_number() {
        for bad in [&b"a=1\nb=\xD6\xD0"[..], b"a=1\nb=\\u12", b"a=1\n\0\0\0"] {
            let error = parse(bad, at).unwrap_err();
            assert!(matches!(error, ConfigError::Syntax { origin, .. } if origin == at(2)));
        }
    }

    proptest! {
        #[test]
        fn a_written_value_reads_back(value in any::<String>()) {
            let mut text = String::new();
            write_line(&mut text, "key", value.trim());
            prop_assert_eq!(pairs(text.as_bytes()), [("key".into(), value.trim().into())]);
        }

        #[test]
        fn any_bytes_give_entries_or_a_syntax_error(content in any::<Vec<u8>>()) {
            let outcome = parse(&content, at);
            let expected = matches!(outcome, Ok(_) | Err(ConfigError::Syntax { .. }));
            prop_assert!(expected);
        }
    }
}
