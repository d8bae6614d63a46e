//! RocketMQ's remoting protocol, in both directions, without I/O.
//!
//! - No input makes a decoder panic, or reserve memory for bytes that have not arrived.
//! - Each client's quirks end here: the layers above see one protocol.

pub mod attributes;
mod batch;
pub mod body;
mod code;
mod field;
mod frame;
mod header;
pub mod json;
mod message_id;
pub mod names;
mod outgoing;
mod pull;
mod send;
#[cfg(test)]
mod tests;
mod writer;

pub use batch::{BATCH_MESSAGES_MAX, Batch, BatchEntry, BatchError};
pub use code::{Language, RequestCode, ResponseCode, Version};
pub use field::{FieldError, FromField, ToField, Value};
pub use frame::{Encoding, FIELDS_MAX, FRAME_BYTES_MAX, Frame, FrameError, ReplyTo};
pub use message_id::{MessageId, MessageIdError};
pub use outgoing::{Outgoing, Refusal, Reply, Request, Response};
pub use pull::{PullHeader, PullOffsets, PullReply};
pub use send::{SendHeader, SendReceipt, SendReply};
pub use writer::{Envelope, FrameWriter};

/// The start of a peer's text, short enough to quote in an error.
pub fn excerpt(text: &str) -> String {
    const CHARS_MAX: usize = 200;
    match text.char_indices().nth(CHARS_MAX) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
