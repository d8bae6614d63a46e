//! Answers that can be too large for a frame. A client drops its connection rather than read one that is.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Answer;
use crate::broker::admin::survey::render;
use crate::model::limits::{ANSWER_BYTES_MAX, FRAME_BYTES_MAX};
use crate::protocol::{Refusal, Response};

pub async fn listing(body: impl Serialize + Send + 'static) -> Answer {
    Ok(Response::success().body(render(body).await?))
}

/// Like [`listing`], for a body that is an object with one field.
pub async fn listing_as(key: &'static str, value: impl Serialize + Send + 'static) -> Answer {
    listing(BTreeMap::from([(key, value)])).await
}

/// Answers with a whole table, which `file` holds too.
pub fn whole_table(body: Vec<u8>, file: &str) -> Answer {
    if body.len() > ANSWER_BYTES_MAX {
        return Err(Refusal::system_error(format_args!(
            "the answer has {} bytes, and clients accept at most {FRAME_BYTES_MAX}; read config/{file} in the broker's store instead",
            body.len()
        )));
    }
    Ok(Response::success().body(body))
}
