//! Where a received header's fields lie in their frame.

use super::field::Value;
use super::frame::{FIELDS_MAX, FrameError};

/// Those of a signed send.
const FIELDS_INLINE: usize = 16;
/// The short keys of a send are the first letters of the alphabet.
const LETTERS: usize = 16;

/// A range of the frame, and whether it holds JSON escapes. It is one word, so that a pair of them
/// travels in registers: from the top, 32 bits of start, 31 of length, and one for "escaped".
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Span(u64);

impl Span {
    #[inline]
    pub fn new(start: usize, end: usize, escaped: bool) -> Self {
        Self((start as u64) << 32 | ((end - start) as u64) << 1 | u64::from(escaped))
    }

    #[inline]
    pub fn start(self) -> usize {
        (self.0 >> 32) as usize
    }

    #[inline]
    pub fn end(self) -> usize {
        self.start() + (self.0 as u32 >> 1) as usize
    }

    /// Whether `at` lies within it, or just behind it.
    #[inline]
    pub fn touches(self, at: usize) -> bool {
        (self.start()..=self.end()).contains(&at)
    }

    /// `bytes` has wrapped if it is negative.
    #[inline]
    pub fn moved(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add((bytes as u64) << 32))
    }

    #[inline]
    pub fn raw(self, frame: &[u8]) -> &[u8] {
        &frame[self.start()..self.end()]
    }

    #[inline]
    pub fn of(self, frame: &[u8]) -> Value<'_> {
        Value::new(self.raw(frame), self.0 & 1 == 1)
    }

    /// The span's byte, if it has just one.
    #[inline]
    fn letter(self, frame: &[u8]) -> Option<u8> {
        match self.0 as u32 {
            2 => frame.get(self.start()).copied(),
            bits if bits & 1 == 0 => None,
            _ => self.escaped_letter(frame),
        }
    }

    #[cold]
    fn escaped_letter(self, frame: &[u8]) -> Option<u8> {
        <[u8; 1]>::try_from(&*self.of(frame).bytes())
            .ok()
            .map(|[it]| it)
    }
}

/// Keys and values. Unlike a `SmallVec`'s, a push is a few instructions that stay in the scanner's loop.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Fields {
    count: usize,
    inline: [(Span, Span); FIELDS_INLINE],
    /// All of them, if there are more.
    spilled: Vec<(Span, Span)>,
    /// For each letter, the last field with that key, counted from 1.
    by_letter: [u16; LETTERS],
}

impl Fields {
    #[inline(always)]
    pub fn push(&mut self, frame: &[u8], key: Span, value: Span) -> Result<(), FrameError> {
        match self.inline.get_mut(self.count) {
            Some(place) => *place = (key, value),
            None => self.spill(key, value)?,
        }
        self.count += 1;
        if let Some(number) = Self::place_of(frame, key).and_then(|it| self.by_letter.get_mut(it)) {
            *number = self.count as u16;
        }
        Ok(())
    }

    /// As [`push`](Self::push), but a letter that is there already keeps its place.
    pub fn put(&mut self, frame: &[u8], key: Span, value: Span) -> Result<(), FrameError> {
        match Self::place_of(frame, key).and_then(|it| self.by_letter.get(it)) {
            Some(&number @ 1..) => self.as_mut_slice()[usize::from(number) - 1].1 = value,
            _ => self.push(frame, key, value)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn place_of(frame: &[u8], key: Span) -> Option<usize> {
        key.letter(frame).map(|it| it.wrapping_sub(b'a').into())
    }

    /// The value whose key is the letter at this place in the alphabet.
    #[inline(always)]
    pub fn lettered(&self, place: usize) -> Option<Span> {
        let index = usize::from(self.by_letter[place]).wrapping_sub(1);
        Some(self.as_slice().get(index)?.1)
    }

    #[cold]
    fn spill(&mut self, key: Span, value: Span) -> Result<(), FrameError> {
        match self.count {
            FIELDS_MAX => return Err(FrameError::TooManyFields),
            FIELDS_INLINE => {
                self.spilled.reserve(2 * FIELDS_INLINE);
                self.spilled.extend(self.inline);
            }
            _ => {}
        }
        self.spilled.push((key, value));
        Ok(())
    }

    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [(Span, Span)] {
        let inline = self.inline.get_mut(..self.count);
        inline.unwrap_or(&mut self.spilled)
    }

    #[inline]
    pub fn as_slice(&self) -> &[(Span, Span)] {
        self.inline.get(..self.count).unwrap_or(&self.spilled)
    }
}
