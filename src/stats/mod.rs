//! Rates and totals over time.
//!
//! - Each core samples its own counters, and a reader adds the cores up. No request pays for this.
//! - A figure runs up to the moment it is read: only where it begins is rounded to a sample.
//! - Time is counted from the start of the process, so a clock that steps bends no rate.
//! - Nothing is saved. A restart begins at zero.

pub mod counters;
mod sample;
mod series;

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use corestage_shards::{Group, LatencyHistogram, Timestamp, Topic, runtime};
use jiff::civil::Date;
use jiff::tz::TimeZone;

use self::counters::{Consumed, Counters, Counts, Totals, Volume};
pub use self::sample::{History, Sample};
pub use self::series::{Period, Periods};
use self::series::{Series, SeriesTable, Slot};
use crate::router::Router;
use crate::tasks::TaskGroup;

/// How far back [`history`] reaches, with one sample for each second.
pub const HISTORY_SECONDS_MAX: usize = 600;

/// How far back [`Stats::send_latency`] reaches.
pub const LATENCY_SECONDS_MAX: usize = 120;

struct Boot {
    instant: Instant,
    time: Timestamp,
    zone: TimeZone,
}

static BOOT: LazyLock<Boot> = LazyLock::new(|| Boot {
    instant: Instant::now(),
    time: Timestamp::now(),
    zone: crate::config::time_zone::local(),
});

pub fn boot_time() -> Timestamp {
    BOOT.time
}

pub fn uptime() -> Duration {
    BOOT.instant.elapsed()
}

/// One core's counters, and what it remembers of them.
pub struct Stats {
    router: Rc<Router>,
    pub counters: Rc<Counters>,
    record: RefCell<Record>,
    front_ends: RefCell<Vec<Box<dyn Fn() -> Load>>>,
}

/// What front ends have open at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub connections: usize,
    /// What they hold of requests and replies, small ones aside.
    pub buffered_bytes: usize,
    /// Requests with large answers that wait for their turn.
    pub waiting_queries: u64,
    /// How many of those can be at work at once.
    pub queries_max: usize,
}

#[derive(Default)]
struct Record {
    /// One for each whole second of uptime, without gaps, oldest first.
    seconds: VecDeque<Sample>,
    /// That of the sends of each whole second of uptime that had any.
    latency_by_second: BTreeMap<u64, Arc<LatencyHistogram>>,
    /// That of all sends before the second that has begun.
    earlier_latency: LatencyHistogram,
    busy: Duration,
    date: Date,
    mornings: Mornings,
    slot: Slot,
    sent: Series,
    pulled: Series,
    by_name: Rc<SeriesByName>,
}

#[derive(Default)]
struct SeriesByName {
    sent_by_topic: SeriesTable<Topic>,
    pulled_by_subscription: SeriesTable<(Topic, Group)>,
    sent_back_by_subscription: SeriesTable<(Topic, Group)>,
}

/// The counters at the last two local midnights. One before the start counts as zero.
#[derive(Clone, Debug, Default)]
pub struct Mornings {
    pub today: Sample,
    pub yesterday: Sample,
}

/// Something that is counted by the minute, hour and day.
#[derive(Clone, Debug)]
pub enum Subject {
    AllSent,
    AllPulled,
    Sent(Topic),
    Pulled(Topic, Group),
    SentBack(Topic, Group),
}

impl Stats {
    pub fn new(router: &Rc<Router>) -> Rc<Self> {
        router.provide(Self {
            router: router.clone(),
            counters: Rc::default(),
            record: RefCell::default(),
            front_ends: RefCell::default(),
        })
    }

    /// Adds a front end of this core to [`load`](Self::load).
    pub fn watch(&self, front_end: impl Fn() -> Load + 'static) {
        self.front_ends.borrow_mut().push(Box::new(front_end));
    }

    /// Of all cores together.
    pub async fn load(&self) -> Load {
        let look = |it: &Rc<Self>| Vec::from_iter(it.front_ends.borrow().iter().map(|look| look()));
        let loads = self.router.ask_all(look).await.concat();
        Load {
            connections: loads.iter().map(|it| it.connections).sum(),
            buffered_bytes: loads.iter().map(|it| it.buffered_bytes).sum(),
            waiting_queries: loads.iter().map(|it| it.waiting_queries).sum(),
            queries_max: loads.iter().map(|it| it.queries_max).sum(),
        }
    }

    /// The last `seconds` of all cores together.
    pub async fn history(&self, seconds: usize) -> History {
        History::sum(&self.history_by_core(seconds).await)
    }

    /// In the order of the cores' ids.
    pub async fn history_by_core(&self, seconds: usize) -> Vec<History> {
        self.read_all(move |record, counts| {
            let skipped = record.seconds.len().saturating_sub(seconds + 1);
            History {
                seconds: record.seconds.iter().skip(skipped).cloned().collect(),
                now: Sample::of(&counts.totals, uptime(), record.busy),
            }
        })
        .await
    }

    /// Of all cores together.
    pub async fn totals(&self) -> Totals {
        let (mut sum, cores) = (Totals::default(), self.read_all(|_, it| it.totals.clone()));
        cores.await.iter().for_each(|core| sum.add(core));
        sum
    }

    /// The latency of all cores' sends in each second of uptime that had any, from `first` to the one that has begun.
    pub async fn send_latency(&self, first: u64) -> BTreeMap<u64, LatencyHistogram> {
        let read = move |record: &Record, counts: &Counts| {
            let mut seconds = record.latency_by_second.clone().split_off(&first);
            seconds.extend(record.latest_latency(counts));
            seconds
        };
        let mut sums = BTreeMap::<_, LatencyHistogram>::new();
        for (second, latency) in self.read_all(read).await.into_iter().flatten() {
            sums.entry(second).or_default().add(&latency);
            runtime::yield_if_needed().await;
        }
        sums
    }

    pub async fn mornings(&self) -> Mornings {
        let mut sum = Mornings::default();
        for mornings in self.read_all(|record, _| record.mornings.clone()).await {
            sum.today.add(&mornings.today);
            sum.yesterday.add(&mornings.yesterday);
        }
        sum
    }

    /// The recent traffic of each subject, or `None` for one that has had none since the start.
    pub async fn periods(&self, subjects: &[Subject]) -> Vec<Option<Periods>> {
        /// Keeps each visit to a core short.
        const SUBJECTS_AT_ONCE: usize = 512;
        let mut all = Vec::with_capacity(subjects.len());
        for subjects in subjects.chunks(SUBJECTS_AT_ONCE) {
            let mut sums = vec![None::<Periods>; subjects.len()];
            let (subjects, now) = (subjects.to_vec(), uptime());
            let read = move |record: &Record, counts: &Counts| {
                Vec::from_iter(subjects.iter().map(|it| record.periods(counts, it, now)))
            };
            for shares in self.read_all(read).await {
                for (sum, share) in sums.iter_mut().zip(shares) {
                    if let Some(share) = share {
                        sum.get_or_insert_default().add(share);
                    }
                }
            }
            all.extend(sums);
            runtime::yield_if_needed().await;
        }
        all
    }

    /// Samples this core's counters until `tasks` stop.
    pub async fn keep_sampling(self: Rc<Self>, tasks: TaskGroup) {
        loop {
            let ended = self.record.borrow_mut().tick(&self.counters.read());
            if let Some(slot) = ended {
                let by_name = self.record.borrow().by_name.clone();
                by_name.close(slot, &self.counters).await;
            }
            let into_second = Duration::from_nanos(uptime().subsec_nanos().into());
            if !tasks.sleep(Duration::from_secs(1) - into_second).await {
                return;
            }
        }
    }

    async fn read_all<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Record, &Counts) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        self.router
            .ask_all(|it: &Rc<Self>| read(&it.record.borrow(), &it.counters.read()))
            .await
    }
}

impl SeriesByName {
    async fn close(&self, slot: Slot, counters: &Counters) {
        let sent = || Ref::map(counters.read(), |it| &it.sent_by_topic);
        let consumed = || Ref::map(counters.read(), |it| &it.consumed_by_subscription);
        self.sent_by_topic.close(slot, sent, |it| *it).await;
        self.pulled_by_subscription
            .close(slot, consumed, |it| it.pulled)
            .await;
        self.sent_back_by_subscription
            .close(slot, consumed, |it| it.sent_back)
            .await;
    }
}

impl Record {
    /// Gives the slot that has ended, if one has. The series by name have yet to close it.
    fn tick(&mut self, counts: &Counts) -> Option<Slot> {
        self.busy = runtime::busy_time();
        let date = BOOT.zone.to_datetime(jiff::Timestamp::now()).date();
        self.note(counts, uptime(), date)
    }

    fn note(&mut self, counts: &Counts, now: Duration, date: Date) -> Option<Slot> {
        // A core that was held up repeats its sample, so that all cores have the same seconds.
        let next = self.seconds.back().map_or(0, |it| it.uptime.as_secs() + 1);
        if now.as_secs() >= next {
            self.close_second(counts, now);
        }
        let oldest = now.as_secs().saturating_sub(HISTORY_SECONDS_MAX as u64);
        let sample = |second| Sample::of(&counts.totals, Duration::from_secs(second), self.busy);
        self.seconds
            .extend((next.max(oldest)..=now.as_secs()).map(sample));
        self.seconds.retain(|it| it.uptime.as_secs() >= oldest);

        if std::mem::replace(&mut self.date, date) < date && next > 0 {
            let today = Sample::of(&counts.totals, now, self.busy);
            self.mornings.yesterday = std::mem::replace(&mut self.mornings.today, today);
        }
        let ended = std::mem::replace(&mut self.slot, Slot::at(now));
        (ended != self.slot).then(|| {
            self.sent.close(ended, counts.totals.sends.moved);
            self.pulled.close(ended, counts.totals.pulls.moved);
            ended
        })
    }

    /// The second that has begun, and the latency of its sends, if it has any.
    fn latest_latency(&self, counts: &Counts) -> Option<(u64, Arc<LatencyHistogram>)> {
        let (all, earlier) = (&counts.totals.send_latency, &self.earlier_latency);
        let second = self.seconds.back().map_or(0, |it| it.uptime.as_secs());
        (all.count() > earlier.count()).then(|| (second, Arc::new(all.since(earlier))))
    }

    fn close_second(&mut self, counts: &Counts, now: Duration) {
        if let Some((second, latency)) = self.latest_latency(counts) {
            self.latency_by_second.insert(second, latency);
            self.earlier_latency = counts.totals.send_latency.clone();
        }
        let oldest = now.as_secs().saturating_sub(LATENCY_SECONDS_MAX as u64);
        self.latency_by_second = self.latency_by_second.split_off(&oldest);
    }

    fn periods(&self, counts: &Counts, subject: &Subject, now: Duration) -> Option<Periods> {
        let consumed = |table: &SeriesTable<_>, names, part: fn(&Consumed) -> Volume| {
            let total = part(counts.consumed_by_subscription.get(&names)?);
            table.periods(&names, total, now)
        };
        match subject.clone() {
            Subject::AllSent => Some(self.sent.periods(counts.totals.sends.moved, now)),
            Subject::AllPulled => Some(self.pulled.periods(counts.totals.pulls.moved, now)),
            Subject::Sent(topic) => {
                let total = *counts.sent_by_topic.get(&topic)?;
                self.by_name.sent_by_topic.periods(&topic, total, now)
            }
            Subject::Pulled(topic, group) => {
                consumed(&self.by_name.pulled_by_subscription, (topic, group), |it| {
                    it.pulled
                })
            }
            Subject::SentBack(topic, group) => {
                let table = &self.by_name.sent_back_by_subscription;
                consumed(table, (topic, group), |it| it.sent_back)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;

    use super::*;

    fn note(record: &mut Record, second: u64, day: i8, sent: u64) {
        let mut counts = Counts::default();
        counts.totals.sends.moved.messages = sent;
        record.note(&counts, Duration::from_secs(second), date(2030, 1, day));
    }

    #[test]
    fn the_seconds_have_no_gaps_and_a_bound() {
        let mut record = Record::default();
        for (second, kept) in [(0, 0..=0), (0, 0..=0), (3, 0..=3), (5000, 4400..=5000)] {
            note(&mut record, second, 1, 0);
            let seconds = record.seconds.iter().map(|it| it.uptime.as_secs());
            assert!(seconds.eq(kept), "at {second}");
        }
    }

    #[test]
    fn each_second_keeps_the_latency_of_its_own_sends_for_a_while() {
        let (mut record, mut counts) = (Record::default(), Counts::default());
        for second in 0..=200 {
            record.note(&counts, Duration::from_secs(second), date(2030, 1, 1));
            counts
                .totals
                .send_latency
                .record(Duration::from_millis(second));
        }
        assert!(record.latency_by_second.keys().copied().eq(80..200));
        let latest = record.latest_latency(&counts).unwrap();
        for (second, latency) in record.latency_by_second.into_iter().chain([latest]) {
            let millis = latency.quantile(0.01).unwrap().as_secs_f64() * 1000.0;
            assert!((millis / second as f64 - 1.0).abs() < 0.01, "{second}");
        }
    }

    #[test]
    fn each_midnight_moves_today_to_yesterday() {
        let mut record = Record::default();
        for (second, day, sent, expected) in [
            (0, 1, 5, (0, 0)),
            (1, 2, 10, (0, 10)),
            (2, 2, 20, (0, 10)),
            (3, 3, 30, (10, 30)),
        ] {
            note(&mut record, second, day, sent);
            let Mornings { today, yesterday } = &record.mornings;
            assert_eq!((yesterday.sent.messages, today.sent.messages), expected);
        }
    }
}
