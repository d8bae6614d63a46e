//! Turns a send into an append, or says why not. It never waits, and stores nothing.
//!
//! The checks come in upstream's order, so that a send with two faults gets the same code.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use corestage_shards::record::{self, sys_flag};
use corestage_shards::{
    APPEND_BYTES_MAX, APPEND_MESSAGES_MAX, Append, Content, Hold, QueueId, QueueKey, Timestamp,
    Topic, properties,
};
use smallvec::{SmallVec, smallvec};
use smol_str::SmolStr;

use super::hold::{self, Wishes};
use super::refusals::{forbidden, illegal};
use super::{Core, property, retry};
use crate::config::BrokerConfig;
use crate::control::{self, TopicView, View};
use crate::protocol::body::{Perm, TopicFilterType};
use crate::protocol::{
    Batch, FRAME_BYTES_MAX, Frame, Refusal, ResponseCode, SendHeader, Version, names,
};

/// The most bytes of records in one answer. The rest of a frame is room for its header.
pub const RECORDS_BYTES_MAX: usize = FRAME_BYTES_MAX - (64 << 10);
/// Whatever `maxMessageSize` says, a message must fit the answer to a pull.
const BODY_BYTES_MAX: usize = RECORDS_BYTES_MAX - (64 << 10);
/// Properties past this cannot fit a record, so the buffers are not left to grow with them.
const RECEIVED_BYTES_MAX: usize = 2 * properties::BYTES_MAX;
/// Room for the properties that a message gains later: from a delay, from a transaction that expires,
/// from a retry, and from the consumer that sends it again. Together they take about 800 bytes.
const LATER_PROPERTIES_BYTES: usize = 1024;
/// The most bytes of properties in a producer's message, with the cluster and the region.
const NEW_PROPERTIES_BYTES_MAX: usize = properties::BYTES_MAX - LATER_PROPERTIES_BYTES;
/// The properties of many messages share one allocation of this size.
const ARENA_BYTES: usize = 8 << 10;

const MULTI_TAGS_FLAG: i32 = 0x2;
/// Marks a body that holds many messages, which a 5.x consumer would unpack.
const INNER_BATCH_FLAGS: i32 = 0x40 | 0x80;
const TOPIC_FLAG_UNIT: i32 = 1;

/// Why a send cannot become an append now.
pub enum Obstacle {
    Refused(Refusal),
    /// Create it and try again.
    Missing(Box<Missing>),
}

pub enum Missing {
    Topic {
        name: SmolStr,
        template: SmolStr,
        queues: i32,
        sys_flag: i32,
    },
    Group(SmolStr),
    DeadLetterTopic(SmolStr),
}

impl<E: Into<Refusal>> From<E> for Obstacle {
    fn from(error: E) -> Self {
        Self::Refused(error.into())
    }
}

impl Missing {
    pub async fn create(&self, core: &Rc<Core>) -> Result<(), Refusal> {
        match self {
            Self::Topic {
                name,
                template,
                queues,
                sys_flag,
            } => {
                let created =
                    control::auto_create_topic(core, name, template, *queues, *sys_flag).await;
                if created.is_err() && name.starts_with(names::RETRY_PREFIX) {
                    control::ensure_topic(core, name, 1, *sys_flag).await?;
                } else {
                    created?;
                }
            }
            Self::Group(name) => drop(control::ensure_group(core, name).await?),
            Self::DeadLetterTopic(name) => {
                control::ensure_topic(core, name, retry::DEAD_LETTER_QUEUES, 0).await?;
            }
        }
        Ok(())
    }
}

/// One core's buffers for rewriting properties.
#[derive(Default)]
pub struct Intake(RefCell<Buffers>);

#[derive(Default)]
struct Buffers {
    received: Vec<u8>,
    kept: Vec<u8>,
    arena: BytesMut,
}

/// Like [`prepare`], creating what is missing. Hand the append to its shard without waiting.
pub async fn prepare_creating(
    core: &Rc<Core>,
    frame: &Frame,
    born_host: SocketAddr,
) -> Result<Append, Refusal> {
    // A send can lack its topic, its group and its dead-letter topic, and then one try succeeds.
    const TRIES_MAX: usize = 4;
    let header = SendHeader::parse(frame)?;
    for _ in 0..TRIES_MAX {
        match prepare(core, frame, &header, born_host) {
            Ok(append) => return Ok(append),
            Err(Obstacle::Refused(refusal)) => return Err(refusal),
            Err(Obstacle::Missing(missing)) => missing.create(core).await?,
        }
    }
    Err(Refusal::system_error(
        "the topic was deleted while the message was being sent",
    ))
}

pub fn prepare(
    core: &Core,
    frame: &Frame,
    header: &SendHeader<'_>,
    born_host: SocketAddr,
) -> Result<Append, Obstacle> {
    prepare_with(
        &core.intake,
        &core.config(),
        &core.view,
        frame,
        header,
        born_host,
    )
}

/// [`prepare`], with the parts of a core that it needs.
pub fn prepare_with(
    intake: &Intake,
    config: &BrokerConfig,
    view: &View,
    frame: &Frame,
    header: &SendHeader<'_>,
    born_host: SocketAddr,
) -> Result<Append, Obstacle> {
    let topic = find_topic(view, config, header)?;
    let mut append = Append {
        queue: QueueKey {
            topic: Topic::new(&header.topic),
            id: choose_queue(header, &topic)?,
        },
        sys_flag: header.sys_flag,
        born_time: Timestamp(header.born_timestamp),
        born_host,
        reconsume_times: header.reconsume_times,
        messages: SmallVec::new(),
        hold: Hold::None,
    };
    if (header.producer_group.bytes()).starts_with(names::TRACE_PRODUCER_PREFIX.as_bytes()) {
        view.traced.borrow_mut().insert(append.queue.topic.clone());
    }
    if topic.filter_type == TopicFilterType::MultiTag {
        append.sys_flag |= MULTI_TAGS_FLAG;
    }
    let retrying_group = header.topic.strip_prefix(names::RETRY_PREFIX);
    let retries_max = match retrying_group {
        Some(group) => Some(retries_max(view, frame, header, group)?),
        None => None,
    };
    check_disk(view)?;
    check_body(config, frame.body().len())?;

    let Buffers {
        received,
        kept,
        arena,
    } = &mut *intake.0.borrow_mut();
    received.clear();
    header.properties.append_to(received);
    if received.len() > RECEIVED_BYTES_MAX {
        *received = Vec::new();
        return Err(properties_too_long().into());
    }
    let wishes = stamp(received, kept, config);
    if let Some((group, retries_max)) = retrying_group.zip(retries_max) {
        // A consumer's resend was accepted once, so nothing that it carries may stop it now.
        let resend = retry::Resend {
            reconsume_times: header.reconsume_times,
            level: wishes.level(),
            counts_every_try: frame.version() >= Version::V5_1_1,
        };
        if resend.is_dead_letter(retries_max) {
            append.queue = dead_letter_queue(view, group)?;
            *kept = property::replace(kept, property::DELAY, "0");
        } else {
            append.hold = wishes.hold(config, true)?;
        }
    } else {
        wishes.check_supported().map_err(illegal)?;
        if kept.len() > NEW_PROPERTIES_BYTES_MAX {
            return Err(properties_too_long().into());
        }
        append.hold = wishes.hold(config, false)?;
        if let Some(priority) = wishes.priority().filter(|_| !header.batch) {
            append.queue.id = QueueId(priority.min(topic.write_queues.saturating_sub(1)));
        }
    }
    if append.sys_flag & INNER_BATCH_FLAGS != 0 {
        let why = "sysFlag marks an inner batch, but this broker has no batch consume queues";
        return Err(illegal(why).into());
    }
    if wishes.is_transactional() {
        append.sys_flag &= !sys_flag::TRANSACTION;
    } else if append.sys_flag & sys_flag::TRANSACTION_PREPARED != 0 {
        return Err(illegal("sysFlag marks a transaction, but TRAN_MSG is not true").into());
    }

    append.messages = if header.batch {
        if append.hold != Hold::None {
            return Err(illegal("a batch cannot be delayed or transactional").into());
        }
        split_batch(config, frame, kept, arena)?
    } else {
        if append.hold != Hold::None {
            *kept = hold::annotate(kept, append.hold, &append.queue);
        }
        smallvec![Content {
            flag: header.flag,
            body: frame.share(frame.body()),
            properties: intern(arena, kept, &[], properties::BYTES_MAX)?,
        }]
    };
    Ok(append)
}

pub fn check_disk(view: &View) -> Result<(), Refusal> {
    match view.sends_refused() {
        Some(cause) => Err(Refusal::new(ResponseCode::SERVICE_NOT_AVAILABLE, cause)),
        None => Ok(()),
    }
}

/// About the bytes that the append's records take.
pub fn record_bytes(append: &Append) -> usize {
    let fixed = record::FIXED_BYTES + append.queue.topic.as_str().len();
    let size = |message: &Content| fixed + message.body.len() + message.properties.len();
    append.messages.iter().map(size).sum()
}

fn find_topic(
    view: &View,
    config: &BrokerConfig,
    header: &SendHeader<'_>,
) -> Result<TopicView, Obstacle> {
    let name = &*header.topic;
    let topic = view.topic(name);
    // Producers of other topics learn from the route that this broker is closed, and until then
    // their messages are taken. Those of an order topic keep to their queue, so they must be told.
    if topic.is_some_and(|topic| topic.order)
        && !Perm(config.broker_permission).contains(Perm::WRITE)
    {
        return Err(forbidden("this broker takes no messages (brokerPermission)").into());
    }
    names::check_topic(name)?;
    if names::is_closed_to_producers(name) {
        return Err(forbidden(format_args!("only the broker writes to the topic {name}")).into());
    }
    topic.ok_or_else(|| {
        Obstacle::Missing(Box::new(Missing::Topic {
            name: name.into(),
            template: header.default_topic.text().into(),
            queues: header.default_topic_queue_nums,
            sys_flag: match header.unit_mode {
                false => 0,
                true if name.starts_with(names::RETRY_PREFIX) => retry::TOPIC_FLAG_UNIT_SUBSCRIBER,
                true => TOPIC_FLAG_UNIT,
            },
        }))
    })
}

fn choose_queue(header: &SendHeader<'_>, topic: &TopicView) -> Result<QueueId, Refusal> {
    let (id, queues) = match u32::try_from(header.queue_id) {
        Ok(id) => (id, topic.read_queues.max(topic.write_queues)),
        Err(_) => (
            fastrand::u32(..topic.write_queues.max(1)),
            topic.write_queues,
        ),
    };
    if id < queues {
        return Ok(QueueId(id));
    }
    Err(Refusal::system_error(format_args!(
        "queueId {} is illegal: the topic {} has {queues} queues",
        header.queue_id, header.topic
    )))
}

fn retries_max(
    view: &View,
    frame: &Frame,
    header: &SendHeader<'_>,
    group: &str,
) -> Result<i32, Obstacle> {
    let missing = || Obstacle::Missing(Box::new(Missing::Group(group.into())));
    let settings = &view.group(group).ok_or_else(missing)?.config;
    Ok(retry::retries_max(
        settings,
        frame,
        header.max_reconsume_times,
    ))
}

fn dead_letter_queue(view: &View, group: &str) -> Result<QueueKey, Obstacle> {
    let name = names::dead_letter_topic(group);
    match view.topic(&name) {
        Some(_) => Ok(QueueKey::new(&name, 0)),
        None => Err(Obstacle::Missing(Box::new(Missing::DeadLetterTopic(name)))),
    }
}

fn check_body(config: &BrokerConfig, bytes: usize) -> Result<(), Refusal> {
    let bytes_max = BODY_BYTES_MAX.min(config.max_message_size as usize);
    if bytes > bytes_max {
        return Err(illegal(format_args!(
            "the body has {bytes} bytes; the limit is {bytes_max} (maxMessageSize)"
        )));
    }
    Ok(())
}

/// Fills `kept` with the properties to store: those received, less `WAIT` and `POP_CK`, with our `CLUSTER`.
fn stamp<'a>(received: &'a [u8], kept: &mut Vec<u8>, config: &BrokerConfig) -> Wishes<'a> {
    let mut wishes = Wishes::default();
    kept.clear();
    for (name, value) in properties::pairs(received) {
        let is = |known: &str| name == known.as_bytes();
        if !(is(property::WAIT) || is(property::CLUSTER) || is(property::POP_RECEIPT)) {
            wishes.note(name, value);
            properties::push(kept, name, value);
        }
    }
    properties::push(kept, property::CLUSTER, &config.broker_cluster_name);
    // A 5.x consumer drops the trace of a message that names no region.
    if config.trace_topic_enable && config.trace_on {
        property::set_if_absent(kept, property::REGION, &config.region_id);
    }
    wishes
}

/// A message's own properties follow the batch's, and so win: a 5.x batch has a unique key too.
fn split_batch(
    config: &BrokerConfig,
    frame: &Frame,
    shared: &[u8],
    arena: &mut BytesMut,
) -> Result<SmallVec<[Content; 1]>, Refusal> {
    let batch = Batch::parse(frame.body())?;
    if batch.len() > APPEND_MESSAGES_MAX {
        return Err(illegal(format_args!(
            "a batch holds at most {APPEND_MESSAGES_MAX} messages"
        )));
    }
    if batch.len() * shared.len() + frame.body().len() > APPEND_BYTES_MAX {
        return Err(illegal(format_args!(
            "with its properties in each message, the batch has over {APPEND_BYTES_MAX} bytes"
        )));
    }
    let mut messages = SmallVec::with_capacity(batch.len());
    for entry in batch {
        let wishes = Wishes::of(entry.properties);
        wishes.check_supported().map_err(illegal)?;
        if wishes.priority().is_some() {
            return Err(illegal(format_args!(
                "a message in a batch cannot have a priority ({})",
                property::PRIORITY
            )));
        }
        if wishes.delay(config)? != Hold::None {
            return Err(illegal("a message in a batch cannot be delayed"));
        }
        messages.push(Content {
            flag: entry.flag,
            body: frame.share(entry.body),
            properties: intern(arena, shared, entry.properties, NEW_PROPERTIES_BYTES_MAX)?,
        });
    }
    Ok(messages)
}

/// The two lists of properties as one.
fn intern(
    arena: &mut BytesMut,
    first: &[u8],
    second: &[u8],
    bytes_max: usize,
) -> Result<Bytes, Refusal> {
    let bytes = first.len() + usize::from(!second.is_empty()) + second.len();
    if bytes > bytes_max {
        return Err(properties_too_long());
    }
    if arena.capacity() < bytes {
        *arena = BytesMut::with_capacity(bytes.max(ARENA_BYTES));
    }
    arena.extend_from_slice(first);
    if !second.is_empty() {
        arena.extend_from_slice(&[properties::PAIR_END]);
        arena.extend_from_slice(second);
    }
    Ok(arena.split().freeze())
}

fn properties_too_long() -> Refusal {
    illegal(format_args!(
        "with the broker's additions, the properties have more than {NEW_PROPERTIES_BYTES_MAX} bytes"
    ))
}
