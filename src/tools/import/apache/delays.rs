//! Finds the delayed messages that have not been delivered.
//!
//! Apache's broker saves its progress only now and then, so after a kill it would deliver some again. Here a
//! message that may have been delivered is only noted, and is dropped if its delivery follows in the log.
//! Each timer of 5.x is noted too, since a later record may replace or cancel it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use corestage_shards::bulk::Place;
use corestage_shards::record::Record;
use corestage_shards::{DelayLevel, LogPosition, QueueId, QueueOffset, Timestamp, properties};
use memchr::memmem::Finder;

use super::consume_queue::{Row, Rows};
use super::layout::{Layout, read_if_present, word};
use super::log::CommitLog;
use super::metadata::Metadata;
use super::queues::WHEEL_TOPIC;
use super::{hash, identity};
use crate::config::BrokerConfig;
use crate::model::{names, property};
use crate::tools::import::Result;

const ROLLS: &str = "TIMER_ROLL_TIMES";
/// The wheel's slots are no longer than this, and one fires when it has ended.
const SLOT_MAX: Duration = Duration::from_secs(1);

/// Messages by a key that cancels them, by [`identity`], and by position.
#[derive(Default)]
struct Noted(BTreeSet<(u64, u64, LogPosition)>);

impl Noted {
    /// Removes the oldest such message.
    fn remove(&mut self, key: u64, identity: u64) {
        let all = (key, identity, LogPosition(0))..=(key, identity, LogPosition(u64::MAX));
        if let Some(&oldest) = self.0.range(all).next() {
            self.0.remove(&oldest);
        }
    }
}

pub(super) struct Delays {
    /// The schedule topic's consume queues.
    directory: PathBuf,
    levels: BTreeMap<QueueId, Level>,
    /// The delay of each level's last message that had a row.
    learnt: BTreeMap<QueueId, Duration>,
    delivered: BTreeMap<u32, i64>,
    configured: Vec<Duration>,
    /// Nothing that is due after this has been delivered.
    last_store_time: Timestamp,
    scheduled: Noted,
    /// The wheel had fired all slots before this, and had taken in all timers before that.
    wheel_fired: Timestamp,
    wheel_taken: QueueOffset,
    wheeled: Noted,
    cancelled: BTreeSet<u64>,
    /// What the properties of a delivery from each kind of delay contain.
    marks: [Finder<'static>; 2],
}

/// A cursor in a level's consume queue, which has the due times that the broker's own levels gave.
struct Level {
    rows: Rows,
    row: Option<Row>,
}

impl Delays {
    pub fn new(
        layout: &Layout,
        metadata: &Metadata,
        config: &BrokerConfig,
        last_store_time: Timestamp,
    ) -> Self {
        // Without it every timer is noted, and the log still tells which have fired.
        let progress = read_if_present(&layout.root.join("config/timercheck")).unwrap_or_default();
        Self {
            directory: layout.root.join("consumequeue").join(names::SCHEDULE_TOPIC),
            levels: BTreeMap::new(),
            learnt: BTreeMap::new(),
            delivered: metadata.delivered.clone(),
            configured: config.message_delay_level.clone(),
            last_store_time,
            scheduled: Noted::default(),
            wheel_fired: Timestamp(word(&progress, 0).unwrap_or(0)),
            wheel_taken: QueueOffset(word(&progress, 16).unwrap_or(0).max(0) as u64),
            wheeled: Noted::default(),
            cancelled: BTreeSet::new(),
            marks: [property::REAL_TOPIC, property::TIMER_DUE_TIME].map(Finder::new),
        }
    }

    /// Takes a record of the schedule topic. Gives its place if it is certain to be pending.
    pub fn scheduled(&mut self, record: &Record<'_>, at: LogPosition) -> Result<Option<Place>> {
        let place = self.place(record, at)?;
        let delivered = self.delivered.get(&record.queue_id.0.saturating_add(1));
        if delivered.is_some_and(|&next| (record.queue_offset.0 as i64) < next) {
            return Ok(None);
        }
        // Without a unique key, the delivery of one message could pass for that of another.
        if matches!(place, Place::Timer { due, .. } if due <= self.last_store_time)
            && properties::get(record.properties, properties::UNIQUE_KEY).is_some()
            && let Some(queue) = property::real_queue(record.properties)
        {
            self.scheduled.0.insert((hash(queue), identity(record), at));
            return Ok(None);
        }
        Ok(Some(place))
    }

    /// Takes a record of the wheel's topic: a timer, a later copy of one, or a cancellation.
    pub fn wheeled(&mut self, record: &Record<'_>, at: LogPosition, log: &CommitLog) -> Result<()> {
        let text = |name| properties::get_str(record.properties, name);
        let queue = property::real_queue(record.properties);
        let Some(((topic, _), slot)) = queue.zip(slot(record)) else {
            return Err(log.damaged(at, "a timer message names no queue or no time"));
        };
        if let Some(target) = text(property::TIMER_CANCEL) {
            // Later versions put the topic in front.
            let bare = target
                .strip_prefix(topic)
                .and_then(|it| it.strip_prefix('+'));
            if slot >= self.wheel_fired {
                self.cancelled
                    .insert(wheel_key(topic, Some(bare.unwrap_or(target)), slot));
            }
            return Ok(());
        }
        let key = wheel_key(topic, text(properties::UNIQUE_KEY), slot);
        let identity = identity(record);
        if text(ROLLS).is_some() {
            self.wheeled.remove(key, identity);
        }
        if slot >= self.wheel_fired || record.queue_offset >= self.wheel_taken {
            self.wheeled.0.insert((key, identity, at));
        }
        Ok(())
    }

    /// Takes any record of another topic, which may be a delivery.
    pub fn delivered(&mut self, record: &Record<'_>) {
        let has = |mark: &Finder<'_>| mark.find(record.properties).is_some();
        if !self.scheduled.0.is_empty() && has(&self.marks[0]) {
            self.scheduled
                .remove(hash((record.topic, record.queue_id)), identity(record));
        }
        if !self.wheeled.0.is_empty()
            && has(&self.marks[1])
            && let Some(slot) = slot(record)
        {
            let unique_key = properties::get_str(record.properties, properties::UNIQUE_KEY);
            self.wheeled
                .remove(wheel_key(record.topic, unique_key, slot), identity(record));
        }
    }

    /// The noted messages that are left, in the log's order.
    pub fn take_pending(&mut self) -> Vec<LogPosition> {
        self.levels.clear();
        let wheeled = std::mem::take(&mut self.wheeled.0).into_iter();
        let wheeled = wheeled.filter(|(key, ..)| !self.cancelled.contains(key));
        let noted = std::mem::take(&mut self.scheduled.0).into_iter();
        let mut positions: Vec<_> = noted.chain(wheeled).map(|(.., at)| at).collect();
        positions.sort_unstable();
        positions
    }

    /// When the record is due. The records of a level must come in order.
    pub fn place(&mut self, record: &Record<'_>, at: LogPosition) -> Result<Place> {
        if record.topic == WHEEL_TOPIC {
            let (due, level) = (wheel_due(record), DelayLevel(0));
            return Ok(Place::Timer { due, level });
        }
        let id = record.queue_id;
        if !self.levels.contains_key(&id) {
            let mut rows = Rows::open(&self.directory.join(id.to_string()))?;
            let row = rows.next()?;
            self.levels.insert(id, Level { rows, row });
        }
        let level = self.levels.get_mut(&id).expect("it was just put there");
        // With `enableConsumeQueueExt` the tag is a negative address.
        while let Some(row) = level.row.filter(|row| row.at <= at) {
            if row.at == at && row.tag >= record.store_time.0 {
                self.learnt
                    .insert(id, Timestamp(row.tag).since(record.store_time));
            }
            level.row = level.rows.next()?;
        }
        let configured = self.configured.get(id.0 as usize);
        let delay = self
            .learnt
            .get(&id)
            .or(configured)
            .or(self.configured.last());
        Ok(Place::Timer {
            due: record.store_time + delay.copied().unwrap_or_default(),
            level: DelayLevel(u16::try_from(id.0.saturating_add(1)).unwrap_or(u16::MAX)),
        })
    }
}

/// The start of the wheel's slot in which a timer is due.
fn slot(record: &Record<'_>) -> Option<Timestamp> {
    property::number(record.properties, property::TIMER_DUE_TIME).map(Timestamp)
}

fn wheel_key(topic: &str, unique_key: Option<&str>, slot: Timestamp) -> u64 {
    hash((topic, unique_key, slot))
}

/// The time that the producer named, or else the end of the slot.
fn wheel_due(record: &Record<'_>) -> Timestamp {
    let start = slot(record).unwrap_or(record.store_time);
    let named = property::number(record.properties, property::TIMER_DELIVER_TIME).map(Timestamp);
    let is_relative = [property::TIMER_DELAY_SECONDS, property::TIMER_DELAY_MILLIS]
        .iter()
        .any(|name| properties::get(record.properties, name).is_some());
    named.filter(|_| !is_relative).unwrap_or(start + SLOT_MAX)
}
