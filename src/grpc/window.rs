//! How much a client may send before the broker has read it.
//!
//! A call that waits for room in the core's buffers keeps its own window's worth of data in the connection. That much is
//! counted against the core, and added to the connection's window, so that the calls which have room can go on.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;

use corestage_shards::signal::Signal;
use futures_lite::future::poll_once;

use super::status::{Code, Status};
use crate::net::{Memory, Share};

pub const CALL_WINDOW_BYTES: u32 = 64 << 10;
const CONNECTION_WINDOW_BYTES: u32 = 1 << 20;
/// A request up to this size needs no room, so that acks and heartbeats never wait.
const SMALL_BYTES: usize = 2 << 10;

pub struct Window {
    memory: Rc<Memory>,
    waiting_calls: Cell<u32>,
    pub changed: Signal,
}

struct Waiting<'a>(&'a Window);

impl Window {
    pub fn new(memory: Rc<Memory>) -> Self {
        Self {
            memory,
            waiting_calls: Cell::new(0),
            changed: Signal::default(),
        }
    }

    /// Of the whole connection.
    pub fn bytes(&self) -> u32 {
        CONNECTION_WINDOW_BYTES + self.waiting_calls.get() * CALL_WINDOW_BYTES
    }

    /// For a request that is about to be read.
    pub async fn room_for_request(&self, bytes: usize) -> Result<Option<Share>, Status> {
        if bytes <= SMALL_BYTES {
            return Ok(None);
        }
        let mut room = pin!(self.memory.room_for_frame(bytes));
        if let Some(room) = poll_once(&mut room).await {
            return Ok(Some(room));
        }
        let _held = self.room_to_wait(CALL_WINDOW_BYTES as usize)?;
        let _waiting = Waiting::begin(self);
        Ok(Some(room.await))
    }

    /// For a call that may be held for long, and must not keep other requests from being read meanwhile.
    pub fn room_to_wait(&self, bytes: usize) -> Result<Option<Share>, Status> {
        let full = || {
            Code::TOO_MANY_REQUESTS
                .because("too many large requests are waiting on this core (memoryBudgetBytes)")
        };
        let room = || self.memory.room_to_wait(bytes).ok_or_else(full);
        (bytes > SMALL_BYTES).then(room).transpose()
    }
}

impl<'a> Waiting<'a> {
    fn begin(window: &'a Window) -> Self {
        window.waiting_calls.update(|count| count + 1);
        window.changed.notify();
        Self(window)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting_calls.update(|count| count - 1);
        self.0.changed.notify();
    }
}
