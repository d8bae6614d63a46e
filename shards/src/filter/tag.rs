//! Tags, as the hashes that the queue index holds.
//!
//! A hash is part of the store format, and equals the one that Java clients compute.

use std::sync::Arc;

use super::{FilterError, java_trim};

/// Java's `String.hashCode` of a message's tag. The default stands for no tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TagHash(pub i32);

impl TagHash {
    /// Hashes UTF-8 text. As in Java, bytes that are not UTF-8 count as U+FFFD.
    pub fn of(tag: &[u8]) -> Self {
        if tag.is_ascii() {
            Self::of_units(tag.iter().map(|&byte| u16::from(byte)))
        } else {
            Self::of_units(String::from_utf8_lossy(tag).encode_utf16())
        }
    }

    fn of_units(units: impl Iterator<Item = u16>) -> Self {
        Self(units.fold(0, |hash: i32, unit| {
            hash.wrapping_mul(31).wrapping_add(i32::from(unit))
        }))
    }
}

/// The hashes of a subscription's tags, sorted.
#[derive(Clone, Debug)]
pub struct TagSet(Arc<[TagHash]>);

impl TagSet {
    pub(super) fn parse(expression: &str) -> Result<Self, FilterError> {
        if expression.split("||").all(str::is_empty) {
            return Err(FilterError::NoTag);
        }
        let mut hashes: Vec<TagHash> = expression
            .split("||")
            .map(java_trim)
            .filter(|tag| !tag.is_empty())
            .map(|tag| TagHash::of(tag.as_bytes()))
            .collect();
        hashes.sort_unstable();
        hashes.dedup();
        Ok(Self(hashes.into()))
    }

    pub(super) fn memory_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    pub(super) fn contains(&self, tag: TagHash) -> bool {
        self.0.binary_search(&tag).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filter::Filter;

    #[test]
    fn hashes_equal_javas() {
        for (tag, hash) in [
            ("", 0),
            ("TagA", 2_598_919),
            ("polygenelubricants", i32::MIN),
            ("中文", 646_394),
            ("😀", 1_772_899),
        ] {
            assert_eq!(TagHash::of(tag.as_bytes()), TagHash(hash), "{tag}");
        }
        assert_eq!(TagHash::of(b"\xff"), TagHash(0xfffd));
    }

    #[test]
    fn expressions_admit_the_listed_tags() {
        for (expression, tag, admitted) in [
            ("*", "", true),
            ("", "A", true),
            ("B || A ||", "A", true),
            ("B || A ||", "", false),
            ("A|B", "A", false),
            ("A || *", "C", false),
            (" ", "A", false),
        ] {
            let filter = Filter::tags(expression).unwrap();
            let got = filter.admits_tag(TagHash::of(tag.as_bytes()));
            assert_eq!(got, admitted, "{expression:?} on {tag:?}");
        }
        assert_eq!(Filter::tags("||").unwrap_err(), FilterError::NoTag);
    }
}
