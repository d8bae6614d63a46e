mod bodies;
mod headers;

use bytes::{BufMut, BytesMut};
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(0xC0DE),
        failure_persistence: None,
        ..Config::default()
    }
}

fn framed(encoding: u8, header: &[u8], body: &[u8]) -> BytesMut {
    let mut bytes = BytesMut::new();
    bytes.put_u32((4 + header.len() + body.len()) as u32);
    bytes.put_u32(u32::from(encoding) << 24 | header.len() as u32);
    bytes.put_slice(header);
    bytes.put_slice(body);
    bytes
}

fn json_frame(header: &str) -> Frame {
    decode(&framed(0, header.as_bytes(), b""))
}

fn decode(bytes: &[u8]) -> Frame {
    let mut stream = BytesMut::from(bytes);
    let frame = Frame::decode(&mut stream).unwrap().unwrap();
    assert!(stream.is_empty());
    frame
}

fn unhex(hex: &str) -> Vec<u8> {
    let bytes = (0..hex.len()).step_by(2);
    bytes
        .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
        .collect()
}

struct Captured {
    /// The code of the request, for a response too.
    exchange: i32,
    header: String,
    wire: BytesMut,
    frame: Frame,
}

fn captured() -> Vec<Captured> {
    let lines = include_str!("captured.txt")
        .lines()
        .filter(|line| !line.starts_with('#'));
    let parse = |line: &str| {
        let (exchange, rest) = line[2..].split_once(' ').unwrap();
        let (header, body) = rest.split_once('\t').unwrap_or((rest, ""));
        let header = header
            .strip_suffix("\\n")
            .map_or(header.to_owned(), |start| format!("{start}\n"));
        let body = body.strip_prefix("0x").map_or(body.into(), unhex);
        let wire = framed(0, header.as_bytes(), &body);
        Captured {
            exchange: exchange.parse().unwrap(),
            header,
            frame: decode(&wire),
            wire,
        }
    };
    lines.map(parse).collect()
}

/// The captured requests, or responses, of one code. There is at least one.
fn frames(exchange: i32, responses: bool) -> Vec<Frame> {
    let mut samples = captured();
    samples.retain(|it| it.exchange == exchange && it.frame.is_response() == responses);
    assert!(!samples.is_empty(), "no sample of {exchange}");
    samples.into_iter().map(|it| it.frame).collect()
}

fn request(exchange: i32) -> Frame {
    frames(exchange, false).remove(0)
}

fn response(exchange: i32) -> Frame {
    frames(exchange, true).remove(0)
}
