//! Brings sockets onto this core's executor.
//!
//! Bind listeners elsewhere and [adopt](adopt_listener) them: glommio's own `bind` sets SO_REUSEPORT,
//! which lets a second server silently take half of the connections.

#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::time::Duration;

use futures_lite::AsyncReadExt;

use super::disk::plain_error;
use super::stream::{TcpStream, adopt_stream};

pub struct TcpListener(glommio::net::TcpListener);

impl TcpListener {
    /// The next connection, on no executor yet: any core can [adopt](adopt_stream) it.
    pub async fn accept(&self) -> io::Result<std::net::TcpStream> {
        off_ring(self.0.accept().await.map_err(plain_error)?)
    }
}

pub fn adopt_listener(listener: std::net::TcpListener) -> TcpListener {
    // SAFETY: `into_raw_fd` gives up the ownership of a listening socket.
    TcpListener(unsafe { glommio::net::TcpListener::from_raw_fd(listener.into_raw_fd()) })
}

pub async fn connect(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let stream = glommio::net::TcpStream::connect_timeout(address, timeout).await;
    off_ring(stream.map_err(plain_error)?).map(adopt_stream)
}

/// Waits until a file that is no socket is readable. glommio offers that only as part of a socket's read.
pub(super) async fn readable(file: BorrowedFd<'_>) {
    // SAFETY: the stream is never dropped, so it does not close the descriptor, which outlives it.
    let mut stream =
        ManuallyDrop::new(unsafe { glommio::net::TcpStream::from_raw_fd(file.as_raw_fd()) });
    // The read fails as soon as it is tried, and the stream then owns no memory.
    let _not_a_socket = stream.read(&mut [0]).await;
}

pub(super) fn on_ring(socket: OwnedFd) -> glommio::net::TcpStream {
    // SAFETY: `into_raw_fd` gives up the ownership of the descriptor.
    unsafe { glommio::net::TcpStream::from_raw_fd(socket.into_raw_fd()) }
}

fn off_ring(stream: glommio::net::TcpStream) -> io::Result<std::net::TcpStream> {
    Ok(descriptor(&stream).try_clone_to_owned()?.into())
}

pub(super) fn descriptor(stream: &glommio::net::TcpStream) -> BorrowedFd<'_> {
    // SAFETY: `stream` owns the descriptor and outlives this borrow of it.
    unsafe { BorrowedFd::borrow_raw(stream.as_raw_fd()) }
}
