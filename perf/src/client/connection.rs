//! A non-blocking socket with a buffer each way.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use corestage::protocol::Frame;
use corestage::protocol::signature::Credentials;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::tls::Tls;
use super::{Endpoint, PATIENCE};

thread_local! {
    /// Shared, so that ten thousand quiet connections need no buffers of their own.
    static READ_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 256 << 10]);
}

pub struct Connection {
    socket: TcpStream,
    tls: Option<Box<Tls>>,
    credentials: Option<&'static Credentials>,
    input: BytesMut,
    output: Vec<u8>,
    /// How much of `output` the socket has taken.
    written: usize,
}

impl Connection {
    pub fn open(server: impl Into<Endpoint>) -> Result<Self> {
        let Endpoint { address, security } = server.into();
        let mut socket = TcpStream::connect_timeout(&address, PATIENCE)
            .with_context(|| format!("cannot connect to {address}"))?;
        socket.set_nodelay(true)?;
        let tls = security.tls.then(|| Tls::handshake(&mut socket));
        let tls = tls.transpose()?.map(Box::new);
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            tls,
            credentials: security.credentials,
            input: BytesMut::new(),
            output: Vec::new(),
            written: 0,
        })
    }

    /// Queues the one request that `encode` appends, and signs it if there is an account.
    pub fn request(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        let start = self.output.len();
        encode(&mut self.output);
        if let Some(credentials) = self.credentials {
            credentials.sign_encoded(&mut self.output, start);
        }
    }

    /// Where requests are appended that need no further signing.
    pub fn output(&mut self) -> &mut Vec<u8> {
        &mut self.output
    }

    /// Writes as much as the socket takes now.
    pub fn flush(&mut self) -> Result<()> {
        match self.write_all() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => outcome.context("cannot write to the server")?,
        }
        if self.written * 2 >= self.output.len() {
            self.output.drain(..self.written);
            self.written = 0;
        }
        Ok(())
    }

    pub fn has_unsent(&self) -> bool {
        !self.output.is_empty() || self.tls.as_ref().is_some_and(|tls| tls.has_unsent())
    }

    fn write_all(&mut self) -> io::Result<()> {
        while self.written < self.output.len() {
            let rest = &self.output[self.written..];
            self.written += match &mut self.tls {
                Some(tls) => tls.write(&mut self.socket, rest)?,
                None => self.socket.write(rest)?,
            };
        }
        match &mut self.tls {
            Some(tls) => tls.send(&mut self.socket),
            None => Ok(()),
        }
    }

    /// Reads what has arrived.
    pub fn fill(&mut self) -> Result<()> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            match self.socket.read(buffer) {
                Ok(0) => bail!("the server closed the connection"),
                Ok(bytes) => match &mut self.tls {
                    Some(tls) => tls.decrypt(&buffer[..bytes], &mut self.input)?,
                    None => self.input.extend_from_slice(&buffer[..bytes]),
                },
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

    /// What has been read and not yet taken.
    pub fn input(&mut self) -> &mut BytesMut {
        &mut self.input
    }

    /// Blocks until a reply is there.
    pub fn await_reply(&mut self) -> Result<Frame> {
        self.flush()?;
        loop {
            match self.take_reply()? {
                Some(reply) => return Ok(reply),
                None => self.await_input()?,
            }
        }
    }

    /// Writes what it can, and blocks until the socket has moved.
    pub fn await_input(&mut self) -> Result<()> {
        self.flush()?;
        let timeout = PATIENCE.try_into()?;
        let ready = retry_on_intr(|| poll(&mut [self.interest()], Some(&timeout)))?;
        ensure!(ready > 0, "no reply within {PATIENCE:?}");
        self.fill()
    }

    pub fn interest(&self) -> PollFd<'_> {
        let mut events = PollFlags::IN;
        events.set(PollFlags::OUT, self.has_unsent());
        PollFd::new(&self.socket, events)
    }
}
