//! The header of a send, and its reply. Neither allocates for a single message.

use std::borrow::Cow;
use std::net::SocketAddr;

use corestage_shards::{PhysicalOffset, QueueId, QueueOffset};

use super::field::Slot;
use super::{
    Envelope, FieldError, Frame, FrameWriter, Reply, ReplyTo, RequestCode, ResponseCode, ToField,
    Value,
};
use crate::model::{MessageId, RecallHandle, names};

#[derive(Debug, Clone)]
pub struct SendHeader<'a> {
    pub producer_group: Value<'a>,
    pub topic: Cow<'a, str>,
    /// The topic to copy if `topic` has to be created.
    pub default_topic: Value<'a>,
    pub default_topic_queue_nums: i32,
    /// Negative leaves the choice to the broker.
    pub queue_id: i32,
    pub sys_flag: i32,
    pub born_timestamp: i64,
    pub flag: i32,
    /// Empty if absent. [`Value::append_to`] unescapes them into a buffer of the caller's.
    pub properties: Value<'a>,
    pub reconsume_times: i32,
    pub unit_mode: bool,
    pub max_reconsume_times: Option<i32>,
    /// This, not the request code, says that the body is a batch.
    pub batch: bool,
}

/// The long keys. The short key of each is the letter at its position: `a`, `b` and so on.
const KEYS: [&str; 13] = [
    "producerGroup",
    "topic",
    "defaultTopic",
    "defaultTopicQueueNums",
    "queueId",
    "sysFlag",
    "bornTimestamp",
    "flag",
    "properties",
    "reconsumeTimes",
    "unitMode",
    "maxReconsumeTimes",
    "batch",
];
const SHORT_KEYS: &str = "abcdefghijklm";

/// The code alone decides, so that no header can name one topic to a check and another to the store.
fn has_short_keys(code: RequestCode) -> bool {
    matches!(
        code,
        RequestCode::SEND_MESSAGE_V2
            | RequestCode::SEND_BATCH_MESSAGE
            | RequestCode::SEND_REPLY_MESSAGE_V2
    )
}

impl<'a> SendHeader<'a> {
    /// A plain message, with what the Java producer fills in by default.
    pub fn new(producer_group: &'a str, topic: &'a str, queue_id: i32) -> Self {
        Self {
            producer_group: producer_group.as_bytes().into(),
            topic: topic.into(),
            default_topic: names::AUTO_CREATE_TOPIC.as_bytes().into(),
            default_topic_queue_nums: 4,
            queue_id,
            sys_flag: 0,
            born_timestamp: 0,
            flag: 0,
            properties: Value::default(),
            reconsume_times: 0,
            unit_mode: false,
            max_reconsume_times: None,
            batch: false,
        }
    }

    pub fn parse(frame: &'a Frame) -> Result<Self, FieldError> {
        match has_short_keys(frame.request_code()) {
            true => Self::of_slots(
                #[inline(always)]
                |place| frame.lettered(place),
            ),
            false => {
                let mut slots = [Slot::default(); KEYS.len()];
                for (key, value) in frame.fields() {
                    let key = key.bytes();
                    if let Some(place) = KEYS.iter().position(|it| *it.as_bytes() == *key) {
                        slots[place] = Slot(Some(value));
                    }
                }
                Self::of_slots(|place| slots[place])
            }
        }
    }

    /// `slot` gives the field at a place in [`KEYS`].
    #[inline(always)]
    fn of_slots(slot: impl Fn(usize) -> Slot<'a>) -> Result<Self, FieldError> {
        Ok(Self {
            producer_group: slot(0).0.unwrap_or_default(),
            topic: slot(1).required(KEYS[1])?,
            default_topic: slot(2).0.unwrap_or_default(),
            default_topic_queue_nums: slot(3).or_default(KEYS[3])?,
            queue_id: slot(4).required(KEYS[4])?,
            sys_flag: slot(5).or_default(KEYS[5])?,
            born_timestamp: slot(6).or_default(KEYS[6])?,
            flag: slot(7).or_default(KEYS[7])?,
            properties: slot(8).0.unwrap_or_default(),
            reconsume_times: slot(9).or_default(KEYS[9])?,
            unit_mode: slot(10).or_default(KEYS[10])?,
            max_reconsume_times: slot(11).optional(KEYS[11])?,
            batch: slot(12).or_default(KEYS[12])?,
        })
    }

    /// Starts a request with the keys that `code` calls for; the caller adds the body.
    pub fn write<'o>(
        &self,
        out: &'o mut Vec<u8>,
        code: RequestCode,
        envelope: Envelope,
    ) -> FrameWriter<'o> {
        let short = has_short_keys(code);
        let key = |position| {
            if short {
                &SHORT_KEYS[position..=position]
            } else {
                KEYS[position]
            }
        };
        FrameWriter::request(out, code, envelope)
            .field(key(0), self.producer_group)
            .field(key(1), &self.topic)
            .field(key(2), self.default_topic)
            .field(key(3), self.default_topic_queue_nums)
            .field(key(4), self.queue_id)
            .field(key(5), self.sys_flag)
            .field(key(6), self.born_timestamp)
            .field(key(7), self.flag)
            .field(key(8), self.properties)
            .field(key(9), self.reconsume_times)
            .field(key(10), self.unit_mode)
            .optional_field(key(11), self.max_reconsume_times)
            .field(key(12), self.batch)
    }
}

/// The answer to a send that was stored.
#[derive(Debug, Clone, Copy)]
pub struct SendReply<'a> {
    /// `SUCCESS`, or one of the three codes that mean "stored, but not as safely as asked".
    pub code: ResponseCode,
    pub store_host: SocketAddr,
    /// One for each message, in order.
    pub physical_offsets: &'a [PhysicalOffset],
    pub queue_id: QueueId,
    /// That of the first message.
    pub queue_offset: QueueOffset,
    pub region: &'a str,
    pub trace_on: bool,
    pub recall_handle: Option<&'a RecallHandle>,
    /// A half message's unique key, without which Apache's proxy cannot end the transaction.
    pub transaction_id: Option<&'a str>,
}

impl Reply for SendReply<'_> {
    fn encode(&self, to: ReplyTo, out: &mut Vec<u8>) {
        FrameWriter::response(out, to, self.code, "")
            .known_field("msgId", MessageIds(self))
            .known_field("queueId", self.queue_id)
            .known_field("queueOffset", self.queue_offset)
            .known_field("MSG_REGION", self.region)
            .known_field("TRACE_ON", self.trace_on)
            .optional_field("recallHandle", self.recall_handle.map(ToString::to_string))
            .optional_field("transactionId", self.transaction_id)
            .finish(&[]);
    }
}

/// The ids of a reply's messages, joined by commas.
struct MessageIds<'a>(&'a SendReply<'a>);

impl ToField for MessageIds<'_> {
    const PLAIN: bool = true;

    fn with_text(&self, write: impl FnOnce(&[u8])) {
        let id = |&physical_offset| MessageId {
            store_host: self.0.store_host,
            physical_offset,
        };
        if let [only] = self.0.physical_offsets {
            return id(only).with_text(write);
        }
        let mut joined = Vec::new();
        for offset in self.0.physical_offsets {
            id(offset).with_text(|text| joined.extend_from_slice(text));
            joined.push(b',');
        }
        joined.pop();
        write(&joined);
    }
}

/// The fields of a [`SendReply`], as a producer reads them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SendReceipt<'a> {
    /// One [`MessageId`] for each message, joined by commas.
    pub message_ids: Cow<'a, str>,
    pub queue_id: QueueId,
    pub queue_offset: QueueOffset,
}

impl<'a> SendReceipt<'a> {
    pub fn parse(frame: &'a Frame) -> Result<Self, FieldError> {
        Ok(Self {
            message_ids: frame.required("msgId")?,
            queue_id: frame.required("queueId")?,
            queue_offset: frame.required("queueOffset")?,
        })
    }
}
