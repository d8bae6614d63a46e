//! The producers, by group for transaction checks and by client id for replies.

use std::hash::Hash;
use std::time::{Duration, Instant};

use corestage_shards::{ClientId, Group};
use foldhash::HashMap;
use indexmap::IndexMap;

use super::{Member, Memberships};
use crate::model::limits::Limit;

pub struct Producers<P> {
    groups: HashMap<Group, ProducerGroup<P>>,
    memberships: Memberships<P>,
    /// The connections that use an id, oldest first, and in how many groups each does.
    by_client: HashMap<ClientId, IndexMap<P, usize>>,
}

struct ProducerGroup<P> {
    members: IndexMap<P, Member>,
    picks: usize,
}

impl<P> Default for Producers<P> {
    fn default() -> Self {
        Self {
            groups: HashMap::default(),
            memberships: Memberships::default(),
            by_client: HashMap::default(),
        }
    }
}

impl<P: Copy + Eq + Hash> Producers<P> {
    pub fn heartbeat(&mut self, peer: P, member: Member, group: Group) -> Result<(), Limit> {
        self.memberships.add(peer, &group)?;
        let connections = self.by_client.entry(member.client.id.clone()).or_default();
        *connections.entry(peer).or_default() += 1;
        let group = self.groups.entry(group).or_insert_with(|| ProducerGroup {
            members: IndexMap::new(),
            picks: 0,
        });
        if let Some(earlier) = group.members.insert(peer, member) {
            self.release_id(peer, &earlier.client.id);
        }
        Ok(())
    }

    pub fn leave(&mut self, peer: P, name: &Group) {
        let Some(group) = self.groups.get_mut(name) else {
            return;
        };
        let Some(member) = group.members.swap_remove(&peer) else {
            return;
        };
        if group.members.is_empty() {
            self.groups.remove(name);
        }
        self.memberships.remove(peer, name);
        self.release_id(peer, &member.client.id);
    }

    pub fn close(&mut self, peer: P) {
        for group in self.memberships.of(peer) {
            self.leave(peer, &group);
        }
    }

    pub fn expire(&mut self, now: Instant, patience: Duration) {
        let mut silent = Vec::new();
        for (name, group) in &self.groups {
            let members = group.members.iter();
            let members = members.filter(|(_, member)| member.is_silent(now, patience));
            silent.extend(members.map(|(&peer, _)| (peer, name.clone())));
        }
        for (peer, group) in silent {
            self.leave(peer, &group);
        }
    }

    /// One of the group's connections, each in turn.
    pub fn pick(&mut self, group: &Group) -> Option<P> {
        let group = self.groups.get_mut(group)?;
        group.picks = group.picks.wrapping_add(1);
        let picked = group.members.get_index(group.picks % group.members.len());
        picked.map(|(&peer, _)| peer)
    }

    /// The newest connection with this id: an older one is likely dead.
    pub fn find(&self, client: &ClientId) -> Option<P> {
        self.by_client.get(client)?.last().map(|(&peer, _)| peer)
    }

    pub fn groups(&self) -> impl ExactSizeIterator<Item = &Group> {
        self.groups.keys()
    }

    /// Empty for a group that has none.
    pub fn members(&self, group: &str) -> impl Iterator<Item = (P, &Member)> + use<'_, P> {
        let members = self.groups.get(group).into_iter();
        let members = members.flat_map(|group| &group.members);
        members.map(|(&peer, member)| (peer, member))
    }

    fn release_id(&mut self, peer: P, id: &ClientId) {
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
