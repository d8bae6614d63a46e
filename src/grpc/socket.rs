//! A connection's socket, as the HTTP/2 library wants it.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures_lite::{AsyncRead, AsyncWrite};
use tokio::io::ReadBuf;

use crate::tls::Transport;

/// The library reads for as long as there is input, so it is made to give way after this much.
const READ_AT_ONCE_BYTES: usize = 64 << 10;

/// The bytes that have passed since somebody last took the count.
#[derive(Default)]
pub struct Traffic {
    pub read: Cell<usize>,
    pub written: Cell<usize>,
}

pub struct Socket {
    transport: Transport,
    traffic: Rc<Traffic>,
    read_in_turn: usize,
}

impl Socket {
    pub fn new(transport: Transport, traffic: Rc<Traffic>) -> Self {
        Self {
            transport,
            traffic,
            read_in_turn: 0,
        }
    }
}

impl tokio::io::AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let so_far = std::mem::take(&mut self.read_in_turn);
        if so_far >= READ_AT_ONCE_BYTES {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let space = buffer.initialize_unfilled();
        let bytes = ready!(Pin::new(&mut self.transport).poll_read(context, space))?;
        buffer.advance(bytes);
        self.read_in_turn = so_far + bytes;
        self.traffic.read.update(|count| count + bytes);
        Poll::Ready(Ok(()))
    }
}

impl tokio::io::AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let bytes = ready!(Pin::new(&mut self.transport).poll_write(context, bytes))?;
        self.traffic.written.update(|count| count + bytes);
        Poll::Ready(Ok(bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_close(context)
    }
}
