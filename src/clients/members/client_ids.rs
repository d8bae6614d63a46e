//! Which connections of a group count as members, where several have one client id.
//!
//! - A client that has reconnected may leave a dead connection behind. So connections with one id
//!   are one member, until at least two have sent a heartbeat since the last of them joined.
//! - A client finds its share of the queues by the place of its id in the sorted list of members.
//!   Each connection with a shared id therefore gets a list in which that place is its own.
//! - A client asks any one broker for the list, so all must give it the same place. Places go by the
//!   client's IP address. Only within one address do they go by the order of joining, which may differ.

use std::net::IpAddr;

use corestage_shards::ClientId;
use indexmap::IndexMap;

use crate::clients::Peer;

#[derive(Default)]
pub(super) struct ClientIds(IndexMap<ClientId, Connections>);

#[derive(Default)]
struct Connections {
    /// In the order of their places.
    peers: Vec<Connection>,
    is_reported: bool,
}

struct Connection {
    peer: Peer,
    ip: IpAddr,
    /// Since the last connection with this id joined.
    is_heard: bool,
}

/// What a heartbeat did to the list of members.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Heard {
    NothingNew,
    Changed,
    /// It changed, and showed for the first time that the id is shared.
    Shared,
}

impl ClientIds {
    pub fn heartbeat(&mut self, id: &ClientId, peer: Peer, ip: IpAddr) -> Heard {
        let connections = self.0.entry(id.clone()).or_default();
        let peers = &mut connections.peers;
        let Some(Connection { is_heard, .. }) = peers.iter_mut().find(|it| it.peer == peer) else {
            peers.iter_mut().for_each(|it| it.is_heard = false);
            let (ip, is_heard) = (ip.to_canonical(), false);
            let place = peers.partition_point(|it| it.ip <= ip);
            peers.insert(place, Connection { peer, ip, is_heard });
            return Heard::Changed;
        };
        if std::mem::replace(is_heard, true) || !connections.is_shared() {
            Heard::NothingNew
        } else if std::mem::replace(&mut connections.is_reported, true) {
            Heard::Changed
        } else {
            Heard::Shared
        }
    }

    pub fn leave(&mut self, id: &ClientId, peer: Peer) {
        if let Some(connections) = self.0.get_mut(id) {
            connections.peers.retain(|it| it.peer != peer);
            connections.is_reported &= connections.peers.len() > 1;
            if connections.peers.is_empty() {
                self.0.swap_remove(id);
            }
        }
    }

    pub fn shared(&self) -> impl Iterator<Item = &ClientId> {
        let shared = self.0.iter().filter(|(_, it)| it.is_shared());
        shared.map(|(id, _)| id)
    }

    pub fn live(&self, id: &ClientId) -> impl Iterator<Item = Peer> {
        self.0.get(id).into_iter().flat_map(Connections::live)
    }

    /// The members as `asker` must see them. A connection that is none of them may belong to any, so
    /// it gets each id once: its client then reads too much rather than too little.
    pub fn list_for(&self, asker: Peer) -> Vec<ClientId> {
        let has_asker = |it: &Connections| it.peers.iter().any(|it| it.peer == asker);
        if !self.0.values().any(has_asker) {
            return self.0.keys().cloned().collect();
        }
        let mut list = Vec::new();
        for (id, connections) in &self.0 {
            let before = connections.live().position(|it| it == asker).unwrap_or(0);
            for place in 0..connections.live().count().max(1) {
                list.push(match place < before {
                    true => sorting_before(id),
                    false => id.clone(),
                });
            }
        }
        list
    }
}

impl Connections {
    fn live(&self) -> impl Iterator<Item = Peer> {
        self.peers.iter().filter(|it| it.is_heard).map(|it| it.peer)
    }

    fn is_shared(&self) -> bool {
        self.live().nth(1).is_some()
    }
}

/// A prefix sorts first in every language, and keeps the address that some strategies read from an id.
fn sorting_before(id: &ClientId) -> ClientId {
    let mut characters = id.as_str().chars();
    characters.next_back();
    ClientId::new(characters.as_str())
}
