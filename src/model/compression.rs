//! The codecs with which producers compress bodies. The broker stores them as they come.

use std::io::{self, Read};

use corestage_shards::record::Record;

pub const ZLIB: i32 = 3;

pub fn codec_of(record: &Record<'_>) -> i32 {
    record.sys_flag >> 8 & 7
}

/// It stops one byte past `bytes_max`, so that the caller can tell that there was more.
pub fn inflate(codec: i32, stored: &[u8], bytes_max: usize) -> io::Result<Vec<u8>> {
    let decoder: Box<dyn Read> = match codec {
        0 | ZLIB => Box::new(flate2::read::ZlibDecoder::new(stored)),
        1 => Box::new(lz4_flex::frame::FrameDecoder::new(stored)),
        2 => Box::new(ruzstd::decoding::StreamingDecoder::new(stored).map_err(io::Error::other)?),
        _ => return Err(io::Error::other(format!("its codec {codec} is unknown"))),
    };
    let mut plain = Vec::new();
    decoder.take(bytes_max as u64 + 1).read_to_end(&mut plain)?;
    Ok(plain)
}
