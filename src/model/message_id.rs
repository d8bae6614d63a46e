//! The id that tells where a message is stored, which clients call `offsetMsgId`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use corestage_shards::PhysicalOffset;
use corestage_shards::record::Record;

/// As text: the host's address, its port as an i32 and the offset as an i64, in upper-case hex.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct MessageId {
    pub store_host: SocketAddr,
    pub physical_offset: PhysicalOffset,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("not an offset message id: 32 or 56 hex digits that hold an address, a port and an offset")]
pub struct MessageIdError;

const TEXT_BYTES_MAX: usize = 56;

impl MessageId {
    pub fn of(record: &Record<'_>) -> Self {
        Self {
            store_host: record.store_host,
            physical_offset: record.physical_offset,
        }
    }

    /// Shows `write` the text, which takes no allocation.
    #[inline]
    pub fn with_text(&self, write: impl FnOnce(&[u8])) {
        let mut text = [0; TEXT_BYTES_MAX];
        let (ip, rest) = text.split_at_mut(32);
        put_hex(u32::from(self.store_host.port()).to_be_bytes(), rest);
        put_hex(self.physical_offset.0.to_be_bytes(), &mut rest[8..]);
        match self.store_host.ip() {
            IpAddr::V4(address) => {
                put_hex(address.octets(), &mut ip[24..]);
                write(&text[24..]);
            }
            IpAddr::V6(address) => {
                put_hex(address.octets(), ip);
                write(&text);
            }
        }
    }
}

#[inline(always)]
fn put_hex<const N: usize>(bytes: [u8; N], text: &mut [u8]) {
    const DIGITS: [[u8; 2]; 256] = {
        let (hex, mut digits, mut byte) = (b"0123456789ABCDEF", [[0; 2]; 256], 0);
        while byte < 256 {
            digits[byte] = [hex[byte >> 4], hex[byte & 15]];
            byte += 1;
        }
        digits
    };
    for (pair, byte) in text.as_chunks_mut().0.iter_mut().zip(bytes) {
        *pair = DIGITS[usize::from(byte)];
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut result = Ok(());
        self.with_text(|text| result = f.pad(&String::from_utf8_lossy(text)));
        result
    }
}

impl FromStr for MessageId {
    type Err = MessageIdError;

    fn from_str(text: &str) -> Result<Self, MessageIdError> {
        if !matches!(text.len(), 32 | TEXT_BYTES_MAX)
            || !text.bytes().all(|digit| digit.is_ascii_hexdigit())
        {
            return Err(MessageIdError);
        }
        let (ip, rest) = text.split_at(text.len() - 24);
        let (port, offset) = rest.split_at(8);
        let parse = || {
            let ip = match ip.len() {
                8 => IpAddr::V4(u32::from_str_radix(ip, 16).ok()?.into()),
                _ => IpAddr::V6(u128::from_str_radix(ip, 16).ok()?.into()),
            };
            Some(Self {
                store_host: SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?),
                physical_offset: PhysicalOffset(i64::from_str_radix(offset, 16).ok()?),
            })
        };
        parse().ok_or(MessageIdError)
    }
}
