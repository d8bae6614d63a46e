//! A connected socket. It is read and written with plain system calls, when the core's set says so.

use std::io;
use std::net::Shutdown;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures_lite::{AsyncRead, AsyncWrite};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::Socket;
use super::readiness::{Direction, Place, Readiness};

pub struct TcpStream {
    socket: Socket,
    readiness: Rc<Readiness>,
    /// Taken when the socket first has to wait.
    place: Option<Place>,
}

/// Puts a connected socket on this core.
pub fn adopt_stream(socket: impl Into<Socket>) -> TcpStream {
    TcpStream {
        socket: socket.into(),
        readiness: Rc::default(),
        place: None,
    }
}

impl TcpStream {
    /// For a socket that has begun to connect.
    pub(super) fn poll_connected(&mut self, context: &Context<'_>) -> Poll<io::Result<()>> {
        let (Socket::Kernel(socket), readiness) = (&self.socket, &self.readiness) else {
            return Poll::Ready(Ok(()));
        };
        let check = || {
            rustix::net::sockopt::socket_error(socket)??;
            match rustix::net::getpeername(socket) {
                Err(Errno::NOTCONN) => Err(Errno::AGAIN),
                peer => peer.map(|_| 0),
            }
        };
        let parts = (socket, readiness, &mut self.place);
        Self::poll_io(parts, context, &readiness.write, check).map_ok(drop)
    }

    fn poll_io(
        (socket, readiness, place): (&std::net::TcpStream, &Rc<Readiness>, &mut Option<Place>),
        context: &Context<'_>,
        direction: &Direction,
        mut attempt: impl FnMut() -> Result<usize, Errno>,
    ) -> Poll<io::Result<usize>> {
        while direction.poll(context).is_ready() {
            match attempt() {
                Err(Errno::AGAIN) => direction.exhaust(),
                Err(Errno::INTR) => {}
                result => return Poll::Ready(Ok(result?)),
            }
        }
        if place.is_none() {
            *place = Some(Place::take(socket.as_fd(), readiness.clone())?);
        }
        Poll::Pending
    }
}

impl Drop for TcpStream {
    fn drop(&mut self) {
        if let (Some(place), Socket::Kernel(socket)) = (self.place.take(), &self.socket) {
            place.leave(socket.as_fd());
        }
    }
}

/// For its addresses and options.
impl Deref for TcpStream {
    type Target = Socket;

    fn deref(&self) -> &Self::Target {
        &self.socket
    }
}

impl AsyncRead for TcpStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let Self {
            socket,
            readiness,
            place,
        } = self.get_mut();
        let socket = match &*socket {
            Socket::Kernel(socket) => socket,
            Socket::Backend(socket) => return socket.poll_read(context, buffer),
        };
        let receive = || Ok(rustix::net::recv(socket, &mut *buffer, RecvFlags::DONTWAIT)?.0);
        let read = Self::poll_io(
            (socket, readiness, place),
            context,
            &readiness.read,
            receive,
        );
        if matches!(read, Poll::Ready(Ok(bytes)) if (1..buffer.len()).contains(&bytes)) {
            readiness.note_short_read();
        }
        read
    }
}

impl AsyncWrite for TcpStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self {
            socket,
            readiness,
            place,
        } = self.get_mut();
        let socket = match &*socket {
            Socket::Kernel(socket) => socket,
            Socket::Backend(socket) => return socket.poll_write(context, bytes),
        };
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let send = || rustix::net::send(socket, bytes, flags);
        Self::poll_io((socket, readiness, place), context, &readiness.write, send)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A reset would drop what has yet to be sent.
        self.socket.set_resets_on_close(false)?;
        Poll::Ready(match &self.socket {
            Socket::Kernel(socket) => socket.shutdown(Shutdown::Write),
            Socket::Backend(socket) => socket.end_output(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;
    use std::time::Duration;

    use futures_lite::future::{poll_once, zip};
    use futures_lite::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::runtime::io_backend::on_each_backend;
    use crate::runtime::{block_on, blocking, connect};

    fn pair() -> (std::net::TcpStream, std::net::TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (listener.accept().unwrap().0, peer)
    }

    /// What a stream reads if it is already waiting when `send` runs.
    fn read_after_waiting(send: impl FnOnce(std::net::TcpStream)) -> Vec<u8> {
        let (ours, peer) = pair();
        let read = block_on(async {
            let (mut stream, mut read) = (adopt_stream(ours), Vec::new());
            assert!(poll_once(stream.read(&mut [0; 8])).await.is_none());
            send(peer);
            stream.read_to_end(&mut read).await.unwrap();
            read
        });
        read.unwrap()
    }

    #[test]
    fn an_end_that_comes_with_the_last_bytes_is_seen() {
        on_each_backend(|| {
            let read = read_after_waiting(|mut peer| peer.write_all(b"last").unwrap());
            assert_eq!(read, b"last");
        });
    }

    #[test]
    fn urgent_data_does_not_hide_what_follows_it() {
        on_each_backend(|| {
            let (ours, mut peer) = pair();
            let read = block_on(async {
                let (mut stream, mut read) = (adopt_stream(ours), [0; 11]);
                assert!(poll_once(stream.read(&mut read)).await.is_none());
                peer.set_nodelay(true).unwrap();
                peer.write_all(b"before").unwrap();
                rustix::net::send(&peer, b"!", SendFlags::OOB).unwrap();
                peer.write_all(b"after").unwrap();
                stream.read_exact(&mut read).await.unwrap();
                read
            });
            assert_eq!(&read.unwrap(), b"beforeafter");
        });
    }

    #[test]
    fn a_write_that_filled_the_socket_goes_on_when_the_peer_reads() {
        on_each_backend(|| {
            let (ours, mut peer) = pair();
            let (sent, received) = block_on(async {
                let (mut stream, mut sent) = (adopt_stream(ours), 0);
                while let Some(written) = poll_once(stream.write(&[7; 1 << 16])).await {
                    sent += written.unwrap();
                }
                let finish = async {
                    stream.write_all(b"end").await.unwrap();
                    stream.close().await.unwrap();
                    sent + 3
                };
                zip(finish, blocking(move || peer.read_to_end(&mut Vec::new()))).await
            })
            .unwrap();
            assert_eq!(received.unwrap(), sent);
        });
    }

    #[test]
    fn a_socket_can_be_adopted_again_through_another_descriptor() {
        on_each_backend(|| {
            let (ours, mut peer) = pair();
            let read = block_on(async {
                let mut read = [0; 2];
                let mut first = adopt_stream(ours.try_clone().unwrap());
                assert!(poll_once(first.read(&mut read)).await.is_none());
                drop(first);
                peer.write_all(b"a").unwrap();
                // The set is asked meanwhile, and must not report the socket that has left it.
                blocking(|| ()).await;
                let mut second = adopt_stream(ours);
                let late = async { peer.write_all(b"b").unwrap() };
                zip(second.read_exact(&mut read), late).await.0.unwrap();
                read
            });
            assert_eq!(&read.unwrap(), b"ab");
        });
    }

    #[test]
    fn a_connection_is_made_or_refused_or_times_out() {
        on_each_backend(|| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = listener.local_addr().unwrap();
            // The kernel then keeps one connection waiting, and ignores the others.
            rustix::net::listen(&listener, 0).unwrap();
            let errors = block_on(async {
                let mut stream = connect(address, Duration::MAX).await.unwrap();
                stream.write_all(b"a").await.unwrap();
                let ignored = loop {
                    if let Err(error) = connect(address, Duration::from_millis(5)).await {
                        break error;
                    }
                };
                listener.accept().unwrap().0.read_exact(&mut [0]).unwrap();
                rustix::net::shutdown(&listener, rustix::net::Shutdown::Read).unwrap();
                let refused = connect(address, Duration::MAX).await.err().unwrap();
                [ignored.kind(), refused.kind()]
            });
            let expected = [io::ErrorKind::TimedOut, io::ErrorKind::ConnectionRefused];
            assert_eq!(errors.unwrap(), expected);
        });
    }
}
