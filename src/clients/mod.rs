//! Who is connected: producers, and consumers with their subscriptions.
//!
//! - The [`ClientRegistry`] lives on the control core and is the only writer. Every core has a [`Clients`], with
//!   a copy of what its pulls need and the way to the clients of its own connections.
//! - A connection's heartbeats, unregistrations and close reach the registry in the order they happened: each is
//!   handed over before its function first waits.

mod channel;
mod disagreements;
mod filters;
pub mod members;
mod registry;
pub mod starts;
mod view;

use std::cell::RefCell;
use std::rc::Rc;

use corestage_shards::runtime::CoreId;
use corestage_shards::{ClientId, Group};
use foldhash::HashMap;

pub use self::channel::{
    ClientChannel, ClientReport, ConsumerOffsets, Notice, Question, ReplyMessage, notify,
};
pub use self::filters::SavedFilters;
use self::members::Client;
pub use self::members::{Subscription, Subscriptions};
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
    view: View,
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
            view: View::default(),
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
        let leave = move |it: &ClientRegistry| it.unregister(peer, producer, consumer);
        self.router.ask_control(leave).await;
    }

    /// Call this on its own core for every connection that closes. A consumer that `was_cut_off` by a broker
    /// that stops still wants what is held for it.
    pub fn connection_closed(&self, peer: Peer, was_cut_off: bool) {
        if self.connections.borrow_mut().remove(&peer).is_some() {
            let close = move |it: &ClientRegistry| it.close(peer, was_cut_off);
            drop(self.router.ask_control(close));
        }
    }

    /// One of the group's producers, each in turn.
    pub async fn pick_producer(&self, group: &Group) -> Option<Peer> {
        let group = group.clone();
        let pick = move |it: &ClientRegistry| it.producers.borrow_mut().pick(&group);
        self.router.ask_control(pick).await
    }

    /// All of the group's producers, in a random order.
    pub async fn producers_of(&self, group: &Group) -> Vec<Peer> {
        let group = group.clone();
        let list = move |it: &ClientRegistry| {
            Vec::from_iter(it.producers.borrow().members(group.as_str()).map(|it| it.0))
        };
        let mut peers = self.router.ask_control(list).await;
        fastrand::shuffle(&mut peers);
        peers
    }

    pub async fn find_producer(&self, client: ClientId) -> Option<Peer> {
        let find = move |it: &ClientRegistry| it.producers.borrow().find(&client);
        self.router.ask_control(find).await
    }
}
