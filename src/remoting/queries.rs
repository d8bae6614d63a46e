//! Requests for a queue's offsets and times, and for messages by key, tag or physical offset.

use corestage_shards::{KeyKind, StoredMessage, TimeSearch, Timestamp};
use smol_str::SmolStr;

use super::pull::NO_LITE_TOPICS;
use super::{Answer, Call};
use crate::broker::{Index, Search};
use crate::model::excerpt;
use crate::protocol::{Refusal, Response, ResponseCode};

pub async fn max_offset(call: Call) -> Answer {
    let range = call.broker.queue_range(&call.who, call.queue()?).await?;
    Ok(Response::success().field("offset", range.max))
}

pub async fn min_offset(call: Call) -> Answer {
    let range = call.broker.queue_range(&call.who, call.queue()?).await?;
    Ok(Response::success().field("offset", range.min))
}

pub async fn offset_by_time(call: Call) -> Answer {
    let time: Timestamp = call.frame.required("timestamp")?;
    if call.name_if_any("liteTopic")?.is_some() {
        return Err(Refusal::system_error(NO_LITE_TOPICS));
    }
    let search = match call.frame.optional::<SmolStr>("boundaryType")? {
        None => TimeSearch::AtOrAfter,
        Some(boundary) if boundary.eq_ignore_ascii_case("LOWER") => TimeSearch::AtOrAfter,
        Some(boundary) if boundary.eq_ignore_ascii_case("UPPER") => TimeSearch::AtOrBefore,
        Some(boundary) => {
            let boundary = excerpt(&boundary);
            return Err(Refusal::system_error(format_args!(
                "boundaryType is {boundary:?}, not LOWER or UPPER"
            )));
        }
    };
    let offset = call
        .broker
        .offset_by_time(&call.who, call.queue()?, time, search)
        .await?;
    Ok(Response::success().field("offset", offset))
}

/// -1 for an empty queue.
pub async fn earliest_store_time(call: Call) -> Answer {
    let time = call
        .broker
        .earliest_store_time(&call.who, call.queue()?)
        .await?;
    Ok(Response::success().field("timestamp", time.unwrap_or(Timestamp(-1))))
}

/// The newest matches that fit one frame, oldest first.
pub async fn by_key(call: Call) -> Answer {
    let frame = &call.frame;
    let asked: i32 = frame.required("maxNum")?;
    let (index, messages_max) = match call.is_set("_UNIQUE_KEY_QUERY")? {
        true => (
            Index::Keys(KeyKind::Unique),
            call.broker.config().default_query_max_num,
        ),
        false => (named_index(&call)?, asked.try_into().unwrap_or(0)),
    };
    if frame
        .optional::<SmolStr>("lastKey")?
        .is_some_and(|key| !key.is_empty())
    {
        return Err(Refusal::system_error(
            "lastKey is not supported; for older matches, ask again with an earlier endTimestamp",
        ));
    }
    let search = Search {
        topic: call.topic()?,
        index,
        key: frame.required("key")?,
        from: frame.required("beginTimestamp")?,
        to: frame.required("endTimestamp")?,
        messages_max,
    };
    let found = call.broker.search(&call.who, search).await?;
    let newest = found
        .first()
        .map(|it| it.record().physical_offset)
        .ok_or_else(|| {
            Refusal::new(
                ResponseCode::QUERY_NOT_FOUND,
                "no message has this key in this span of time",
            )
        })?;
    let records = Vec::from_iter(found.into_iter().rev().map(StoredMessage::into_bytes));
    Ok(Response::success()
        // The index never lags behind the log.
        .field("indexLastUpdateTimestamp", Timestamp::now())
        .field("indexLastUpdatePhyoffset", newest)
        .body(records.concat()))
}

fn named_index(call: &Call) -> Result<Index, Refusal> {
    let name: Option<SmolStr> = call.frame.optional("indexType")?;
    match name.as_deref().unwrap_or_default() {
        "" => Ok(Index::Keys(KeyKind::Any)),
        "K" => Ok(Index::Keys(KeyKind::Given)),
        "U" => Ok(Index::Keys(KeyKind::Unique)),
        "T" => Ok(Index::Tags),
        name => Err(Refusal::system_error(format_args!(
            "indexType is {:?}, not K, U or T",
            excerpt(name)
        ))),
    }
}

pub async fn by_offset(call: Call) -> Answer {
    let message = call
        .broker
        .message_at(&call.who, call.frame.required("offset")?)
        .await?;
    Ok(Response::success().body(message.into_bytes()))
}
