//! What operators and their tools ask.

mod groups;
mod store;
mod topics;

pub use groups::*;
pub use store::*;
pub use topics::*;

use super::Answer;
use crate::protocol::{FRAME_BYTES_MAX, Refusal, Response};

/// What a frame has left after the header of a bare success.
const BODY_BYTES_MAX: usize = FRAME_BYTES_MAX - 1024;

/// Answers with a whole table, which `file` holds too. A client drops its connection rather than
/// read a frame that is too large.
fn whole_table(body: Vec<u8>, file: &str) -> Answer {
    if body.len() > BODY_BYTES_MAX {
        return Err(Refusal::system_error(format_args!(
            "the answer has {} bytes, and clients accept at most {FRAME_BYTES_MAX}; read config/{file} in the broker's store instead",
            body.len()
        )));
    }
    Ok(Response::success().body(body))
}
