//! Who may do what, in the form in which it is looked up.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use smol_str::SmolStr;

use super::acl_files::Files;
use super::address::Addresses;
use super::file::{Entry, Perm};
use crate::model::{excerpt, names};
use crate::protocol::signature::SigningKey;

/// The default lets nobody in.
#[derive(Default)]
pub struct Rules {
    white_list: Vec<Addresses>,
    accounts: HashMap<SmolStr, Arc<Account>>,
}

pub struct Account {
    pub(super) access_key: SmolStr,
    pub(super) key: SigningKey,
    pub(super) white_list: Addresses,
    pub(super) is_admin: bool,
    default_topic_perm: Perm,
    default_group_perm: Perm,
    topics: HashMap<SmolStr, Perm>,
    groups: HashMap<SmolStr, Perm>,
}

/// One use of a topic or a group.
#[derive(Clone, Copy, Debug)]
pub enum Access<'a> {
    Publish(&'a str),
    /// Having a message pushed to a requester, which only a reply topic gives leave for.
    Reply(&'a str),
    Subscribe(&'a str),
    /// Seeing a topic's settings and the ends of its queues.
    Inspect(&'a str),
    /// Consuming as this group.
    Join(&'a str),
}

impl Rules {
    /// Each core makes its own, so that no two write to one account's reference count.
    pub fn new(files: &Files) -> Self {
        let account =
            |entry: &Entry| (entry.access_key.as_str().into(), Account::new(entry).into());
        Self {
            white_list: files.white_list().cloned().collect(),
            accounts: files.accounts().map(account).collect(),
        }
    }

    pub(super) fn is_white(&self, ip: IpAddr) -> bool {
        self.white_list.iter().any(|it| it.contains(ip))
    }

    pub(super) fn account(&self, access_key: &str) -> Option<&Arc<Account>> {
        self.accounts.get(access_key)
    }

    pub(super) fn account_count(&self) -> usize {
        self.accounts.len()
    }
}

impl Account {
    fn new(entry: &Entry) -> Self {
        let mut groups = HashMap::from_iter(entry.group_perms.iter().cloned());
        let mut topics = HashMap::default();
        for (topic, perm) in &entry.topic_perms {
            match topic.strip_prefix(names::RETRY_PREFIX) {
                Some(group) => groups.insert(group.into(), *perm),
                None => topics.insert(topic.clone(), *perm),
            };
        }
        Self {
            access_key: entry.access_key.clone(),
            key: SigningKey::new(&entry.secret_key),
            white_list: entry.white_list.clone(),
            is_admin: entry.is_admin,
            default_topic_perm: entry.default_topic_perm.unwrap_or_default(),
            default_group_perm: entry.default_group_perm.unwrap_or_default(),
            topics,
            groups,
        }
    }

    /// As in RocketMQ, an admin that lists any topic or group is held to its lists and defaults.
    pub(super) fn may_use_everything(&self) -> bool {
        self.is_admin && self.topics.is_empty() && self.groups.is_empty()
    }

    pub(super) fn may(&self, access: Access<'_>) -> bool {
        if self.may_use_everything() {
            return true;
        }
        match access {
            Access::Join(group) => self.may_join(group),
            // Every traced client writes there, whatever else it does.
            Access::Publish(names::TRACE_TOPIC) => {
                self.topics.get(names::TRACE_TOPIC) != Some(&Perm::Deny)
            }
            Access::Publish(topic) => matches!(self.perm_on(topic), Perm::Pub | Perm::Both),
            Access::Reply(topic) => {
                topic.ends_with("_REPLY_TOPIC") && self.may(Access::Publish(topic))
            }
            Access::Subscribe(topic) => matches!(self.perm_on(topic), Perm::Sub | Perm::Both),
            Access::Inspect(topic) => self.perm_on(topic) != Perm::Deny,
        }
    }

    fn may_join(&self, group: &str) -> bool {
        let perm = self.groups.get(group).unwrap_or(&self.default_group_perm);
        matches!(perm, Perm::Sub | Perm::Both)
    }

    fn perm_on(&self, topic: &str) -> Perm {
        // A consumer both reads its retry topic and sends to it.
        if let Some(group) = topic.strip_prefix(names::RETRY_PREFIX) {
            return match self.may_join(group) {
                true => Perm::Both,
                false => Perm::Deny,
            };
        }
        if let Some(&listed) = self.topics.get(topic) {
            return listed;
        }
        // These hold copies from other topics, which a default must not lay open.
        let is_closed = match topic.strip_prefix(names::DLQ_PREFIX) {
            Some(group) => !self.may_join(group),
            None => matches!(
                topic,
                names::TRANSACTION_CHECK_MAX_TOPIC
                    | names::TRANSACTION_HALF_TOPIC
                    | names::SCHEDULE_TOPIC
            ),
        };
        match is_closed {
            true => Perm::Deny,
            false => self.default_topic_perm,
        }
    }
}

/// Completes "may not ...".
impl fmt::Display for Access<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (action, name) = match *self {
            Self::Publish(name) => ("send to the topic", name),
            Self::Reply(name) => ("reply through the topic", name),
            Self::Subscribe(name) => ("read the topic", name),
            Self::Inspect(name) => ("use the topic", name),
            Self::Join(name) => ("use the group", name),
        };
        write!(f, "{action} {:?}", excerpt(name))
    }
}
