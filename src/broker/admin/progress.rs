//! How far groups have come. A group that is online counts only in the topics that it subscribes to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use corestage_shards::{
    Group, QueueId, QueueKey, QueueOffset, Shard, ShardError, Timestamp, Topic, runtime,
};
use serde::Serialize;
use smol_str::SmolStr;

use super::known_topic;
use super::survey::{ByQueue, QueueRows, Span, store_time, survey, survey_topic, with_offsets};
use crate::auth::{Access, Principal};
use crate::broker::{Admin, Broker};
use crate::clients::ClientRegistry;
use crate::metadata::TopicView;
use crate::model::{MessageQueue, Result};
use crate::stats::Subject;

/// What RocketMQ's store answers for the time of a message that it does not have.
const NO_TIME: Timestamp = Timestamp(-1);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Place {
    broker_offset: QueueOffset,
    /// Within the queue, so that tools which subtract it count no deleted message.
    consumer_offset: QueueOffset,
    /// Of the last message that was consumed.
    last_timestamp: Timestamp,
    /// 5.x tools show what lies between this and the committed offset as in flight.
    pull_offset: QueueOffset,
    /// Ours alone: the subscription that the offset is held for.
    #[serde(skip_serializing_if = "Option::is_none")]
    held_for: Option<Arc<str>>,
    #[serde(skip)]
    lag: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ConsumeStats {
    consume_tps: f64,
    pub offset_table: ByQueue<Place>,
}

/// One group in one topic.
struct Progress {
    group: Group,
    rate: f64,
    places: QueueRows<Place>,
}

impl Broker {
    /// With no `topics`, in all in which the group has an offset. Topics that do not exist are left out.
    pub async fn consume_stats<'a>(
        &self,
        who: &Principal,
        group: Group,
        topics: Option<impl Iterator<Item = &'a str> + Clone>,
    ) -> Result<ConsumeStats> {
        self.require_manager(who, group.as_str(), topics.clone().into_iter().flatten())?;
        let pairs = match topics {
            Some(topics) => {
                let mut pairs = BTreeSet::new();
                for name in topics.filter(|name| self.metadata.topic(name).is_some()) {
                    pairs.insert((group.clone(), Topic::new(name)));
                    runtime::yield_if_needed().await;
                }
                pairs
            }
            None => with_offsets(self, move |owner, _| *owner == group).await?,
        };
        let topics = progress(self, pairs, |_| true).await?;
        Ok(ConsumeStats {
            consume_tps: topics.iter().fold(0.0, |sum, it| sum + it.rate),
            offset_table: ByQueue::new(self, topics.into_iter().map(|it| it.places).collect()),
        })
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BrokerConsumeStats {
    broker_addr: String,
    consume_stats_list: Vec<BTreeMap<Group, Vec<ConsumeStats>>>,
    total_diff: i64,
    /// About how many things this lists.
    #[serde(skip)]
    pub rows: usize,
}

impl Admin {
    /// Groups without offsets are left out.
    pub async fn all_consume_stats(&self, only_ordered: bool) -> Result<BrokerConsumeStats> {
        let pairs = with_offsets(self, |_, _| true).await?;
        let counts = |topic: TopicView| topic.order || !only_ordered;
        let mut by_group: BTreeMap<Group, Vec<_>> = BTreeMap::new();
        let (mut rows, mut total_diff) = (0, 0i64);
        for Progress {
            group,
            rate,
            places,
        } in progress(self, pairs, counts).await?
        {
            if self.metadata.group(group.as_str()).is_none() {
                continue;
            }
            rows += places.rows.len() + 1;
            for place in &places.rows {
                total_diff = total_diff.saturating_add_unsigned(place.lag);
            }
            by_group.entry(group).or_default().push(ConsumeStats {
                consume_tps: rate,
                offset_table: ByQueue::new(self, vec![places]),
            });
            runtime::yield_if_needed().await;
        }
        Ok(BrokerConsumeStats {
            broker_addr: self.config().advertised_addr(),
            consume_stats_list: by_group.into_iter().map(|it| [it].into()).collect(),
            total_diff,
            rows,
        })
    }
}

async fn progress(
    broker: &Broker,
    pairs: BTreeSet<(Group, Topic)>,
    counts: impl Fn(TopicView) -> bool,
) -> Result<Vec<Progress>> {
    let (mut spans, mut subjects) = (Vec::new(), Vec::new());
    for (group, topic) in pairs {
        let view = broker.metadata.topic(topic.as_str());
        if let Some(view) = view.filter(|&it| counts(it) && !broker.has_left(&group, &topic)) {
            subjects.push(Subject::Pulled(topic.clone(), group.clone()));
            spans.push(Span {
                topic,
                ids: 0..view.lag_queues(),
                question: group,
            });
        }
        runtime::yield_if_needed().await;
    }
    let places = survey(broker, &spans, place).await?;
    let traffic = broker.stats.periods(&subjects).await;
    let found = spans.into_iter().zip(places).zip(traffic);
    let progress = found.map(|((span, rows), traffic)| Progress {
        group: span.question,
        rate: traffic.map_or(0.0, |it| it.minute.rate(it.minute.volume.messages)),
        places: QueueRows {
            topic: span.topic,
            first: QueueId(0),
            rows,
        },
    });
    Ok(progress.collect())
}

async fn place(shard: &Shard, queue: &QueueKey, group: &Group) -> Result<Place, ShardError> {
    let progress = shard.progress(group, queue);
    let last = store_time(shard, queue, progress.next.0.checked_sub(1)).await?;
    Ok(Place {
        broker_offset: progress.end,
        consumer_offset: progress.next,
        last_timestamp: last.unwrap_or_default(),
        pull_offset: progress.next,
        lag: progress.lag(),
        held_for: progress.held.map(|held| held.wanted_by),
    })
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TimeSpan {
    consume_time_stamp: Timestamp,
    /// The age in milliseconds of the oldest message that is not yet consumed.
    delay_time: u64,
    max_time_stamp: Timestamp,
    message_queue: MessageQueue,
    min_time_stamp: Timestamp,
}

async fn time_span(
    shard: &Shard,
    queue: &QueueKey,
    (group, broker_name): &(Group, SmolStr),
) -> Result<TimeSpan, ShardError> {
    let time = |offset| store_time(shard, queue, offset);
    let range = shard.range(queue);
    let progress = shard.progress(group, queue);
    let committed = progress.stored.unwrap_or_default();
    let first = time(Some(range.min.0)).await?;
    let consumed = match committed.0.checked_sub(1) {
        None => first,
        last => time(last).await?,
    };
    let next = time(Some(progress.next.0)).await?;
    Ok(TimeSpan {
        consume_time_stamp: consumed.unwrap_or(NO_TIME),
        delay_time: next.map_or(0, |it| Timestamp::now().since(it).as_millis() as u64),
        max_time_stamp: time(range.max.0.checked_sub(1)).await?.unwrap_or(NO_TIME),
        message_queue: MessageQueue {
            broker_name: broker_name.clone(),
            queue_id: queue.id.0 as i32,
            topic: queue.topic.as_str().into(),
        },
        min_time_stamp: first.unwrap_or(NO_TIME),
    })
}

impl Broker {
    pub async fn time_spans(
        &self,
        who: &Principal,
        group: Group,
        topic: Topic,
    ) -> Result<Vec<TimeSpan>> {
        self.require_manager(who, group.as_str(), [topic.as_str()])?;
        let queues = known_topic(self, &topic)?.lag_queues();
        let question = (group, SmolStr::new(&self.config().broker_name));
        survey_topic(self, &topic, queues, question, time_span).await
    }

    /// Those that subscribe to it now, and those with an offset in it.
    pub async fn groups_of_topic(&self, who: &Principal, topic: Topic) -> Result<BTreeSet<Group>> {
        self.authorizer
            .require_or_admin(who, Access::Subscribe(topic.as_str()))?;
        let subscribed = topic.clone();
        let online = self.router.ask_control(move |registry: &ClientRegistry| {
            let consumers = registry.consumers.borrow();
            let groups = consumers.groups();
            let groups =
                groups.filter(|(_, it)| it.subscriptions().by_topic.contains_key(&subscribed));
            Vec::from_iter(groups.map(|(name, _)| name.clone()))
        });
        let pairs = with_offsets(self, move |_, other| *other == topic).await?;
        let groups = pairs.into_iter().map(|(group, _)| group);
        Ok(groups.chain(online.await).collect())
    }

    /// Those in which it has an offset.
    pub async fn topics_of_group(&self, who: &Principal, group: Group) -> Result<Vec<Topic>> {
        self.require_manager(who, group.as_str(), [])?;
        let pairs = with_offsets(self, move |owner, _| *owner == group).await?;
        Ok(pairs.into_iter().map(|(_, topic)| topic).collect())
    }
}
