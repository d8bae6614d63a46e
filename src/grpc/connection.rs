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
use corestage_shards::signal::Signal;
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
use crate::net::{STUCK_BYTES, STUCK_TIME};
use crate::replication::Forwarded;
use crate::tls::Transport;

/// Calls in progress on one connection. A push consumer keeps one waiting for each queue of an ordered topic.
const CALLS_MAX: usize = 1024;
const HEADERS_BYTES_MAX: u32 = 16 << 10;
/// How long a stop waits for the calls in progress.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a client has to confirm that it was sent away. Until then it may still begin calls.
const GO_AWAY_PATIENCE: Duration = Duration::from_millis(500);
/// A client that shares its connection with others counts as gone after this silence.
const CLIENT_SILENCE_MAX: Duration = Duration::from_secs(120);

pub struct Connection {
    pub grpc: Rc<Grpc>,
    pub peer: SocketAddr,
    /// Another member has passed it on.
    pub is_forwarded: bool,
    pub is_sent_away: Cell<bool>,
    sent_away: Signal,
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

/// Sends the client away once `misplaced` resolves, or the broker stops.
pub async fn serve(
    grpc: &Rc<Grpc>,
    stream: Transport,
    client: Forwarded,
    misplaced: impl Future<Output = ()>,
) {
    let (traffic, peer) = (Rc::<Traffic>::default(), client.client);
    let connection = Rc::new(Connection {
        grpc: grpc.clone(),
        peer,
        is_forwarded: client.hops > 0,
        is_sent_away: Cell::new(false),
        sent_away: Signal::default(),
        reader: grpc.memory.new_reader(),
        clients: RefCell::default(),
        dialled: RefCell::default(),
        window: Window::new(grpc.memory.clone()),
        pings: Pings::default(),
        is_closed: Cell::new(false),
        calls: Cell::new(0),
    });
    let talk = async {
        if let Err(error) = connection.talk(Socket::new(stream, traffic.clone())).await {
            tracing::debug!(%peer, "a gRPC connection failed: {error}");
        }
    };
    let stopped = async {
        or(grpc.broker.stopping(), misplaced).await;
        connection.is_sent_away.set(true);
        connection.sent_away.notify();
        (connection.clients.borrow().values()).for_each(|it| it.session.send_away());
        let answered = async {
            runtime::sleep(GO_AWAY_PATIENCE).await;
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
    pub async fn sent_away(&self) {
        self.sent_away.until(|| self.is_sent_away.get()).await;
    }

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
        let (mut window_bytes, mut has_said_so) = (self.window.bytes(), false);
        loop {
            let has_changed = || self.window.bytes() != window_bytes;
            let changed = async {
                let is_due = || self.is_sent_away.get() && !has_said_so;
                or(
                    self.window.changed.until(has_changed),
                    self.sent_away.until(is_due),
                )
                .await;
                None
            };
            let Some(accepted) = or(changed, async { Some(http2.accept().await) }).await else {
                if self.is_sent_away.get() && !std::mem::replace(&mut has_said_so, true) {
                    http2.graceful_shutdown();
                }
                window_bytes = self.window.bytes();
                http2.set_target_window_size(window_bytes);
                continue;
            };
            let Some((request, mut respond)) = accepted.transpose()? else {
                return Ok(());
            };
            if self.calls.get() >= 2 * CALLS_MAX {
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
