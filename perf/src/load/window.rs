//! The requests that a connection has in flight.

use std::num::NonZeroU32;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use corestage::protocol::Frame;
use foldhash::HashMap;

use crate::client::PATIENCE;

/// All have ten digits, so that one can be patched into a prebuilt header.
pub const OPAQUES: Range<i32> = 1_000_000_000..2_000_000_000;

pub struct Window<T> {
    requests: HashMap<i32, T>,
    size: usize,
    next_opaque: i32,
    silent_since: Duration,
}

impl<T> Window<T> {
    pub fn new(size: NonZeroU32) -> Self {
        Self {
            requests: HashMap::default(),
            size: size.get() as usize,
            next_opaque: OPAQUES.start,
            silent_since: Duration::ZERO,
        }
    }

    pub fn has_room(&self) -> bool {
        self.requests.len() < self.size
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Returns the `opaque` to send the request with.
    pub fn open(&mut self, request: T, now: Duration) -> i32 {
        if self.is_empty() {
            self.silent_since = now;
        }
        let opaque = self.next_opaque;
        self.next_opaque = if opaque + 1 == OPAQUES.end {
            OPAQUES.start
        } else {
            opaque + 1
        };
        self.requests.insert(opaque, request);
        opaque
    }

    pub fn close(&mut self, reply: &Frame, now: Duration) -> Result<T> {
        self.silent_since = now;
        let request = self.requests.remove(&reply.opaque());
        request.with_context(|| format!("a reply answers no request in flight: {reply:?}"))
    }

    pub fn check_alive(&self, now: Duration) -> Result<()> {
        ensure!(
            self.is_empty() || now < self.silent_since + PATIENCE,
            "{} requests got no reply within {PATIENCE:?}",
            self.requests.len()
        );
        Ok(())
    }
}
