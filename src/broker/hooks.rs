//! The seam around every send, pull and send-back.
//!
//! - Each [`Hooks::before`] is followed by exactly one [`Hooks::after`], on the same core.
//! - A hook runs on the connection's core, in the path of the request: it must not wait or lock.

use std::net::SocketAddr;
use std::time::Instant;

use corestage_shards::{Group, Topic};

use super::counters::Counters;
use crate::protocol::ResponseCode;

/// One field for each hook.
#[derive(Default)]
pub struct Hooks {
    pub counters: Counters,
}

/// A request as the client made it. Its names may be illegal or unknown.
pub struct Context {
    pub operation: Operation,
    pub client: SocketAddr,
    pub started: Instant,
}

pub enum Operation {
    Send { topic: Topic },
    Pull { topic: Topic, group: Group },
    SendBack { group: Group },
}

pub enum Outcome<'a> {
    /// Messages were stored or handed out.
    Moved(Traffic<'a>),
    /// A pull found nothing, or the group takes no retries.
    Nothing,
    Refused(ResponseCode),
}

pub struct Traffic<'a> {
    /// For a send, where it was stored. For a send-back, the topic that the message was first sent to.
    pub topic: &'a Topic,
    pub messages: usize,
    /// Of the records.
    pub bytes: usize,
}

impl Hooks {
    pub(super) fn before(&self, operation: Operation, client: SocketAddr) -> Context {
        let context = Context {
            operation,
            client,
            started: Instant::now(),
        };
        self.counters.before(&context);
        context
    }

    pub(super) fn after(&self, context: Context, outcome: Outcome<'_>) {
        self.counters.after(&context, &outcome);
    }
}
