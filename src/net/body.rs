//! Reading a peer's JSON body without holding up the core.

use serde::de::DeserializeOwned;

use crate::protocol::{Frame, Refusal};
use crate::{json, thread};

/// Reading this much takes a few tenths of a millisecond, and no real list in it needs more than one [step](crate::steps).
const SHORT_BYTES_MAX: usize = 32 << 10;

pub fn has_long_body(frame: &Frame) -> bool {
    frame.body().len() > SHORT_BYTES_MAX
}

/// A short body is read at once, and a long one off the executor.
pub async fn read_body<T: DeserializeOwned + Send + 'static>(frame: &Frame) -> Result<T, Refusal> {
    if !has_long_body(frame) {
        return Ok(json::from_peer(frame.body())?);
    }
    let body = frame.share(frame.body());
    let read = thread::run(move || Ok(json::from_peer(&body))).await;
    Ok(read.map_err(Refusal::system_error)??)
}
