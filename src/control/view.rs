//! One core's copy of what control knows. A send or a pull takes no lock and asks no other core.
//!
//! - It holds only changes that are on disk, in the order that control made them.
//! - Nothing borrowed is handed out, so what a caller holds may be kept across an `.await`.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use corestage_shards::runtime::CoreId;
use corestage_shards::{Consumer, Group, Selection, SelectionId, Topic};
use foldhash::{HashMap, HashSet};

use super::members::{Disagreements, MemberSubscriptions, Publication, Subscriptions, Versions};
use super::{Catalog, Change};
use crate::broker::Peer;
use crate::protocol::body::{Perm, SubscriptionGroupConfig, TopicConfig, TopicFilterType};

#[derive(Default)]
pub struct View {
    topics: RefCell<HashMap<Topic, TopicView>>,
    groups: RefCell<HashMap<Group, Rc<GroupView>>>,
    /// Apart from `groups` too, because a group can have members and no config.
    subscriptions: RefCell<HashMap<Group, Arc<Subscriptions>>>,
    /// Only the groups that have any.
    disagreements: RefCell<HashMap<Group, Arc<Disagreements>>>,
    /// Those of the connections of this core.
    members: RefCell<HashMap<Peer, HashMap<Group, Arc<MemberSubscriptions>>>>,
    versions: RefCell<Versions<Peer>>,
    sends_refused: RefCell<Option<Arc<str>>>,
    /// The topics that have taken traces on this core since retention last looked.
    pub traced: RefCell<HashSet<Topic>>,
    /// The connections of this core that control must be told about when they close.
    pub(super) heartbeating: RefCell<HashSet<Peer>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicView {
    pub read_queues: u32,
    pub write_queues: u32,
    pub perm: Perm,
    pub order: bool,
    pub filter_type: TopicFilterType,
    pub sys_flag: i32,
}

#[derive(Debug)]
pub struct GroupView {
    pub config: SubscriptionGroupConfig,
    /// `None` while the group has no member.
    pub subscriptions: Option<Arc<Subscriptions>>,
}

impl View {
    pub fn topic(&self, name: &str) -> Option<TopicView> {
        self.topics.borrow().get(name).copied()
    }

    pub fn group(&self, name: &str) -> Option<Rc<GroupView>> {
        self.groups.borrow().get(name).cloned()
    }

    /// What a connection of this core subscribes to as a member of `group`.
    pub fn member(&self, peer: Peer, group: &Group) -> Option<Arc<MemberSubscriptions>> {
        self.members.borrow().get(&peer)?.get(group).cloned()
    }

    /// What the member that has, or lately had, this `subVersion` takes from `topic`.
    pub fn selection_of(&self, group: &Group, topic: &Topic, version: i64) -> Option<SelectionId> {
        self.versions.borrow().selection(group, topic, version)
    }

    /// What a shard must know of `member`, or of a connection that is none, to move the group's offset.
    pub fn consumer(
        &self,
        member: Option<&MemberSubscriptions>,
        group: &Group,
        topic: &Topic,
    ) -> Consumer {
        Consumer {
            member: member.and_then(|it| Some((it.id, it.table.clustered(topic)?.selection_id))),
            disagreement: self.disagreement(group, topic),
        }
    }

    /// What the group's clustering members take from `topic`.
    pub fn selections(&self, group: &Group, topic: &Topic) -> Vec<Selection> {
        match self.disagreement(group, topic) {
            Some(selections) => selections.to_vec(),
            None => {
                let table = self.subscriptions.borrow().get(group).cloned();
                Vec::from_iter(table.and_then(|it| it.clustered(topic)?.selection()))
            }
        }
    }

    fn disagreement(&self, group: &Group, topic: &Topic) -> Option<Arc<[Selection]>> {
        let disagreements = self.disagreements.borrow();
        disagreements.get(group)?.by_topic.get(topic).cloned()
    }

    /// The cause, while the disk has too little space for sends.
    pub fn sends_refused(&self) -> Option<Arc<str>> {
        self.sends_refused.borrow().clone()
    }

    pub(super) fn fill(&self, catalog: &Catalog) {
        catalog.topics().for_each(|topic| self.put_topic(topic));
        catalog.groups().for_each(|group| self.put_group(group));
    }

    pub(super) fn apply(&self, change: &Change) {
        match change {
            Change::PutTopic(topic) => self.put_topic(topic),
            Change::PutGroup(group) => self.put_group(group),
            Change::DeleteTopic(topic) => {
                self.topics.borrow_mut().remove(topic);
            }
            Change::DeleteGroup(group) => {
                self.groups.borrow_mut().remove(group);
            }
        }
    }

    /// `here` is this view's core.
    pub(super) fn set_subscriptions(&self, here: CoreId, new: Publication<Peer>) {
        fn set<T>(table: &mut HashMap<Group, T>, group: &Group, value: Option<T>) {
            match value {
                Some(value) => table.insert(group.clone(), value),
                None => table.remove(group),
            };
        }
        let group = &new.group;
        set(
            &mut self.subscriptions.borrow_mut(),
            group,
            new.subscriptions,
        );
        set(
            &mut self.disagreements.borrow_mut(),
            group,
            new.disagreements,
        );
        if let Some((peer, own)) = new.member.clone() {
            self.versions.borrow_mut().set(group, peer, own);
        }
        if let Some((peer, own)) = new.member.filter(|(peer, _)| peer.core == here) {
            let mut members = self.members.borrow_mut();
            let groups = members.entry(peer).or_default();
            set(groups, group, own);
            if groups.is_empty() {
                members.remove(&peer);
            }
        }
        if let Some(known) = self.group(group.as_str()) {
            self.put_group(&known.config);
        }
    }

    pub(super) fn set_sends_refused(&self, cause: Option<Arc<str>>) {
        self.sends_refused.replace(cause);
    }

    pub(crate) fn put_topic(&self, config: &TopicConfig) {
        let view = TopicView {
            read_queues: config.read_queue_nums,
            write_queues: config.write_queue_nums,
            perm: config.perm,
            order: config.order,
            filter_type: config.topic_filter_type,
            sys_flag: config.topic_sys_flag,
        };
        let name = Topic::new(&config.topic_name);
        self.topics.borrow_mut().insert(name, view);
    }

    fn put_group(&self, config: &SubscriptionGroupConfig) {
        let name = Group::new(&config.group_name);
        let view = GroupView {
            config: config.clone(),
            subscriptions: self.subscriptions.borrow().get(&name).cloned(),
        };
        self.groups.borrow_mut().insert(name, Rc::new(view));
    }
}

impl TopicView {
    /// The queues in which a group can be behind: no consumer is given the others.
    pub fn lag_queues(self) -> u32 {
        self.read_queues
    }
}
