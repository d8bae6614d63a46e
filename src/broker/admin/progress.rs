//! How far groups have come. A group that is online counts only in the topics that it subscribes to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use corestage_shards::{
    Group, QueueId, QueueKey, QueueOffset, Shard, ShardError, Timestamp, Topic, runtime,
};
use serde::Serialize;
use smol_str::SmolStr;

use super::survey::{
    ByQueue, QueueRows, Span, listing, store_time, survey, survey_topic, with_offsets,
};
use super::{has_left, known_topic, optional_name};
use crate::broker::{Answer, Call, Core};
use crate::control::{self, TopicView};
use crate::protocol::Refusal;
use crate::protocol::body::{MessageQueue, TopicList};
use crate::stats::{self, Subject};

/// What RocketMQ's store answers for the time of a message that it does not have.
const NO_TIME: Timestamp = Timestamp(-1);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Place {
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
struct ConsumeStats {
    consume_tps: f64,
    offset_table: ByQueue<Place>,
}

/// One group in one topic.
struct Progress {
    group: Group,
    rate: f64,
    places: QueueRows<Place>,
}

pub async fn consume_stats(call: Call) -> Answer {
    let Call { core, frame, .. } = &call;
    let group = Group::new(&frame.required::<SmolStr>("consumerGroup")?);
    let named = optional_name(frame, "topicList")?.or(optional_name(frame, "topic")?);
    let pairs = match named {
        Some(names) => {
            let known = names
                .split(';')
                .filter(|name| core.view.topic(name).is_some());
            known
                .map(|name| (group.clone(), Topic::new(name)))
                .collect()
        }
        None => with_offsets(core, move |owner, _| *owner == group).await?,
    };
    let topics = progress(core, pairs, |_| true).await?;
    let stats = ConsumeStats {
        consume_tps: topics.iter().fold(0.0, |sum, it| sum + it.rate),
        offset_table: ByQueue::new(core, topics.into_iter().map(|it| it.places).collect()),
    };
    listing(stats.offset_table.row_count(), stats).await
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BrokerConsumeStats {
    broker_addr: String,
    consume_stats_list: Vec<BTreeMap<Group, Vec<ConsumeStats>>>,
    total_diff: i64,
}

/// Groups without offsets are left out.
pub async fn broker_consume_stats(call: Call) -> Answer {
    let core = &call.core;
    let only_ordered = call.frame.optional("isOrder")? == Some(true);
    let pairs = with_offsets(core, |_, _| true).await?;
    let counts = |topic: TopicView| topic.order || !only_ordered;
    let mut by_group: BTreeMap<Group, Vec<_>> = BTreeMap::new();
    let (mut rows, mut total_diff) = (0, 0i64);
    for Progress {
        group,
        rate,
        places,
    } in progress(core, pairs, counts).await?
    {
        if core.view.group(group.as_str()).is_none() {
            continue;
        }
        rows += places.rows.len() + 1;
        for place in &places.rows {
            total_diff = total_diff.saturating_add_unsigned(place.lag);
        }
        by_group.entry(group).or_default().push(ConsumeStats {
            consume_tps: rate,
            offset_table: ByQueue::new(core, vec![places]),
        });
        runtime::breathe().await;
    }
    let stats = BrokerConsumeStats {
        broker_addr: core.config().advertised_addr(),
        consume_stats_list: by_group.into_iter().map(|it| [it].into()).collect(),
        total_diff,
    };
    listing(rows, stats).await
}

async fn progress(
    core: &Core,
    pairs: BTreeSet<(Group, Topic)>,
    counts: impl Fn(TopicView) -> bool,
) -> Result<Vec<Progress>, Refusal> {
    let (mut spans, mut subjects) = (Vec::new(), Vec::new());
    for (group, topic) in pairs {
        let view = core.view.topic(topic.as_str());
        if let Some(view) = view.filter(|&it| counts(it) && !has_left(core, &group, &topic)) {
            subjects.push(Subject::Pulled(topic.clone(), group.clone()));
            spans.push(Span {
                topic,
                ids: 0..view.lag_queues(),
                question: group,
            });
        }
        runtime::breathe().await;
    }
    let places = survey(core, &spans, place).await?;
    let traffic = stats::periods(core, &subjects).await;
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
struct TimeSpan {
    consume_time_stamp: Timestamp,
    /// The age in milliseconds of the oldest message that is not yet consumed.
    delay_time: u64,
    max_time_stamp: Timestamp,
    message_queue: MessageQueue,
    min_time_stamp: Timestamp,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TimeSpans {
    consume_time_span_set: Vec<TimeSpan>,
}

pub async fn time_spans(call: Call) -> Answer {
    let (topic, view) = known_topic(&call)?;
    let group = Group::new(&call.frame.required::<SmolStr>("group")?);
    let question = (group, SmolStr::new(&call.core.config().broker_name));
    let spans = survey_topic(&call.core, &topic, view.lag_queues(), question, time_span).await?;
    listing(
        spans.len(),
        TimeSpans {
            consume_time_span_set: spans,
        },
    )
    .await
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

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct GroupList {
    group_list: BTreeSet<Group>,
}

/// Those that subscribe to it now, and those with an offset in it.
pub async fn groups_of_topic(call: Call) -> Answer {
    let topic = Topic::new(&call.frame.required::<SmolStr>("topic")?);
    let subscribed = topic.clone();
    let online = control::ask(&call.core, move |control| {
        let consumers = control.consumers.borrow();
        let groups = consumers.groups();
        let groups = groups.filter(|(_, it)| it.subscriptions().by_topic.contains_key(&subscribed));
        Vec::from_iter(groups.map(|(name, _)| name.clone()))
    });
    let pairs = with_offsets(&call.core, move |_, other| *other == topic).await?;
    let groups = pairs.into_iter().map(|(group, _)| group);
    let group_list: BTreeSet<_> = groups.chain(online.await).collect();
    listing(group_list.len(), GroupList { group_list }).await
}

/// Those in which it has an offset.
pub async fn topics_of_group(call: Call) -> Answer {
    let group = Group::new(&call.frame.required::<SmolStr>("group")?);
    let pairs = with_offsets(&call.core, move |owner, _| *owner == group).await?;
    let list = TopicList {
        broker_addr: Some(call.core.config().advertised_addr().into()),
        topic_list: pairs.iter().map(|(_, it)| it.as_str().into()).collect(),
    };
    listing(pairs.len(), list).await
}
