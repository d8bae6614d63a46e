//! gRPC's framing: the messages of a call's request, and those of its answer.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use corestage_shards::{Charge, Reader, runtime};
use futures_channel::oneshot;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderValue};

use super::status::{Code, Status};
use super::window::Window;
use crate::net::Share;

/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;
/// For each part of a message that has begun to arrive. It holds buffers meanwhile.
const PART_TIMEOUT: Duration = Duration::from_secs(10);
const PART_BYTES: usize = 64 << 10;

/// gRPC's own codes.
pub const OK: u8 = 0;
pub const UNIMPLEMENTED: u8 = 12;

/// A message of a request, with its room in the core's buffers.
pub struct Received {
    pub bytes: Bytes,
    _room: Option<Share>,
}

pub struct Input<'a> {
    stream: RecvStream,
    window: &'a Window,
    unread: Bytes,
}

impl<'a> Input<'a> {
    pub fn new(stream: RecvStream, window: &'a Window) -> Self {
        Self {
            stream,
            window,
            unread: Bytes::new(),
        }
    }

    /// `None` at the end of the request. A long message is read only once there is room for all of it.
    pub async fn next(&mut self, bytes_max: usize) -> Result<Option<Received>, Status> {
        if !self.fill().await {
            return Ok(None);
        }
        let mut prefix = self.read(PREFIX_BYTES).await?;
        let (is_compressed, length) = (prefix.get_u8() != 0, prefix.get_u32() as usize);
        if is_compressed {
            return Err(Code::UNSUPPORTED.because("gRPC's own compression is not supported"));
        } else if length > bytes_max {
            let why = format!("the request has {length} bytes; the limit is {bytes_max}");
            return Err(Code::MESSAGE_BODY_TOO_LARGE.because(why));
        }
        let _room = self.window.room_for_request(length).await?;
        let bytes = self.read(length).await?;
        Ok(Some(Received { bytes, _room }))
    }

    /// It copies, since a slice would keep the connection's whole buffer alive.
    async fn read(&mut self, length: usize) -> Result<Bytes, Status> {
        let mut bytes = BytesMut::with_capacity(length);
        while bytes.len() < length {
            let end = length.min(bytes.len() + PART_BYTES);
            let is_here = self.unread.len() >= end - bytes.len();
            let part = async {
                while bytes.len() < end {
                    self.fill().await.then_some(())?;
                    let count = self.unread.len().min(end - bytes.len());
                    bytes.extend_from_slice(&self.unread.split_to(count));
                }
                Some(())
            };
            let read = match is_here {
                true => part.await,
                false => runtime::timeout(PART_TIMEOUT, part).await.flatten(),
            };
            read.ok_or_else(|| Code::BAD_REQUEST.because("the request has stopped in the middle"))?;
        }
        Ok(bytes.freeze())
    }

    /// False if nothing more will come.
    async fn fill(&mut self) -> bool {
        while self.unread.is_empty() {
            let Some(Ok(data)) = self.stream.data().await else {
                return false;
            };
            // It fails only for a stream that has ended, which the next read finds out.
            self.stream.flow_control().release_capacity(data.len()).ok();
            self.unread = data;
        }
        true
    }
}

/// Appends a message as a stream carries it.
pub fn frame(message: &impl prost::Message, out: &mut Vec<u8>) {
    let length = message.encoded_len();
    out.reserve(PREFIX_BYTES + length);
    out.put_u8(0);
    out.put_u32(length as u32);
    message.encode(out).expect("a vector grows");
}

pub fn framed(message: &impl prost::Message) -> Vec<u8> {
    let mut out = Vec::new();
    frame(message, &mut out);
    out
}

/// The answer to a call. What is sent counts against the connection until it has been written.
pub struct Output {
    stream: SendStream<Bytes>,
    reader: Arc<Reader>,
}

/// The library drops it once it has been written, or given up.
struct Counted {
    frames: Vec<u8>,
    _charge: Charge,
    _unwritten: Option<oneshot::Sender<()>>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.frames
    }
}

impl Output {
    /// `None` if the client has given the call up.
    pub fn begin(respond: &mut SendResponse<Bytes>, reader: &Arc<Reader>) -> Option<Self> {
        let mut head = http::Response::new(());
        let kind = HeaderValue::from_static("application/grpc");
        head.headers_mut().insert(http::header::CONTENT_TYPE, kind);
        Some(Self {
            stream: respond.send_response(head, false).ok()?,
            reader: reader.clone(),
        })
    }

    /// Whether the frames went on their way.
    pub fn send(&mut self, frames: Vec<u8>) -> bool {
        self.send_watched(frames, None)
    }

    /// `unwritten` is dropped once they have left the broker, or never will.
    pub fn send_watched(
        &mut self,
        frames: Vec<u8>,
        unwritten: Option<oneshot::Sender<()>>,
    ) -> bool {
        let bytes = Bytes::from_owner(Counted {
            _charge: self.reader.charge_anyway(frames.capacity()),
            _unwritten: unwritten,
            frames,
        });
        self.stream.send_data(bytes, false).is_ok()
    }

    /// Whether the client has given the call up before all of the answer was written.
    pub fn was_cut_off(&mut self) -> bool {
        let context = &mut Context::from_waker(Waker::noop());
        self.stream.poll_reset(context).is_ready()
    }

    /// It does nothing to an answer that has ended.
    pub fn end(&mut self, code: u8) {
        self.fail(code, "");
    }

    pub fn fail(&mut self, code: u8, why: &str) {
        let mut trailers = HeaderMap::new();
        let plain = why.replace(|c: char| c == '%' || !(' '..='~').contains(&c), "?");
        if let Some(why) = HeaderValue::try_from(plain)
            .ok()
            .filter(|it| !it.is_empty())
        {
            trailers.insert("grpc-message", why);
        }
        trailers.insert("grpc-status", u16::from(code).into());
        // Nobody is left to tell if it fails.
        self.stream.send_trailers(trailers).ok();
    }
}

/// Resolves once the client has given the call up, or the connection has ended.
pub async fn abandoned(respond: &mut SendResponse<Bytes>) {
    poll_fn(|context| respond.poll_reset(context)).await.ok();
}

/// Reads the header `grpc-timeout`: up to eight digits and a unit.
pub fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count.parse::<u32>().ok()?)
}
