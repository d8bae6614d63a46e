//! What one member subscribes to, and how that differs from another.
//!
//! A group has one table of subscriptions, so members that disagree silently lose messages.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use corestage_shards::{ClientId, Group};
use smol_str::SmolStr;

use crate::protocol::body::SubscriptionData;
use crate::protocol::{excerpt, names};

/// The most topics that one warning describes.
const DIFFERENCES_SHOWN_MAX: usize = 5;

/// From topic to expression. Two that select the same by the same words are equal.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Interest(BTreeMap<SmolStr, Expression>);

#[derive(Debug, PartialEq, Eq)]
struct Expression {
    is_tags: bool,
    text: SmolStr,
}

/// Two members of one group that subscribe differently.
#[derive(Debug, PartialEq, Eq)]
pub struct Mismatch {
    pub group: Group,
    pub clients: [ClientId; 2],
    pub difference: String,
}

impl Interest {
    /// The retry topic is left out: clients add it by themselves, and not all in the same way.
    pub fn new(subscriptions: &[SubscriptionData]) -> Self {
        let own = subscriptions.iter();
        let own = own.filter(|data| !data.topic.starts_with(names::RETRY_PREFIX));
        Self(
            own.map(|data| (data.topic.clone(), Expression::new(data)))
                .collect(),
        )
    }

    pub fn difference(&self, other: &Self) -> String {
        let topics: BTreeSet<_> = self.0.keys().chain(other.0.keys()).collect();
        let differs = |topic: &&SmolStr| self.0.get(*topic) != other.0.get(*topic);
        let topics: Vec<_> = topics.into_iter().filter(differs).collect();
        let describe = |topic: &&SmolStr| {
            let (first, second) = (self.describe(topic), other.describe(topic));
            format!("from {topic} the first takes {first} and the second {second}")
        };
        let shown = topics.iter().take(DIFFERENCES_SHOWN_MAX);
        let mut parts: Vec<_> = shown.map(describe).collect();
        if topics.len() > parts.len() {
            parts.push(format!("{} more topics differ", topics.len() - parts.len()));
        }
        parts.join("; ")
    }

    fn describe(&self, topic: &str) -> String {
        match self.0.get(topic) {
            None => "nothing".to_owned(),
            Some(it) if it.is_tags => format!("tags {:?}", excerpt(&it.text)),
            Some(it) => format!("SQL92 {:?}", excerpt(&it.text)),
        }
    }
}

impl Expression {
    fn new(data: &SubscriptionData) -> Self {
        let is_tags = data.filters_by_tag();
        let text = match data.sub_string.trim() {
            "" if is_tags => "*".into(),
            text if is_tags => {
                let tags = text.split("||").map(str::trim);
                let tags: BTreeSet<_> = tags.filter(|tag| !tag.is_empty()).collect();
                Vec::from_iter(tags).join("||").into()
            }
            text => text.into(),
        };
        Self { is_tags, text }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, second] = self.clients.each_ref().map(ClientId::as_str);
        write!(
            f,
            "the members {first:?} and {second:?} of the group {} subscribe differently: {}. \
             Messages will be skipped; give them the same subscriptions, or a group each",
            self.group, self.difference
        )
    }
}
