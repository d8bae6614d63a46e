//! What the broker keeps for a client's connection. One that only sends needs none.

use std::net::SocketAddr;
use std::rc::Rc;

use super::Broker;
use super::pull::Puller;
use crate::clients::{ClientChannel, Peer};

pub struct Session {
    pub peer: Peer,
    /// The client's end.
    pub address: SocketAddr,
    pub(super) channel: Rc<dyn ClientChannel>,
    pub(super) puller: Puller,
}

impl Session {
    pub fn new(peer: Peer, address: SocketAddr, channel: Rc<dyn ClientChannel>) -> Rc<Self> {
        Rc::new(Self {
            peer,
            address,
            channel,
            puller: Puller::default(),
        })
    }
}

impl Broker {
    /// Call this once its connection has closed.
    pub fn close_session(&self, session: &Session) {
        session.puller.leave();
        self.clients
            .connection_closed(session.peer, self.is_stopping());
    }
}
