//! The writer. A map key is written like any other value, which is what makes fastjson's forms.

use serde::ser::{self, Serialize};

use super::{Error, text};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// No white space at all: Go clients cut some bodies up as text.
    Compact,
    Standard,
    Pretty,
}

pub fn document<T: Serialize + ?Sized>(value: &T, style: Style) -> Vec<u8> {
    let mut writer = Writer {
        out: Vec::with_capacity(256),
        style,
        depth: 0,
    };
    value
        .serialize(&mut writer)
        .expect("every body type has a JSON form");
    writer.out
}

struct Writer {
    out: Vec<u8>,
    style: Style,
    depth: usize,
}

impl Writer {
    fn word(&mut self, word: &str) -> Result<(), Error> {
        self.out.extend_from_slice(word.as_bytes());
        Ok(())
    }

    fn new_line(&mut self) {
        if self.style == Style::Pretty {
            self.out.push(b'\n');
            self.out.resize(self.out.len() + self.depth, b'\t');
        }
    }

    fn open(&mut self, open: u8, close: &'static str) -> Result<Elements<'_>, Error> {
        self.out.push(open);
        self.depth += 1;
        Ok(Elements {
            writer: self,
            close,
            empty: true,
        })
    }

    /// Starts `{"variant":`, the form of an enum variant that holds data.
    fn tag(&mut self, variant: &str) -> Result<(), Error> {
        self.word("{")?;
        variant.serialize(&mut *self)?;
        self.word(":")
    }
}

macro_rules! write_integers {
    ($($method:ident $type:ty),*) => {$(
        fn $method(self, value: $type) -> Result<(), Error> {
            self.word(itoa::Buffer::new().format(value))
        }
    )*};
}

type Name = &'static str;

impl<'a> ser::Serializer for &'a mut Writer {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Elements<'a>;
    type SerializeTuple = Elements<'a>;
    type SerializeTupleStruct = Elements<'a>;
    type SerializeTupleVariant = Elements<'a>;
    type SerializeMap = Elements<'a>;
    type SerializeStruct = Elements<'a>;
    type SerializeStructVariant = Elements<'a>;

    write_integers!(serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64,
        serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64);

    fn serialize_bool(self, value: bool) -> Result<(), Error> {
        self.word(if value { "true" } else { "false" })
    }

    fn serialize_f32(self, value: f32) -> Result<(), Error> {
        self.serialize_f64(value.into())
    }

    fn serialize_f64(self, value: f64) -> Result<(), Error> {
        if value.is_finite() {
            self.word(&format!("{value:?}"))
        } else {
            self.serialize_unit()
        }
    }

    fn serialize_char(self, value: char) -> Result<(), Error> {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(self, value: &str) -> Result<(), Error> {
        self.out.push(b'"');
        text::escape_into(value.as_bytes(), &mut self.out);
        self.word("\"")
    }

    fn serialize_bytes(self, value: &[u8]) -> Result<(), Error> {
        self.collect_seq(value)
    }

    fn serialize_none(self) -> Result<(), Error> {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_unit(self) -> Result<(), Error> {
        self.word("null")
    }

    fn serialize_unit_struct(self, _: Name) -> Result<(), Error> {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Result<(), Error> {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: Name,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        variant: Name,
        value: &T,
    ) -> Result<(), Error> {
        self.tag(variant)?;
        value.serialize(&mut *self)?;
        self.word("}")
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Elements<'a>, Error> {
        self.open(b'[', "]")
    }

    fn serialize_tuple(self, _: usize) -> Result<Elements<'a>, Error> {
        self.open(b'[', "]")
    }

    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Elements<'a>, Error> {
        self.open(b'[', "]")
    }

    fn serialize_tuple_variant(
        self,
        _: Name,
        _: u32,
        variant: Name,
        _: usize,
    ) -> Result<Elements<'a>, Error> {
        self.tag(variant)?;
        self.open(b'[', "]}")
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Elements<'a>, Error> {
        self.open(b'{', "}")
    }

    fn serialize_struct(self, _: Name, _: usize) -> Result<Elements<'a>, Error> {
        self.open(b'{', "}")
    }

    fn serialize_struct_variant(
        self,
        _: Name,
        _: u32,
        variant: Name,
        _: usize,
    ) -> Result<Elements<'a>, Error> {
        self.tag(variant)?;
        self.open(b'{', "}}")
    }
}

/// The inside of an array or an object.
struct Elements<'a> {
    writer: &'a mut Writer,
    close: &'static str,
    empty: bool,
}

impl Elements<'_> {
    fn separate(&mut self) {
        if !std::mem::take(&mut self.empty) {
            self.writer.out.push(b',');
        }
        self.writer.new_line();
    }

    fn element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.separate();
        value.serialize(&mut *self.writer)
    }

    fn field<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Result<(), Error> {
        let (start, empty) = (self.writer.out.len(), self.empty);
        ser::SerializeMap::serialize_entry(self, name, value)?;
        if self.writer.out.ends_with(b":null") {
            self.writer.out.truncate(start);
            self.empty = empty;
        }
        Ok(())
    }

    fn close(self) -> Result<(), Error> {
        self.writer.depth -= 1;
        if !self.empty {
            self.writer.new_line();
        }
        self.writer.word(self.close)
    }
}

impl ser::SerializeMap for Elements<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.separate();
        let start = self.writer.out.len();
        key.serialize(&mut *self.writer)?;
        let Writer { out, style, .. } = self.writer;
        if *style == Style::Standard && matches!(out[start], b'-' | b'0'..=b'9') {
            out.insert(start, b'"');
            out.push(b'"');
        }
        self.writer.word(":")
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        value.serialize(&mut *self.writer)
    }

    fn end(self) -> Result<(), Error> {
        self.close()
    }
}

macro_rules! write_elements {
    ($($trait:ident::$method:ident($($name:ident)?) => $target:ident;)*) => {$(
        impl ser::$trait for Elements<'_> {
            type Ok = ();
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(
                &mut self,
                $($name: Name,)?
                value: &T,
            ) -> Result<(), Error> {
                self.$target($($name,)? value)
            }

            fn end(self) -> Result<(), Error> {
                self.close()
            }
        }
    )*};
}

write_elements! {
    SerializeSeq::serialize_element() => element;
    SerializeTuple::serialize_element() => element;
    SerializeTupleStruct::serialize_field() => element;
    SerializeTupleVariant::serialize_field() => element;
    SerializeStruct::serialize_field(name) => field;
    SerializeStructVariant::serialize_field(name) => field;
}
