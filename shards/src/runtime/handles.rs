//! Ports and connections that belong to no core yet, and so may be sent to any.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use super::backend::{BackendListener, BackendSocket};

/// An open port. [`adopt_listener`](super::adopt_listener) puts it on a core.
#[derive(Debug)]
pub enum Listener {
    Kernel(TcpListener),
    Backend(Arc<dyn BackendListener>),
}

/// A connection. [`adopt_stream`](super::adopt_stream) puts it on a core.
#[derive(Debug)]
pub enum Socket {
    Kernel(TcpStream),
    Backend(Arc<dyn BackendSocket>),
}

impl Listener {
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Kernel(listener) => listener.local_addr(),
            Self::Backend(listener) => Ok(listener.local_addr()),
        }
    }

    /// The port stays open until both are dropped.
    pub fn try_clone(&self) -> io::Result<Self> {
        match self {
            Self::Kernel(listener) => listener.try_clone().map(Self::Kernel),
            Self::Backend(listener) => Ok(Self::Backend(listener.clone())),
        }
    }
}

impl Socket {
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Kernel(socket) => socket.local_addr(),
            Self::Backend(socket) => Ok(socket.local_addr()),
        }
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Kernel(socket) => socket.peer_addr(),
            Self::Backend(socket) => Ok(socket.peer_addr()),
        }
    }

    pub fn set_nodelay(&self, is_on: bool) -> io::Result<()> {
        match self {
            Self::Kernel(socket) => socket.set_nodelay(is_on),
            Self::Backend(_) => Ok(()),
        }
    }

    /// With this on, the peer gets a reset when the socket is closed, as it is when the process dies.
    pub fn set_resets_on_close(&self, is_on: bool) -> io::Result<()> {
        let linger = is_on.then_some(Duration::ZERO);
        match self {
            Self::Kernel(socket) => Ok(rustix::net::sockopt::set_socket_linger(socket, linger)?),
            Self::Backend(_) => Ok(()),
        }
    }

    /// The connection stays open until both are dropped.
    pub fn try_clone(&self) -> io::Result<Self> {
        match self {
            Self::Kernel(socket) => socket.try_clone().map(Self::Kernel),
            Self::Backend(socket) => Ok(Self::Backend(socket.clone())),
        }
    }
}

impl From<TcpListener> for Listener {
    fn from(listener: TcpListener) -> Self {
        Self::Kernel(listener)
    }
}

impl From<TcpStream> for Socket {
    fn from(socket: TcpStream) -> Self {
        Self::Kernel(socket)
    }
}
