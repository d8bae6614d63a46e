//! A connection that pulls its share of the queues, with at most one pull in flight for each.
//!
//! It either drains a backlog to known ends, or follows producers with long polls. Each record must
//! be well formed, match its checksum, and be the next of its queue.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use corestage::protocol::{Envelope, Frame, PullHeader, PullOffsets, ResponseCode};
use corestage_shards::record::{Record, body_crc};
use corestage_shards::{QueueKey, QueueOffset};

use super::driver::{Next, Session};
use super::pace::{Limit, Pace};
use super::producer::Progress;
use super::stamp::Stamp;
use super::totals::{Entry, Totals};
use super::window::Window;
use crate::client::{Connection, Endpoint, GROUP, PATIENCE};
use crate::latency::Latencies;

/// What the Java push consumer asks for.
const LONG_POLL_MILLIS: i64 = 15_000;

#[derive(Clone, Copy)]
pub struct PullPlan<'a> {
    pub queues: &'a [QueueKey],
    pub connections: NonZeroU32,
    /// Pulls in flight on each connection.
    pub in_flight: NonZeroU32,
    /// The most messages to ask for in a pull.
    pub batch: NonZeroU32,
    /// Pulls a second over all connections; `None` is a closed loop.
    pub rate: Option<NonZeroU32>,
    /// Reads the same messages again and again for this long, and then stops wherever it is.
    pub repeat_for: Option<Duration>,
}

impl<'a> PullPlan<'a> {
    /// A closed loop on one connection, with 16 pulls of 32 messages in flight.
    pub fn new(queues: &'a [QueueKey]) -> Self {
        Self {
            queues,
            connections: NonZeroU32::MIN,
            in_flight: const { NonZeroU32::new(16).unwrap() },
            batch: const { NonZeroU32::new(32).unwrap() },
            rate: None,
            repeat_for: None,
        }
    }
}

#[derive(Default)]
pub struct Received {
    pub totals: Totals,
    /// Of the messages as they were served, each with its header, topic and properties.
    pub record_bytes: u64,
    /// For a backlog, from a pull's intended time to its reply. When following, from each message's
    /// intended send time or due time to its arrival.
    pub latencies: Latencies,
    pub elapsed: Duration,
    /// Messages that arrived before they were due.
    pub early: u64,
    /// Messages that retention deleted before they were read.
    pub expired: u64,
}

impl Received {
    pub(super) fn total(consumers: Vec<Consumer>) -> Self {
        consumers
            .into_iter()
            .fold(Self::default(), |mut total, Consumer { received, .. }| {
                total.totals.add(&received.totals);
                total.latencies.add(&received.latencies);
                total.elapsed = total.elapsed.max(received.elapsed);
                total.record_bytes += received.record_bytes;
                total.early += received.early;
                total.expired += received.expired;
                total
            })
    }

    pub fn messages_per_second(&self) -> f64 {
        self.totals.messages as f64 / self.elapsed.as_secs_f64()
    }
}

/// What is left to read of one queue.
pub(super) struct Cursor {
    /// The queue's position in the plan.
    index: usize,
    queue: QueueKey,
    start: QueueOffset,
    next: QueueOffset,
    end: QueueOffset,
}

impl Cursor {
    pub fn all(
        queues: &[QueueKey],
        starts: &[QueueOffset],
        ends: impl Iterator<Item = QueueOffset>,
    ) -> Vec<Self> {
        let spans = queues.iter().cloned().zip(starts).zip(ends).enumerate();
        spans
            .map(|(index, ((queue, &next), end))| Self {
                index,
                queue,
                start: next,
                next,
                end,
            })
            .filter(|cursor| cursor.next < cursor.end)
            .collect()
    }
}

pub(super) struct Consumer {
    connection: Connection,
    /// The queues that have no pull in flight.
    waiting: VecDeque<Cursor>,
    /// With each pull's intended time.
    window: Window<(Cursor, Duration)>,
    pace: Pace,
    batch: i32,
    repeat_for: Option<Duration>,
    following: Option<Arc<Progress>>,
    /// When the wait for outstanding messages last became shorter, and their number then.
    last_advance: (Duration, Option<u64>),
    received: Received,
}

impl Consumer {
    pub fn connect(
        broker: Endpoint,
        plan: &PullPlan,
        cursors: Vec<Cursor>,
        following: Option<Arc<Progress>>,
    ) -> Result<Vec<Self>> {
        let Some(queue_count) = NonZeroU32::new(cursors.len().try_into()?) else {
            return Ok(Vec::new());
        };
        let connections = plan.connections.min(queue_count);
        let rate = plan.rate.map(|rate| f64::from(rate.get()));
        let connect = |index| {
            Ok(Self {
                connection: Connection::open(broker)?,
                waiting: VecDeque::new(),
                window: Window::new(plan.in_flight),
                pace: Pace::new(Limit::Requests(u64::MAX), rate, index, connections),
                batch: plan.batch.get().try_into()?,
                repeat_for: plan.repeat_for,
                following: following.clone(),
                last_advance: (Duration::ZERO, None),
                received: Received::default(),
            })
        };
        let mut consumers: Vec<Self> =
            (0..connections.get()).map(connect).collect::<Result<_>>()?;
        for (cursor, turn) in cursors.into_iter().zip((0..consumers.len()).cycle()) {
            consumers[turn].waiting.push_back(cursor);
        }
        Ok(consumers)
    }

    fn pull(&mut self, cursor: Cursor, intended: Duration, now: Duration) -> Result<()> {
        let (queue, offset) = (cursor.queue.clone(), i64::try_from(cursor.next.0)?);
        // A broker logs each offset that goes back, as it would at the end of each lap.
        let committed = self.repeat_for.map_or(cursor.next, |_| cursor.start);
        let header = PullHeader {
            max_msg_nums: self.batch,
            commit_offset: Some(committed.0.try_into()?),
            suspend_timeout_millis: self.following.is_some().then_some(LONG_POLL_MILLIS),
            ..PullHeader::new(GROUP, queue.topic.as_str(), queue.id.0.try_into()?, offset)
        };
        let opaque = self.window.open((cursor, intended), now);
        self.connection
            .request(|out| header.encode(Envelope::call(opaque), out));
        Ok(())
    }

    fn is_done(&mut self, now: Duration) -> Result<bool> {
        let Some(progress) = &self.following else {
            return Ok(self.waiting.is_empty() && self.window.is_empty());
        };
        let outstanding = progress.outstanding();
        if outstanding != self.last_advance.1 {
            self.last_advance = (now, outstanding);
        }
        if let Some(count @ 1..) = outstanding
            && now > self.last_advance.0 + progress.held_for + PATIENCE
        {
            bail!("{count} acknowledged messages never arrived");
        }
        Ok(outstanding == Some(0))
    }

    fn read(&mut self, cursor: &mut Cursor, reply: &Frame, now: Duration) -> Result<()> {
        match reply.response_code() {
            ResponseCode::SUCCESS => {
                ensure!(
                    !reply.body().is_empty(),
                    "the broker found messages but sent none"
                );
                for record in Record::parse_all(reply.body()) {
                    if cursor.next < cursor.end {
                        self.enter(cursor, &record.context("a record is malformed")?, now)?;
                    }
                }
            }
            ResponseCode::PULL_NOT_FOUND if self.following.is_some() => {}
            ResponseCode::PULL_OFFSET_MOVED | ResponseCode::PULL_RETRY_IMMEDIATELY => {
                let next = QueueOffset(PullOffsets::parse(reply)?.next_begin_offset.try_into()?);
                ensure!(next >= cursor.next, "the queue now ends at {next}");
                let expired = next.min(cursor.end) - cursor.next;
                ensure!(
                    expired > 0 || self.following.is_some(),
                    "the broker serves nothing here"
                );
                self.received.expired += expired;
                cursor.next = cursor.next + expired;
            }
            code => bail!("{code}: {}", reply.remark()),
        }
        Ok(())
    }

    fn enter(&mut self, cursor: &mut Cursor, record: &Record, now: Duration) -> Result<()> {
        ensure!(
            (record.topic, record.queue_id, record.queue_offset)
                == (cursor.queue.topic.as_str(), cursor.queue.id, cursor.next),
            "the broker sent offset {} of {} instead",
            record.queue_offset,
            record.queue()
        );
        ensure!(
            record.body_crc == body_crc(record.body),
            "a body does not match its checksum"
        );
        let stamp = Stamp::of(record.body);
        let entry = Entry {
            stamp,
            body_bytes: record.body.len(),
            queue: Some(cursor.index),
            offset: Some(cursor.next),
        };
        self.received.totals.enter(&entry);
        self.received.record_bytes += record.size() as u64;
        cursor.next = cursor.next + 1;
        if let (Some(stamp), Some(_)) = (stamp, &self.following) {
            match now.checked_sub(stamp.visible_from) {
                Some(latency) => self.received.latencies.record(latency),
                None => self.received.early += 1,
            }
        }
        Ok(())
    }
}

impl Session for Consumer {
    fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    fn begin(&mut self, start: Duration) {
        self.pace.start = start;
    }

    fn issue(&mut self, now: Duration) -> Result<Next> {
        if self.is_done(now)? {
            return Ok(Next::Nothing);
        }
        self.window.check_alive(now)?;
        while self.window.has_room()
            && let Some(cursor) = self.waiting.pop_front()
        {
            match self.pace.take(now) {
                Ok(intended) => self.pull(cursor, intended, now)?,
                Err(next) => {
                    self.waiting.push_front(cursor);
                    return Ok(next);
                }
            }
        }
        Ok(Next::Reply)
    }

    fn take_reply(&mut self, now: Duration) -> Result<bool> {
        let reply = self.connection.take_reply()?;
        reply.map_or(Ok(false), |it| self.receive(it, now).map(|()| true))
    }
}

impl Consumer {
    fn receive(&mut self, reply: Frame, now: Duration) -> Result<()> {
        let (mut cursor, intended) = self.window.close(&reply, now)?;
        let before = cursor.next;
        self.read(&mut cursor, &reply, now)
            .with_context(|| format!("pulling offset {} of {}", cursor.next, cursor.queue))?;
        match &self.following {
            Some(progress) => {
                _ = progress
                    .consumed
                    .fetch_add(cursor.next - before, Ordering::Relaxed)
            }
            None => self.received.latencies.record(now.saturating_sub(intended)),
        }
        self.received.elapsed = now.saturating_sub(self.pace.start);
        match self.repeat_for {
            Some(length) if self.received.elapsed >= length => return Ok(()),
            Some(_) if cursor.next == cursor.end => cursor.next = cursor.start,
            _ => {}
        }
        if cursor.next < cursor.end {
            self.waiting.push_back(cursor);
        }
        Ok(())
    }
}
