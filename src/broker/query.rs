//! Finding messages by key or tag, on every shard, and by physical offset.

use std::cmp::Reverse;

use corestage_shards::{
    KeyKind, KeyQuery, PhysicalOffset, StoredMessage, TAG_SEARCH_ENTRIES_MAX, Timestamp, Topic,
    properties,
};
use smol_str::SmolStr;

use super::intake::RECORDS_BYTES_MAX;
use super::{Answer, Call, Core};
use crate::acl::Access;
use crate::protocol::{Frame, Refusal, Response, ResponseCode, excerpt};

/// What a query's key is compared with.
#[derive(Clone, Copy)]
enum Index {
    Keys(KeyKind),
    Tags,
}

impl Index {
    fn named_in(frame: &Frame) -> Result<Self, Refusal> {
        let name = frame.optional::<SmolStr>("indexType")?.unwrap_or_default();
        match name.as_str() {
            "" => Ok(Self::Keys(KeyKind::Any)),
            "K" => Ok(Self::Keys(KeyKind::Given)),
            "U" => Ok(Self::Keys(KeyKind::Unique)),
            "T" => Ok(Self::Tags),
            name => Err(Refusal::system_error(format_args!(
                "indexType is {:?}, not K, U or T",
                excerpt(name)
            ))),
        }
    }
}

/// The newest matches that fit one frame, oldest first.
pub async fn by_key(call: Call) -> Answer {
    let Call { core, frame, .. } = call;
    let config = core.config();
    let asked: i32 = frame.required("maxNum")?;
    let (index, wanted) = match frame.optional("_UNIQUE_KEY_QUERY")? {
        Some(true) => (Index::Keys(KeyKind::Unique), config.default_query_max_num),
        _ => (Index::named_in(&frame)?, asked.try_into().unwrap_or(0)),
    };
    let last_key: Option<SmolStr> = frame.optional("lastKey")?;
    if last_key.is_some_and(|key| !key.is_empty()) {
        return Err(Refusal::system_error(
            "lastKey is not supported; for older matches, ask again with an earlier endTimestamp",
        ));
    }
    let messages_max = wanted.min(config.max_msgs_num_batch) as usize;
    let query = KeyQuery {
        topic: Topic::new(&frame.required::<SmolStr>("topic")?),
        key: frame.required("key")?,
        from: frame.required("beginTimestamp")?,
        to: frame.required("endTimestamp")?,
        messages_max,
        bytes_max: RECORDS_BYTES_MAX,
    };
    if !config.message_index_enable {
        return Err(not_found(
            "this broker answers no queries by key (messageIndexEnable)",
        ));
    }
    let mut found = Vec::new();
    if messages_max > 0 && query.key.len() <= properties::BYTES_MAX {
        found = search(&core, index, query).await?;
    }
    found.sort_by_cached_key(|message| {
        let record = message.record();
        Reverse((record.store_time, record.physical_offset))
    });
    let newest = found
        .first()
        .map(|message| message.record().physical_offset);
    let newest = newest.ok_or_else(|| not_found("no message has this key in this span of time"))?;
    let mut room = RECORDS_BYTES_MAX;
    let fits = |record: &Vec<u8>| {
        room.checked_sub(record.len())
            .map(|left| room = left)
            .is_some()
    };
    let records = found
        .into_iter()
        .take(messages_max)
        .map(StoredMessage::into_bytes);
    let mut records: Vec<_> = records.take_while(fits).collect();
    records.reverse();
    Ok(Response::success()
        // The index never lags behind the log.
        .field("indexLastUpdateTimestamp", Timestamp::now())
        .field("indexLastUpdatePhyoffset", newest)
        .body(records.concat()))
}

/// The newest matches of each shard.
async fn search(core: &Core, index: Index, query: KeyQuery) -> Result<Vec<StoredMessage>, Refusal> {
    let topic = core.view.topic(query.topic.as_str());
    let queues = topic.map_or(0, |it| it.read_queues.max(it.write_queues));
    let shares = core.call_shards(async move |shard| match index {
        Index::Keys(kind) => shard.query_keys(query, kind).await.map(Some),
        Index::Tags => shard.query_tag(query, queues).await,
    });
    let mut found = Vec::new();
    for share in shares.await {
        found.extend(share?.ok_or_else(|| {
            Refusal::system_error(format_args!(
                "a query with indexType T looks at {TAG_SEARCH_ENTRIES_MAX} messages of a shard at most; narrow its span of time"
            ))
        })?);
    }
    Ok(found)
}

pub async fn by_offset(call: Call) -> Answer {
    let message = readable_message_at(&call, call.frame.required("offset")?).await?;
    Ok(Response::success().body(message.into_bytes()))
}

/// The message at an offset that a client names, if the client may read its topic.
pub async fn readable_message_at(
    call: &Call,
    offset: PhysicalOffset,
) -> Result<StoredMessage, Refusal> {
    let message = message_at(&call.core, offset).await?;
    let access = Access::Subscribe(message.record().topic);
    call.core.guard.require_for_stored(&call.pass, access)?;
    Ok(message)
}

/// The message at an offset that may be wrong. Whose it is, is left to the caller.
pub async fn message_at(core: &Core, offset: PhysicalOffset) -> Result<StoredMessage, Refusal> {
    let absent = || Refusal::system_error(format_args!("no message is stored at offset {offset}"));
    let shard = offset.shard(core.shard_count).ok_or_else(absent)?;
    let message = core.call_shard(shard, async move |shard| shard.message_at(offset).await);
    message.await?.ok_or_else(absent)
}

fn not_found(why: &str) -> Refusal {
    Refusal::new(ResponseCode::QUERY_NOT_FOUND, why)
}
