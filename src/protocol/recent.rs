//! Reads a JSON header by comparing it with an earlier one.
//!
//! A client's headers differ in little more than a few values and the `opaque`. Where the bytes are equal, the scanner would
//! find what it found before, so only those values are read. Any other difference leaves the header to the scanner.

use super::frame::{FrameError, Header, PREFIX_BYTES};
use super::header::scan_json;
use super::spans::Span;
use crate::json::text::Cursor;

const HEADERS_KEPT: usize = 8;
const HEADER_BYTES_MAX: usize = 2048;

/// An earlier header for each of a few request codes.
#[derive(Default)]
pub struct RecentHeaders([Scanned; HEADERS_KEPT]);

/// A frame up to the end of its header, and what the scanner found in it.
#[derive(Default)]
struct Scanned {
    text: Vec<u8>,
    header: Header,
}

impl RecentHeaders {
    /// Gives what [`scan_json`] does.
    #[inline]
    pub(super) fn scan(&mut self, text: &[u8], header: &mut Header) -> Result<(), FrameError> {
        // Clients begin with `{"code":`, so these bytes hold the code.
        let code = text.get(PREFIX_BYTES + 8..).and_then(<[u8]>::first_chunk);
        let place = code.map_or(0, |&[first, second, third]| first ^ second ^ third);
        let earlier = &mut self.0[usize::from(place) % HEADERS_KEPT];
        if earlier.rescan(text, header).is_some() {
            return Ok(());
        }
        *header = Header::default();
        scan_json(text, header)?;
        if text.len() <= HEADER_BYTES_MAX && header.remark.is_none() {
            text.clone_into(&mut earlier.text);
            earlier.header.clone_from(header);
        }
        Ok(())
    }
}

impl Scanned {
    /// `None` leaves `header` half changed.
    #[inline]
    fn rescan(&self, text: &[u8], header: &mut Header) -> Option<()> {
        if self.text.is_empty() {
            return None;
        }
        header.clone_from(&self.header);
        let mut fields = header.fields.as_mut_slice().iter_mut();
        // The same place in the earlier text and in this one.
        let (mut old, mut new) = (PREFIX_BYTES, PREFIX_BYTES);
        loop {
            let moved = new.wrapping_sub(old);
            let differs = old + equal_bytes(&self.text[old..], &text[new..]);
            let mut cursor;
            if let Some(opaque) = self.header.opaque_digits.filter(|it| it.touches(differs)) {
                while fields
                    .as_slice()
                    .first()
                    .is_some_and(|it| it.1.end() < differs)
                {
                    let (key, value) = fields.next()?;
                    (*key, *value) = (key.moved(moved), value.moved(moved));
                }
                cursor = Cursor::new(text, opaque.start().wrapping_add(moved));
                header.opaque = cursor.eat_i32()?;
                (old, new) = (opaque.end(), cursor.position());
                // They would be found to differ here again and again.
                if self.text[old] != text[new] {
                    return None;
                }
                continue;
            }
            let value = loop {
                let Some((key, value)) = fields.next() else {
                    let ends = (self.text.len(), text.len());
                    return (ends == (differs, differs.wrapping_add(moved))).then_some(());
                };
                *key = key.moved(moved);
                if value.end() >= differs {
                    break value;
                }
                *value = value.moved(moved);
            };
            if value.start() > differs || self.text[value.start() - 1] != b'"' {
                return None;
            }
            cursor = Cursor::new(text, value.start().wrapping_add(moved));
            old = value.end() + 1;
            *value = Span::from(cursor.rest_of_string().ok()?);
            new = cursor.position();
        }
    }
}

/// How many bytes are equal at the start of both.
#[inline(always)]
fn equal_bytes(first: &[u8], second: &[u8]) -> usize {
    let words = first.as_chunks().0.iter().zip(second.as_chunks().0);
    let mut count = 0;
    for (&first, &second) in words {
        let difference = u128::from_le_bytes(first) ^ u128::from_le_bytes(second);
        if difference != 0 {
            return count + difference.trailing_zeros() as usize / 8;
        }
        count += size_of::<u128>();
    }
    let rest = first[count..].iter().zip(&second[count..]);
    count + rest.take_while(|(first, second)| first == second).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADERS: [&str; 3] = [
        r#"{"code":310,"extFields":{"a":"group","b":"T","e":"3","f":"","i":"K\u0001v\"\\","k":"false"},"flag":0,"language":"JAVA","opaque":120,"serializeTypeCurrentRPC":"JSON","version":409}"#,
        r#"{"code":11,"opaque":7,"flag":2,"extFields":{"topic":"T","queueId":4,"none":null, "\u0062" : "x"}}"#,
        r#"{"code":310,"opaque":1,"extFields":{"a":"1"},"opaque":22,"extFields":{"a":"2"},"opaque":null}"#,
    ];

    fn prefixed(header: &str) -> Vec<u8> {
        [&[0; PREFIX_BYTES], header.as_bytes()].concat()
    }

    fn found(result: Result<(), FrameError>, header: Header) -> Result<impl PartialEq, FrameError> {
        let own = (
            header.code,
            header.flag,
            header.opaque,
            header.language,
            header.version,
        );
        result.map(|()| (own, header.remark, header.fields))
    }

    #[test]
    fn a_header_with_other_values_needs_no_scanner() {
        let (mut recent, mut header) = (RecentHeaders::default(), Header::default());
        recent.scan(&prefixed(HEADERS[0]), &mut header).unwrap();
        let changed = HEADERS[0]
            .replace("\"3\"", "\"15\"")
            .replace("120", "-2147483648");
        let text = prefixed(&changed.replace("group", "g"));
        let earlier = recent.0.iter().find(|it| !it.text.is_empty()).unwrap();
        assert!(earlier.rescan(&text, &mut header).is_some());
        let queue = header.fields.lettered(4).unwrap().raw(&text);
        assert_eq!((header.opaque, queue), (i32::MIN, &b"15"[..]));
    }

    #[test]
    fn whatever_is_changed_the_result_is_the_scanners() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut recent = RecentHeaders::default();
        for round in 0..60_000 {
            let original = prefixed(HEADERS[round % HEADERS.len()]);
            let mut changed = original.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(PREFIX_BYTES..=changed.len());
                let end = changed.len().min(at + random.usize(..3));
                let bytes = (0..random.usize(..3)).map(|_| b"\"\\,:}{ 09an-"[random.usize(..12)]);
                changed.splice(at..end, Vec::from_iter(bytes));
            }
            for text in [&original, &changed, &original] {
                let (mut ours, mut scanned) = (Header::default(), Header::default());
                let ours = found(recent.scan(text, &mut ours), ours);
                let is_equal = ours == found(scan_json(text, &mut scanned), scanned);
                assert!(is_equal, "{}", String::from_utf8_lossy(&changed));
            }
        }
    }
}
