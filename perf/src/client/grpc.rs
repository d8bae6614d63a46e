//! As much of HTTP/2 and gRPC as a load needs. A library's client costs as much as a server, and would be the limit.
//!
//! The answers' headers are not decoded, since every status that matters is in the body.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use corestage::grpc::messages::Status;
use foldhash::HashMap;
use prost::Message;

use super::Connection;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const HEAD_BYTES: usize = 9;
const PAYLOAD_BYTES_MAX: usize = 16 << 10;
const FIRST_WINDOW_BYTES: u32 = 65_535;
const WINDOW_BYTES: u32 = 1 << 30;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const SETTINGS_INITIAL_WINDOW_SIZE: u16 = 4;
/// In HPACK's static table, `:method: POST` and `:scheme: http`. The dynamic table follows that one.
const POST_HTTP: [u8; 2] = [0x83, 0x86];
const FIRST_DYNAMIC_INDEX: usize = 62;
const OK: i32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(u32);

pub struct Channel {
    pub connection: Connection,
    client_id: String,
    next_stream: u32,
    /// HPACK's dynamic table, the newest last. The few headers that are put there never fill it.
    indexed: Vec<(&'static str, String)>,
    /// The encoded headers that every call of a method has, while the table stays as it is.
    blocks: HashMap<&'static str, Vec<u8>>,
    /// What may be sent before the server gives more.
    window_bytes: i64,
    read_bytes: u32,
    answers: HashMap<StreamId, BytesMut>,
}

/// The messages of a call's answer.
pub struct Answer(Bytes);

impl Channel {
    pub fn open(server: SocketAddr) -> Result<Self> {
        let mut connection = Connection::open(server)?;
        let out = connection.output();
        out.put_slice(PREFACE);
        put_head(out, 6, (SETTINGS, 0), 0);
        out.put_u16(SETTINGS_INITIAL_WINDOW_SIZE);
        out.put_u32(WINDOW_BYTES);
        put_head(out, 4, (WINDOW_UPDATE, 0), 0);
        out.put_u32(WINDOW_BYTES);
        Ok(Self {
            connection,
            client_id: format!("corestage-perf@{:016x}", fastrand::u64(..)),
            next_stream: 1,
            indexed: Vec::new(),
            blocks: HashMap::default(),
            window_bytes: FIRST_WINDOW_BYTES.into(),
            read_bytes: 0,
            answers: HashMap::default(),
        })
    }

    /// Whether the server's window takes any further request.
    pub fn has_room(&self) -> bool {
        self.window_bytes >= PAYLOAD_BYTES_MAX as i64
    }

    /// Queues a call with its one request, which must fit in a frame.
    pub fn call(&mut self, method: &'static str, request: &impl Message) -> StreamId {
        self.begin(method, request, END_STREAM)
    }

    /// Opens the Telemetry stream, on which an SDK says what it is, and waits for the server's first word there.
    pub fn introduce(&mut self, settings: &impl Message) -> Result<()> {
        let stream = self.begin("Telemetry", settings, 0);
        while self.answers[&stream].is_empty() {
            self.connection.await_input()?;
            ensure!(
                self.take_answer()?.is_none(),
                "the server has refused the client's settings"
            );
        }
        Ok(())
    }

    fn begin(&mut self, method: &'static str, request: &impl Message, flags: u8) -> StreamId {
        let (stream, length) = (self.next_stream, request.encoded_len());
        assert!(5 + length <= PAYLOAD_BYTES_MAX, "the rows send no more");
        self.next_stream += 2;
        let mut block = self.common_headers(method);
        // An SDK gives each call these anew.
        let id = format!("{:036x}", fastrand::u128(..));
        for (name, value) in [("x-mq-request-id", &*id), ("grpc-timeout", "59999999u")] {
            put_literal(&mut block, 0, name, value);
        }
        let out = self.connection.output();
        put_head(out, block.len(), (HEADERS, END_HEADERS), stream);
        out.put_slice(&block);
        put_head(out, 5 + length, (DATA, flags), stream);
        out.put_u8(0);
        out.put_u32(length as u32);
        request.encode(out).expect("a vector grows");
        self.window_bytes -= 5 + length as i64;
        self.answers.insert(StreamId(stream), BytesMut::new());
        StreamId(stream)
    }

    /// Those of the Java SDK.
    fn common_headers(&mut self, method: &'static str) -> Vec<u8> {
        if let Some(block) = self.blocks.get(method) {
            return block.clone();
        }
        let path = format!("/apache.rocketmq.v2.MessagingService/{method}");
        let (mut block, known) = (POST_HTTP.to_vec(), self.indexed.len());
        for (name, value) in [
            (":authority", "127.0.0.1"),
            (":path", &path),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            ("user-agent", "corestage-perf"),
            ("grpc-accept-encoding", "gzip"),
            ("x-mq-language", "JAVA"),
            ("x-mq-protocol", "v2"),
            ("x-mq-client-version", "5.2.2"),
            ("x-mq-date-time", "20260101T000000Z"),
            ("x-mq-client-id", &self.client_id),
        ] {
            let mut newest_first = self.indexed.iter().rev();
            match newest_first.position(|it| (it.0, &*it.1) == (name, value)) {
                Some(age) => block.put_u8(0x80 | (FIRST_DYNAMIC_INDEX + age) as u8),
                None => {
                    put_literal(&mut block, 0x40, name, value);
                    self.indexed.push((name, value.to_owned()));
                }
            }
        }
        match self.indexed.len() == known {
            true => _ = self.blocks.insert(method, block.clone()),
            false => self.blocks.clear(),
        }
        block
    }

    /// The next call that has ended, among the bytes read so far.
    pub fn take_answer(&mut self) -> Result<Option<(StreamId, Answer)>> {
        loop {
            let input = self.connection.input();
            let Some(mut head) = input.get(..HEAD_BYTES) else {
                return Ok(None);
            };
            let (length, kind, flags) = (head.get_uint(3) as usize, head.get_u8(), head.get_u8());
            let stream = StreamId(head.get_u32());
            if input.len() < HEAD_BYTES + length {
                return Ok(None);
            }
            input.advance(HEAD_BYTES);
            let payload = input.split_to(length);
            self.take_frame((kind, flags), stream, payload)?;
            if matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0 {
                let body = self.answers.remove(&stream).context("a stray answer")?;
                return Ok(Some((stream, Answer(body.freeze()))));
            }
        }
    }

    fn take_frame(
        &mut self,
        kind: (u8, u8),
        stream: StreamId,
        mut payload: BytesMut,
    ) -> Result<()> {
        let out = self.connection.output();
        match kind {
            (DATA, _) => {
                self.read_bytes += payload.len() as u32;
                if self.read_bytes > WINDOW_BYTES / 2 {
                    put_head(out, 4, (WINDOW_UPDATE, 0), 0);
                    out.put_u32(std::mem::take(&mut self.read_bytes));
                }
                let answer = self.answers.get_mut(&stream).context("stray data")?;
                answer.unsplit(payload);
            }
            (SETTINGS, 0) => put_head(out, 0, (SETTINGS, ACK), 0),
            (PING, 0) => {
                put_head(out, payload.len(), (PING, ACK), 0);
                out.put_slice(&payload);
            }
            (WINDOW_UPDATE, _) if stream.0 == 0 => {
                self.window_bytes += i64::from(payload.try_get_u32()?)
            }
            (RST_STREAM, _) if self.answers.contains_key(&stream) => {
                bail!("the server has reset a call: {payload:?}")
            }
            (GOAWAY, _) => bail!("the server is closing the connection: {payload:?}"),
            _ => {}
        }
        Ok(())
    }
}

impl Answer {
    pub fn next<T: Message + Default>(&mut self) -> Result<Option<T>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let length = self.0.try_get_uint(5)? as usize;
        ensure!(
            length <= self.0.len(),
            "an answer is compressed, or cut off"
        );
        Ok(Some(T::decode(self.0.split_to(length))?))
    }

    pub fn only<T: Message + Default>(mut self) -> Result<T> {
        self.next()?.context("a call has failed with no answer")
    }
}

pub fn require_ok(status: &Option<Status>) -> Result<()> {
    ensure!(
        status.as_ref().is_some_and(|it| it.code == OK),
        "the server answered {status:?}"
    );
    Ok(())
}

fn put_head(out: &mut Vec<u8>, length: usize, (kind, flags): (u8, u8), stream: u32) {
    out.put_uint(length as u64, 3);
    out.put_slice(&[kind, flags]);
    out.put_u32(stream);
}

/// `prefix` says whether the header enters the table. Both texts are under 127 bytes.
fn put_literal(out: &mut Vec<u8>, prefix: u8, name: &str, value: &str) {
    out.put_u8(prefix);
    for text in [name, value] {
        out.put_u8(text.len() as u8);
        out.put_slice(text.as_bytes());
    }
}
