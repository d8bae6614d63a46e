//! The consumer groups that are online.
//!
//! - A heartbeat replaces its own member's subscriptions, and no other's.
//! - A refused heartbeat changes nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::{Group, MemberId, Topic};
use foldhash::HashMap;
use indexmap::IndexMap;

use super::client_ids::Heard;
use super::group::{Consumer, ConsumerGroup};
use super::interest::{Interest, Mismatch};
use super::subscriptions::{
    Disagreements, MemberSubscriptions, Subscription, Subscriptions, weigh,
};
use super::{Member, Memberships};
use crate::clients::Peer;
use crate::model::limits::{
    GROUP_MEMBERS_MAX, GROUP_SUBSCRIPTIONS_MAX, Limit, SUBSCRIPTION_BYTES_MAX,
};
use crate::model::{ConsumerData, SubscriptionData};

pub type SavedDisagreements = BTreeMap<Group, Vec<SubscriptionData>>;

#[derive(Default)]
pub struct Consumers {
    groups: HashMap<Group, ConsumerGroup>,
    memberships: Memberships,
    disagreements: HashMap<Group, Arc<Disagreements>>,
    /// Those that were in dispute before the start, and that no heartbeat has brought since.
    expected: HashMap<Group, Vec<Subscription>>,
    expected_since: Option<Instant>,
    /// The weight of every member's and every group's subscriptions.
    bytes: usize,
    revision: u64,
    effects: Vec<Effect>,
}

/// What the driver must do, in this order.
#[derive(Debug)]
pub enum Effect {
    /// Copy it to every core, in one step on each.
    Publish(Publication),
    /// Tell the group's members to share out the queues again.
    Rebalance(Group),
    Warn(Mismatch),
    WarnOfSharedId(String),
}

/// What a group subscribes to after a change.
#[derive(Clone, Debug)]
pub struct Publication {
    pub group: Group,
    /// `None` when its last member has gone.
    pub subscriptions: Option<Arc<Subscriptions>>,
    pub disagreements: Option<Arc<Disagreements>>,
    /// The member that changed, with `None` if it has left.
    pub member: Option<(Peer, Option<Arc<MemberSubscriptions>>)>,
}

impl Consumers {
    /// Counts these subscriptions as those of members that were last heard `now`.
    pub fn expect(&mut self, saved: &SavedDisagreements, now: Instant) {
        self.expected_since = Some(now);
        for (name, subscriptions) in saved {
            let compiled = subscriptions.iter().map(Subscription::new);
            self.expected.insert(name.clone(), compiled.collect());
            self.publish(name, None);
        }
    }

    /// No longer waits for the members that took from `topic` before the start.
    pub fn stop_expecting(&mut self, name: &Group, topic: &Topic) {
        if let Some(expected) = self.expected.get_mut(name) {
            expected.retain(|it| it.data.topic != topic.as_str());
            self.publish(name, None);
        }
    }

    /// What to [`expect`](Self::expect) after a restart.
    pub fn disagreements(&self) -> SavedDisagreements {
        let groups = self.disagreements.iter();
        (groups.map(|(name, it)| (name.clone(), it.sources.clone()))).collect()
    }

    pub fn heartbeat(
        &mut self,
        peer: Peer,
        member: Member,
        data: &ConsumerData,
    ) -> Result<(), Limit> {
        let name = Group::new(&data.group_name);
        let listed = &data.subscription_data_set;
        let bytes = weigh(listed);
        self.check_room(peer, &name, listed.len(), bytes)?;
        self.memberships.add(peer, &name)?;

        let group = self.groups.entry(name.clone()).or_default();
        group.consume_type = data.consume_type;
        group.consume_from_where = data.consume_from_where;
        let (id, before) = (member.client.id.clone(), group.subscriptions().clone());
        let earlier = group.members.get(&peer).map(|it| &it.subscriptions);
        let unchanged = earlier.filter(|it| it.table.matches_heartbeat(data));
        let has_changed = unchanged.is_none();
        let subscriptions = unchanged.cloned().unwrap_or_else(|| {
            Arc::new(MemberSubscriptions {
                // A new member always moves the revision on.
                id: earlier.map_or(MemberId(self.revision), |it| it.id),
                table: Subscriptions::of_heartbeat(data, earlier.map_or(&before, |it| &it.table)),
            })
        });
        let topics_changed = earlier.is_some_and(|it| {
            let (old, new) = (&it.table.by_topic, &subscriptions.table.by_topic);
            old.len() != new.len() || old.keys().any(|topic| !new.contains_key(topic))
        });
        let ip = member.client.address.ip();
        let consumer = Consumer {
            member,
            subscriptions,
            interest: Interest::new(data),
            bytes,
        };
        self.bytes += bytes;
        if let Some(earlier) = group.members.insert(peer, consumer) {
            self.bytes -= earlier.bytes;
            if earlier.member.client.id != id {
                group.client_ids.leave(&earlier.member.client.id, peer);
            }
        }
        let heard = group.client_ids.heartbeat(&id, peer, ip);
        let shared = (heard == Heard::Shared).then(|| group.shared_id(&name, &id));
        if has_changed {
            self.rebuild(&name, peer);
        }
        self.effects.extend(shared.map(Effect::WarnOfSharedId));
        if topics_changed || heard != Heard::NothingNew {
            self.effects.push(Effect::Rebalance(name));
        }
        Ok(())
    }

    pub fn leave(&mut self, peer: Peer, name: &Group) -> Option<Member> {
        let group = self.groups.get_mut(name)?;
        let consumer = group.members.swap_remove(&peer)?;
        group.client_ids.leave(&consumer.member.client.id, peer);
        self.memberships.remove(peer, name);
        self.bytes -= consumer.bytes;
        self.rebuild(name, peer);
        if self.groups.contains_key(name) {
            self.effects.push(Effect::Rebalance(name.clone()));
        }
        Some(consumer.member)
    }

    /// Takes up that `peer` has joined, left or changed.
    fn rebuild(&mut self, name: &Group, peer: Peer) {
        let Some(group) = self.groups.get_mut(name) else {
            return;
        };
        self.bytes -= group.subscriptions().weight();
        let mismatch = group.rebuild(name, peer);
        self.bytes += group.subscriptions().weight();
        let own = group.members.get(&peer).map(|it| it.subscriptions.clone());
        if group.members.is_empty() {
            self.groups.remove(name);
        }
        if let Some((own, expected)) = own.as_ref().zip(self.expected.get_mut(name)) {
            expected.retain(|it| {
                let brought = own.table.by_topic.get(&*it.data.topic);
                brought.is_none_or(|brought| brought.selection_id != it.selection_id)
            });
        }
        self.publish(name, Some((peer, own)));
        self.effects.extend(mismatch.map(Effect::Warn));
    }

    fn publish(&mut self, name: &Group, member: Option<(Peer, Option<Arc<MemberSubscriptions>>)>) {
        let group = self.groups.get(name);
        let expected = self.expected.get(name).map_or(&[][..], Vec::as_slice);
        let may_differ = group.filter(|it| it.is_mismatched() || !expected.is_empty());
        let tables = may_differ.into_iter().flat_map(ConsumerGroup::tables);
        let disagreements = Disagreements::among(tables, expected).map(Arc::new);
        match &disagreements {
            Some(found) => self.disagreements.insert(name.clone(), found.clone()),
            None => self.disagreements.remove(name),
        };
        self.effects.push(Effect::Publish(Publication {
            group: name.clone(),
            subscriptions: group.map(|it| it.subscriptions().clone()),
            disagreements,
            member,
        }));
        self.revision += 1;
    }

    pub fn close(&mut self, peer: Peer) {
        for group in self.memberships.of(peer) {
            self.leave(peer, &group);
        }
    }

    /// Removes and gives the members that have been silent for longer than `timeout`.
    pub fn expire(&mut self, now: Instant, timeout: Duration) -> Vec<(Group, Member)> {
        let is_over = |since: &mut Instant| now.saturating_duration_since(*since) > timeout;
        if self.expected_since.take_if(is_over).is_some() {
            for name in std::mem::take(&mut self.expected).keys() {
                self.publish(name, None);
            }
        }
        let mut silent = Vec::new();
        for (name, group) in &self.groups {
            let members = group.members();
            let members = members.filter(|(_, member)| member.is_silent(now, timeout));
            silent.extend(members.map(|(peer, _)| (peer, name.clone())));
        }
        let remove = |(peer, name)| self.leave(peer, &name).map(|member| (name, member));
        silent.into_iter().filter_map(remove).collect()
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub fn group(&self, name: &str) -> Option<&ConsumerGroup> {
        self.groups.get(name)
    }

    pub fn groups(&self) -> impl ExactSizeIterator<Item = (&Group, &ConsumerGroup)> {
        self.groups.iter()
    }

    /// Changes whenever any group's subscriptions do.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// A member that says what it said before is never refused.
    fn check_room(
        &self,
        peer: Peer,
        name: &Group,
        topics: usize,
        bytes: usize,
    ) -> Result<(), Limit> {
        let members = self.groups.get(name).map(|group| &group.members);
        let earlier = members.and_then(|members| members.get(&peer));
        let has_room = members.map_or(0, IndexMap::len) < GROUP_MEMBERS_MAX;
        Limit::GroupMembers.check(earlier.is_some() || has_room)?;
        Limit::GroupSubscriptions.check(topics <= GROUP_SUBSCRIPTIONS_MAX)?;
        // Once for the member and once for the group's table.
        let growth = 2 * bytes.saturating_sub(earlier.map_or(0, |it| it.bytes));
        Limit::SubscriptionBytes.check(growth == 0 || self.bytes + growth <= SUBSCRIPTION_BYTES_MAX)
    }
}
