//! One HTTP/2 connection, from its handshake to its end.
//!
//! - A call counts until its handler has ended, also if the client has reset its stream. So a flood of resets gains nothing.
//! - A connection is closed if it is idle, or if it keeps buffers that others wait for and does not take its answers.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use corestage_shards::{ClientId, Reader, runtime};
use foldhash::HashMap;
use futures_lite::future::or;
use h2::Reason;

use super::client::Client;
use super::messages::Endpoints;
use super::pings::Pings;
use super::socket::{Socket, Traffic};
use super::window::{CALL_WINDOW_BYTES, Window};
use super::{Grpc, dispatch};
use crate::net::{Accepted, STUCK_BYTES, STUCK_TIME};

/// Calls in progress on one connection. A push consumer keeps one waiting for each queue of an ordered topic.
const CALLS_MAX: usize = 1024;
const HEADERS_BYTES_MAX: u32 = 16 << 10;
/// How long a stop waits for the calls in progress.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A client that shares its connection with others counts as gone after this silence.
const CLIENT_SILENCE_MAX: Duration = Duration::from_secs(120);

pub struct Connection {
    pub grpc: Rc<Grpc>,
    pub peer: SocketAddr,
    pub reader: Arc<Reader>,
    /// An SDK has a connection for each client, but a proxy may put many on one.
    pub clients: RefCell<HashMap<ClientId, Rc<Client>>>,
    /// Of its last query for a route, which an SDK sends to the endpoint that it was given.
    pub dialled: RefCell<Option<Endpoints>>,
    pub window: Window,
    pub pings: Pings,
    pub is_closed: Cell<bool>,
    calls: Cell<usize>,
}

pub async fn serve(grpc: Rc<Grpc>, accepted: Accepted) {
    let (socket, peer, _permit) = accepted.into_parts();
    let (traffic, broker) = (Rc::<Traffic>::default(), &grpc.broker);
    let connection = Rc::new(Connection {
        grpc: grpc.clone(),
        peer,
        reader: grpc.memory.new_reader(),
        clients: RefCell::default(),
        dialled: RefCell::default(),
        window: Window::new(grpc.memory.clone()),
        pings: Pings::default(),
        is_closed: Cell::new(false),
        calls: Cell::new(0),
    });
    let talk = async {
        let tls = &grpc.router.security.tls;
        let transport = tls.accept_http2(runtime::adopt_stream(socket), peer.ip());
        if let Some(transport) = transport.await
            && let Err(error) = connection
                .talk(Socket::new(transport, traffic.clone()))
                .await
        {
            tracing::debug!(%peer, "a gRPC connection failed: {error}");
        }
    };
    let stopped = async {
        broker.stopping().await;
        let answered = async {
            while connection.calls.get() > 0 || connection.reader.charged_bytes() > 0 {
                runtime::sleep(Duration::from_millis(10)).await;
            }
        };
        runtime::timeout(DRAIN_TIMEOUT, answered).await;
    };
    grpc.connections.update(|count| count + 1);
    or(talk, or(connection.watch(&traffic), stopped)).await;
    grpc.connections.update(|count| count - 1);
    connection.is_closed.set(true);
    for client in connection.clients.take().into_values() {
        client.leave(false);
    }
}

impl Connection {
    async fn talk(self: &Rc<Self>, socket: Socket) -> Result<(), h2::Error> {
        let mut http2 = h2::server::Builder::new()
            .max_concurrent_streams(CALLS_MAX as u32)
            .initial_window_size(CALL_WINDOW_BYTES)
            .initial_connection_window_size(self.window.bytes())
            .max_header_list_size(HEADERS_BYTES_MAX)
            .handshake(socket)
            .await?;
        let line = http2.ping_pong().expect("it is taken only here");
        or(self.accept_calls(http2), self.pings.run(line)).await
    }

    async fn accept_calls(
        self: &Rc<Self>,
        mut http2: h2::server::Connection<Socket, Bytes>,
    ) -> Result<(), h2::Error> {
        let mut window_bytes = self.window.bytes();
        loop {
            let has_changed = || self.window.bytes() != window_bytes;
            let changed = async {
                self.window.changed.until(has_changed).await;
                None
            };
            let Some(accepted) = or(changed, async { Some(http2.accept().await) }).await else {
                window_bytes = self.window.bytes();
                http2.set_target_window_size(window_bytes);
                continue;
            };
            let Some((request, mut respond)) = accepted.transpose()? else {
                return Ok(());
            };
            if self.calls.get() >= 2 * CALLS_MAX || self.grpc.broker.is_stopping() {
                respond.send_reset(Reason::REFUSED_STREAM);
            } else {
                self.calls.update(|count| count + 1);
                let own = self.clone();
                runtime::spawn(async move {
                    dispatch::serve(&own, request, respond).await;
                    own.calls.update(|count| count - 1);
                });
            }
            runtime::yield_if_needed().await;
        }
    }

    /// Resolves when the connection should be closed.
    async fn watch(&self, traffic: &Traffic) {
        let (mut active, mut owed_bytes) = (Instant::now(), 0);
        loop {
            runtime::sleep(STUCK_TIME).await;
            let (read, written) = (traffic.read.take(), traffic.written.take());
            let idle_max = self.grpc.broker.config().server_channel_max_idle_time;
            if read + written > 0 {
                active = Instant::now();
            } else if !idle_max.is_zero() && active.elapsed() > idle_max {
                return tracing::debug!(peer = %self.peer, "closing an idle connection");
            }
            if written < STUCK_BYTES.min(owed_bytes) && self.grpc.memory.is_short_for_replies() {
                return tracing::warn!(peer = %self.peer, "closing a gRPC connection that does not read its answers");
            }
            owed_bytes = self.reader.charged_bytes();
            let is_gone = |_: &ClientId, it: &mut Rc<Client>| it.silence() > CLIENT_SILENCE_MAX;
            let gone = Vec::from_iter(self.clients.borrow_mut().extract_if(is_gone));
            gone.into_iter().for_each(|(_, client)| client.leave(false));
        }
    }
}
