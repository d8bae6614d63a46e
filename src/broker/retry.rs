//! A message that a consumer gives back: it comes again later, or goes to the dead letters.
//!
//! The consumer moves on once it has our answer, so success is answered only for a stored copy.

use corestage_shards::record::Record;
use corestage_shards::{Group, Hold, MessageState, PhysicalOffset, QueueKey, Topic, properties};
use smol_str::SmolStr;

use super::hooks::{Operation, Outcome, Traffic};
use super::refusals::forbidden;
use super::{Answer, Call, hold, intake, property, query, send};
use crate::control;
use crate::protocol::body::{Perm, SubscriptionGroupConfig};
use crate::protocol::{Frame, MessageId, Refusal, Response, Version, names};

pub const DEAD_LETTER_QUEUES: u32 = 1;
pub const TOPIC_FLAG_UNIT_SUBSCRIBER: i32 = 2;
/// Unless the consumer names a level, the first retry has this one, and each later one the next.
const FIRST_RETRY_LEVEL: i64 = 3;

pub async fn send_back(call: Call) -> Answer {
    let group = Group::new(&call.frame.required::<SmolStr>("group")?);
    let hooks = &call.core.hooks;
    let context = hooks.before(
        Operation::SendBack {
            group: group.clone(),
        },
        call.session.address(),
    );
    let result = store_copy(&call, group.as_str()).await;
    let outcome = match &result {
        Ok(Some((topic, bytes))) => Outcome::Moved(Traffic {
            topic,
            messages: 1,
            bytes: *bytes,
        }),
        Ok(None) => Outcome::Nothing,
        Err(refusal) => Outcome::Refused(refusal.code),
    };
    hooks.after(context, outcome);
    result.map(|_| Response::success())
}

/// How often a message may be retried: the request's word, or else the group's.
pub fn retries_max(group: &SubscriptionGroupConfig, frame: &Frame, asked: Option<i32>) -> i32 {
    asked
        .filter(|_| frame.version() >= Version::V3_4_9)
        .unwrap_or(group.retry_max_times)
}

/// A failed message that a consumer sends to its retry topic itself. A concurrent consumer does so
/// when a send-back fails, and an orderly one when it gives up.
pub struct Resend {
    pub reconsume_times: i32,
    pub level: Option<i64>,
    /// Whether `reconsume_times` is known to include the try that has just failed.
    pub counts_every_try: bool,
}

impl Resend {
    /// An orderly consumer before 5.1.1 leaves the last try out of its count, and is done at the
    /// maximum. Every Java consumer derives the level from the count before that try, so the level
    /// tells it from a concurrent one that asks for its last retry.
    pub fn is_dead_letter(&self, retries_max: i32) -> bool {
        let level_if_counted = FIRST_RETRY_LEVEL + i64::from(self.reconsume_times) - 1;
        match self.counts_every_try || self.level == Some(level_if_counted) {
            true => self.reconsume_times > retries_max,
            false => self.reconsume_times >= retries_max,
        }
    }
}

/// The message's first topic and the copy's size; `None` if the group takes no retries.
async fn store_copy(call: &Call, group: &str) -> Result<Option<(Topic, usize)>, Refusal> {
    let Call { core, frame, .. } = call;
    let offset: PhysicalOffset = frame.required("offset")?;
    let level: i64 = frame.optional("delayLevel")?.unwrap_or(0);
    let unit_mode: bool = frame.optional("unitMode")?.unwrap_or(false);
    let settings = &control::ensure_group(core, group).await?.config;
    let retries_max = retries_max(settings, frame, frame.optional("maxReconsumeTimes")?);
    if !Perm(core.config().broker_permission).contains(Perm::WRITE) {
        return Err(forbidden(
            "this broker takes no messages (brokerPermission)",
        ));
    }
    let Ok(queues @ 1..) = u32::try_from(settings.retry_queue_nums) else {
        return Ok(None);
    };
    names::check_retries(group)?;
    let retry_topic = names::retry_topic(group);
    let sys_flag = if unit_mode {
        TOPIC_FLAG_UNIT_SUBSCRIBER
    } else {
        0
    };
    let topic = control::ensure_topic(core, &retry_topic, queues, sys_flag).await?;
    if !topic.perm.contains(Perm::WRITE) {
        return Err(forbidden(format_args!(
            "the topic {retry_topic} may not be written"
        )));
    }

    let _turn = core.copies.take().await;
    let message = query::readable_message_at(call, offset).await?;
    if message.state != MessageState::Queued {
        return Err(Refusal::system_error(format_args!(
            "the message at offset {offset} has not been delivered"
        )));
    }
    let record = message.record();
    let mut properties = mark_origin(&record);
    let (queue, hold) = if record.reconsume_times >= retries_max || level < 0 {
        let dead_letters = names::dead_letter_topic(group);
        control::ensure_topic(core, &dead_letters, DEAD_LETTER_QUEUES, 0).await?;
        properties = property::replace(&properties, property::DELAY, "0");
        (QueueKey::new(&dead_letters, 0), Hold::None)
    } else {
        if topic.read_queues == 0 {
            return Err(Refusal::system_error(format_args!(
                "the topic {retry_topic} has no queue from which a retry could be read"
            )));
        }
        let id = fastrand::u32(..queues.min(topic.read_queues));
        let level = if level == 0 {
            FIRST_RETRY_LEVEL + i64::from(record.reconsume_times)
        } else {
            level
        };
        (
            QueueKey::new(&retry_topic, id),
            hold::at_level(&core.config().message_delay_level, level),
        )
    };
    let origin =
        Topic::new(properties::get_str(&properties, property::RETRY_TOPIC).unwrap_or(record.topic));
    let properties = what_fits(&record, hold::annotate(&properties, hold, &queue));
    let mut copy = send::copy(&record, queue, properties, hold);
    copy.reconsume_times = record.reconsume_times.saturating_add(1);
    let bytes = intake::record_bytes(&copy);
    send::store_replicated(core, copy).await?;
    // A producer can write anything in `RETRY_TOPIC`.
    let origin = core
        .view
        .topic(origin.as_str())
        .map_or_else(|| Topic::new(record.topic), |_| origin);
    Ok(Some((origin, bytes)))
}

/// The record's properties, with the topic and the id that the message had when it first failed.
fn mark_origin(record: &Record<'_>) -> Vec<u8> {
    let id = MessageId {
        store_host: record.store_host,
        physical_offset: record.physical_offset,
    };
    let mut properties = property::replace(record.properties, property::WAIT, "false");
    property::set_if_absent(&mut properties, property::RETRY_TOPIC, record.topic);
    property::set_if_absent(&mut properties, property::ORIGIN_MESSAGE_ID, id.to_string());
    properties
}

/// An imported or resent message may have no room for the marks, and must be retried all the same.
/// The one that counts most gives the message its topic back in the consumer.
fn what_fits(record: &Record<'_>, marked: Vec<u8>) -> Vec<u8> {
    if marked.len() <= properties::BYTES_MAX {
        return marked;
    }
    let mut least = record.properties.to_vec();
    property::set_if_absent(&mut least, property::RETRY_TOPIC, record.topic);
    if least.len() > properties::BYTES_MAX {
        least.truncate(record.properties.len());
    }
    least
}
