//! The codecs with which producers compress bodies. The broker stores them as they come.

use std::io::{self, Read};

use corestage_shards::record::Record;

/// Reads a compressed record's body. Bound what is taken from it.
pub fn inflater<'a>(record: &Record<'a>) -> io::Result<Box<dyn Read + 'a>> {
    decoder(codec_of(record), record.body)
}

pub fn codec_of(record: &Record<'_>) -> i32 {
    record.sys_flag >> 8 & 7
}

pub fn decoder(codec: i32, stored: &[u8]) -> io::Result<Box<dyn Read + '_>> {
    Ok(match codec {
        0 | 3 => Box::new(flate2::read::ZlibDecoder::new(stored)),
        1 => Box::new(lz4_flex::frame::FrameDecoder::new(stored)),
        2 => Box::new(ruzstd::decoding::StreamingDecoder::new(stored).map_err(io::Error::other)?),
        _ => return Err(io::Error::other(format!("its codec {codec} is unknown"))),
    })
}
