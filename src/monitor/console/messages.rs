//! Looking at stored messages. Only the start of a body is read out, however it is compressed.

use corestage_shards::record::{Record, sys_flag};
use corestage_shards::{
    KeyKind, KeyQuery, MessageState, QueueKey, QueueOffset, StoredMessage, Timestamp, properties,
    runtime,
};
use serde_json::{Value, json};

use super::topics::named_topic;
use super::{Json, Query, VISITOR};
use crate::broker::{Admin, Index};
use crate::model::MessageId;
use crate::model::compression::{codec_of, inflate};
use crate::monitor::Failure;

const MESSAGES_MAX: u32 = 20;
const PREVIEW_BYTES: usize = 160;
const BODY_BYTES_MAX: usize = 64 << 10;

/// A queue's messages, newest first. The next page comes `after` an offset, so it lies below it.
pub(super) async fn in_queue(admin: &Admin, query: Query<'_>) -> Json {
    let topic = named_topic(admin, query).await?.0;
    let queue = QueueKey::new(topic.as_str(), query.required("queue")?);
    let range = admin.queue_range(VISITOR, queue.clone()).await?;
    let end = query
        .optional("after")?
        .map_or(range.max, QueueOffset)
        .min(range.max);
    let from = QueueOffset(end.0.saturating_sub(MESSAGES_MAX.into())).max(range.min);
    let mut rows = Vec::new();
    if from < end {
        let index = admin.queue_index(VISITOR, queue, from, (end - from) as usize, None);
        for entry in index.await?.queue_data.iter().rev() {
            rows.push(summarise(admin.message_at(VISITOR, entry.physic_offset).await?).await);
        }
    }
    Ok(json!({"rows": rows, "next": (from > range.min).then(|| from.to_string())}))
}

/// The newest messages of a topic with this key or unique key.
pub(super) async fn search(admin: &Admin, query: Query<'_>) -> Json {
    let search = KeyQuery {
        topic: named_topic(admin, query).await?.0,
        key: query.required("key")?,
        from: Timestamp(0),
        to: Timestamp(i64::MAX),
        messages_max: MESSAGES_MAX.min(admin.config().max_msgs_num_batch) as usize,
        bytes_max: usize::MAX,
    };
    let (rows_max, mut rows) = (search.messages_max, Vec::new());
    let index = Index::Keys(KeyKind::Any);
    for message in admin.search(VISITOR, index, search).await? {
        rows.push(summarise(message).await);
    }
    Ok(json!({"rows": rows, "rowsMax": rows_max}))
}

/// The message with this offset id.
pub(super) async fn describe(admin: &Admin, query: Query<'_>) -> Json {
    let id = query.required::<String>("id")?.parse::<MessageId>();
    let id = id.map_err(Failure::bad_request)?;
    let hint = "to find a message by its unique id, name its topic too";
    let absent = |why: String| Failure::not_found(format_args!("{why}; {hint}"));
    let message = admin.message_at(VISITOR, id.physical_offset).await;
    let message = message.map_err(|error| absent(error.message))?;
    if message.record().store_host != id.store_host {
        let host = id.store_host;
        return Err(absent(format!("that id is of a broker at {host}")));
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
    json!({
        "id": MessageId::of(record).to_string(),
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
    let inflated = is_compressed.then(|| inflate(codec_of(record), record.body, bytes_max));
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
            let hex = Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
            (hex.join(" "), true)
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
