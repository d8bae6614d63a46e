//! Traffic and lag of every topic and group, in one pass over the cores and the shards.
//!
//! - A core's counters are copied in one step. All else is walked at background priority with pauses.
//! - Lag is the sum of [`Shard::progress`] over the same topics and queues as in the progress request:
//!   those in which the group has an offset and which it has not left, and their read queues.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::{Group, QueueId, QueueKey, Shard, Timestamp, Topic, runtime};
use foldhash::{HashMap, HashSet};

use super::in_background;
use crate::broker::Broker;
use crate::stats::counters::Volume;

/// A survey is used again for this long for each row that it read. A row takes under a microsecond,
/// so however often it is asked for, surveying takes about a hundredth of a core.
const FRESH_PER_ROW: Duration = Duration::from_micros(100);
const FRESH_MAX: Duration = Duration::from_secs(60);
/// The queues of one shard whose oldest unread message is looked up, those furthest behind first.
const AGE_LOOKUPS_MAX: usize = 1024;
/// A look-up may read the disk.
const ROWS_PER_LOOKUP: usize = 20;

pub struct Survey {
    pub sent: HashMap<Topic, Volume>,
    pub groups: BTreeMap<Group, BTreeMap<Topic, Progress>>,
    fresh_until: Instant,
}

/// One group on one topic.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub pulled: Volume,
    pub sent_back: u64,
    pub lag: u64,
    /// The part of the lag that is held for members that subscribe differently.
    pub held: u64,
    /// When the oldest unread message was stored, if it was looked up.
    pub oldest_unread: Option<Timestamp>,
}

impl Survey {
    pub(super) async fn take(broker: &Broker) -> Self {
        let mut survey = Self {
            sent: HashMap::default(),
            groups: BTreeMap::new(),
            fresh_until: Instant::now(),
        };
        let mut pace = Pace::default();
        for id in broker.router.cores() {
            let copy = |broker: &Rc<Broker>| broker.stats.counters.read().clone();
            let counts = broker.router.ask(id, copy).await;
            for (topic, volume) in counts.sent_by_topic {
                pace.step().await;
                if broker.metadata.topic(topic.as_str()).is_some() {
                    *survey.sent.entry(topic).or_default() += volume;
                }
            }
            for ((topic, group), consumed) in counts.consumed_by_subscription {
                pace.step().await;
                let progress = Progress {
                    pulled: consumed.pulled,
                    sent_back: consumed.sent_back.messages,
                    ..Progress::default()
                };
                survey.add(broker, topic, group, progress);
            }
        }
        let mut readers = HashMap::default();
        let found = broker
            .router
            .call_shards(|it| in_background(readers_on(it)))
            .await;
        for (topic, group) in found.into_iter().flatten() {
            pace.step().await;
            let view = broker.metadata.topic(topic.as_str());
            if let Some(view) = view.filter(|_| !broker.has_left(&group, &topic)) {
                readers.insert((topic, group), view.lag_queues());
            }
        }
        let (readers, shard_count, mut rows) = (Arc::new(readers), broker.router.shard_count, 0);
        let lags = move |shard| in_background(lags_of(shard, shard_count, readers));
        for (lags, read) in broker.router.call_shards(lags).await {
            rows += read;
            for ((topic, group), progress) in lags {
                pace.step().await;
                survey.add(broker, topic, group, progress);
            }
        }
        let rows = u32::try_from(rows + pace.steps).unwrap_or(u32::MAX);
        survey.fresh_until = Instant::now() + (FRESH_PER_ROW * rows).min(FRESH_MAX);
        survey
    }

    pub(super) fn is_fresh(&self) -> bool {
        Instant::now() < self.fresh_until
    }

    /// The counters remember a deleted topic for a while.
    fn add(&mut self, broker: &Broker, topic: Topic, group: Group, progress: Progress) {
        if broker.metadata.topic(topic.as_str()).is_some() {
            let topics = self.groups.entry(group).or_default();
            *topics.entry(topic).or_default() += progress;
        }
    }
}

impl Progress {
    /// How long the oldest unread message has waited. `None` if that is not known.
    pub fn age(&self) -> Option<Duration> {
        match self.lag {
            0 => Some(Duration::ZERO),
            _ => self.oldest_unread.map(|time| Timestamp::now().since(time)),
        }
    }
}

impl AddAssign for Progress {
    fn add_assign(&mut self, more: Self) {
        self.pulled += more.pulled;
        self.sent_back += more.sent_back;
        self.lag += more.lag;
        self.held += more.held;
        let times = [self.oldest_unread, more.oldest_unread];
        self.oldest_unread = times.into_iter().flatten().min();
    }
}

/// The topics and groups with an offset on one shard.
async fn readers_on(shard: Rc<Shard>) -> HashSet<(Topic, Group)> {
    let mut found = HashSet::default();
    let note = |group: &Group, queue: &QueueKey, _| {
        found.insert((queue.topic.clone(), group.clone()));
    };
    shard.visit_offsets(note).await;
    found
}

/// The lags on one shard, and the rows that it took to find them. `readers` has each one's count of queues.
async fn lags_of(
    shard: Rc<Shard>,
    shard_count: usize,
    readers: Arc<HashMap<(Topic, Group), u32>>,
) -> (HashMap<(Topic, Group), Progress>, usize) {
    let mut lags = HashMap::<_, Progress>::default();
    let (mut behind, mut pace) = (Vec::new(), Pace::default());
    for (names @ (topic, group), &count) in readers.iter() {
        pace.step().await;
        let queue = |id| QueueKey {
            topic: topic.clone(),
            id: QueueId(id),
        };
        // A topic's queues go to the shards in turn.
        let first = (0..count).find(|&id| queue(id).shard(shard_count) == shard.id());
        for queue in (first.unwrap_or(count)..count)
            .step_by(shard_count)
            .map(queue)
        {
            pace.step().await;
            let progress = shard.progress(group, &queue);
            *lags.entry(names.clone()).or_default() += Progress {
                lag: progress.lag(),
                held: progress.held_messages(),
                ..Progress::default()
            };
            if progress.lag() > 0 {
                behind.push((progress.lag(), (group, queue)));
                if behind.len() == 2 * AGE_LOOKUPS_MAX {
                    keep_furthest(&mut behind);
                }
            }
        }
    }
    keep_furthest(&mut behind);
    let rows = pace.steps + behind.len() * ROWS_PER_LOOKUP;
    for (_, (group, queue)) in behind {
        runtime::yield_if_needed().await;
        // The shard reports damage by itself, and the age stays unknown.
        let next = shard.progress(group, &queue).next;
        let found = shard.locations(&queue, next, 1).await;
        let names = (queue.topic, group.clone());
        *lags.entry(names).or_default() += Progress {
            oldest_unread: found.unwrap_or_default().first().map(|it| it.store_time),
            ..Progress::default()
        };
    }
    (lags, rows)
}

fn keep_furthest<T>(behind: &mut Vec<(u64, T)>) {
    if behind.len() > AGE_LOOKUPS_MAX {
        behind.select_nth_unstable_by_key(AGE_LOOKUPS_MAX, |(lag, _)| Reverse(*lag));
        behind.truncate(AGE_LOOKUPS_MAX);
    }
}

/// Lets clients' requests go first, every so many steps of a long loop.
#[derive(Default)]
pub struct Pace {
    steps: usize,
}

impl Pace {
    const STEPS_PER_TURN: usize = 512;

    pub async fn step(&mut self) {
        self.steps += 1;
        if self.steps.is_multiple_of(Self::STEPS_PER_TURN) {
            runtime::yield_now().await;
        }
    }
}
