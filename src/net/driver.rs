//! The one task of a connection: it reads and writes any byte stream, side by side.
//!
//! - Writing never waits for reading, so a paused connection still gets its replies.
//! - A failed write does not end reading: a peer may send its last messages and hang up at once.
//! - Responses are never held back by congestion, so two peers that both pipeline cannot deadlock.

use std::cell::RefCell;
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
use super::connection::Phase;
use super::{Connection, Flow, Responder, Service};
use crate::protocol::{Frame, FrameError};

/// After this many frames the task checks whether its time slice is used up.
const FRAMES_PER_BREATH: usize = 32;
/// The first half of a long read is answered before the second is handled, so that a peer which
/// waits for answers can work meanwhile. Fewer frames would not repay the extra write.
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
}

impl<Stream: AsyncRead + AsyncWrite + Unpin> Driver<'_, Stream> {
    async fn read_frames<S: Service>(&self, service: &Rc<S>) -> Result<(), Fault> {
        let mut input = BytesMut::new();
        let mut turn_bytes = 0;
        loop {
            let stopped = async {
                self.connection.reached(Phase::Draining).await;
                None
            };
            match or(stopped, async { Some(self.read(&mut input).await) })
                .await
                .transpose()?
            {
                None => return Ok(self.drain().await?),
                Some(0) => return Ok(()),
                Some(bytes) => turn_bytes += bytes,
            }
            self.connection.note_activity();
            self.dispatch(&mut input, service).await?;
            if input.is_empty() {
                input = BytesMut::new();
            }
            if turn_bytes >= READ_BYTES_MAX {
                turn_bytes = 0;
                runtime::yield_now().await;
            }
        }
    }

    async fn read(&self, input: &mut BytesMut) -> io::Result<usize> {
        poll_fn(|context| buffers::poll_read(&mut *self.stream.borrow_mut(), context, input)).await
    }

    /// Passes on every whole frame in `input`.
    async fn dispatch<S: Service>(
        &self,
        input: &mut BytesMut,
        service: &Rc<S>,
    ) -> Result<(), FrameError> {
        let connection = self.connection;
        let (mut frames, mut half) = (0, input.len() / 2);
        while let Some(frame) = Frame::decode(input)? {
            if frame.is_response() {
                connection.deliver(frame);
                continue;
            }
            if !connection.has_room() {
                connection.room().await;
            }
            if connection.is_closed() {
                break;
            }
            let responder = Responder::new(connection.clone(), frame.reply_to());
            if let Flow::Pause(pause) = service.handle(frame, responder) {
                pause.await;
            }
            frames += 1;
            if frames >= FRAMES_BEFORE_HALFWAY_MIN && (1..=half).contains(&input.len()) {
                half = 0;
                yield_now().await;
            } else if frames % FRAMES_PER_BREATH == 0 {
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
            self.end_output().await?;
            while let Some(Ok(1..)) =
                runtime::timeout(LINGER, self.read(&mut BytesMut::new())).await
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
            let mut rest = output.as_slice();
            broken = broken || or(self.write(&mut rest), self.aborted()).await.is_err();
            self.connection.note_sent(rest.len());
            buffers::give_back(output);
        }
        // The peer learns of the close now, even if a pause keeps the socket open for longer.
        let _ = poll_once(self.end_output()).await;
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
            self.connection.note_sent(bytes);
        }
        poll_fn(|context| Pin::new(&mut *self.stream.borrow_mut()).poll_flush(context)).await
    }
}
