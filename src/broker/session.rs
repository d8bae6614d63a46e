//! What the broker keeps for a client's connection. One that only sends needs none.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::rc::Rc;

use corestage_shards::Group;

use super::Broker;
use super::pull::ConnectionPulls;
use crate::clients::{ClientChannel, Peer};

pub struct Session {
    pub peer: Peer,
    /// The client's end.
    pub address: SocketAddr,
    pub(super) channel: Rc<dyn ClientChannel>,
    /// The groups that will be told to rebalance once a departed member's lock is free.
    pub(super) lock_reminders: RefCell<BTreeSet<Group>>,
    pub(super) pulls: ConnectionPulls,
}

impl Session {
    pub fn new(peer: Peer, address: SocketAddr, channel: Rc<dyn ClientChannel>) -> Rc<Self> {
        Rc::new(Self {
            peer,
            address,
            channel,
            lock_reminders: RefCell::default(),
            pulls: ConnectionPulls::default(),
        })
    }

    /// Once the broker has begun to stop, a front end waits for this before it closes the connection.
    pub async fn long_polls_answered(&self) {
        self.pulls.long_polls_answered().await;
    }
}

impl Broker {
    /// Call this once its connection has closed.
    pub fn close_session(&self, session: &Session) {
        self.clients
            .connection_closed(session.peer, self.is_stopping());
    }
}
