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

use corestage_shards::signal::completion;
use corestage_shards::{Group, QueueKey, Shard, Timestamp, Topic, runtime};
use foldhash::HashMap;

use super::survey::with_offsets_on;
use crate::broker::{Admin, Broker};
use crate::stats::counters::Volume;

/// A report is used again for this long for each row that it read. A row takes under a microsecond,
/// so however often it is asked for, reporting takes about a hundredth of a core.
const FRESH_PER_ROW: Duration = Duration::from_micros(100);
const FRESH_MAX: Duration = Duration::from_secs(60);
/// The queues of one shard whose oldest unread message is looked up, those furthest behind first.
const AGE_LOOKUPS_MAX: usize = 1024;
/// A look-up may read the disk.
const ROWS_PER_LOOKUP: usize = 20;

pub struct LagReport {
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

impl Admin {
    pub async fn lag_report(&self) -> LagReport {
        let mut report = LagReport {
            sent: HashMap::default(),
            groups: BTreeMap::new(),
            fresh_until: Instant::now(),
        };
        let (router, mut rows) = (&self.router, 0);
        for id in router.cores() {
            let copy = |broker: &Rc<Broker>| broker.stats.counters.read().clone();
            let counts = router.ask(id, copy).await;
            rows += counts.sent_by_topic.len() + counts.consumed_by_subscription.len();
            for (topic, volume) in counts.sent_by_topic {
                runtime::yield_if_needed().await;
                if self.metadata.topic(topic.as_str()).is_some() {
                    *report.sent.entry(topic).or_default() += volume;
                }
            }
            for ((topic, group), consumed) in counts.consumed_by_subscription {
                runtime::yield_if_needed().await;
                let progress = Progress {
                    pulled: consumed.pulled,
                    sent_back: consumed.sent_back.messages,
                    ..Progress::default()
                };
                report.add(self, topic, group, progress);
            }
        }
        let mut readers = HashMap::default();
        let found = router.call_shards(|it| in_background(with_offsets_on(it, |_, _| true)));
        for (group, topic) in found.await.into_iter().flatten() {
            runtime::yield_if_needed().await;
            rows += 1;
            if let Some(queues) = self.lag_queues(&group, &topic) {
                readers.insert((topic, group), queues);
            }
        }
        let (readers, shard_count) = (Arc::new(readers), router.shard_count);
        let lags = move |shard| in_background(lags_of(shard, shard_count, readers));
        for (lags, read) in router.call_shards(lags).await {
            rows += read + lags.len();
            for ((topic, group), progress) in lags {
                runtime::yield_if_needed().await;
                report.add(self, topic, group, progress);
            }
        }
        let rows = u32::try_from(rows).unwrap_or(u32::MAX);
        report.fresh_until = Instant::now() + (FRESH_PER_ROW * rows).min(FRESH_MAX);
        report
    }
}

impl LagReport {
    /// Whether it should be used again, rather than a new one made.
    pub fn is_fresh(&self) -> bool {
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

/// The lags on one shard, and the rows that it took to find them. `readers` has each one's count of queues.
async fn lags_of(
    shard: Rc<Shard>,
    shard_count: usize,
    readers: Arc<HashMap<(Topic, Group), u32>>,
) -> (HashMap<(Topic, Group), Progress>, usize) {
    let mut lags = HashMap::<_, Progress>::default();
    let (mut behind, mut rows) = (Vec::new(), readers.len());
    for (names @ (topic, group), &count) in readers.iter() {
        runtime::yield_if_needed().await;
        let queue = |id| QueueKey::new(topic.as_str(), id);
        // A topic's queues go to the shards in turn.
        let first = (0..count).find(|&id| queue(id).shard(shard_count) == shard.id());
        let own = (first.unwrap_or(count)..count).step_by(shard_count);
        rows += own.len();
        for queue in own.map(queue) {
            runtime::yield_if_needed().await;
            let progress = shard.progress(group, &queue);
            let sum = lags.entry(names.clone()).or_default();
            sum.lag += progress.lag;
            sum.held += progress.held_messages;
            if progress.lag > 0 {
                behind.push((progress.lag, (group, queue)));
                if behind.len() == 2 * AGE_LOOKUPS_MAX {
                    keep_furthest(&mut behind);
                }
            }
        }
    }
    keep_furthest(&mut behind);
    rows += behind.len() * ROWS_PER_LOOKUP;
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

/// Runs `work` at background priority on this core, whatever the caller's.
async fn in_background<T: 'static>(work: impl Future<Output = T> + 'static) -> T {
    let (done, result) = completion();
    runtime::spawn_background(async move { done(work.await) });
    result.await
}
