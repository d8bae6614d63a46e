//! Which connections of a group count as members, where several have one client id.
//!
//! - A client that has reconnected may leave a dead connection behind. So connections with one id
//!   are one member, until at least two have sent a heartbeat since the last of them joined.
//! - A client finds its share of the queues by the place of its id in the sorted list of members.
//!   Each connection with a shared id therefore gets a list in which that place is its own.
//! - A client asks any one broker for the list, so all must give it the same place. Places go by the
//!   client's IP address. Only within one address do they go by the order of joining, which may differ.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use corestage_shards::ClientId;
use foldhash::HashMap;

use super::Client;
use crate::clients::Peer;

#[derive(Default)]
pub(super) struct ClientIds {
    by_id: BTreeMap<ClientId, Connections>,
    /// The list that every asker gets until the next change, or `None` while an id is shared.
    common: OnceCell<Option<Arc<MemberIds>>>,
}

/// A group's members in the order of their ids. After a change every member asks for it, so they all get the same one.
#[derive(Default)]
pub struct MemberIds {
    ids: Vec<ClientId>,
    encoded: OnceLock<Bytes>,
}

#[derive(Default)]
struct Connections {
    /// In the order of their places.
    peers: Vec<Connection>,
    /// Those that prove nothing about how many clients have the id.
    seconds: HashMap<Peer, IpAddr>,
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
    pub fn heartbeat(&mut self, client: &Client, peer: Peer) -> Heard {
        let connections = self.by_id.entry(client.id.clone()).or_default();
        let (peers, ip) = (&mut connections.peers, client.address.ip());
        if client.may_be_second {
            if peers.is_empty() && connections.seconds.is_empty() {
                self.common.take();
            }
            return match connections.seconds.insert(peer, ip.to_canonical()) {
                None => Heard::Changed,
                Some(_) => Heard::NothingNew,
            };
        }
        let Some(Connection { is_heard, .. }) = peers.iter_mut().find(|it| it.peer == peer) else {
            peers.iter_mut().for_each(|it| it.is_heard = false);
            let (ip, is_heard) = (ip.to_canonical(), false);
            let place = peers.partition_point(|it| it.ip <= ip);
            peers.insert(place, Connection { peer, ip, is_heard });
            self.common.take();
            return Heard::Changed;
        };
        if std::mem::replace(is_heard, true) || !connections.is_shared() {
            return Heard::NothingNew;
        }
        self.common.take();
        match std::mem::replace(&mut connections.is_reported, true) {
            true => Heard::Changed,
            false => Heard::Shared,
        }
    }

    pub fn leave(&mut self, id: &ClientId, peer: Peer) {
        self.common.take();
        if let Some(connections) = self.by_id.get_mut(id) {
            connections.peers.retain(|it| it.peer != peer);
            connections.is_reported &= connections.peers.len() > 1;
            connections.seconds.remove(&peer);
            if connections.peers.is_empty() && connections.seconds.is_empty() {
                self.by_id.remove(id);
            }
        }
    }

    pub fn each_once(&self) -> impl Iterator<Item = &ClientId> {
        self.by_id.keys()
    }

    pub fn contains(&self, id: &ClientId) -> bool {
        self.by_id.contains_key(id)
    }

    pub fn shared(&self) -> impl Iterator<Item = &ClientId> {
        let shared = self.by_id.iter().filter(|(_, it)| it.is_shared());
        shared.map(|(id, _)| id)
    }

    pub fn live(&self, id: &ClientId) -> impl Iterator<Item = Peer> {
        self.by_id.get(id).into_iter().flat_map(Connections::live)
    }

    /// The members as `asker` must see them. A connection that is none of them may belong to any, so
    /// it gets each id once: its client then reads too much rather than too little.
    pub fn list_for(&self, asker: Peer) -> Arc<MemberIds> {
        let each_once = || MemberIds::new(self.by_id.keys().cloned().collect());
        let common = || self.shared().next().is_none().then(each_once);
        if let Some(common) = self.common.get_or_init(common) {
            return common.clone();
        }
        let has_asker = |it: &Connections| {
            it.seconds.contains_key(&asker) || it.peers.iter().any(|it| it.peer == asker)
        };
        if !self.by_id.values().any(has_asker) {
            return each_once();
        }
        let mut list = Vec::new();
        for (id, connections) in &self.by_id {
            let before = connections.place_of(asker).unwrap_or(0);
            for place in 0..connections.live().count().max(1) {
                list.push(match place < before {
                    true => sorting_before(id),
                    false => id.clone(),
                });
            }
        }
        list.sort();
        MemberIds::new(list)
    }
}

impl MemberIds {
    fn new(ids: Vec<ClientId>) -> Arc<Self> {
        let encoded = OnceLock::new();
        Arc::new(Self { ids, encoded })
    }

    /// What the first caller's `encode` made of it.
    pub fn encoded(&self, encode: impl FnOnce(&[ClientId]) -> Vec<u8>) -> Bytes {
        self.encoded
            .get_or_init(|| encode(&self.ids).into())
            .clone()
    }
}

impl Deref for MemberIds {
    type Target = [ClientId];

    fn deref(&self) -> &[ClientId] {
        &self.ids
    }
}

impl Connections {
    fn live(&self) -> impl Iterator<Item = Peer> {
        self.peers.iter().filter(|it| it.is_heard).map(|it| it.peer)
    }

    fn place_of(&self, asker: Peer) -> Option<usize> {
        let is_asker =
            |it: &Connection| it.peer == asker || self.seconds.get(&asker) == Some(&it.ip);
        self.peers
            .iter()
            .filter(|it| it.is_heard)
            .position(is_asker)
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
