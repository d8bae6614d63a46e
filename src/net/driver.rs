//! The one task of a connection: it reads and writes any byte stream, side by side.
//!
//! - Writing never waits for reading, so a paused connection still gets its replies.
//! - A failed write does not end reading: a peer may send its last messages and hang up at once.
//! - Responses are never held back by congestion, so two peers that both pipeline cannot deadlock.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::BytesMut;
use corestage_shards::runtime;
use futures_lite::future::{or, poll_once, yield_now, zip};
use futures_lite::{AsyncRead, AsyncWrite};

use super::buffers::{self, READ_BYTES_MAX};
use super::connection::{FrameRoom, Phase};
use super::memory::{ReadAhead, SMALL_BYTES, STUCK_BYTES, STUCK_TIME};
use super::{Connection, Flow, Responder, Service};
use crate::protocol::{Frame, FrameError, ReplyTo};

/// After this many small frames, and after each other one, the task checks whether its time slice is used up.
const FRAMES_PER_CHECK: usize = 32;
/// The first half of a long read is answered before the second is handled, so that a peer which
/// waits for answers can work meanwhile. Fewer frames would not repay the extra write, and
/// nothing repays waking another core twice.
const FRAMES_BEFORE_HALFWAY_MIN: usize = 16;
/// How long a drained connection must be silent before its socket is closed.
const LINGER: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
}

/// Serves `connection` until it is closed, and tells `service` so.
pub(super) async fn drive<S: Service>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: &Rc<Connection>,
    service: &Rc<S>,
) {
    let driver = Driver {
        stream: RefCell::new(stream),
        connection,
        read_bytes: Cell::new(0),
        written_bytes: Cell::new(0),
    };
    let reading = async {
        let peer = connection.peer();
        match driver.read_frames(service).await {
            Ok(()) => {}
            Err(Fault::Io(error)) => tracing::debug!(%peer, "a connection failed: {error}"),
            Err(Fault::Frame(error)) => tracing::warn!(%peer, "closing a connection: {error}"),
        }
        connection.close();
    };
    // Writing comes first, so that the peer has its answers while the next requests are handled.
    zip(driver.write_frames(), reading).await;
    drop(driver);
    service.closed(connection);
}

struct Driver<'a, Stream> {
    /// Borrowed only within one poll.
    stream: RefCell<Stream>,
    connection: &'a Rc<Connection>,
    read_bytes: Cell<usize>,
    written_bytes: Cell<usize>,
}

impl<Stream: AsyncRead + AsyncWrite + Unpin> Driver<'_, Stream> {
    async fn read_frames<S: Service>(&self, service: &Rc<S>) -> Result<(), Fault> {
        let (connection, mut input, mut room) = (self.connection, BytesMut::new(), None);
        let (mut read_ahead, mut yielded_at) = (ReadAhead::new(&connection.memory), 0);
        loop {
            let stopped = async {
                connection.reached(Phase::Draining).await;
                None
            };
            let read = self.read_on(&mut input, &mut room, &mut read_ahead);
            match or(stopped, async { Some(read.await) }).await.transpose()? {
                None => return Ok(self.drain().await?),
                Some(0) => return Ok(()),
                Some(_) => connection.note_activity(),
            }
            self.dispatch(&mut input, &mut room, service).await?;
            // The start of the next frame would keep the whole buffer alive for as long as the peer likes.
            if input.len() < SMALL_BYTES {
                input = BytesMut::from(&input[..]);
                read_ahead.set(0);
            }
            if self.read_bytes.get() - yielded_at >= READ_BYTES_MAX {
                yielded_at = self.read_bytes.get();
                runtime::yield_now().await;
            }
        }
    }

    /// Reads at least once, as far as there is memory for it. `input` holds no whole frame. Gives 0 at the stream's end.
    async fn read_on(
        &self,
        input: &mut BytesMut,
        room: &mut Option<Box<FrameRoom>>,
        read_ahead: &mut ReadAhead<'_>,
    ) -> Result<usize, Fault> {
        let memory = &self.connection.memory;
        let frame_bytes = match Frame::announced_bytes(input)? {
            Some(bytes) if input.len() >= SMALL_BYTES => bytes,
            _ => {
                let bytes_max = |held| match memory.may_read_ahead() {
                    true => READ_BYTES_MAX,
                    false => SMALL_BYTES - held,
                };
                let bytes = self.read(input, bytes_max).await?;
                read_ahead.set(input.len().saturating_sub(SMALL_BYTES));
                return Ok(bytes);
            }
        };
        *room = Some(self.connection.room_for_frame(frame_bytes).await);
        let begun = std::mem::replace(input, BytesMut::with_capacity(frame_bytes));
        input.extend_from_slice(&begun);
        drop(begun);
        read_ahead.set(0);
        let rest = async {
            while input.len() < frame_bytes {
                if self.read(input, |held| frame_bytes - held).await? == 0 {
                    return Ok(0);
                }
                self.connection.note_activity();
                runtime::yield_if_needed().await;
            }
            Ok(frame_bytes)
        };
        Ok(or(rest, self.close_if_stuck(&self.read_bytes)).await?)
    }

    /// `bytes_max` is asked with the length of `input` when there is something to read.
    async fn read(
        &self,
        input: &mut BytesMut,
        bytes_max: impl Fn(usize) -> usize,
    ) -> io::Result<usize> {
        let read = poll_fn(|context| {
            let (stream, bytes_max) = (&mut *self.stream.borrow_mut(), bytes_max(input.len()));
            buffers::poll_read(stream, context, input, bytes_max)
        });
        let bytes = read.await?;
        self.read_bytes.update(|count| count + bytes);
        Ok(bytes)
    }

    /// Runs beside a read or a write that waits for the peer. `moved_bytes` counts its progress.
    async fn close_if_stuck<T>(&self, moved_bytes: &Cell<usize>) -> io::Result<T> {
        loop {
            let before = moved_bytes.get();
            runtime::sleep(STUCK_TIME).await;
            if moved_bytes.get() - before < STUCK_BYTES && self.connection.is_in_the_way() {
                let peer = self.connection.peer();
                tracing::warn!(%peer, "closing a connection that is stuck while others wait for its memory");
                self.connection.close();
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }

    /// Passes on every whole frame in `input`.
    async fn dispatch<S: Service>(
        &self,
        input: &mut BytesMut,
        room: &mut Option<Box<FrameRoom>>,
        service: &Rc<S>,
    ) -> Result<(), FrameError> {
        let connection = self.connection;
        let mut frames = 0;
        let mut half = if service.uses_other_cores() {
            0
        } else {
            input.len() / 2
        };
        while let Some(frame) = buffers::decode(input)? {
            let (room, is_small) = (room.take(), frame.frame_bytes() < SMALL_BYTES);
            if frame.is_response() {
                if let Some(unclaimed) = connection.deliver(frame) {
                    service.answered(unclaimed).await;
                }
                continue;
            }
            if !connection.has_room() {
                connection.room().await;
            }
            if connection.is_closed() {
                break;
            }
            let to = ReplyTo {
                opaque: frame.opaque(),
                encoding: frame.encoding(),
            };
            let to = Some(to).filter(|_| !frame.is_one_way() || connection.hops > 0);
            let responder = Responder::new(connection.clone(), to, room);
            if let Flow::Pause(pause) = service.handle(frame, responder) {
                pause.await;
            }
            frames += 1;
            if frames >= FRAMES_BEFORE_HALFWAY_MIN && (1..=half).contains(&input.len()) {
                half = 0;
                yield_now().await;
            } else if frames % FRAMES_PER_CHECK == 0 || !is_small {
                runtime::yield_if_needed().await;
            }
        }
        Ok(())
    }

    /// Answers what is in flight. Closing a socket that has unread input resets it, which can cost
    /// the peer those answers, so the input is discarded until the peer has seen the end.
    async fn drain(&self) -> io::Result<()> {
        let finish = async {
            self.connection.settled().await;
            if self.connection.resets.get() {
                return self.flush().await;
            }
            self.end_output().await?;
            while let Some(Ok(1..)) =
                runtime::timeout(LINGER, self.read(&mut BytesMut::new(), |_| READ_BYTES_MAX)).await
            {
                runtime::yield_now().await;
            }
            Ok(())
        };
        or(self.aborted(), finish).await
    }

    async fn end_output(&self) -> io::Result<()> {
        poll_fn(|context| Pin::new(&mut *self.stream.borrow_mut()).poll_close(context)).await
    }

    async fn aborted(&self) -> io::Result<()> {
        self.connection.closed().await;
        Err(io::ErrorKind::ConnectionAborted.into())
    }

    async fn write_frames(&self) {
        let mut broken = false;
        while let Some(output) = self.connection.next_output().await {
            let mut rest = output.bytes.as_slice();
            let given_up = or(self.aborted(), self.close_if_stuck(&self.written_bytes));
            broken = broken || or(self.write(&mut rest), given_up).await.is_err();
            self.connection.note_sent(rest.len());
            buffers::give_back(output.bytes);
        }
        // The peer learns of the close now, even if a pause keeps the socket open for longer.
        if !self.connection.resets.get() {
            let _ = poll_once(self.end_output()).await;
        }
    }

    async fn write(&self, rest: &mut &[u8]) -> io::Result<()> {
        while !rest.is_empty() {
            let write = poll_fn(|context| {
                Pin::new(&mut *self.stream.borrow_mut()).poll_write(context, rest)
            });
            let bytes = write.await?;
            if bytes == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            *rest = &rest[bytes..];
            self.written_bytes.update(|count| count + bytes);
            self.connection.note_sent(bytes);
        }
        self.flush().await
    }

    async fn flush(&self) -> io::Result<()> {
        poll_fn(|context| Pin::new(&mut *self.stream.borrow_mut()).poll_flush(context)).await
    }
}
