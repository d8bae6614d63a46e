//! Sends a stream of messages to one topic.
//!
//! - Every message that is taken from the input gets exactly one [`Outcome`].
//! - A message keeps its unique key across tries. A try whose answer was lost may have been stored,
//!   so a message can arrive twice.
//! - Of the messages with one ordering key, only one is on its way at a time.
//! - After a message has failed for good, no other is started.

mod picker;
mod reader;
mod unique_key;

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use corestage_shards::{QueueOffset, Timestamp, properties};
use smol_str::SmolStr;

use self::picker::Picker;
use self::reader::Reader;
use self::unique_key::UniqueKeys;
use super::links::{Completion, Links};
use super::{Cluster, Error, Queue, Result};
use crate::model::names;
use crate::protocol::{
    Envelope, FRAME_BYTES_MAX, Frame, Refusal, RequestCode, ResponseCode, SendHeader, SendReceipt,
};

/// Leaves room in a frame for the largest properties, with every byte of them escaped.
pub const BODY_BYTES_MAX: usize = FRAME_BYTES_MAX - (256 << 10);
const PRODUCER_GROUP: &str = "corestage-send";
/// The queues on each broker of a topic that a send creates.
const NEW_TOPIC_QUEUES: u32 = 4;
const PIPELINE_MESSAGES: usize = 128;
/// The pauses before the second and the third try, when there is no other broker to turn to.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const ROUTE_AGE_MAX: Duration = Duration::from_secs(30);
/// How old a route may be when a try is repeated.
const ROUTE_AGE_ON_RETRY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// Wait for each acknowledgement
    Sync,
    /// Keep many messages on their way; each is still acknowledged
    Pipelined,
    /// Ask for no acknowledgement; messages can be lost unnoticed
    OneWay,
}

pub struct Message {
    /// Its place in the input. Numbers rise.
    pub number: u64,
    pub body: Vec<u8>,
    pub properties: Vec<u8>,
    /// Messages with the same one go to the same queue, in order.
    pub ordering_key: Option<SmolStr>,
}

pub struct Outcome {
    pub number: u64,
    pub unique_key: String,
    pub tries: usize,
    pub status: SendStatus,
}

pub enum SendStatus {
    Acknowledged {
        queue: Queue,
        offset: QueueOffset,
        offset_id: String,
    },
    /// Handed to the connection, in one-way mode.
    Written(Queue),
    Failed(Error),
    /// Not sent, because another message had failed.
    Abandoned,
}

pub struct Producer {
    cluster: Cluster,
    topic: SmolStr,
    picker: Picker,
    route_fetched: Instant,
    /// The queues are those of `TBW102`, and the first send creates the topic.
    is_new_topic: bool,
}

struct Job {
    message: Message,
    unique_key: String,
    tries: usize,
    due: Instant,
}

/// The state of one [`Producer::send_all`].
struct Run<'a, Report> {
    producer: &'a mut Producer,
    mode: Mode,
    report: Report,
    reader: Reader,
    links: Links<(Job, Queue)>,
    /// By message number.
    waiting: BTreeMap<u64, Job>,
    in_flight: usize,
    /// The ordering keys of the messages that were tried and are not settled.
    busy_keys: HashSet<SmolStr>,
    has_failed: bool,
}

impl Producer {
    pub fn new(mut cluster: Cluster, topic: &str) -> Result<Self> {
        let (queues, is_new_topic) = writable_queues(&mut cluster, topic)?;
        let picker = Picker::new(queues, fastrand::usize(..));
        let picker = picker.ok_or_else(|| Error::NoQueue(topic.into(), "writable"))?;
        Ok(Self {
            cluster,
            topic: topic.into(),
            picker,
            route_fetched: Instant::now(),
            is_new_topic,
        })
    }

    /// A broker that would deliver a timer message at once, as Apache RocketMQ 4 does. One that
    /// cannot be reached is left to the sends.
    pub fn broker_without_timers(&mut self) -> Result<Option<SmolStr>> {
        let first_queues = self.picker.queues().iter().filter(|queue| queue.id.0 == 0);
        for queue in first_queues {
            match self.cluster.broker_config(&queue.address) {
                Ok(config) if config.contains_key("timerMaxDelaySec") => {}
                Ok(_) => return Ok(Some(queue.broker.clone())),
                // Only Corestage keeps its config from an ordinary account, and it has timers.
                Err(Error::Unreachable { .. } | Error::Denied { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Returns at the end of the input, or once a message has failed and the others have settled.
    pub fn send_all(
        &mut self,
        mode: Mode,
        input: impl Iterator<Item = Message> + Send + 'static,
        report: impl FnMut(Outcome),
    ) -> io::Result<()> {
        let links = Links::new(self.cluster.dialer.clone());
        let window = match mode {
            Mode::Sync => 1,
            Mode::Pipelined | Mode::OneWay => PIPELINE_MESSAGES,
        };
        let run = Run {
            producer: self,
            mode,
            report,
            reader: Reader::start(input, window, links.waker())?,
            links,
            waiting: BTreeMap::new(),
            in_flight: 0,
            busy_keys: HashSet::new(),
            has_failed: false,
        };
        run.finish();
        Ok(())
    }

    /// Waits until the name server knows a topic that the sends created, so that the next command finds it.
    pub fn await_registration(&mut self) {
        if self.is_new_topic {
            self.cluster.await_route(&self.topic, |_| true);
        }
    }

    fn pick(&mut self, job: &Job) -> Queue {
        let age_max = match job.tries {
            0 => ROUTE_AGE_MAX,
            _ => ROUTE_AGE_ON_RETRY,
        };
        if self.route_fetched.elapsed() >= age_max {
            // The old route serves while the name servers are down.
            if let Ok((queues, is_new_topic)) = writable_queues(&mut self.cluster, &self.topic)
                // A topic whose brokers are all down must not be created on others.
                && (self.is_new_topic || !is_new_topic)
            {
                self.picker.update(queues, Instant::now());
                self.is_new_topic = is_new_topic;
            }
            self.route_fetched = Instant::now();
        }
        match &job.message.ordering_key {
            Some(key) => self.picker.by_key(key),
            None => self.picker.in_turn(Instant::now()),
        }
    }
}

impl<Report: FnMut(Outcome)> Run<'_, Report> {
    fn finish(mut self) {
        let mut unique_keys = UniqueKeys::new();
        loop {
            while !self.has_failed
                && let Some(mut message) = self.reader.take()
            {
                let unique_key = unique_keys.next();
                properties::push(&mut message.properties, properties::UNIQUE_KEY, &unique_key);
                let job = Job {
                    message,
                    unique_key,
                    tries: 0,
                    due: Instant::now(),
                };
                self.waiting.insert(job.message.number, job);
            }
            let next_due = self.start_due_jobs();
            let is_idle = self.in_flight == 0 && self.waiting.is_empty();
            if is_idle && (self.has_failed || self.reader.has_ended()) {
                return;
            }
            for completion in self.links.wait(next_due) {
                self.in_flight -= 1;
                self.complete(completion);
            }
        }
    }

    /// Says when to look again.
    fn start_due_jobs(&mut self) -> Instant {
        let now = Instant::now();
        let mut next_due = now + ROUTE_AGE_MAX;
        for (number, job) in std::mem::take(&mut self.waiting) {
            let key = job.message.ordering_key.as_ref();
            let is_first_try = job.tries == 0;
            if is_first_try && self.has_failed {
                self.settle(job, SendStatus::Abandoned);
            } else if job.due > now
                || (is_first_try && key.is_some_and(|key| !self.busy_keys.insert(key.clone())))
            {
                self.waiting.insert(number, job);
            } else {
                self.start(job);
            }
        }
        for job in self.waiting.values() {
            if job.tries > 0 || self.has_failed {
                next_due = next_due.min(job.due);
            }
        }
        next_due
    }

    fn start(&mut self, mut job: Job) {
        let queue = self.producer.pick(&job);
        job.tries += 1;
        let (topic, address) = (&self.producer.topic, queue.address.clone());
        if self.mode != Mode::OneWay {
            self.in_flight += 1;
            let write = |(job, queue): &(Job, Queue), to, out: &mut _| {
                encode(topic, &job.message, queue, to, out);
            };
            return self
                .links
                .call(&address, Duration::ZERO, (job, queue), write);
        }
        let write = |to, out: &mut _| encode(topic, &job.message, &queue, to, out);
        match self.links.post(&address, write) {
            Ok(()) => self.settle(job, SendStatus::Written(queue)),
            Err(error) => self.retry(job, &queue, error),
        }
    }

    fn complete(&mut self, completion: Completion<(Job, Queue)>) {
        let (job, queue) = completion.context;
        match completion.response.and_then(|it| acknowledged(&queue, it)) {
            Ok(status) => {
                let picker = &mut self.producer.picker;
                picker.answered(&queue.broker, completion.took, Instant::now());
                self.settle(job, status);
            }
            Err(error) if is_retriable(&error) => self.retry(job, &queue, error),
            Err(error) => self.settle(job, SendStatus::Failed(error)),
        }
    }

    fn retry(&mut self, mut job: Job, queue: &Queue, error: Error) {
        let (picker, now) = (&mut self.producer.picker, Instant::now());
        picker.failed(&queue.broker, now);
        let Some(&pause) = RETRY_PAUSES.get(job.tries - 1) else {
            return self.settle(job, SendStatus::Failed(error));
        };
        let can_turn = job.message.ordering_key.is_none() && picker.has_good_broker(now);
        job.due = if can_turn { now } else { now + pause };
        self.waiting.insert(job.message.number, job);
    }

    fn settle(&mut self, job: Job, status: SendStatus) {
        self.has_failed |= matches!(status, SendStatus::Failed(_));
        if !self.has_failed {
            self.reader.settle(&job.message);
        }
        if let Some(key) = &job.message.ordering_key {
            self.busy_keys.remove(key);
        }
        (self.report)(Outcome {
            number: job.message.number,
            unique_key: job.unique_key,
            tries: job.tries,
            status,
        });
    }
}

/// Also says whether they are borrowed for a topic that does not exist yet.
fn writable_queues(cluster: &mut Cluster, topic: &str) -> Result<(Vec<Queue>, bool)> {
    if let Some(route) = cluster.route(topic)? {
        return Ok((route.writable(u32::MAX), false));
    }
    let pattern = cluster.route(names::AUTO_CREATE_TOPIC)?;
    let pattern = pattern.ok_or_else(|| Error::NoTopic(topic.into()))?;
    Ok((pattern.writable(NEW_TOPIC_QUEUES), true))
}

fn encode(topic: &str, message: &Message, queue: &Queue, to: Envelope, out: &mut Vec<u8>) {
    let header = SendHeader {
        default_topic_queue_nums: NEW_TOPIC_QUEUES as i32,
        born_timestamp: Timestamp::now().0,
        properties: message.properties.as_slice().into(),
        ..SendHeader::new(PRODUCER_GROUP, topic, queue.id.0 as i32)
    };
    let writer = header.write(out, RequestCode::SEND_MESSAGE_V2, to);
    writer.finish(&message.body);
}

fn acknowledged(queue: &Queue, response: Frame) -> Result<SendStatus> {
    let response = response.success().map_err(|refusal| {
        let remark = match refusal.code {
            ResponseCode::FLUSH_DISK_TIMEOUT => "it is stored, but not known to be on disk",
            ResponseCode::SLAVE_NOT_AVAILABLE | ResponseCode::FLUSH_SLAVE_TIMEOUT => {
                "it is stored, but not known to be on a slave"
            }
            _ => &refusal.remark,
        };
        Error::refused(&queue.address, Refusal::new(refusal.code, remark))
    })?;
    let receipt = SendReceipt::parse(&response);
    let receipt = receipt.map_err(|error| Error::malformed(&queue.address, error))?;
    Ok(SendStatus::Acknowledged {
        queue: Queue {
            id: receipt.queue_id,
            ..queue.clone()
        },
        offset: receipt.queue_offset,
        offset_id: receipt.message_ids.into_owned(),
    })
}

/// Whether another try, or another broker, could do better.
fn is_retriable(error: &Error) -> bool {
    error.code().is_none_or(|code| {
        matches!(
            code,
            ResponseCode::SYSTEM_ERROR
                | ResponseCode::SYSTEM_BUSY
                | ResponseCode::SERVICE_NOT_AVAILABLE
                | ResponseCode::NO_PERMISSION
                | ResponseCode::TOPIC_NOT_EXIST
                | ResponseCode::NO_BUYER_ID
                | ResponseCode::NOT_IN_CURRENT_UNIT
                | ResponseCode::GO_AWAY
        )
    })
}
