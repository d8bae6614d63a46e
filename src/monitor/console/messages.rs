//! Looking at stored messages. Only the start of a body is read out, however it is compressed.

use std::cmp::Reverse;
use std::fmt::Write;
use std::io::{self, Read};

use corestage_shards::record::{Record, sys_flag};
use corestage_shards::{
    KeyQuery, MessageState, QueueId, QueueKey, QueueOffset, StoredMessage, Timestamp, properties,
    runtime,
};
use serde_json::{Value, json};

use super::topics::known_topic;
use super::{Json, Query};
use crate::auth::Principal;
use crate::broker::Broker;
use crate::model::{MessageId, compression};
use crate::monitor::Failure;

const MESSAGES_MAX: usize = 20;
/// What a search may read on each shard.
const SEARCH_BYTES_MAX: usize = 4 << 20;
const PREVIEW_BYTES: usize = 160;
const BODY_BYTES_MAX: usize = 64 << 10;

/// A queue's messages, newest first. The next page comes `after` an offset, so it lies below it.
pub(super) async fn in_queue(broker: &Broker, query: Query<'_>) -> Json {
    let queue = QueueKey {
        topic: known_topic(broker, query)?.0,
        id: QueueId(query.required("queue")?),
    };
    let below = QueueOffset(query.optional("after")?.unwrap_or(u64::MAX));
    let listed = broker
        .router
        .call_shard(broker.router.shard_of(&queue), async move |shard| {
            let range = shard.range(&queue);
            let end = below.min(range.max);
            let from = QueueOffset(end.0.saturating_sub(MESSAGES_MAX as u64)).max(range.min);
            let locations = shard.locations(&queue, from, (end - from) as usize).await;
            (locations, (from > range.min).then(|| from.to_string()))
        });
    let (locations, next) = listed.await;
    let mut rows = Vec::new();
    for location in locations?.iter().rev() {
        let message = broker
            .message_at(&Principal::Trusted, location.physical_offset)
            .await?;
        rows.push(summarise(message).await);
    }
    Ok(json!({"rows": rows, "next": next}))
}

/// The newest messages of a topic with this key or unique key.
pub(super) async fn search(broker: &Broker, query: Query<'_>) -> Json {
    let search = KeyQuery {
        topic: known_topic(broker, query)?.0,
        key: query.required("key")?,
        from: Timestamp(0),
        to: Timestamp(i64::MAX),
        messages_max: MESSAGES_MAX,
        bytes_max: SEARCH_BYTES_MAX,
    };
    if !broker.config().message_index_enable {
        return Err(Failure::not_found(
            "this broker answers no queries by key (messageIndexEnable)",
        ));
    }
    let mut found = Vec::new();
    for messages in broker
        .router
        .call_shards(async move |shard| shard.query(search).await)
        .await
    {
        found.extend(messages?);
    }
    found.sort_by_cached_key(|message| Reverse(message.record().store_time));
    let mut rows = Vec::new();
    for message in found.into_iter().take(MESSAGES_MAX) {
        rows.push(summarise(message).await);
    }
    Ok(json!({"rows": rows, "rowsMax": MESSAGES_MAX}))
}

/// The message with this offset id.
pub(super) async fn describe(broker: &Broker, query: Query<'_>) -> Json {
    let id = query.required::<String>("id")?.parse::<MessageId>();
    let id = id.map_err(Failure::bad_request)?;
    let absent = |why: &str| {
        Failure::not_found(format_args!(
            "{why}; to find a message by its unique id, name its topic too"
        ))
    };
    let message = broker
        .message_at(&Principal::Trusted, id.physical_offset)
        .await;
    let message = message.map_err(|error| absent(&error.message))?;
    if message.record().store_host != id.store_host {
        return Err(absent(&format!(
            "that id is of a broker at {}",
            id.store_host
        )));
    }
    Ok(runtime::blocking(move || {
        let record = message.record();
        let pairs = properties::pairs(record.properties);
        let pairs = pairs.map(|(name, value)| [name, value].map(String::from_utf8_lossy));
        let mut all = summary(&record, BODY_BYTES_MAX);
        all["properties"] = json!(Vec::from_iter(pairs));
        all["physicalOffset"] = record.physical_offset.to_string().into();
        all["bornTime"] = record.born_time.0.into();
        all["bornHost"] = record.born_host.to_string().into();
        all["state"] = match message.state {
            MessageState::Queued => "queued",
            MessageState::Delayed { .. } => "delayed",
            MessageState::Half => "half",
        }
        .into();
        all
    })
    .await)
}

/// Inflating is kept off the executor.
async fn summarise(message: StoredMessage) -> Value {
    runtime::blocking(move || summary(&message.record(), PREVIEW_BYTES)).await
}

fn summary(record: &Record<'_>, body_bytes_max: usize) -> Value {
    let property = |name| properties::get(record.properties, name).map(String::from_utf8_lossy);
    let id = MessageId {
        store_host: record.store_host,
        physical_offset: record.physical_offset,
    };
    json!({
        "id": id.to_string(),
        "uniqueId": property(properties::UNIQUE_KEY),
        "topic": record.topic,
        "queue": record.queue_id,
        "queueOffset": record.queue_offset.to_string(),
        "storeTime": record.store_time,
        "tag": property(properties::TAGS),
        "keys": property(properties::KEYS),
        "reconsumeTimes": record.reconsume_times,
        "body": body(record, body_bytes_max),
    })
}

fn body(record: &Record<'_>, bytes_max: usize) -> Value {
    let is_compressed = record.sys_flag & sys_flag::COMPRESSED != 0;
    let read = |reader: Box<dyn Read + '_>| {
        let mut start = Vec::new();
        reader.take(bytes_max as u64 + 1).read_to_end(&mut start)?;
        io::Result::Ok(start)
    };
    let inflated = is_compressed.then(|| compression::inflater(record).and_then(read));
    let (bytes, error) = match &inflated {
        None => (record.body, None),
        Some(Ok(start)) => (start.as_slice(), None),
        Some(Err(error)) => (record.body, Some(error.to_string())),
    };
    let is_cut = bytes.len() > bytes_max;
    let (text, is_hex) = readable(&bytes[..bytes.len().min(bytes_max)], is_cut);
    json!({
        "text": text,
        "isHex": is_hex,
        "isCut": is_cut,
        "isCompressed": is_compressed,
        "inflateError": error,
        "storedBytes": record.body.len(),
    })
}

/// The bytes as text, or else in hex, and which it is. A cut may have split the last character.
fn readable(bytes: &[u8], is_cut: bool) -> (String, bool) {
    let text = match str::from_utf8(bytes) {
        Err(error) if is_cut && error.error_len().is_none() => {
            str::from_utf8(&bytes[..error.valid_up_to()])
        }
        whole => whole,
    };
    let is_unprintable = |it: char| it.is_control() && !it.is_ascii_whitespace();
    match text.ok().filter(|text| !text.contains(is_unprintable)) {
        Some(text) => (text.to_owned(), false),
        None => {
            let mut hex = String::new();
            for byte in bytes {
                write!(hex, "{byte:02x} ").expect("a string takes any text");
            }
            hex.pop();
            (hex, true)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_text_unless_it_is_binary() {
        let split = &"a消".as_bytes()[..3];
        assert_eq!(readable(split, true), ("a".to_owned(), false));
        assert_eq!(readable(split, false), ("61 e6 b6".to_owned(), true));
        assert_eq!(readable(b"a\0", false), ("61 00".to_owned(), true));
        assert_eq!(readable(b"a\r\n\tb", false), ("a\r\n\tb".to_owned(), false));
    }
}
