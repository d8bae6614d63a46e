//! The body of `REGISTER_BROKER`, plain and compressed.
//!
//! The compressed form is a zlib stream of: the data version as JSON, the number of topics, one
//! line of text for each, and the filter servers as JSON. Each text follows its i32 length. It has
//! no room for a topic's `order` and `topicSysFlag`. 5.x brokers go on with their static topics, whose number a name server of 5.x
//! expects of them.

use std::collections::BTreeMap;
use std::io::Write;

use bytes::{Buf, BufMut};
use flate2::{Compression, write::ZlibEncoder};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::json;
use crate::model::compression::{ZLIB, inflate};
use crate::model::{DataVersion, Perm, TopicConfig, TopicConfigWrapper, TopicFilterType};

/// How far a compressed registration may inflate: room for 400,000 topics with the longest names.
pub const REGISTER_INFLATED_BYTES_MAX: usize = 64 << 20;
/// Short lines would let far more into those bytes, and each takes several times its text in memory.
const REGISTER_TOPICS_MAX: u32 = 400_000;
/// For a frame full of topics with attributes, as a 5.x broker has them.
const REGISTER_LIST_BYTES_MAX: usize = 96 << 20;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RegisterBrokerBody {
    pub filter_server_list: Vec<String>,
    #[serde(rename = "topicConfigSerializeWrapper")]
    pub topics: TopicConfigWrapper,
}

/// The plain form, with what only a 5.x broker sends.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Received {
    filter_server_list: Vec<String>,
    topic_config_serialize_wrapper: ReceivedTopics,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ReceivedTopics {
    data_version: DataVersion,
    topic_config_table: BTreeMap<SmolStr, TopicConfig>,
    topic_queue_mapping_info_map: BTreeMap<SmolStr, IgnoredAny>,
}

#[derive(Debug, thiserror::Error)]
pub enum RegisterBodyError {
    #[error("the registration holds {0}")]
    Json(#[from] json::Error),
    #[error("the compressed registration does not inflate: {0}")]
    Inflate(#[from] std::io::Error),
    #[error("the compressed registration inflates to over {REGISTER_INFLATED_BYTES_MAX} bytes")]
    TooLarge,
    #[error("the compressed registration lists more than {REGISTER_TOPICS_MAX} topics")]
    TooManyTopics,
    #[error("the compressed registration ends early")]
    Truncated,
    #[error(
        "topic {index} of the compressed registration is not `name read write perm filterType`"
    )]
    Topic { index: u32 },
    #[error(
        "the broker has static topics (topicQueueMappingInfoMap), for which this name server has no routes"
    )]
    StaticTopics,
}

/// The `bodyCrc32` field for a body as it is sent.
pub fn register_body_crc(body: &[u8]) -> i32 {
    (crc32fast::hash(body) & 0x7FFF_FFFF).cast_signed()
}

impl RegisterBrokerBody {
    pub fn encode(&self, compressed: bool) -> Vec<u8> {
        if !compressed {
            return json::to_vec(self);
        }
        let mut plain = Vec::new();
        put_text(&mut plain, &json::to_vec(&self.topics.data_version));
        plain.put_u32(self.topics.topic_config_table.len() as u32);
        for (name, topic) in &self.topics.topic_config_table {
            let (read, write) = (topic.read_queue_nums, topic.write_queue_nums);
            let (perm, filter) = (topic.perm.0, topic.topic_filter_type.name());
            let line = format!("{name} {read} {write} {perm} {filter}");
            put_text(&mut plain, line.as_bytes());
        }
        put_text(&mut plain, &json::to_vec(&self.filter_server_list));
        // No static topics.
        plain.put_u32(0);
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        let deflated = encoder.write_all(&plain).and_then(|()| encoder.finish());
        deflated.expect("writing to memory does not fail")
    }

    pub fn decode(body: &[u8], compressed: bool) -> Result<Self, RegisterBodyError> {
        if !compressed {
            return Self::decode_plain(body);
        }
        let plain = inflate(ZLIB, body, REGISTER_INFLATED_BYTES_MAX)?;
        if plain.len() > REGISTER_INFLATED_BYTES_MAX {
            return Err(RegisterBodyError::TooLarge);
        }
        let rest = &mut plain.as_slice();
        let mut decoded = Self::default();
        decoded.topics.data_version = json::from_peer(take_text(rest)?)?;
        let count = rest.try_get_u32().or(Err(RegisterBodyError::Truncated))?;
        if count > REGISTER_TOPICS_MAX {
            return Err(RegisterBodyError::TooManyTopics);
        }
        let table = &mut decoded.topics.topic_config_table;
        for index in 0..count {
            let topic = parse_topic(take_text(rest)?).ok_or(RegisterBodyError::Topic { index })?;
            table.insert(topic.topic_name.clone(), topic);
        }
        decoded.filter_server_list = json::from_peer(take_text(rest)?)?;
        match rest.try_get_u32() {
            Ok(1..) => Err(RegisterBodyError::StaticTopics),
            _ => Ok(decoded),
        }
    }

    fn decode_plain(body: &[u8]) -> Result<Self, RegisterBodyError> {
        let received: Received = json::from_peer_within(body, REGISTER_LIST_BYTES_MAX)?;
        let topics = received.topic_config_serialize_wrapper;
        if !topics.topic_queue_mapping_info_map.is_empty() {
            return Err(RegisterBodyError::StaticTopics);
        }
        Ok(Self {
            filter_server_list: received.filter_server_list,
            topics: TopicConfigWrapper {
                data_version: topics.data_version,
                topic_config_table: topics.topic_config_table,
            },
        })
    }
}

fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    out.put_u32(text.len() as u32);
    out.put_slice(text);
}

fn take_text<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], RegisterBodyError> {
    let length = rest.try_get_u32().ok();
    let text = length.and_then(|length| rest.split_off(..length as usize));
    text.ok_or(RegisterBodyError::Truncated)
}

/// 5.x brokers add a sixth word, the topic's attributes, which no route carries.
fn parse_topic(line: &[u8]) -> Option<TopicConfig> {
    let mut words = str::from_utf8(line).ok()?.split(' ');
    Some(TopicConfig {
        topic_name: words.next()?.into(),
        read_queue_nums: words.next()?.parse().ok()?,
        write_queue_nums: words.next()?.parse().ok()?,
        perm: Perm(words.next()?.parse().ok()?),
        topic_filter_type: TopicFilterType::from_name(words.next()?)?,
        ..TopicConfig::default()
    })
}
