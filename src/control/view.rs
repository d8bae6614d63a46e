//! One core's copy of what control knows. A send or a pull takes no lock and asks no other core.
//!
//! - It holds only changes that are on disk, in the order that control made them.
//! - Nothing borrowed is handed out, so what a caller holds may be kept across an `.await`.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use corestage_shards::filter::Filter;
use corestage_shards::{Group, Topic};
use foldhash::{HashMap, HashSet};

use super::{Catalog, Change};
use crate::broker::Peer;
use crate::protocol::body::{
    MessageModel, Perm, SubscriptionData, SubscriptionGroupConfig, TopicConfig, TopicFilterType,
};

#[derive(Default)]
pub struct View {
    topics: RefCell<HashMap<Topic, TopicView>>,
    groups: RefCell<HashMap<Group, Rc<GroupView>>>,
    /// Apart from `groups` too, because a group can have members and no config.
    subscriptions: RefCell<HashMap<Group, Arc<Subscriptions>>>,
    sends_refused: RefCell<Option<Arc<str>>>,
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

/// What a group's heartbeats say that it consumes.
#[derive(Debug, Default)]
pub struct Subscriptions {
    pub model: Option<MessageModel>,
    pub by_topic: HashMap<Topic, Subscription>,
}

#[derive(Clone, Debug)]
pub struct Subscription {
    pub data: SubscriptionData,
    /// The expression compiled, or why it does not compile.
    pub filter: Result<Filter, Arc<str>>,
}

impl View {
    pub fn topic(&self, name: &str) -> Option<TopicView> {
        self.topics.borrow().get(name).copied()
    }

    pub fn group(&self, name: &str) -> Option<Rc<GroupView>> {
        self.groups.borrow().get(name).cloned()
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

    pub(super) fn set_subscriptions(&self, group: Group, new: Option<Arc<Subscriptions>>) {
        let known = self.group(group.as_str());
        match new {
            Some(new) => self.subscriptions.borrow_mut().insert(group, new),
            None => self.subscriptions.borrow_mut().remove(&group),
        };
        if let Some(known) = known {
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
    pub fn to_config(self, name: &str) -> TopicConfig {
        TopicConfig {
            order: self.order,
            perm: self.perm,
            read_queue_nums: self.read_queues,
            topic_filter_type: self.filter_type,
            topic_name: name.into(),
            topic_sys_flag: self.sys_flag,
            write_queue_nums: self.write_queues,
            ..TopicConfig::default()
        }
    }
}
