//! Tables of subscriptions: a member's own, its group's, and the topics on which members disagree.

use std::collections::BTreeMap;
use std::sync::Arc;

use corestage_shards::filter::Filter;
use corestage_shards::{MemberId, Selection, SelectionId, Topic};
use foldhash::HashMap;

use super::interest::Expression;
use crate::model::{ConsumerData, MessageModel, SubscriptionData, excerpt, names};

/// Of one topic in one group. The rest count as one that wants every message.
const SELECTIONS_MAX: usize = 32;

/// What heartbeats say that a member consumes, or any member of a group.
#[derive(Debug, Default)]
pub struct Subscriptions {
    /// A group broadcasts only if all of its members do.
    pub model: Option<MessageModel>,
    /// A group has the newest of its members' subscriptions to each topic.
    pub by_topic: HashMap<Topic, Subscription>,
}

#[derive(Clone, Debug)]
pub struct Subscription {
    pub data: SubscriptionData,
    /// The expression compiled, or why it does not compile.
    pub filter: Result<Filter, Arc<str>>,
    pub selection_id: SelectionId,
}

#[derive(Debug)]
pub struct MemberSubscriptions {
    pub id: MemberId,
    pub table: Subscriptions,
}

/// The topics from which a group's clustering members select differently.
#[derive(Debug, Default)]
pub struct Disagreements {
    pub by_topic: HashMap<Topic, Arc<[Selection]>>,
    /// One for each selection.
    pub sources: Vec<SubscriptionData>,
}

impl Subscriptions {
    /// An expression that `known` has is not compiled again.
    pub(super) fn of_heartbeat(data: &ConsumerData, known: &Self) -> Self {
        let entry = |listed: &SubscriptionData| {
            let same = known.by_topic.get(&*listed.topic);
            let subscription = match same.filter(|it| has_same_expression(&it.data, listed)) {
                Some(same) => Subscription {
                    data: listed.clone(),
                    ..same.clone()
                },
                None => Subscription::new(listed),
            };
            (Topic::new(&listed.topic), subscription)
        };
        Self {
            model: data.message_model,
            by_topic: data.subscription_data_set.iter().map(entry).collect(),
        }
    }

    pub(super) fn matches_heartbeat(&self, data: &ConsumerData) -> bool {
        let listed = &data.subscription_data_set;
        let is_known = |listed: &SubscriptionData| {
            let known = self.by_topic.get(&*listed.topic).map(|it| &it.data);
            known.is_some_and(|it| {
                it.sub_version == listed.sub_version && has_same_expression(it, listed)
            })
        };
        let topics: foldhash::HashSet<_> = listed.iter().map(|it| &it.topic).collect();
        self.model == data.message_model
            && self.by_topic.len() == topics.len()
            && listed.iter().all(is_known)
    }

    /// Of equal versions, the later table's counts.
    pub(super) fn union<'a>(tables: impl IntoIterator<Item = &'a Self>) -> Self {
        let (mut newest, mut models) = (HashMap::<_, &Subscription>::default(), Vec::new());
        for table in tables {
            models.push(table.model);
            for (topic, subscription) in &table.by_topic {
                let kept = newest.entry(topic).or_insert(subscription);
                if subscription.data.sub_version >= kept.data.sub_version {
                    *kept = subscription;
                }
            }
        }
        let broadcasting = Some(MessageModel::Broadcasting);
        let model = models.into_iter().min_by_key(|it| *it == broadcasting);
        let by_topic = newest.into_iter();
        Self {
            model: model.flatten(),
            by_topic: (by_topic.map(|(topic, it)| (topic.clone(), it.clone()))).collect(),
        }
    }

    pub fn is_broadcasting(&self) -> bool {
        self.model == Some(MessageModel::Broadcasting)
    }

    /// What is taken from `topic` under the group's offsets.
    pub fn clustered(&self, topic: &Topic) -> Option<&Subscription> {
        self.by_topic.get(topic).filter(|_| !self.is_broadcasting())
    }

    pub(super) fn weight(&self) -> usize {
        weigh(self.by_topic.values().map(|it| &it.data))
    }
}

impl Subscription {
    pub(super) fn new(data: &SubscriptionData) -> Self {
        Self {
            data: data.clone(),
            filter: compile(data),
            selection_id: Expression::new(data).id(),
        }
    }

    /// `None` for an expression that does not compile, since its member can pull nothing.
    pub fn selection(&self) -> Option<Selection> {
        Some(Selection {
            id: self.selection_id,
            filter: self.filter.clone().ok()?,
            description: Expression::new(&self.data).to_string().into(),
        })
    }
}

impl Disagreements {
    /// A topic in `expected` counts even with one selection: its other members may be back before their heartbeats.
    pub(super) fn among<'a>(
        members: impl Iterator<Item = &'a Subscriptions>,
        expected: &'a [Subscription],
    ) -> Option<Self> {
        let clustering = members.filter(|it| !it.is_broadcasting());
        let all = clustering.flat_map(|it| it.by_topic.values());
        let mut distinct = BTreeMap::<&str, BTreeMap<_, _>>::new();
        for subscription in all.chain(expected).filter(|it| it.filter.is_ok()) {
            let of_topic = distinct.entry(&subscription.data.topic).or_default();
            of_topic.insert(subscription.selection_id, subscription);
        }
        let mut found = Self::default();
        for (topic, of_topic) in distinct {
            let differ = of_topic.len() > 1 && !topic.starts_with(names::RETRY_PREFIX);
            if differ || expected.iter().any(|it| it.data.topic == topic) {
                found.add(Topic::new(topic), of_topic.into_values().collect());
            }
        }
        (!found.by_topic.is_empty()).then_some(found)
    }

    fn add(&mut self, topic: Topic, distinct: Vec<&Subscription>) {
        let listed = distinct.iter().take(SELECTIONS_MAX);
        self.sources
            .extend(listed.clone().map(|it| it.data.clone()));
        let others = (distinct.len() > SELECTIONS_MAX).then(|| Selection {
            id: SelectionId::of(""),
            filter: Filter::Everything,
            description: format!("one of over {SELECTIONS_MAX} expressions").into(),
        });
        let selections = listed.filter_map(|it| it.selection()).chain(others);
        self.by_topic.insert(topic, selections.collect());
    }
}

fn has_same_expression(one: &SubscriptionData, other: &SubscriptionData) -> bool {
    one.sub_string == other.sub_string
        && one.expression_type == other.expression_type
        && one.class_filter_mode == other.class_filter_mode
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

pub(super) fn weigh<'a>(subscriptions: impl IntoIterator<Item = &'a SubscriptionData>) -> usize {
    let weight = |data: &SubscriptionData| {
        let tags = data.tags_set.iter().map(|tag| size_of_val(tag) + tag.len());
        let texts = data.topic.len() + data.sub_string.len() + data.expression_type.len();
        size_of_val(data) + texts + tags.sum::<usize>() + size_of_val(&*data.code_set)
    };
    subscriptions.into_iter().map(weight).sum()
}
