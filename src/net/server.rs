//! One core's accepted connections to one service.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::time::Duration;

use corestage_shards::runtime;
use corestage_shards::signal::Signal;
use foldhash::HashMap;
use futures_lite::future::or;

use super::connection::Phase;
use super::{Accepted, Connection, ConnectionId, ConnectionPermit, Memory, Service, driver};
use crate::tls::{Tls, Transport};

/// An idle connection is closed after between 1 and 1 + 1/this times the idle time. One sweep for
/// all is cheaper than a timer for each, which every read and write would have to move.
const SWEEPS_PER_IDLE_TIME: u32 = 8;

pub struct Server<S> {
    service: Rc<S>,
    tls: Tls,
    memory: Rc<Memory>,
    connections: RefCell<HashMap<ConnectionId, Rc<Connection>>>,
    draining: Cell<bool>,
    removed: Signal,
}

impl<S: Service> Server<S> {
    /// Connections with no traffic for `idle_time` are closed; zero means never.
    pub fn new(service: Rc<S>, idle_time: Duration, memory: Rc<Memory>, tls: Tls) -> Rc<Self> {
        let server = Rc::new(Self {
            service,
            tls,
            memory,
            connections: RefCell::default(),
            draining: Cell::new(false),
            removed: Signal::default(),
        });
        if !idle_time.is_zero() {
            runtime::spawn(Self::close_idle(Rc::downgrade(&server), idle_time));
        }
        server
    }

    /// Serves a socket on this core. During a drain it is closed instead.
    pub fn serve(self: &Rc<Self>, accepted: Accepted) {
        let connection = Connection::new(accepted.peer, accepted.local, self.memory.clone());
        // The 4.9 Java client notices a reset, but goes on waiting on a connection that the kernel has closed in order.
        let _only_delays_that_client = accepted.stream.set_resets_on_close(true);
        let (tls, socket) = (self.tls.clone(), accepted.stream);
        self.run(connection, accepted.permit, async move |connection| {
            let stream = tls
                .accept(runtime::adopt_stream(socket), connection.peer().ip())
                .await?;
            connection
                .has_checked_certificate
                .set(tls.has_checked_client(&stream));
            Some(stream)
        });
    }

    /// Serves a stream that `hops` servers have forwarded, as if it had these two ends.
    pub fn serve_forwarded(
        self: &Rc<Self>,
        stream: Transport,
        (peer, local): (SocketAddr, SocketAddr),
        hops: u8,
        permit: ConnectionPermit,
    ) -> Option<Rc<Connection>> {
        let mut connection = Connection::new(peer, local, self.memory.clone());
        connection.hops = hops;
        let id = connection.id();
        self.run(connection, permit, async |_| Some(stream));
        self.connection(id)
    }

    fn run(
        self: &Rc<Self>,
        connection: Connection,
        permit: ConnectionPermit,
        open: impl AsyncFnOnce(&Connection) -> Option<Transport> + 'static,
    ) {
        if self.draining.get() {
            return;
        }
        let (connection, server) = (Rc::new(connection), self.clone());
        self.connections
            .borrow_mut()
            .insert(connection.id(), connection.clone());
        runtime::spawn(async move {
            let stopped = async {
                connection.reached(Phase::Draining).await;
                None
            };
            match or(open(&connection), stopped).await {
                Some(stream) => driver::drive(stream, &connection, &server.service).await,
                None => {
                    connection.close();
                    server.service.closed(&connection);
                }
            }
            drop(permit);
            server.connections.borrow_mut().remove(&connection.id());
            server.removed.notify();
        });
    }

    /// Long polls do not count.
    pub fn requests_in_flight(&self) -> usize {
        self.connections
            .borrow()
            .values()
            .map(|it| it.in_flight())
            .sum()
    }

    /// Stops reading, and keeps every connection open until [`drain`](Self::drain). With `resets`, they then end with a reset.
    pub fn stop_reading(&self, resets: bool) {
        self.draining.set(true);
        self.each(|connection| {
            connection.resets.set(resets && connection.hops == 0);
            connection.begin_request();
            connection.advance(Phase::Draining);
        });
    }

    pub fn service(&self) -> &S {
        &self.service
    }

    pub fn connection(&self, id: ConnectionId) -> Option<Rc<Connection>> {
        self.connections.borrow().get(&id).cloned()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.memory.used_bytes()
    }

    pub fn connection_count(&self) -> usize {
        self.connections.borrow().len()
    }

    /// Stops reading, answers what is in flight, flushes, and closes every connection. Those that
    /// are not done after `patience` are cut off.
    pub async fn drain(&self, patience: Duration) {
        if !self.draining.get() {
            self.stop_reading(false);
        }
        self.each(Connection::end_request);
        let emptied = self.removed.until(|| self.connection_count() == 0);
        if runtime::timeout(patience, emptied).await.is_none() {
            let count = self.connection_count();
            tracing::warn!("cutting off {count} connections that were not done after {patience:?}");
            self.each(Connection::close);
        }
    }

    fn each(&self, visit: impl Fn(&Connection)) {
        self.connections
            .borrow()
            .values()
            .for_each(|connection| visit(connection));
    }

    async fn close_idle(server: Weak<Self>, idle_time: Duration) {
        loop {
            runtime::sleep(idle_time / SWEEPS_PER_IDLE_TIME).await;
            let Some(server) = server.upgrade() else {
                return;
            };
            server.each(|connection| {
                if connection.note_sweep() > SWEEPS_PER_IDLE_TIME {
                    tracing::debug!(peer = %connection.peer(), "closing an idle connection");
                    connection.close();
                }
            });
        }
    }
}
