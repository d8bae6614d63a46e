//! The lenient reader. The type that is asked for decides how a scalar is read, not its quotes.

use std::borrow::Cow;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, Deserialize, DeserializeSeed, Visitor};

use super::Error;
use super::text::{self, Cursor, Syntax};

/// The elements that a `Vec` and a `BTreeMap` make room for when they get their first.
const FIRST_LIST_SLOTS: usize = 4;
const FIRST_MAP_SLOTS: usize = 11;
/// A `BTreeMap`'s nodes may be half empty.
const MAP_SLOTS: usize = 2;

pub struct Reader<'de> {
    cursor: Cursor<'de>,
    depth: usize,
    /// The bytes of memory that further elements of lists and maps may take.
    room: usize,
}

impl From<Syntax> for Error {
    fn from(Syntax { at, expected }: Syntax) -> Self {
        Self {
            at,
            problem: format!("expected {expected}"),
        }
    }
}

impl<'de> Reader<'de> {
    pub fn new(text: &'de [u8], room: usize) -> Self {
        // Some editors start a file with a byte order mark.
        let text = text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text);
        Self {
            cursor: Cursor::new(text, 0),
            depth: 0,
            room,
        }
    }

    pub fn document<T: Deserialize<'de>>(mut self) -> Result<T, Error> {
        let value = T::deserialize(&mut self).map_err(|error| Error {
            at: self.cursor.position(),
            ..error
        })?;
        self.cursor.finish()?;
        Ok(value)
    }

    fn take_room<T>(&mut self, slots: usize) -> Result<(), Error> {
        let full =
            || <Error as de::Error>::custom("its lists are too long for a text of this size");
        self.room = (self.room.checked_sub(slots * size_of::<T>())).ok_or_else(full)?;
        Ok(())
    }

    fn scalar(&mut self) -> Result<Cow<'de, str>, Error> {
        let token = self.cursor.scalar()?;
        Ok(text::decode(self.cursor.raw(token), token.escaped))
    }

    fn visit_number<V: Visitor<'de>>(&self, word: &str, visitor: V) -> Result<V::Value, Error> {
        if let Ok(integer) = word.parse() {
            visitor.visit_i64(integer)
        } else if let Ok(integer) = word.parse() {
            visitor.visit_u64(integer)
        } else if let Ok(float) = word.parse() {
            visitor.visit_f64(float)
        } else {
            Err(self.cursor.expected("a number").into())
        }
    }

    /// Runs `visit` on the inside of an array or an object.
    fn nested<T>(
        &mut self,
        close: u8,
        fields: &'static [&'static str],
        visit: impl FnOnce(&mut Elements<'_, 'de>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.cursor.check_depth(self.depth)?;
        match close {
            b']' => self.cursor.require(b'[', "an array")?,
            _ => self.cursor.require(b'{', "an object")?,
        }
        self.depth += 1;
        let mut elements = Elements {
            reader: self,
            close,
            fields,
            first: true,
            closed: false,
            slots: 0,
        };
        let value = visit(&mut elements)?;
        if elements.advance()? {
            return Err(self.cursor.expected("a closing bracket").into());
        }
        self.depth -= 1;
        Ok(value)
    }
}

macro_rules! read_as {
    ($target:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.$target(visitor)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Reader<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.cursor.peek() {
            Some(b'{') => self.deserialize_map(visitor),
            Some(b'[') => self.deserialize_seq(visitor),
            Some(b'"') => self.deserialize_str(visitor),
            _ => match &*self.scalar()? {
                "null" => visitor.visit_unit(),
                "true" => visitor.visit_bool(true),
                "false" => visitor.visit_bool(false),
                word => self.visit_number(word, visitor),
            },
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &*self.scalar()? {
            word if word == "1" || word.eq_ignore_ascii_case("true") => visitor.visit_bool(true),
            word if word == "0" || word.eq_ignore_ascii_case("false") => visitor.visit_bool(false),
            _ => Err(self.cursor.expected("true or false").into()),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let word = self.scalar()?;
        self.visit_number(&word, visitor)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.scalar()? {
            Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
            Cow::Owned(text) => visitor.visit_string(text),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.cursor.eat_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.nested(b']', &[], |elements| visitor.visit_seq(elements))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_struct("", &[], visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.nested(b'}', fields, |elements| visitor.visit_map(elements))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if self.cursor.peek() == Some(b'{') {
            return self.nested(b'}', &[], |elements| {
                visitor.visit_enum(de::value::MapAccessDeserializer::new(elements))
            });
        }
        // C++ sends ordinals, and Go writes `BroadCasting`.
        let word = self.scalar()?;
        let variant = match word.parse::<usize>() {
            Ok(ordinal) => variants.get(ordinal),
            Err(_) => variants
                .iter()
                .find(|name| name.eq_ignore_ascii_case(&word)),
        };
        visitor.visit_enum(de::value::StrDeserializer::new(
            variant.copied().unwrap_or(&word),
        ))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.cursor.skip_value(self.depth)?;
        visitor.visit_unit()
    }

    read_as!(deserialize_f64: deserialize_f32 deserialize_i8 deserialize_i16 deserialize_i32
        deserialize_i64 deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    read_as!(deserialize_str: deserialize_string deserialize_char deserialize_identifier);
    serde::forward_to_deserialize_any!(bytes byte_buf unit unit_struct tuple tuple_struct);
}

/// The inside of an array or an object.
struct Elements<'a, 'de> {
    reader: &'a mut Reader<'de>,
    close: u8,
    /// The field names, if a struct is being read.
    fields: &'static [&'static str],
    first: bool,
    closed: bool,
    /// What the map's current entry counts for. A struct's fields count for nothing.
    slots: usize,
}

impl Elements<'_, '_> {
    fn advance(&mut self) -> Result<bool, Error> {
        self.closed = self.closed
            || !self
                .reader
                .cursor
                .next_element(&mut self.first, self.close)?;
        Ok(!self.closed)
    }
}

impl<'de> de::SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let slots = if self.first { FIRST_LIST_SLOTS } else { 1 };
        if !self.advance()? {
            return Ok(None);
        }
        self.reader.take_room::<S::Value>(slots)?;
        seed.deserialize(&mut *self.reader).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for Elements<'_, 'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let slots = if self.first {
            FIRST_MAP_SLOTS
        } else {
            MAP_SLOTS
        };
        while self.advance()? {
            if self.fields.is_empty() {
                self.slots = slots;
                self.reader.take_room::<S::Value>(slots)?;
                let key = seed.deserialize(&mut *self.reader)?;
                self.reader.cursor.require(b':', "a colon")?;
                return Ok(Some(key));
            }
            let name = self.reader.scalar()?;
            self.reader.cursor.require(b':', "a colon")?;
            // Go writes an empty list as null.
            if self.reader.cursor.eat_null() {
                continue;
            }
            return match self
                .fields
                .iter()
                .find(|field| field.eq_ignore_ascii_case(&name))
            {
                Some(field) => seed
                    .deserialize(BorrowedStrDeserializer::new(field))
                    .map(Some),
                None => seed
                    .deserialize(de::value::StrDeserializer::new(&name))
                    .map(Some),
            };
        }
        Ok(None)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.reader.take_room::<S::Value>(self.slots)?;
        seed.deserialize(&mut *self.reader)
    }
}
