//! A connection to a name server, with one request at a time.

use std::io;
use std::net::ToSocketAddrs;
use std::time::Duration;

use bytes::BytesMut;
use corestage_shards::runtime::{self, TcpStream};
use futures_lite::{AsyncReadExt, AsyncWriteExt};

use crate::protocol::{Envelope, Frame, Request};

pub(super) struct Connection {
    stream: TcpStream,
    input: BytesMut,
    opaque: i32,
}

impl Connection {
    pub async fn open(address: &str, timeout: Duration) -> io::Result<Self> {
        let address = address.to_owned();
        let mut connected = Err(io::Error::other("its name has no address"));
        for address in on_own_thread(move || address.to_socket_addrs()).await? {
            if connected.is_err() {
                connected = runtime::connect(address, timeout).await;
            }
        }
        Ok(Self {
            stream: connected?,
            input: BytesMut::new(),
            opaque: 0,
        })
    }

    pub async fn call(&mut self, request: &Request, timeout: Duration) -> io::Result<Frame> {
        self.opaque = self.opaque.wrapping_add(1);
        let mut output = Vec::new();
        request.encode(Envelope::call(self.opaque), &mut output);
        let exchange = async {
            self.stream.write_all(&output).await?;
            loop {
                let frame = self.read().await?;
                if frame.is_response() && frame.opaque() == self.opaque {
                    return Ok(frame);
                }
            }
        };
        runtime::timeout(timeout, exchange)
            .await
            .ok_or(io::ErrorKind::TimedOut)?
    }

    pub async fn closed(&mut self) {
        while self.read().await.is_ok() {}
    }

    async fn read(&mut self) -> io::Result<Frame> {
        let mut buffer = [0; 4096];
        loop {
            if let Some(frame) = Frame::decode(&mut self.input).map_err(io::Error::other)? {
                return Ok(frame);
            }
            match self.stream.read(&mut buffer).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                bytes => self.input.extend_from_slice(&buffer[..bytes]),
            }
        }
    }
}

/// Runs work that may block for seconds, such as a name look-up.
pub(super) async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (answer, answered) = futures_channel::oneshot::channel();
    std::thread::Builder::new().spawn(move || answer.send(work()).is_ok())?;
    answered.await.map_err(io::Error::other)?
}
