//! A non-blocking socket with a buffer each way.

use std::cell::RefCell;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use bytes::BytesMut;
use corestage::protocol::Frame;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::PATIENCE;

thread_local! {
    /// Shared, so that ten thousand quiet connections need no buffers of their own.
    static READ_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 256 << 10]);
}

pub struct Connection {
    socket: TcpStream,
    input: BytesMut,
    output: Vec<u8>,
    /// How much of `output` the socket has taken.
    written: usize,
}

impl Connection {
    pub fn open(server: SocketAddr) -> Result<Self> {
        let socket = TcpStream::connect_timeout(&server, PATIENCE)
            .with_context(|| format!("cannot connect to {server}"))?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            input: BytesMut::new(),
            output: Vec::new(),
            written: 0,
        })
    }

    /// Where requests are appended.
    pub fn output(&mut self) -> &mut Vec<u8> {
        &mut self.output
    }

    /// Writes as much as the socket takes now.
    pub fn flush(&mut self) -> Result<()> {
        while self.written < self.output.len() {
            match self.socket.write(&self.output[self.written..]) {
                Ok(bytes) => self.written += bytes,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error).context("cannot write to the server"),
            }
        }
        if self.written * 2 >= self.output.len() {
            self.output.drain(..self.written);
            self.written = 0;
        }
        Ok(())
    }

    /// Reads what has arrived.
    pub fn fill(&mut self) -> Result<()> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            match self.socket.read(buffer) {
                Ok(0) => bail!("the server closed the connection"),
                Ok(bytes) => self.input.extend_from_slice(&buffer[..bytes]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error).context("cannot read from the server"),
            }
            Ok(())
        })
    }

    /// The next reply among the bytes read so far. The server's own requests are dropped.
    pub fn take_reply(&mut self) -> Result<Option<Frame>> {
        loop {
            match Frame::decode(&mut self.input)? {
                Some(frame) if !frame.is_response() => {}
                reply => return Ok(reply),
            }
        }
    }

    /// Blocks until a reply is there.
    pub fn await_reply(&mut self) -> Result<Frame> {
        let start = Instant::now();
        loop {
            self.flush()?;
            if let Some(reply) = self.take_reply()? {
                return Ok(reply);
            }
            let Some(left) = PATIENCE.checked_sub(start.elapsed()) else {
                bail!("no reply within {PATIENCE:?}");
            };
            let timeout = left.try_into()?;
            retry_on_intr(|| poll(&mut [self.interest()], Some(&timeout)))?;
            self.fill()?;
        }
    }

    pub fn interest(&self) -> PollFd<'_> {
        let mut events = PollFlags::IN;
        events.set(PollFlags::OUT, !self.output.is_empty());
        PollFd::new(&self.socket, events)
    }
}
