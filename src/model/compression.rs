//! The codecs with which producers compress bodies. The broker stores them as they come.

use std::io::{self, Read};

use corestage_shards::record::Record;
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub const ZLIB: i32 = 3;

pub fn codec_of(record: &Record<'_>) -> i32 {
    record.sys_flag >> 8 & 7
}

/// It stops one byte past `bytes_max`, so that the caller can tell that there was more.
pub fn inflate(codec: i32, stored: &[u8], bytes_max: usize) -> io::Result<Vec<u8>> {
    let decoder: Box<dyn Read> = match codec {
        // What a gRPC client has compressed has no codec of its own.
        0 if stored.starts_with(b"\x1f\x8b") => Box::new(flate2::read::GzDecoder::new(stored)),
        0 | ZLIB => Box::new(flate2::read::ZlibDecoder::new(stored)),
        1 => Box::new(lz4_flex::frame::FrameDecoder::new(stored)),
        2 => return inflate_zstd(stored, bytes_max),
        _ => return Err(io::Error::other(format!("its codec {codec} is unknown"))),
    };
    let mut plain = Vec::new();
    decoder.take(bytes_max as u64 + 1).read_to_end(&mut plain)?;
    Ok(plain)
}

/// The decoder gives out nothing before it has filled its window or met the last block, and a frame may ask for a
/// window of 128 MiB. So a frame that has given enough is handed a last block of ours.
fn inflate_zstd(mut stored: &[u8], bytes_max: usize) -> io::Result<Vec<u8>> {
    /// The header of an empty last block, and the place of a checksum.
    const END: &[u8] = &[1, 0, 0, 0, 0, 0, 0];
    let mut decoder = FrameDecoder::new();
    decoder.init(&mut stored).map_err(io::Error::other)?;
    let mut decode = |blocks, amount| {
        decoder
            .decode_blocks(blocks, amount)
            .map_err(io::Error::other)
    };
    if !decode(stored, BlockDecodingStrategy::UptoBytes(bytes_max + 1))? {
        decode(END, BlockDecodingStrategy::All)?;
    }
    let mut plain = decoder.collect().unwrap_or_default();
    plain.truncate(bytes_max + 1);
    Ok(plain)
}
