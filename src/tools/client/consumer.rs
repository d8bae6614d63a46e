//! Reads all queues of a topic with long polls. It joins no group and commits nothing.
//!
//! - Each queue's messages come out in order, once. Across queues they are merged by store time: a
//!   message waits while another queue has a backlog that is not fetched yet.
//! - A queue has one pull in flight or one answer in memory, never more.
//! - A queue keeps its place while its broker is away.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use corestage_shards::{QueueId, QueueOffset, Timestamp, properties};
use smol_str::SmolStr;

use super::delivery::{Pulled, TOOLS_GROUP};
use super::links::Links;
use super::{Cluster, Delivery, Error, Position, Queue, Result, Route, Selection};
use crate::model::SubscriptionData;
use crate::protocol::{PullHeader, ResponseCode};

const HOLD: Duration = Duration::from_secs(15);
/// Apache's broker looks for expired pulls only this often.
const HOLD_OVERRUN: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const ROUTE_INTERVAL: Duration = Duration::from_secs(2);
/// The longest wait before [`Event::Idle`], and the time between looks for a missing topic.
const TICK: Duration = Duration::from_millis(200);
/// How far a broker's clock may be behind ours.
const CLOCK_SKEW_MILLIS: i64 = 5000;

pub enum Event {
    Message(Delivery),
    /// Nothing is ready, and the next call may wait for a moment.
    Idle,
    /// A broker has begun to fail. Its queues are tried again until it is back.
    BrokerFailed(Error),
    /// Without `follow`: all that the topic held has been read.
    End,
}

pub struct Consumer {
    cluster: Cluster,
    topic: SmolStr,
    selection: Selection,
    follow: bool,
    /// Where to begin in a queue that could not be placed at the start.
    late_position: Position,
    /// Calls carry the index of their cursor.
    links: Links<usize>,
    cursors: Vec<Cursor>,
    by_name: HashMap<(SmolStr, QueueId), usize>,
    /// The first message of each cursor that has any.
    heads: BinaryHeap<Reverse<(Rank, usize)>>,
    /// How many cursors have a backlog and nothing in memory.
    starved: usize,
    route_due: Instant,
    failing_brokers: HashSet<SmolStr>,
    failures: VecDeque<Error>,
    broker_filters: bool,
    has_pulled: bool,
    is_idle: bool,
}

/// Within a millisecond, the unique keys of one producer rise.
type Rank = (Timestamp, Option<Vec<u8>>);

struct Cursor {
    queue: Queue,
    is_routed: bool,
    place: Place,
    /// The queue's end: the latest known when following, or else the first.
    end: Option<QueueOffset>,
    state: State,
    fetched: VecDeque<Delivery>,
}

#[derive(Clone, Copy)]
enum Place {
    Wanted(Position),
    At(QueueOffset),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Ready,
    Pulling { with_sql: bool },
    PausedUntil(Instant),
}

impl Cursor {
    fn has_backlog(&self) -> bool {
        !matches!((self.place, self.end), (Place::At(next), Some(end)) if next >= end)
    }

    fn is_starved(&self) -> bool {
        let is_served = self.is_routed && !matches!(self.state, State::PausedUntil(_));
        is_served && self.fetched.is_empty() && self.has_backlog()
    }

    fn rank(&self) -> Option<Rank> {
        let record = self.fetched.front()?.record();
        let unique_key = properties::get(record.properties, properties::UNIQUE_KEY);
        Some((record.store_time, unique_key.map(<[u8]>::to_vec)))
    }
}

impl Consumer {
    /// Returns once it has its place in each queue that can be reached. The topic need not exist.
    pub fn new(
        mut cluster: Cluster,
        topic: &str,
        selection: Selection,
        from: Position,
        follow: bool,
    ) -> Result<Self> {
        let late_position = match from {
            Position::End => Position::Time(Timestamp(Timestamp::now().0 - CLOCK_SKEW_MILLIS)),
            other => other,
        };
        let route = cluster.route(topic)?;
        let mut this = Self {
            links: Links::new(cluster.dialer.clone()),
            cluster,
            topic: topic.into(),
            selection,
            follow,
            late_position,
            cursors: Vec::new(),
            by_name: HashMap::new(),
            heads: BinaryHeap::new(),
            starved: 0,
            route_due: Instant::now(),
            failing_brokers: HashSet::new(),
            failures: VecDeque::new(),
            broker_filters: true,
            has_pulled: false,
            is_idle: false,
        };
        this.use_route(route.as_ref(), from);
        match route {
            None if !follow => return Err(Error::NoTopic(this.topic)),
            Some(_) if this.cursors.is_empty() => {
                return Err(Error::NoQueue(this.topic, "readable"));
            }
            _ => this.start_pulls()?,
        }
        Ok(this)
    }

    pub fn queue_count(&self) -> usize {
        self.cursors.iter().filter(|it| it.is_routed).count()
    }

    pub fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(error) = self.failures.pop_front() {
                return Ok(Event::BrokerFailed(error));
            }
            if let Some(delivery) = self.pop() {
                self.is_idle = false;
                return Ok(Event::Message(delivery));
            }
            if !self.follow && self.starved == 0 {
                return Ok(Event::End);
            }
            self.is_idle = !self.is_idle;
            if self.is_idle {
                return Ok(Event::Idle);
            }
            self.fetch()?;
        }
    }

    fn pop(&mut self) -> Option<Delivery> {
        if self.starved > 0 {
            return None;
        }
        let Reverse((_, index)) = self.heads.pop()?;
        let cursor = &mut self.cursors[index];
        let delivery = cursor.fetched.pop_front();
        self.heads
            .extend(cursor.rank().map(|rank| Reverse((rank, index))));
        self.starved += usize::from(cursor.is_starved());
        delivery
    }

    fn fetch(&mut self) -> Result<()> {
        if self.follow && Instant::now() >= self.route_due {
            match self.cluster.route(&self.topic) {
                Ok(route) => self.use_route(route.as_ref(), self.late_position),
                // The old route serves while the name servers are down.
                Err(_) => self.route_due = Instant::now() + ROUTE_INTERVAL,
            }
        }
        self.start_pulls()?;
        for completion in self.links.wait(Instant::now() + TICK) {
            let (index, response) = (completion.context, completion.response);
            let queue = &self.cursors[index].queue;
            match response.and_then(|response| Pulled::parse(queue, response)) {
                Ok(pulled) => self.take(index, pulled, completion.took),
                Err(error) => self.fail(index, error)?,
            }
        }
        self.count_starved();
        Ok(())
    }

    fn count_starved(&mut self) {
        self.starved = self.cursors.iter().filter(|it| it.is_starved()).count();
    }

    fn use_route(&mut self, route: Option<&Route>, position: Position) {
        self.route_due = Instant::now() + route.map_or(TICK, |_| ROUTE_INTERVAL);
        for cursor in &mut self.cursors {
            cursor.is_routed = false;
        }
        for queue in route.map(Route::readable).unwrap_or_default() {
            let name = (queue.broker.clone(), queue.id);
            let index = *self.by_name.entry(name).or_insert(self.cursors.len());
            match self.cursors.get_mut(index) {
                Some(cursor) => (cursor.queue, cursor.is_routed) = (queue, true),
                None => self.cursors.push(Cursor {
                    queue,
                    is_routed: true,
                    place: Place::Wanted(position),
                    end: None,
                    state: State::Ready,
                    fetched: VecDeque::new(),
                }),
            }
        }
    }

    fn start_pulls(&mut self) -> Result<()> {
        // A broker that does not answer is waited for once, not once for each queue.
        let mut failures: HashMap<SmolStr, Error> = HashMap::new();
        for index in 0..self.cursors.len() {
            let cursor = &self.cursors[index];
            let is_due = match cursor.state {
                State::Ready => cursor.fetched.is_empty() && (self.follow || cursor.has_backlog()),
                State::Pulling { .. } => false,
                State::PausedUntil(due) => self.follow && due <= Instant::now(),
            };
            if !(is_due && cursor.is_routed) {
                continue;
            }
            let offset = match (cursor.place, failures.get(&cursor.queue.broker)) {
                (Place::At(offset), _) => Ok(offset),
                (_, Some(error)) => Err(error.clone()),
                (Place::Wanted(it), None) => self.cluster.locate(&self.topic, &cursor.queue, it),
            };
            match offset {
                Ok(offset) => self.pull(index, offset),
                Err(error) => {
                    failures.insert(cursor.queue.broker.clone(), error.clone());
                    self.cursors[index].place = Place::Wanted(self.late_position);
                    self.fail(index, error)?;
                }
            }
        }
        self.count_starved();
        Ok(())
    }

    fn pull(&mut self, index: usize, offset: QueueOffset) {
        let cursor = &mut self.cursors[index];
        let with_sql = self.broker_filters && self.selection.is_sql();
        (cursor.place, cursor.state) = (Place::At(offset), State::Pulling { with_sql });
        let id = cursor.queue.id.0 as i32;
        let mut header = PullHeader::new(TOOLS_GROUP, &self.topic, id, offset.0 as i64);
        if self.broker_filters {
            header.subscription = Some(self.selection.expression.as_str().into());
        }
        if with_sql {
            header.expression_type = SubscriptionData::SQL92.into();
        }
        // Other queues wait for one with a backlog, so its pull must come back at once.
        let mut hold = Duration::ZERO;
        if !cursor.has_backlog() {
            header.suspend_timeout_millis = Some(HOLD.as_millis() as i64);
            hold = HOLD + HOLD_OVERRUN;
        }
        let write = |_: &usize, to, out: &mut _| header.encode(to, out);
        self.links.call(&cursor.queue.address, hold, index, write);
    }

    fn take(&mut self, index: usize, pulled: Pulled, took: Duration) {
        let cursor = &mut self.cursors[index];
        self.has_pulled = true;
        self.failing_brokers.remove(&cursor.queue.broker);
        let has_stalled = matches!(cursor.place, Place::At(offset) if offset == pulled.next);
        // A broker that holds no pull must not be asked in a tight loop.
        cursor.state = match has_stalled && took < TICK && cursor.end.is_some() {
            true => State::PausedUntil(Instant::now() + TICK),
            false => State::Ready,
        };
        cursor.place = Place::At(pulled.next);
        cursor.end = match cursor.end {
            _ if has_stalled => Some(pulled.next),
            Some(first) if !self.follow => Some(first.min(pulled.end)),
            _ => Some(pulled.end),
        };
        let deliveries = pulled.deliveries.into_iter();
        cursor.fetched = deliveries
            .filter(|delivery| self.selection.admits(&delivery.record()))
            .collect();
        self.heads
            .extend(cursor.rank().map(|rank| Reverse((rank, index))));
    }

    fn fail(&mut self, index: usize, error: Error) -> Result<()> {
        let cursor = &mut self.cursors[index];
        match error.code() {
            // SQL is switched off on this broker, so it is applied here alone.
            Some(ResponseCode::SYSTEM_ERROR)
                if cursor.state == (State::Pulling { with_sql: true }) =>
            {
                self.broker_filters = false;
                cursor.state = State::Ready;
                return Ok(());
            }
            _ if !self.follow => return Err(error),
            // If the topic is made again, it starts empty.
            Some(ResponseCode::TOPIC_NOT_EXIST) => {
                (cursor.place, cursor.end) = (Place::Wanted(Position::Start), None);
            }
            Some(_) if !self.has_pulled => return Err(error),
            _ => {}
        }
        cursor.state = State::PausedUntil(Instant::now() + RETRY_PAUSE);
        if self.failing_brokers.insert(cursor.queue.broker.clone()) {
            self.failures.push_back(error);
        }
        Ok(())
    }
}
