//! Buffers that a core's connections share, so that an idle one owns none.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use futures_lite::AsyncRead;

use crate::protocol::{Frame, FrameError, RecentHeaders};

/// The most that one read takes from a socket.
pub const READ_BYTES_MAX: usize = 128 << 10;
const SPARES_MAX: usize = 16;
/// Of all spares together. One that has held the answers to many pulls is among them.
const SPARE_BYTES_MAX: usize = 8 << 20;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BYTES_MAX]);
    static RECENT: RefCell<RecentHeaders> = RefCell::default();
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Appends up to `bytes_max` of what `stream` has to `input`. The copy costs some 30 ns for each KiB, and in return
/// `input`, which its frames keep alive, grows only by the bytes that have really arrived.
pub fn poll_read(
    stream: &mut (impl AsyncRead + Unpin),
    context: &mut Context<'_>,
    input: &mut BytesMut,
    bytes_max: usize,
) -> Poll<io::Result<usize>> {
    SCRATCH.with_borrow_mut(|scratch| {
        let scratch = &mut scratch[..bytes_max.min(READ_BYTES_MAX)];
        let bytes = ready!(Pin::new(stream).poll_read(context, scratch))?;
        input.extend_from_slice(&scratch[..bytes]);
        Poll::Ready(Ok(bytes))
    })
}

/// Takes the first frame off `input`, with the help of the headers that this core has seen.
#[inline]
pub fn decode(input: &mut BytesMut) -> Result<Option<Frame>, FrameError> {
    RECENT.with_borrow_mut(|recent| Frame::decode_with(input, recent))
}

/// An empty output buffer.
pub fn take() -> Vec<u8> {
    SPARES.with_borrow_mut(Vec::pop).unwrap_or_default()
}

pub fn give_back(mut buffer: Vec<u8>) {
    SPARES.with_borrow_mut(|spares| {
        let bytes: usize = spares.iter().chain([&buffer]).map(Vec::capacity).sum();
        if spares.len() < SPARES_MAX && bytes <= SPARE_BYTES_MAX {
            buffer.clear();
            spares.push(buffer);
        }
    });
}
