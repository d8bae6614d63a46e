//! The body of a batch send.
//!
//! An entry is: i32 size, i32 magic, i32 checksum, i32 flag, i32 + body, i16 + properties. Clients
//! leave the magic and the checksum at 0, and Apache's broker ignores the size, so none is checked.
//! A [`Batch`] exists only for a body that is whole: a bad entry refuses all of them.

use bytes::{Buf, BufMut};

/// The most messages in one batch. Their ids, 57 bytes each at most, must fit the reply's frame.
pub const BATCH_MESSAGES_MAX: usize = 1 << 18;
const _: () = assert!(BATCH_MESSAGES_MAX * 57 + 1024 < super::limits::FRAME_BYTES_MAX);

const ENTRY_OVERHEAD_BYTES: usize = 22;

/// An iterator over the messages of a batch.
#[derive(Debug, Clone)]
pub struct Batch<'a> {
    rest: &'a [u8],
    remaining: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchEntry<'a> {
    pub flag: i32,
    pub body: &'a [u8],
    pub properties: &'a [u8],
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the batch holds no message")]
    Empty,
    #[error("message {index} of the batch is cut short or has an impossible length")]
    Malformed { index: usize },
    #[error("the batch holds more than {BATCH_MESSAGES_MAX} messages")]
    TooMany,
    #[error("a message has {bytes} bytes of properties; the limit is {}", i16::MAX)]
    PropertiesTooLong { bytes: usize },
}

impl<'a> Batch<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, BatchError> {
        let (mut rest, mut count) = (body, 0);
        while !rest.is_empty() {
            if count == BATCH_MESSAGES_MAX {
                return Err(BatchError::TooMany);
            }
            BatchEntry::take(&mut rest).ok_or(BatchError::Malformed { index: count })?;
            count += 1;
        }
        if count == 0 {
            Err(BatchError::Empty)
        } else {
            Ok(Self {
                rest: body,
                remaining: count,
            })
        }
    }
}

impl<'a> Iterator for Batch<'a> {
    type Item = BatchEntry<'a>;

    fn next(&mut self) -> Option<BatchEntry<'a>> {
        self.remaining = self.remaining.checked_sub(1)?;
        BatchEntry::take(&mut self.rest)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }
}

impl ExactSizeIterator for Batch<'_> {}

impl<'a> BatchEntry<'a> {
    fn take(rest: &mut &'a [u8]) -> Option<Self> {
        rest.split_off(..12)?;
        let flag = rest.try_get_i32().ok()?;
        let body_bytes = usize::try_from(rest.try_get_i32().ok()?).ok()?;
        let body = rest.split_off(..body_bytes)?;
        let properties_bytes = usize::try_from(rest.try_get_i16().ok()?).ok()?;
        Some(Self {
            flag,
            body,
            properties: rest.split_off(..properties_bytes)?,
        })
    }

    /// Appends this message to a batch body.
    pub fn encode(&self, out: &mut Vec<u8>) -> Result<(), BatchError> {
        let bytes = self.properties.len();
        let properties_bytes =
            i16::try_from(bytes).map_err(|_| BatchError::PropertiesTooLong { bytes })?;
        out.put_u32((ENTRY_OVERHEAD_BYTES + self.body.len() + bytes) as u32);
        out.put_u64(0);
        out.put_i32(self.flag);
        out.put_u32(self.body.len() as u32);
        out.put_slice(self.body);
        out.put_i16(properties_bytes);
        out.put_slice(self.properties);
        Ok(())
    }
}
