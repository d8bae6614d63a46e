//! The consumer groups that are online.
//!
//! - A group has one table of subscriptions. A heartbeat replaces an entry only with a higher
//!   version, and removes the topics that it does not list.
//! - Unless a group is marked as mismatched, all of its members have the same interest.
//! - A refused heartbeat changes nothing.

use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::filter::Filter;
use corestage_shards::{Group, Topic};
use foldhash::HashMap;
use indexmap::IndexMap;

use super::interest::{Interest, Mismatch};
use super::{Member, Memberships};
use crate::control::limits::{
    GROUP_MEMBERS_MAX, GROUP_SUBSCRIPTIONS_MAX, Limit, SUBSCRIPTION_BYTES_MAX,
};
use crate::control::{Subscription, Subscriptions};
use crate::protocol::body::{ConsumeFromWhere, ConsumeType, ConsumerData, SubscriptionData};
use crate::protocol::excerpt;

pub struct Consumers<P> {
    groups: HashMap<Group, ConsumerGroup<P>>,
    memberships: Memberships<P>,
    /// The weight of every member's and every group's subscriptions.
    bytes: usize,
    revision: u64,
    effects: Vec<Effect>,
}

pub struct ConsumerGroup<P> {
    /// From the latest heartbeat.
    pub consume_type: Option<ConsumeType>,
    pub consume_from_where: Option<ConsumeFromWhere>,
    members: IndexMap<P, Consumer>,
    subscriptions: Arc<Subscriptions>,
    is_mismatched: bool,
}

struct Consumer {
    member: Member,
    interest: Interest,
    bytes: usize,
}

/// What the driver must do, in this order.
#[derive(Debug)]
pub enum Effect {
    /// Copy the group's subscriptions to every core. `None` when its last member has gone.
    Publish(Group, Option<Arc<Subscriptions>>),
    /// Tell the group's members to share out the queues again.
    Rebalance(Group),
    Warn(Mismatch),
}

impl<P> Default for Consumers<P> {
    fn default() -> Self {
        Self {
            groups: HashMap::default(),
            memberships: Memberships::default(),
            bytes: 0,
            revision: 0,
            effects: Vec::new(),
        }
    }
}

impl<P: Copy + Eq + Hash> Consumers<P> {
    pub fn heartbeat(&mut self, peer: P, member: Member, data: &ConsumerData) -> Result<(), Limit> {
        let name = Group::new(&data.group_name);
        let listed = &data.subscription_data_set;
        let bytes = weigh(listed);
        self.check_room(peer, &name, listed.len(), bytes)?;
        self.memberships.add(peer, &name)?;

        let group = self.groups.entry(name.clone());
        let group = group.or_insert_with(ConsumerGroup::new);
        group.consume_type = data.consume_type;
        group.consume_from_where = data.consume_from_where;
        let mut topics_changed = false;
        let next = merge(&group.subscriptions, data);
        if group.members.is_empty() || next.is_some() {
            let next = next.unwrap_or_default();
            let (old, new) = (&group.subscriptions.by_topic, &next.by_topic);
            topics_changed = old.len() != new.len() || old.keys().any(|it| !new.contains_key(it));
            self.bytes = self.bytes - weigh_table(&group.subscriptions) + weigh_table(&next);
            group.subscriptions = Arc::new(next);
            let published = Some(group.subscriptions.clone());
            self.effects.push(Effect::Publish(name.clone(), published));
            self.revision += 1;
        }

        let consumer = Consumer {
            member,
            interest: Interest::new(listed),
            bytes,
        };
        let earlier = group.members.insert(peer, consumer);
        self.bytes = self.bytes + bytes - earlier.as_ref().map_or(0, |it| it.bytes);
        self.effects
            .extend(group.find_new_mismatch(&name, peer).map(Effect::Warn));
        let id = &group.members[&peer].member.client.id;
        if topics_changed || earlier.is_none_or(|it| it.member.client.id != *id) {
            self.effects.push(Effect::Rebalance(name));
        }
        Ok(())
    }

    pub fn leave(&mut self, peer: P, name: &Group) -> Option<Member> {
        let group = self.groups.get_mut(name)?;
        let consumer = group.members.swap_remove(&peer)?;
        self.memberships.remove(peer, name);
        self.bytes -= consumer.bytes;
        if group.members.is_empty() {
            self.bytes -= weigh_table(&group.subscriptions);
            self.groups.remove(name);
            self.effects.push(Effect::Publish(name.clone(), None));
            self.revision += 1;
        } else {
            group.is_mismatched = group.is_mismatched && !group.agrees();
            self.effects.push(Effect::Rebalance(name.clone()));
        }
        Some(consumer.member)
    }

    pub fn close(&mut self, peer: P) {
        for group in self.memberships.of(peer) {
            self.leave(peer, &group);
        }
    }

    /// Removes and gives the members that have been silent for longer than `patience`.
    pub fn expire(&mut self, now: Instant, patience: Duration) -> Vec<(Group, Member)> {
        let mut silent = Vec::new();
        for (name, group) in &self.groups {
            let members = group.members();
            let members = members.filter(|(_, member)| member.is_silent(now, patience));
            silent.extend(members.map(|(peer, _)| (peer, name.clone())));
        }
        let remove = |(peer, name)| self.leave(peer, &name).map(|member| (name, member));
        silent.into_iter().filter_map(remove).collect()
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub fn group(&self, name: &str) -> Option<&ConsumerGroup<P>> {
        self.groups.get(name)
    }

    pub fn groups(&self) -> impl ExactSizeIterator<Item = (&Group, &ConsumerGroup<P>)> {
        self.groups.iter()
    }

    /// Changes whenever any group's subscriptions do.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// A member that says what it said before is never refused.
    fn check_room(&self, peer: P, name: &Group, topics: usize, bytes: usize) -> Result<(), Limit> {
        let members = self.groups.get(name).map(|group| &group.members);
        let earlier = members.and_then(|members| members.get(&peer));
        let has_seat = members.map_or(0, IndexMap::len) < GROUP_MEMBERS_MAX;
        Limit::GroupMembers.check(earlier.is_some() || has_seat)?;
        Limit::GroupSubscriptions.check(topics <= GROUP_SUBSCRIPTIONS_MAX)?;
        // Once for the member and once for the group's table.
        let growth = 2 * bytes.saturating_sub(earlier.map_or(0, |it| it.bytes));
        Limit::SubscriptionBytes.check(growth == 0 || self.bytes + growth <= SUBSCRIPTION_BYTES_MAX)
    }
}

impl<P: Copy + Eq + Hash> ConsumerGroup<P> {
    fn new() -> Self {
        Self {
            consume_type: None,
            consume_from_where: None,
            members: IndexMap::new(),
            subscriptions: Arc::default(),
            is_mismatched: false,
        }
    }

    pub fn members(&self) -> impl ExactSizeIterator<Item = (P, &Member)> {
        self.members.iter().map(|(&peer, it)| (peer, &it.member))
    }

    pub fn subscriptions(&self) -> &Arc<Subscriptions> {
        &self.subscriptions
    }

    /// Whether its members subscribe differently.
    pub fn is_mismatched(&self) -> bool {
        self.is_mismatched
    }

    /// How the first member differs from another, if it does.
    pub fn mismatch(&self, name: &Group) -> Option<Mismatch> {
        let mut members = self.members.values();
        let first = members.next().filter(|_| self.is_mismatched)?;
        let other = members.find(|other| other.interest != first.interest)?;
        Some(first.mismatch_with(other, name))
    }

    fn agrees(&self) -> bool {
        let mut interests = self.members.values().map(|it| &it.interest);
        let first = interests.next();
        interests.all(|interest| Some(interest) == first)
    }

    /// A mismatch is reported once, and again only after the members have agreed in between.
    fn find_new_mismatch(&mut self, name: &Group, peer: P) -> Option<Mismatch> {
        if self.is_mismatched {
            self.is_mismatched = !self.agrees();
            return None;
        }
        let (_, other) = self.members.iter().find(|(other, _)| **other != peer)?;
        let this = &self.members[&peer];
        self.is_mismatched = this.interest != other.interest;
        self.is_mismatched.then(|| other.mismatch_with(this, name))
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

/// The table after a heartbeat, or `None` if it stays as it is.
fn merge(table: &Subscriptions, data: &ConsumerData) -> Option<Subscriptions> {
    let old = |listed: &SubscriptionData| table.by_topic.get(&*listed.topic);
    let kept = |listed| old(listed).filter(|old| old.data.sub_version >= listed.sub_version);
    let listed = data.subscription_data_set.iter();
    let listed: HashMap<_, _> = listed.map(|it| (&it.topic, it)).collect();
    if table.model == data.message_model
        && table.by_topic.len() == listed.len()
        && listed.values().all(|listed| kept(listed).is_some())
    {
        return None;
    }
    let entry = |listed| {
        let subscription = kept(listed).cloned().unwrap_or_else(|| Subscription {
            data: listed.clone(),
            filter: compile(listed),
        });
        (Topic::new(&listed.topic), subscription)
    };
    Some(Subscriptions {
        model: data.message_model,
        by_topic: listed.into_values().map(entry).collect(),
    })
}

/// The client's own tag hashes are not used: those of Go and C++ differ from the store's.
fn compile(data: &SubscriptionData) -> Result<Filter, Arc<str>> {
    let compiled = match &*data.expression_type {
        // The expression names a class that a filter server would run.
        _ if data.class_filter_mode => Ok(Filter::Everything),
        _ if data.filters_by_tag() => Filter::tags(&data.sub_string),
        SubscriptionData::SQL92 => Filter::sql(&data.sub_string),
        other => return Err(format!("{:?} is no expression type", excerpt(other)).into()),
    };
    compiled.map_err(|error| error.to_string().into())
}

fn weigh<'a>(subscriptions: impl IntoIterator<Item = &'a SubscriptionData>) -> usize {
    let weight = |data: &SubscriptionData| {
        let tags = data.tags_set.iter().map(|tag| size_of_val(tag) + tag.len());
        let texts = data.topic.len() + data.sub_string.len() + data.expression_type.len();
        size_of_val(data) + texts + tags.sum::<usize>() + size_of_val(&*data.code_set)
    };
    subscriptions.into_iter().map(weight).sum()
}

fn weigh_table(table: &Subscriptions) -> usize {
    weigh(table.by_topic.values().map(|it| &it.data))
}
