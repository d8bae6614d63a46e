//! What is kept for a connection that does more than send.

use std::cell::Cell;
use std::rc::Rc;

use corestage_shards::signal::{Semaphore, Signal};

use super::Remoting;
use crate::broker;
use crate::clients::Peer;
use crate::net::Connection;

/// With this many handlers at work for a connection, or this many bytes of requests in their hands,
/// it is not read. Sends and pulls do not count.
const HANDLERS_MAX: usize = 256;
const HANDLER_BYTES_MAX: usize = 16 << 20;

pub(super) struct Session {
    pub client: Rc<broker::Session>,
    /// Answers that can fill a frame are prepared one at a time.
    pub bulky_answers: Semaphore,
    handlers: Cell<usize>,
    handler_bytes: Cell<usize>,
    handler_ended: Signal,
}

/// Counts one handler against its connection, until it is dropped.
pub(super) struct Running(pub Rc<Session>, usize);

impl Remoting {
    pub(super) fn session(&self, connection: &Rc<Connection>) -> Rc<Session> {
        let new = || {
            let peer = Peer {
                core: self.router.core(),
                connection: connection.id(),
            };
            let client = broker::Session::new(peer, connection.peer(), connection.clone());
            client.is_forwarded.set(connection.hops() > 0);
            Rc::new(Session {
                client,
                bulky_answers: Semaphore::new(1),
                handlers: Cell::new(0),
                handler_bytes: Cell::new(0),
                handler_ended: Signal::default(),
            })
        };
        self.sessions
            .borrow_mut()
            .entry(connection.id())
            .or_insert_with(new)
            .clone()
    }

    pub(super) fn end_session(&self, connection: &Connection) {
        let session = self.sessions.borrow_mut().remove(&connection.id());
        if let Some(session) = session {
            connection.reader().leave();
            self.broker.close_session(&session.client);
        }
    }
}

impl Session {
    pub fn begin_handler(self: &Rc<Self>, request_bytes: usize) -> Running {
        self.handlers.update(|count| count + 1);
        self.handler_bytes.update(|bytes| bytes + request_bytes);
        Running(self.clone(), request_bytes)
    }

    pub fn has_room(&self) -> bool {
        self.handlers.get() < HANDLERS_MAX && self.handler_bytes.get() < HANDLER_BYTES_MAX
    }

    pub async fn room(&self) {
        self.handler_ended.until(|| self.has_room()).await;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Self(session, request_bytes) = self;
        session.handlers.update(|count| count - 1);
        session.handler_bytes.update(|bytes| bytes - *request_bytes);
        session.handler_ended.notify();
    }
}
