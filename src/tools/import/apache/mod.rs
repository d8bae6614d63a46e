//! An Apache RocketMQ store as the source: 4.x or 5.x, plain or DLedger, stopped or killed.
//!
//! The commit log holds every message, and much that is no longer one. The consume queues say which records
//! are in a queue, and the log's own later records say which delays and transactions are settled.

mod consume_queue;
mod delays;
mod layout;
mod log;
mod metadata;
mod queues;
mod reader;
mod tail;
mod transactions;

use std::fs::File;

use corestage_shards::bulk::{Item, Loader, Place};
use corestage_shards::record::{Record, sys_flag};
use corestage_shards::store::Draft;
use corestage_shards::{LogPosition, QueueId, properties};

use self::delays::Delays;
use self::layout::Layout;
use self::log::{CommitLog, Step};
use self::metadata::Metadata;
use self::queues::{Kind, Queues};
use self::reader::Reader;
use self::tail::Tail;
use self::transactions::Transactions;
use super::{Error, Extent, Progress, Report, Request, Source};
use crate::config::BrokerConfig;
use crate::model::property;

const PROGRESS_STEP_BYTES: u64 = 4 << 20;
/// A 5.x record whose body is a batch of messages.
const INNER_BATCH: i32 = 0x80;

pub(super) struct Store {
    _lock: Option<File>,
    log: CommitLog,
    tail: Tail,
    metadata: Metadata,
    queues: Queues,
    delays: Delays,
}

impl Store {
    pub fn open(
        request: &Request,
        config: &BrokerConfig,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let (layout, lock) = Layout::open(request)?;
        report.source = layout.describe();
        let log = CommitLog::open(&layout.log_directories)?;
        let metadata = Metadata::load(&layout.root, &mut report.notes)?;
        let mut queues = Queues::survey(&layout, &metadata, &log)?;
        let tail = Tail::find(&layout, &log, &queues, request.uncommitted, report)?;
        if !metadata.has_topics_file && tail.end > log.start {
            return Err(Error::NoTopics(layout.root.join("config/topics.json")));
        }
        queues.end_at(&layout, &log, &tail, &mut report.notes)?;
        queues.check_unread(&metadata, &mut report.notes)?;
        Ok(Self {
            delays: Delays::new(&layout, &metadata, config, tail.last_store_time),
            _lock: lock,
            log,
            tail,
            metadata,
            queues,
        })
    }
}

impl Source for Store {
    fn extent(&self) -> Extent {
        Extent {
            log_bytes: self.tail.end - self.log.start,
            messages: self.queues.listed_messages(),
            end: self.log.files_end(),
        }
    }

    fn copy(
        self: Box<Self>,
        store: &Draft,
        loader: &mut Loader,
        report: &mut Report,
        progress: Progress<'_>,
    ) -> Result<(), Error> {
        let Self {
            _lock,
            log,
            tail,
            metadata,
            queues,
            delays,
        } = *self;
        metadata.save(&store.root().join("config"), report)?;
        for (queue, first) in queues.starts() {
            loader.reach(&queue, first)?;
        }
        let mut pass = Pass {
            log: &log,
            metadata: &metadata,
            queues,
            delays,
            transactions: Transactions::default(),
            loader,
            report,
        };
        let mut reader = Reader::ahead(&log, log.start..tail.end);
        let (mut at, mut shown) = (log.start, LogPosition(0));
        while at < tail.end {
            at = match reader.step(at)? {
                Step::Record(found) => {
                    pass.take(&found.record, found.at)?;
                    found.next
                }
                Step::Filler { next } => next,
                Step::Nothing { .. } => {
                    return Err(
                        log.damaged(at, "there is no intact record here, though later ones are")
                    );
                }
            };
            if at - shown >= PROGRESS_STEP_BYTES || at >= tail.end {
                progress(at - log.start, tail.end - log.start);
                shown = at;
            }
        }
        pass.finish()
    }
}

/// The one pass over the log.
struct Pass<'a> {
    log: &'a CommitLog,
    metadata: &'a Metadata,
    queues: Queues,
    delays: Delays,
    transactions: Transactions,
    loader: &'a mut Loader,
    report: &'a mut Report,
}

impl Pass<'_> {
    fn take(&mut self, record: &Record<'_>, at: LogPosition) -> Result<(), Error> {
        match record.sys_flag & sys_flag::TRANSACTION {
            sys_flag::TRANSACTION_COMMIT => self.transactions.committed(record),
            // Apache gives these no place in a queue.
            sys_flag::TRANSACTION_PREPARED | sys_flag::TRANSACTION_ROLLBACK => {
                self.report.left_out.settled += 1;
                return Ok(());
            }
            _ => {}
        }
        let (kind, is_live) = self.queues.admit(record, at, self.log)?;
        // Until it turns out to be pending.
        self.report.left_out.settled += u64::from(kind.is_bookkeeping());
        match kind {
            Kind::Schedule => {
                if let Some(place) = self.delays.scheduled(record, at)? {
                    self.hold(record, at, place)?;
                }
                return Ok(());
            }
            Kind::Wheel => return self.delays.wheeled(record, at, self.log),
            Kind::Half => {
                self.transactions.half(record, at);
                return Ok(());
            }
            Kind::Verdict => {
                self.transactions.verdicts(record);
                return Ok(());
            }
            Kind::GivenUp => self.transactions.given_up(record),
            Kind::Revive => self.metadata.refuse_unrevived(record)?,
            Kind::Ordinary => {}
        }
        self.delays.delivered(record);
        if !is_live {
            self.report.left_out.deleted += 1;
            return Ok(());
        }
        self.add(*record, Place::Queue)
    }

    fn hold(&mut self, record: &Record<'_>, at: LogPosition, place: Place) -> Result<(), Error> {
        let (topic, queue_id) = destination(record).ok_or_else(|| {
            self.log
                .damaged(at, "a held message names no REAL_TOPIC or REAL_QID")
        })?;
        self.report.left_out.settled -= 1;
        if Kind::of(topic) == Kind::Revive {
            return Err(metadata::pop_in_flight());
        }
        if !self.queues.takes_deliveries(topic) {
            self.report.left_out.deleted += 1;
            return Ok(());
        }
        let record = Record {
            topic,
            queue_id,
            ..*record
        };
        self.add(record, place)
    }

    fn add(&mut self, record: Record<'_>, place: Place) -> Result<(), Error> {
        if record.sys_flag & INNER_BATCH != 0 || !record.fits() {
            let what = match record.fits() {
                true => "holds batches that are stored as one record",
                false => "has a name of more than 127 bytes",
            };
            return Err(layout::unsupported_topic(record.topic, what));
        }
        Ok(self.loader.add(&Item { record, place })?)
    }

    /// Fetches the held messages that no later record has settled.
    fn finish(mut self) -> Result<(), Error> {
        self.queues.finish(self.report)?;
        let log = self.log;
        let mut reader = Reader::new(log);
        let checked = self.metadata.halves_checked();
        let (open, abandoned) = std::mem::take(&mut self.transactions).finish(checked);
        self.report.left_out.abandoned = abandoned;
        self.report.left_out.settled -= abandoned;
        for half in open {
            let record = reader.record(half.at)?;
            self.hold(&record, half.at, half.place(&record))?;
        }
        for at in self.delays.take_pending() {
            let record = reader.record(at)?;
            let place = self.delays.place(&record, at)?;
            self.hold(&record, at, place)?;
        }
        Ok(())
    }
}

/// The queue that a held message is for.
fn destination<'a>(record: &Record<'a>) -> Option<(&'a str, QueueId)> {
    let topic = properties::get_str(record.properties, property::REAL_TOPIC)?;
    Some((topic, QueueId(number(record, property::REAL_QUEUE_ID)?)))
}

fn number<N: std::str::FromStr>(record: &Record<'_>, property: &str) -> Option<N> {
    properties::get_str(record.properties, property)?
        .parse()
        .ok()
}

/// The same for a record and for every copy that Apache's broker makes of it.
fn identity(record: &Record<'_>) -> u64 {
    let key = properties::get(record.properties, properties::UNIQUE_KEY);
    hash((
        key,
        record.born_time,
        record.born_host,
        record.body_crc,
        record.reconsume_times,
    ))
}

fn hash(value: impl std::hash::Hash) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
