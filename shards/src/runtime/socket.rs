//! Brings sockets onto this core's executor.
//!
//! Bind listeners elsewhere and [adopt](adopt_listener) them: glommio's own `bind` sets SO_REUSEPORT,
//! which lets a second server silently take half of the connections.

#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::future::poll_fn;
use std::io;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::AsyncReadExt;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::readiness::{Place, Readiness};
use super::stream::{TcpStream, adopt_stream};
use super::{Listener, Socket, backend};

/// It waits in the core's set. glommio would accept on the ring, where older kernels answer EAGAIN for the
/// non-blocking listener that glommio makes of it.
pub struct TcpListener {
    socket: Listener,
    readiness: Rc<Readiness>,
    /// Taken before the first accept.
    place: OnceCell<Place>,
}

impl TcpListener {
    /// The next connection, on no executor yet: any core can [adopt](adopt_stream) it.
    pub async fn accept(&self) -> io::Result<Socket> {
        let socket = match &self.socket {
            Listener::Kernel(socket) => socket,
            Listener::Backend(listener) => {
                let accepted = poll_fn(|context| listener.poll_accept(context)).await;
                return accepted.map(Socket::Backend);
            }
        };
        if self.place.get().is_none() {
            socket.set_nonblocking(true)?;
            let place = Place::take(socket.as_fd(), self.readiness.clone())?;
            self.place.get_or_init(|| place);
        }
        let incoming = &self.readiness.read;
        loop {
            poll_fn(|context| incoming.poll(context)).await;
            match socket.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => incoming.exhaust(),
                accepted => return Ok(accepted?.0.into()),
            }
        }
    }
}

impl Drop for TcpListener {
    fn drop(&mut self) {
        if let (Some(place), Listener::Kernel(socket)) = (self.place.take(), &self.socket) {
            place.leave(socket.as_fd());
        }
    }
}

pub fn adopt_listener(socket: Listener) -> TcpListener {
    TcpListener {
        socket,
        readiness: Rc::default(),
        place: OnceCell::new(),
    }
}

pub async fn connect(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    if let Some(backend) = backend::installed() {
        let socket = backend.connect(address, timeout).await?;
        return Ok(adopt_stream(Socket::Backend(socket)));
    }
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(&socket, &address) {
        Err(Errno::INPROGRESS) => {}
        begun => begun?,
    }
    let mut stream = adopt_stream(std::net::TcpStream::from(socket));
    let connected = poll_fn(|context| stream.poll_connected(context));
    let late = || io::Error::new(io::ErrorKind::TimedOut, "connection timed out");
    super::timeout(timeout, connected)
        .await
        .ok_or_else(late)??;
    Ok(stream)
}

/// Waits until a file that is no socket is readable. glommio's `PollableFd` would keep a waker for every
/// poll of this, and a socket's read keeps one.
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

pub(super) fn descriptor(stream: &glommio::net::TcpStream) -> BorrowedFd<'_> {
    // SAFETY: `stream` owns the descriptor and outlives this borrow of it.
    unsafe { BorrowedFd::borrow_raw(stream.as_raw_fd()) }
}
