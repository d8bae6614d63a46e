//! The valid inputs that the targets start from.

#[path = "../../shards/tests/sim/mutation/mod.rs"]
pub mod mutation;
#[path = "../../shards/tests/sim/world/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the simulator uses more of it")]
mod world;

use std::fs;
use std::path::Path;

use corestage::protocol::Frame;

/// Puts `seeds` in the corpus of this target, before libFuzzer reads it.
pub fn plant(target: &str, seeds: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("corpus")
        .join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

/// The JSON header and the body of each frame that the protocol's tests captured from real peers.
pub fn captured() -> impl Iterator<Item = (&'static str, Vec<u8>)> {
    let lines = include_str!("../../src/protocol/tests/captured.txt").lines();
    lines.filter(|line| !line.starts_with('#')).map(|line| {
        let frame = line.splitn(3, ' ').last().unwrap();
        let (header, body) = frame.split_once('\t').unwrap_or((frame, ""));
        let unhex = |hex: &str| {
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            (0..hex.len()).step_by(2).map(byte).collect()
        };
        let body = body.strip_prefix("0x").map_or(body.into(), unhex);
        (header.trim_end_matches("\\n"), body)
    })
}

/// The frame that has this header and no body, if the header is valid.
pub fn with_header(encoding: u8, header: &[u8]) -> Option<Frame> {
    let length = header.len() as u32;
    let prefix = [4 + length, u32::from(encoding) << 24 | length].map(u32::to_be_bytes);
    let wire = [prefix.as_flattened(), header].concat();
    Frame::decode(&mut wire.as_slice().into()).ok()?
}
