//! Message properties as they travel: `name 0x01 value`, joined by 0x02, with no escaping.
//!
//! Reading follows the Java client: a pair with an empty name or value does not count, and the last
//! duplicate wins.

pub const NAME_END: u8 = 0x01;
pub const PAIR_END: u8 = 0x02;

/// The most bytes that a record's properties can hold: their length is a signed 16-bit field.
pub const BYTES_MAX: usize = i16::MAX as usize;

pub const KEYS: &str = "KEYS";
pub const TAGS: &str = "TAGS";
pub const UNIQUE_KEY: &str = "UNIQ_KEY";
pub const PRODUCER_GROUP: &str = "PGROUP";

/// The `(name, value)` pairs in order, duplicates included.
#[inline]
pub fn pairs(properties: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = properties;
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            let end = memchr::memchr(PAIR_END, rest).unwrap_or(rest.len());
            let pair = &rest[..end];
            rest = rest.get(end + 1..).unwrap_or_default();
            match pair.iter().position(|&byte| byte == NAME_END) {
                Some(at) if at > 0 && at + 1 < pair.len() => {
                    return Some((&pair[..at], &pair[at + 1..]));
                }
                _ => {}
            }
        }
        None
    })
}

pub fn get<'a>(properties: &'a [u8], name: &str) -> Option<&'a [u8]> {
    pairs(properties)
        .filter(|pair| pair.0 == name.as_bytes())
        .last()
        .map(|pair| pair.1)
}

/// Like [`get`], for a value that must be UTF-8.
pub fn get_str<'a>(properties: &'a [u8], name: &str) -> Option<&'a str> {
    str::from_utf8(get(properties, name)?).ok()
}

/// Appends a pair, which hides any earlier one of that name.
#[inline]
pub fn push(properties: &mut Vec<u8>, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
    if properties.last().is_some_and(|&last| last != PAIR_END) {
        properties.push(PAIR_END);
    }
    properties.extend_from_slice(name.as_ref());
    properties.push(NAME_END);
    properties.extend_from_slice(value.as_ref());
}

/// A copy without the pairs of these names.
pub fn without(properties: &[u8], names: &[&str]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(properties.len());
    for (name, value) in pairs(properties) {
        if !names.iter().any(|dropped| dropped.as_bytes() == name) {
            push(&mut kept, name, value);
        }
    }
    kept
}

/// The properties that the index is built from, found in one pass.
#[derive(Default)]
pub struct Labels<'a> {
    pub tag: Option<&'a [u8]>,
    pub unique_key: Option<&'a [u8]>,
    keys: &'a [u8],
}

impl<'a> Labels<'a> {
    pub fn of(properties: &'a [u8]) -> Self {
        let mut labels = Self::default();
        for (name, value) in pairs(properties) {
            if name == UNIQUE_KEY.as_bytes() {
                labels.unique_key = Some(value);
            } else if name == TAGS.as_bytes() {
                labels.tag = Some(value);
            } else if name == KEYS.as_bytes() {
                labels.keys = value;
            }
        }
        labels
    }

    /// Every key that finds the message: the unique key, then each word of `KEYS`.
    pub fn keys(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.unique_key.into_iter().chain(self.given_keys())
    }

    pub fn given_keys(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let words = self.keys.split(|&byte| byte == b' ');
        words.filter(|key| !key.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_duplicate_wins_and_empty_pairs_do_not_count() {
        let properties = b"a\x011\x02\x01x\x02junk\x02a\x012\x02a\x01\x02";
        assert_eq!(get(properties, "a"), Some(&b"2"[..]));
        assert_eq!(pairs(properties).count(), 2);
    }

    #[test]
    fn editing_adds_one_separator_between_pairs() {
        let mut properties = without(b"a\x011\x02b\x012\x02", &["a"]);
        push(&mut properties, "c", "3");
        assert_eq!(properties, b"b\x012\x02c\x013");
    }

    #[test]
    fn keys_are_the_unique_key_and_each_word() {
        let labels = Labels::of(b"KEYS\x01k1  k2\x02UNIQ_KEY\x01U\x02TAGS\x01T");
        assert_eq!(labels.keys().collect::<Vec<_>>(), [&b"U"[..], b"k1", b"k2"]);
        assert_eq!(labels.tag, Some(&b"T"[..]));
    }
}
