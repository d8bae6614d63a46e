//! Who is connected: producers, and consumers with their subscriptions.
//!
//! - The [`ClientRegistry`] lives on the control core and is the only writer. Every core has a [`Clients`], with
//!   a copy of what its pulls need and the way to the clients of its own connections.
//! - A connection's heartbeats, unregistrations and close reach the registry in the order they happened: each is
//!   handed over before its function first waits.

mod channel;
mod expected;
mod filters;
mod lookups;
pub mod members;
mod notices;
mod registry;
mod saved_file;
pub mod starts;
mod view;

use std::cell::RefCell;
use std::rc::Rc;

use corestage_shards::Group;
use corestage_shards::runtime::CoreId;
use foldhash::HashMap;

pub use self::channel::{
    ClientChannel, ClientReport, ConsumerOffsets, Notice, Question, ReplyMessage, notify,
};
pub use self::expected::{ConsumerNews, OnlineConsumers};
pub use self::filters::SavedFilters;
pub use self::lookups::OnlineGroup;
use self::members::Client;
pub use self::members::{MemberIds, Subscription, Subscriptions};
pub use self::registry::ClientRegistry;
use self::view::View;
use crate::auth::Principal;
use crate::model::{HeartbeatData, Result};
use crate::net::ConnectionId;
use crate::router::Router;

/// A connection, on whichever core. No other connection ever has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub core: CoreId,
    pub connection: ConnectionId,
}

pub struct Clients {
    router: Rc<Router>,
    view: RefCell<View>,
    /// The connections of this core that have sent a heartbeat.
    connections: RefCell<HashMap<Peer, Connected>>,
}

#[derive(Clone)]
pub struct Connected {
    pub channel: Rc<dyn ClientChannel>,
    /// That of its last heartbeat.
    pub who: Principal,
}

impl Clients {
    pub fn new(router: &Rc<Router>) -> Rc<Self> {
        router.provide(Self {
            router: router.clone(),
            view: RefCell::default(),
            connections: RefCell::default(),
        })
    }

    /// Enters an open connection of this core into its groups. One that is refused does not keep it
    /// from the others.
    pub async fn heartbeat(
        &self,
        peer: Peer,
        connected: Connected,
        client: Client,
        data: HeartbeatData,
    ) -> Result<()> {
        self.connections.borrow_mut().insert(peer, connected);
        let enter = async move |it: Rc<ClientRegistry>| it.heartbeat(peer, client, data).await;
        self.router.call_control(enter).await
    }

    pub async fn unregister(&self, peer: Peer, producer: Option<Group>, consumer: Option<Group>) {
        let leave =
            async move |it: Rc<ClientRegistry>| it.unregister(peer, producer, consumer).await;
        self.router.call_control(leave).await;
    }

    /// Call this on its own core for every connection that closes. A consumer that `was_cut_off` by a broker
    /// that stops still wants what is held for it.
    pub fn connection_closed(&self, peer: Peer, was_cut_off: bool) {
        if self.connections.borrow_mut().remove(&peer).is_some() {
            let close = async move |it: Rc<ClientRegistry>| it.close(peer, was_cut_off).await;
            drop(self.router.call_control(close));
        }
    }
}
