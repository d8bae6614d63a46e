//! Reads big-endian fields from untrusted bytes. Running out gives `None`, never a panic.

pub(crate) struct Cursor<'a>(pub &'a [u8]);

macro_rules! fields {
    ($($kind:ident),*) => {$(
        pub fn $kind(&mut self) -> Option<$kind> {
            self.array().map($kind::from_be_bytes)
        }
    )*};
}

impl<'a> Cursor<'a> {
    fields!(u8, u16, u32, u64, i32, i64);

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        let (field, rest) = self.0.split_at_checked(count)?;
        self.0 = rest;
        Some(field)
    }
}

/// Appends integers to a `Vec<u8>`, big-endian.
macro_rules! put {
    ($out:expr, $($value:expr),+ $(,)?) => {{
        $($out.extend_from_slice(&$value.to_be_bytes());)+
    }};
}
pub(crate) use put;
