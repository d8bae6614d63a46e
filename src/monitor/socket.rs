//! HTTP connections on this core's executor.
//!
//! - A client that is slow to ask or to read is cut off.
//! - When every seat is taken, the connection that has been quiet the longest gives up its own, so
//!   idle ones cannot keep a health check out.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use corestage_shards::runtime::{self, TcpStream};
use corestage_shards::signal::Signal;
use futures_lite::{AsyncRead, AsyncWrite, future};
use hyper::body::Incoming;
use hyper::rt::ReadBufCursor;
use hyper::server::conn::http1;
use hyper::service::service_fn;

use super::{JOB_PATIENCE, Site};

const CONNECTIONS_MAX: usize = 64;
/// The request line and the headers together.
const HEAD_BYTES_MAX: usize = 16 << 10;
/// The time that a client has to take one answer and send its next request.
const CLIENT_PATIENCE: Duration = Duration::from_secs(20);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(super) async fn accept(listener: TcpListener, site: Rc<Site>) {
    let listener = runtime::adopt_listener(listener);
    let mut leases: Vec<Weak<Lease>> = Vec::new();
    loop {
        runtime::yield_now().await;
        let stream = match listener.accept().await {
            Ok(stream) => stream,
            Err(error) => {
                tracing::warn!("cannot accept an HTTP connection: {error}");
                runtime::sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        leases.retain(|lease| lease.upgrade().is_some_and(|it| !it.is_over()));
        if leases.len() >= CONNECTIONS_MAX
            && let Some(quietest) = leases
                .iter()
                .filter_map(Weak::upgrade)
                .min_by_key(|lease| lease.until.get())
        {
            quietest.renew(Duration::ZERO);
        }
        let lease = Rc::new(Lease {
            until: Cell::new(Instant::now() + CLIENT_PATIENCE),
            changed: Signal::default(),
        });
        leases.push(Rc::downgrade(&lease));
        runtime::spawn_background(serve(runtime::adopt_stream(stream), lease, site.clone()));
    }
}

async fn serve(stream: TcpStream, lease: Rc<Lease>, site: Rc<Site>) {
    // A peer that has already reset the connection has no address.
    let Ok(peer) = stream.peer_addr() else {
        return;
    };
    let service = service_fn(|request: hyper::Request<Incoming>| {
        let (lease, site) = (lease.clone(), site.clone());
        async move {
            lease.renew(JOB_PATIENCE + CLIENT_PATIENCE);
            let reply = site.answer(peer.ip(), request.into_parts().0).await;
            lease.renew(CLIENT_PATIENCE);
            Ok::<_, Infallible>(reply)
        }
    });
    let conversation = async {
        let mut http = http1::Builder::new();
        // hyper's own timers must be `Send`, which this executor's are not. The lease stands in.
        http.header_read_timeout(None);
        http.max_buf_size(HEAD_BYTES_MAX).half_close(true);
        if let Err(error) = http.serve_connection(Socket(stream), service).await {
            tracing::debug!("an HTTP connection failed: {error}");
        }
    };
    future::or(lease.ended(), conversation).await;
}

/// How long a connection may stay.
struct Lease {
    until: Cell<Instant>,
    changed: Signal,
}

impl Lease {
    fn renew(&self, time: Duration) {
        self.until.set(Instant::now() + time);
        self.changed.notify();
    }

    fn is_over(&self) -> bool {
        self.until.get() <= Instant::now()
    }

    async fn ended(&self) {
        while !self.is_over() {
            let left = self.until.get().saturating_duration_since(Instant::now());
            runtime::timeout(left, self.changed.notified()).await;
        }
    }
}

struct Socket(TcpStream);

impl hyper::rt::Read for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        mut into: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let mut bytes = [0; 4096];
        let room = into.remaining().min(bytes.len());
        let count = ready!(Pin::new(&mut self.0).poll_read(context, &mut bytes[..room]))?;
        into.put_slice(&bytes[..count]);
        Poll::Ready(Ok(()))
    }
}

impl hyper::rt::Write for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_close(context)
    }
}
