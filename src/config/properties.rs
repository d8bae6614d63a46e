//! Java's `.properties` files, as editors and people really save them.
//!
//! - A file is UTF-8 unless a byte order mark says otherwise. Comments may be in any encoding.
//! - Unlike Java, space at the end of a line never counts: not in a value, and not behind the
//!   backslash that continues a line.

use std::fmt::Write;

use encoding_rs::UTF_8;
use java_properties::{LineContent, PropertiesIter};

use super::error::{ConfigError, Origin};

const NOT_TEXT: &str = "this line holds zero bytes, so the file is UTF-16 without a byte order mark, \
                        or is not text; save it as UTF-8";
const NOT_UTF8: &str =
    "this line is not UTF-8; save the file as UTF-8, and keep comments on lines of their own";
const BAD_ESCAPE: &str = "\\u must be followed by the four hex digits of a whole character; \
                          write the character itself, or \\\\ for a backslash";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub key: String,
    pub value: String,
    pub origin: Origin,
}

impl Entry {
    pub fn new(key: &str, value: &str, origin: Origin) -> Self {
        let (key, value) = (key.trim().to_owned(), value.trim().to_owned());
        Self { key, value, origin }
    }

    pub fn wrong_value(&self, allowed: String) -> ConfigError {
        ConfigError::WrongValue {
            origin: self.origin.clone(),
            key: self.key.clone(),
            value: self.value.clone(),
            allowed,
        }
    }
}

/// Reads every entry in order. `origin` places a line number, counted from 1.
pub(super) fn parse(
    content: &[u8],
    origin: impl Fn(usize) -> Origin,
) -> Result<Vec<Entry>, ConfigError> {
    let syntax = |line, problem| ConfigError::Syntax(origin(line), problem);
    let (text, _, has_bad_bytes) = UTF_8.decode(content);
    let text = text.replace("\r\n", "\n");
    let lines: Vec<_> = text.split(['\n', '\r']).map(tidy).collect();
    if let Some(index) = lines.iter().position(|line| line.contains('\0')) {
        return Err(syntax(index + 1, NOT_TEXT));
    }
    let is_comment = |number: usize| {
        let line = lines.get(number.wrapping_sub(1));
        line.is_some_and(|line| line.starts_with(['#', '!']))
    };
    // Without a line behind it, the crate drops an entry that ends in a backslash.
    let text = join_surrogates(&lines.join("\n")) + "\n";
    let mut entries = Vec::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
        let line = match line.map_err(|error| error.line_number().unwrap_or(1)) {
            Ok(line) => line,
            // Unlike Java, the crate reads escapes in comments, and trips over `C:\users`.
            Err(number) if is_comment(number) => continue,
            Err(number) => return Err(syntax(number, BAD_ESCAPE)),
        };
        let number = line.line_number();
        let LineContent::KVPair(key, value) = line.consume_content() else {
            continue;
        };
        let is_damaged = |text: &str| text.contains(char::REPLACEMENT_CHARACTER);
        if has_bad_bytes && (is_damaged(&key) || is_damaged(&value)) {
            return Err(syntax(number, NOT_UTF8));
        }
        entries.push(Entry::new(&key, &value, origin(number)));
    }
    Ok(entries)
}

/// Drops the space around a line, and the byte order mark that `cat` leaves where two files meet.
/// Behind a key, the wide spaces and separators of Chinese input methods become plain ones.
fn tidy(line: &str) -> String {
    let line = line.trim_start_matches('\u{FEFF}').trim();
    let behind_key = line.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '.');
    let value = behind_key.trim_start();
    let value = value.strip_prefix(['=', ':', '＝', '：']).unwrap_or(value);
    let key = &line[..line.len() - behind_key.len()];
    match behind_key[..behind_key.len() - value.len()].is_ascii() {
        true => line.to_owned(),
        false => format!("{key}={value}"),
    }
}

/// Java escapes a character such as an emoji in two halves, which the crate does not read.
fn join_surrogates(text: &str) -> String {
    let half = |text: &str, at: usize| {
        let digits = text.get(at..at + 6)?.strip_prefix("\\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let pair = |text: &str| {
        let first = char::decode_utf16([half(text, 0)?, half(text, 6)?]).next()?;
        first.ok().filter(|it| it.len_utf16() == 2)
    };
    let (mut joined, mut rest) = (String::new(), text);
    while let Some(at) = rest.find('\\') {
        joined.push_str(&rest[..at]);
        rest = &rest[at..];
        if let Some(character) = pair(rest) {
            joined.push(character);
            rest = &rest[12..];
        } else {
            // An escaped backslash starts no escape.
            let kept = if rest.starts_with("\\\\") { 2 } else { 1 };
            joined.push_str(&rest[..kept]);
            rest = &rest[kept..];
        }
    }
    joined + rest
}

/// `key=value` lines that both this reader and Java's read back unchanged.
pub(super) fn render<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let mut out = String::new();
    for (key, value) in pairs {
        out.extend([key, "="]);
        for unit in value.encode_utf16() {
            match u8::try_from(unit) {
                Ok(b'\\') => out.push_str("\\\\"),
                Ok(byte @ b' '..=b'~') => out.push(byte.into()),
                _ => write!(out, "\\u{unit:04X}").expect("a String takes any write"),
            }
        }
        out.push('\n');
    }
    out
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
        let variants: [&[u8]; 13] = [
            b"# C:\\users\\\na=x y\nb=h:1",
            "a\u{A0}x y\nb ＝ h:1".as_bytes(),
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
    fn unreadable_lines_are_refused_with_their_number_and_the_cause() {
        for (bad, line, cause) in [
            (&b"a=1\nb=\xD6\xD0"[..], 2, NOT_UTF8),
            (b"a=1\nb=\\u12", 2, BAD_ESCAPE),
            (b"a=1\nb=\\uD83D", 2, BAD_ESCAPE),
            (b"a=1\n\0\0\0", 2, NOT_TEXT),
            (b"a\0=\x001\0", 1, NOT_TEXT),
        ] {
            let error = parse(bad, at).unwrap_err();
            assert_eq!(error.to_string(), format!("f:{line}: {cause}"));
        }
    }

    proptest! {
        #[test]
        fn a_written_value_reads_back(value in any::<String>()) {
            let text = render([("key", value.trim().to_owned())]);
            prop_assert_eq!(pairs(text.as_bytes()), [("key".into(), value.trim().into())]);
        }

        #[test]
        fn any_mix_of_syntax_gives_entries_or_a_syntax_error(text in "[au0=:#! \\\\\r\n\t\x0C＝\u{A0}\u{FEFF}]{0,24}") {
            let outcome = parse(text.as_bytes(), at);
            let expected = matches!(outcome, Ok(_) | Err(ConfigError::Syntax { .. }));
            prop_assert!(expected);
        }

        #[test]
        fn any_bytes_give_entries_or_a_syntax_error(content in any::<Vec<u8>>()) {
            let outcome = parse(&content, at);
            let expected = matches!(outcome, Ok(_) | Err(ConfigError::Syntax { .. }));
            prop_assert!(expected);
        }
    }
}
