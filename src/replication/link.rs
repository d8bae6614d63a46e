//! Messages over one byte stream, each behind its length in four bytes.
//!
//! - What is sent in one turn of the executor leaves in one write.
//! - An empty message is a keep-alive, and is never delivered.
//! - Silence is counted in this side's own keep-alives, and only while it listens. So neither a pause of
//!   this process nor a receiver that is busy is held against the peer.
//! - Memory is bounded: a sender waits for the socket, and nothing is read that nobody asked for.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use corestage_shards::env::Io;
use corestage_shards::replica::{MESSAGE_BYTES_MAX, Wire};
use corestage_shards::runtime;
use corestage_shards::signal::Signal;
use futures_lite::future::or;
use futures_lite::{AsyncRead, AsyncWrite};

use crate::config::Part;

const KEEP_ALIVE_PERIOD: Duration = Duration::from_millis(500);
const LENGTH_BYTES: usize = 4;
const READ_BYTES: usize = 128 << 10;
/// A sender waits while this much has yet to be written. One message may pass it.
const UNWRITTEN_BYTES_MAX: usize = 256 << 10;
/// After a partition, a new connection is quicker than TCP's own retries.
const MEMBER_SILENCE_MAX: Duration = Duration::from_secs(3);
const SLAVE_SILENCE_MAX: Duration = Duration::from_secs(10);

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

/// Dropping it closes the connection.
pub(super) struct Link(Rc<Shared>);

struct Shared {
    /// Once the link has ended, why.
    stream: RefCell<Result<Box<dyn Stream>, String>>,
    ended: Signal,
    inbox: RefCell<Inbox>,
    outgoing: RefCell<Vec<u8>>,
    queued: Signal,
    /// `outgoing`, and what is being written.
    unwritten_bytes: Cell<usize>,
    written: Signal,
    is_listening: Cell<bool>,
    silence: Cell<Duration>,
    silence_max: Duration,
}

impl Link {
    pub fn new(stream: impl Stream + 'static, part: Part) -> Self {
        let shared = Rc::new(Shared {
            stream: RefCell::new(Ok(Box::new(stream))),
            ended: Signal::default(),
            inbox: RefCell::new(Inbox::new(MESSAGE_BYTES_MAX)),
            outgoing: RefCell::default(),
            queued: Signal::default(),
            unwritten_bytes: Cell::new(0),
            written: Signal::default(),
            is_listening: Cell::new(false),
            silence: Cell::default(),
            silence_max: match part {
                Part::Member => MEMBER_SILENCE_MAX,
                Part::Master | Part::Slave => SLAVE_SILENCE_MAX,
            },
        });
        let link = Self(shared.clone());
        runtime::spawn(async move {
            let work = or(shared.keep_writing(), shared.keep_alive());
            if let Err(error) = shared.unless_ended(work).await {
                shared.end(error.to_string());
            }
        });
        link
    }

    pub async fn send(&self, message: &[u8]) -> io::Result<()> {
        self.0.until_unwritten_below(UNWRITTEN_BYTES_MAX).await?;
        self.0.queue(message);
        Ok(())
    }

    /// Dropping this loses nothing.
    pub async fn receive(&self) -> io::Result<Vec<u8>> {
        let shared = &self.0;
        loop {
            if let Some(message) = shared.inbox.borrow_mut().take()? {
                shared.is_listening.set(false);
                return Ok(message);
            }
            shared.is_listening.set(true);
            let read = poll_fn(|context| shared.poll_fill(context));
            shared.unless_ended(read).await?;
            shared.silence.take();
            runtime::yield_if_needed().await;
        }
    }

    pub fn close(&self) {
        self.0.end("this side closed it".to_owned());
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

impl Wire for Link {
    fn send(&self, message: Vec<u8>) -> Io<'_, ()> {
        Box::pin(async move { Link::send(self, &message).await })
    }

    fn receive(&self) -> Io<'_, Vec<u8>> {
        Box::pin(Link::receive(self))
    }
}

impl Shared {
    fn queue(&self, message: &[u8]) {
        let length = u32::try_from(message.len()).expect("a message is at most a frame");
        let mut outgoing = self.outgoing.borrow_mut();
        outgoing.extend_from_slice(&length.to_be_bytes());
        outgoing.extend_from_slice(message);
        self.unwritten_bytes
            .update(|bytes| bytes + LENGTH_BYTES + message.len());
        self.queued.notify();
    }

    async fn until_unwritten_below(&self, bytes: usize) -> io::Result<()> {
        self.unless_ended(async {
            self.written
                .until(|| self.unwritten_bytes.get() < bytes)
                .await;
            Ok(())
        })
        .await
    }

    async fn keep_writing(&self) -> io::Result<()> {
        let mut batch = Vec::new();
        loop {
            self.queued
                .until(|| !self.outgoing.borrow().is_empty())
                .await;
            batch = self.outgoing.replace(batch);
            let mut rest = batch.as_slice();
            while !rest.is_empty() {
                let write = |context: &mut Context<'_>| {
                    self.with_stream(|stream| stream.poll_write(context, rest))
                };
                let count = poll_fn(write).await?;
                rest = &rest[count..];
                self.unwritten_bytes.update(|bytes| bytes - count);
                self.written.notify();
            }
            let flush = |context: &mut Context<'_>| match &mut *self.stream.borrow_mut() {
                Ok(stream) => Pin::new(stream.as_mut()).poll_flush(context),
                Err(cause) => Poll::Ready(Err(io::Error::other(cause.clone()))),
            };
            poll_fn(flush).await?;
            batch.clear();
            batch.shrink_to(4 * UNWRITTEN_BYTES_MAX);
        }
    }

    async fn keep_alive(&self) -> io::Result<()> {
        while self.silence.get() <= self.silence_max {
            runtime::sleep(KEEP_ALIVE_PERIOD).await;
            if self.is_listening.get() {
                self.silence.update(|silence| silence + KEEP_ALIVE_PERIOD);
            }
            if self.unwritten_bytes.get() == 0 {
                self.queue(&[]);
            }
        }
        let seconds = self.silence_max.as_secs();
        Err(io::Error::other(format!("it was silent for {seconds} s")))
    }

    fn poll_fill(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut inbox = self.inbox.borrow_mut();
        let read = self.with_stream(|stream| stream.poll_read(context, inbox.room()));
        read.map_ok(|count| inbox.end += count)
    }

    fn with_stream(
        &self,
        poll: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let polled = match &mut *self.stream.borrow_mut() {
            Ok(stream) => poll(Pin::new(stream.as_mut())),
            Err(cause) => Poll::Ready(Err(io::Error::other(cause.clone()))),
        };
        match polled {
            Poll::Ready(Ok(0)) => Poll::Ready(Err(io::Error::other("the peer closed it"))),
            other => other,
        }
    }

    async fn unless_ended<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let ended = async {
            loop {
                if let Err(cause) = &*self.stream.borrow() {
                    return Err(io::Error::other(cause.clone()));
                }
                self.ended.notified().await;
            }
        };
        or(ended, work).await
    }

    fn end(&self, cause: String) {
        if self.stream.borrow().is_ok() {
            drop(self.stream.replace(Err(cause)));
            self.ended.notify();
        }
    }
}

/// Cuts bytes into messages. No I/O.
struct Inbox {
    buffer: Box<[u8]>,
    /// The part of `buffer` that is read and not yet taken.
    start: usize,
    end: usize,
    /// A message's length, and its bytes so far.
    partial: Option<(usize, Vec<u8>)>,
    message_bytes_max: usize,
}

impl Inbox {
    fn new(message_bytes_max: usize) -> Self {
        Self {
            buffer: vec![0; READ_BYTES].into(),
            start: 0,
            end: 0,
            partial: None,
            message_bytes_max,
        }
    }

    fn room(&mut self) -> &mut [u8] {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        &mut self.buffer[self.end..]
    }

    fn take(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let unread = &self.buffer[self.start..self.end];
            if let Some((length, message)) = &mut self.partial {
                let count = unread.len().min(*length - message.len());
                message.extend_from_slice(&unread[..count]);
                self.start += count;
                let whole = self.partial.take_if(|(length, it)| it.len() == *length);
                return Ok(whole.map(|(_, message)| message));
            }
            let Some(&length) = unread.first_chunk::<LENGTH_BYTES>() else {
                return Ok(None);
            };
            let length = u32::from_be_bytes(length) as usize;
            if length > self.message_bytes_max {
                let problem = format!("the peer announced a message of {length} bytes");
                return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
            }
            self.start += LENGTH_BYTES;
            self.partial = (length > 0).then(|| (length, Vec::with_capacity(length)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(inbox: &mut Inbox, bytes: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        inbox.room()[..bytes.len()].copy_from_slice(bytes);
        inbox.end += bytes.len();
        std::iter::from_fn(|| inbox.take().transpose()).collect()
    }

    #[test]
    fn messages_come_out_whole_however_the_bytes_arrive() {
        let bytes = b"\0\0\0\x03abc\0\0\0\0\0\0\0\x01d";
        for step in 1..=bytes.len() {
            let mut inbox = Inbox::new(3);
            let parts = bytes.chunks(step);
            let messages: Vec<_> = parts.flat_map(|it| feed(&mut inbox, it).unwrap()).collect();
            assert_eq!(messages, [&b"abc"[..], b"d"], "in steps of {step}");
        }
    }

    #[test]
    fn a_message_over_the_bound_is_refused_by_its_length_alone() {
        let error = feed(&mut Inbox::new(3), b"\0\0\0\x04").unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
