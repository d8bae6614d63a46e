//! The producers, by group for transaction checks and by client id for replies.

use corestage_shards::{ClientId, Group};
use foldhash::HashMap;
use indexmap::IndexMap;

use super::{Member, Memberships};
use crate::clients::Peer;
use crate::model::limits::Limit;

#[derive(Default)]
pub struct Producers {
    groups: IndexMap<Group, ProducerGroup>,
    memberships: Memberships,
    /// The connections that use an id, oldest first, and in how many groups each does.
    by_client: HashMap<ClientId, IndexMap<Peer, usize>>,
}

#[derive(Default)]
struct ProducerGroup {
    members: IndexMap<Peer, Member>,
    picks: usize,
}

impl Producers {
    pub fn heartbeat(&mut self, peer: Peer, member: Member, group: Group) -> Result<(), Limit> {
        self.memberships.add(peer, &group)?;
        let connections = self.by_client.entry(member.client.id.clone()).or_default();
        *connections.entry(peer).or_default() += 1;
        let group = self.groups.entry(group).or_default();
        if let Some(earlier) = group.members.insert(peer, member) {
            self.release_id(peer, &earlier.client.id);
        }
        Ok(())
    }

    pub fn leave(&mut self, peer: Peer, name: &Group) {
        let Some(group) = self.groups.get_mut(name) else {
            return;
        };
        let Some(member) = group.members.swap_remove(&peer) else {
            return;
        };
        if group.members.is_empty() {
            self.groups.swap_remove(name);
        }
        self.memberships.remove(peer, name);
        self.release_id(peer, &member.client.id);
    }

    /// Takes a connection out of one of its groups, and says whether it was in any.
    pub fn leave_any(&mut self, peer: Peer) -> bool {
        let group = self.memberships.first(peer);
        group.map(|group| self.leave(peer, &group)).is_some()
    }

    /// One of the group's connections, each in turn.
    pub fn pick(&mut self, group: &Group) -> Option<Peer> {
        let group = self.groups.get_mut(group)?;
        group.picks = group.picks.wrapping_add(1);
        let picked = group.members.get_index(group.picks % group.members.len());
        picked.map(|(&peer, _)| peer)
    }

    /// The newest connection with this id: an older one is likely dead.
    pub fn find(&self, client: &ClientId) -> Option<Peer> {
        self.by_client.get(client)?.last().map(|(&peer, _)| peer)
    }

    pub fn groups(&self) -> impl ExactSizeIterator<Item = &Group> {
        self.groups.keys()
    }

    /// For a walk over the [places](crate::steps::places) of [`groups`](Self::groups).
    pub fn group_at(&self, place: usize) -> Option<(&Group, &IndexMap<Peer, Member>)> {
        let (name, group) = self.groups.get_index(place)?;
        Some((name, &group.members))
    }

    pub fn members(&self, group: &Group) -> Option<&IndexMap<Peer, Member>> {
        Some(&self.groups.get(group)?.members)
    }

    fn release_id(&mut self, peer: Peer, id: &ClientId) {
        let connections = self.by_client.get_mut(id);
        let connections = connections.expect("every member's id is indexed");
        connections[&peer] -= 1;
        if connections[&peer] == 0 {
            connections.shift_remove(&peer);
        }
        if connections.is_empty() {
            self.by_client.remove(id);
        }
    }
}
