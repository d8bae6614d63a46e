//! One consumer group that is online.
//!
//! - Each member has the subscriptions of its own last heartbeat. The group's are made from those.
//! - Unless the group is marked as mismatched, all of its members have the same interest.

use std::sync::Arc;

use corestage_shards::{ClientId, Group};
use indexmap::IndexMap;

use super::Member;
use super::client_ids::ClientIds;
use super::interest::{Interest, Mismatch};
use super::subscriptions::{MemberSubscriptions, Subscriptions};
use crate::clients::Peer;
use crate::model::{ConsumeFromWhere, ConsumeType, excerpt};

/// The most addresses that one warning names.
const ADDRESSES_SHOWN_MAX: usize = 5;

#[derive(Default)]
pub struct ConsumerGroup {
    /// From the latest heartbeat.
    pub consume_type: Option<ConsumeType>,
    pub consume_from_where: Option<ConsumeFromWhere>,
    pub(super) members: IndexMap<Peer, Consumer>,
    pub(super) client_ids: ClientIds,
    subscriptions: Arc<Subscriptions>,
    is_mismatched: bool,
}

pub(super) struct Consumer {
    pub member: Member,
    pub subscriptions: Arc<MemberSubscriptions>,
    pub interest: Interest,
    pub bytes: usize,
}

impl ConsumerGroup {
    /// Every connection, also one that a client may have left behind.
    pub fn members(&self) -> impl ExactSizeIterator<Item = (Peer, &Member)> {
        self.members.iter().map(|(&peer, it)| (peer, &it.member))
    }

    /// The list by which `asker` is to share out the queues.
    pub fn client_ids_for(&self, asker: Peer) -> Vec<ClientId> {
        self.client_ids.list_for(asker)
    }

    /// The ids that several live connections have.
    pub fn shared_ids(&self) -> impl Iterator<Item = &ClientId> {
        self.client_ids.shared()
    }

    /// The warning about the live connections that have this one id.
    pub(super) fn shared_id(&self, group: &Group, id: &ClientId) -> String {
        let address = |peer| self.members[&peer].member.client.address;
        let addresses = Vec::from_iter(self.client_ids.live(id).map(address));
        format!(
            "{} consumers of the group {group} have the same client id {:?}, among them those at {:?}. \
             The broker gives each its own queues, but cannot tell their queue locks apart; \
             give each an instanceName of its own",
            addresses.len(),
            excerpt(id.as_str()),
            &addresses[..addresses.len().min(ADDRESSES_SHOWN_MAX)],
        )
    }

    /// Every topic that a member subscribes to.
    pub fn subscriptions(&self) -> &Arc<Subscriptions> {
        &self.subscriptions
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = &Subscriptions> {
        self.members.values().map(|it| &it.subscriptions.table)
    }

    /// Whether its members subscribe differently. Those that all broadcast share nothing, and may.
    pub fn is_mismatched(&self) -> bool {
        self.is_mismatched && !self.subscriptions.is_broadcasting()
    }

    /// How the first member differs from another, if it does.
    pub fn mismatch(&self, name: &Group) -> Option<Mismatch> {
        let mut members = self.members.values();
        let first = members.next().filter(|_| self.is_mismatched())?;
        let other = members.find(|other| other.interest != first.interest)?;
        Some(first.mismatch_with(other, name))
    }

    /// Takes up that `peer` has joined, left or changed. A mismatch is given once, and again only
    /// after the members have agreed in between.
    pub(super) fn rebuild(&mut self, name: &Group, peer: Peer) -> Option<Mismatch> {
        let (this, was_mismatched) = (self.members.get(&peer), self.is_mismatched);
        let was_reported = self.is_mismatched();
        let mut others = self.members.iter().filter(|it| *it.0 != peer);
        let other = others.next().map(|(_, other)| other);
        let differs = |it: &Consumer| other.is_some_and(|other| other.interest != it.interest);
        self.is_mismatched =
            this.is_some_and(differs) || (was_mismatched && others.any(|(_, it)| differs(it)));
        // Where all agree, the work does not grow with the group.
        let is_uniform = !was_mismatched && !self.is_mismatched && self.members.len() > 1;
        self.subscriptions = Arc::new(match is_uniform {
            true => {
                let own = this.map(|it| &it.subscriptions.table);
                Subscriptions::union([&*self.subscriptions].into_iter().chain(own))
            }
            false => Subscriptions::union(self.tables()),
        });
        let this = this.filter(|_| self.is_mismatched() && !was_reported)?;
        let mut members = self.members.values();
        let other = members.find(|other| other.interest != this.interest)?;
        Some(other.mismatch_with(this, name))
    }
}

impl Consumer {
    fn mismatch_with(&self, other: &Self, group: &Group) -> Mismatch {
        Mismatch {
            group: group.clone(),
            clients: [self, other].map(|it| it.member.client.id.clone()),
            difference: self.interest.difference(&other.interest),
        }
    }
}
