//! Questions about many queues at once, and answers that list them.
//!
//! - No step holds a core for longer than a few queues take, however many there are.
//! - A list that could not fit a frame is refused before any queue is read.

use std::collections::BTreeSet;
use std::ops::Range;

use corestage_shards::{
    Group, QueueId, QueueKey, QueueOffset, Shard, ShardError, ShardId, Timestamp, Topic, runtime,
};
use futures_util::future::{join_all, try_join_all};
use serde::{Serialize, Serializer};
use smol_str::SmolStr;

use crate::broker::Broker;
use crate::model::limits::{ANSWER_BYTES_MAX, FRAME_BYTES_MAX};
use crate::model::{Error, ErrorKind, MessageQueue, Result};

/// No answer spends fewer bytes than this on a queue.
const ROW_BYTES_MIN: usize = 64;
pub const ROWS_MAX: usize = ANSWER_BYTES_MAX / ROW_BYTES_MIN;
/// A longer list is written out on a thread of its own.
const ROWS_INLINE_MAX: usize = 512;
/// Their index reads overlap.
const QUEUES_AT_ONCE: usize = 32;

/// Some queues of one topic, and what is to be asked of them.
pub struct Span<Q> {
    pub topic: Topic,
    pub ids: Range<u32>,
    pub question: Q,
}

/// What `probe` finds for each queue of each span, in their order.
pub async fn survey<Q, T>(
    broker: &Broker,
    spans: &[Span<Q>],
    probe: impl AsyncFn(&Shard, &QueueKey, &Q) -> Result<T, ShardError> + Copy + Send + 'static,
) -> Result<Vec<Vec<T>>>
where
    Q: Clone + Send + 'static,
    T: Send + 'static,
{
    check_rows(spans.iter().map(|span| span.ids.len()).sum())?;
    let mut shares = vec![Vec::new(); broker.router.shard_count];
    let mut owners = Vec::new();
    for span in spans {
        for id in span.ids.clone().map(QueueId) {
            let queue = QueueKey {
                topic: span.topic.clone(),
                id,
            };
            let owner = broker.router.shard_of(&queue).index();
            owners.push(owner);
            shares[owner].push((queue, span.question.clone()));
            runtime::yield_if_needed().await;
        }
    }
    let ask = |(id, share): (ShardId, Vec<(QueueKey, Q)>)| {
        broker.router.call_shard(id, async move |shard| {
            let mut found = Vec::with_capacity(share.len());
            for batch in share.chunks(QUEUES_AT_ONCE) {
                let probes = batch.iter().map(|(queue, it)| probe(&shard, queue, it));
                found.extend(try_join_all(probes).await?);
                runtime::yield_if_needed().await;
            }
            Ok::<_, ShardError>(found.into_iter())
        })
    };
    let found = join_all(ShardId::all(broker.router.shard_count).zip(shares).map(ask)).await;
    let mut found = found.into_iter().collect::<Result<Vec<_>, _>>()?;
    let mut rows = owners.into_iter().filter_map(|owner| found[owner].next());
    let rows_of = |span: &Span<Q>| rows.by_ref().take(span.ids.len()).collect();
    Ok(spans.iter().map(rows_of).collect())
}

/// Like [`survey`], for the first `queues` of one topic.
pub async fn survey_topic<Q, T>(
    broker: &Broker,
    topic: &Topic,
    queues: u32,
    question: Q,
    probe: impl AsyncFn(&Shard, &QueueKey, &Q) -> Result<T, ShardError> + Copy + Send + 'static,
) -> Result<Vec<T>>
where
    Q: Clone + Send + 'static,
    T: Send + 'static,
{
    let span = Span {
        topic: topic.clone(),
        ids: 0..queues,
        question,
    };
    Ok(survey(broker, &[span], probe).await?.remove(0))
}

/// When the message at `offset` was stored, if the queue holds it.
pub async fn store_time(
    shard: &Shard,
    queue: &QueueKey,
    offset: Option<u64>,
) -> Result<Option<Timestamp>, ShardError> {
    let range = shard.range(queue);
    let held = offset
        .map(QueueOffset)
        .filter(|it| (range.min..range.max).contains(it));
    let Some(offset) = held else {
        return Ok(None);
    };
    let found = shard.locations(queue, offset, 1).await?;
    Ok(found.first().map(|message| message.store_time))
}

/// The groups and topics that `wanted` picks among those with a committed offset.
pub async fn with_offsets(
    broker: &Broker,
    wanted: impl Fn(&Group, &Topic) -> bool + Clone + Send + 'static,
) -> Result<BTreeSet<(Group, Topic)>> {
    let shares = broker.router.call_shards(async move |shard| {
        let mut found = BTreeSet::new();
        let note = |group: &Group, queue: &QueueKey, _| {
            if found.len() <= ROWS_MAX && wanted(group, &queue.topic) {
                found.insert((group.clone(), queue.topic.clone()));
            }
        };
        shard.visit_offsets(note).await;
        found
    });
    let mut found = BTreeSet::new();
    for pair in shares.await.into_iter().flatten() {
        found.insert(pair);
        check_rows(found.len())?;
        runtime::yield_if_needed().await;
    }
    Ok(found)
}

/// Rows for neighbouring queues of one topic.
pub struct QueueRows<T> {
    pub topic: Topic,
    pub first: QueueId,
    pub rows: Vec<T>,
}

/// Written as a map from each queue to its row.
pub struct ByQueue<T> {
    broker_name: SmolStr,
    topics: Vec<QueueRows<T>>,
}

impl<T> ByQueue<T> {
    pub fn new(broker: &Broker, topics: Vec<QueueRows<T>>) -> Self {
        let broker_name = broker.config().broker_name.as_str().into();
        Self {
            broker_name,
            topics,
        }
    }

    /// For a topic's queues from the first.
    pub fn of_topic(broker: &Broker, topic: Topic, rows: Vec<T>) -> Self {
        let first = QueueId(0);
        Self::new(broker, vec![QueueRows { topic, first, rows }])
    }

    pub fn row_count(&self) -> usize {
        self.topics.iter().map(|topic| topic.rows.len()).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (MessageQueue, &T)> {
        self.topics.iter().flat_map(move |topic| {
            let queue = move |id: u32| MessageQueue {
                broker_name: self.broker_name.clone(),
                queue_id: id as i32,
                topic: topic.topic.as_str().into(),
            };
            (topic.first.0..).map(queue).zip(&topic.rows)
        })
    }
}

impl<T: Serialize> Serialize for ByQueue<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OffsetTable<T> {
    pub offset_table: T,
}

/// Writes out a list of about `rows` things.
pub async fn render(
    rows: usize,
    write: impl FnOnce() -> Vec<u8> + Send + 'static,
) -> Result<Vec<u8>> {
    let body = match rows {
        ..=ROWS_INLINE_MAX => Ok(write()),
        _ => crate::thread::run(|| Ok(write())).await,
    };
    let body = body.map_err(|error| {
        ErrorKind::LimitExceeded.because(format_args!("cannot start a thread: {error}"))
    })?;
    match body.len() {
        ..=ANSWER_BYTES_MAX => Ok(body),
        _ => Err(too_large()),
    }
}

pub fn check_rows(rows: usize) -> Result<()> {
    (rows <= ROWS_MAX).then_some(()).ok_or_else(too_large)
}

pub fn too_large() -> Error {
    ErrorKind::LimitExceeded.because(format_args!(
        "the answer would pass the {FRAME_BYTES_MAX} bytes that clients accept; ask about one topic, group or client at a time"
    ))
}
