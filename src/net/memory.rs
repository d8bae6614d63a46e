//! The memory that one core's connections share for requests and replies.
//!
//! - A small frame is always read. A larger one is read on only once there is room for all of it, so that half-read
//!   frames cannot fill the memory and wait for each other. It keeps the room until it is answered.
//! - Connections read ahead of the frame at hand only while there is room for that.
//! - HTTP/2 cannot leave one call unread, so what a waiting call has brought has a part of its own.
//! - Large replies are prepared only while there is room for them.
//! - While others wait for memory, a connection that holds some and is stuck is closed.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corestage_shards::{Reader, ReplyBudget, runtime};

use super::allowance::{Allowance, Share};

/// A connection may hold this much of its input, and as much output, whatever the others hold.
pub const SMALL_BYTES: usize = 16 << 10;
/// A connection is stuck if it moves less than this in that time, though the broker is ready.
pub const STUCK_BYTES: usize = 64 << 10;
pub const STUCK_TIME: Duration = Duration::from_secs(1);
/// Large replies that are prepared at once while memory is short.
const REPLY_TURNS: usize = 8;
/// Other cores free the memory of replies too, without a word to this one.
const REPLY_RECHECK: Duration = Duration::from_millis(1);

pub struct Memory {
    frames: Rc<Allowance>,
    read_ahead_bytes: Cell<usize>,
    read_ahead_bytes_max: usize,
    waiting_calls: Rc<Allowance>,
    replies: Arc<ReplyBudget>,
    reply_turns: Rc<Allowance>,
}

impl Memory {
    pub fn new(bytes: usize) -> Rc<Self> {
        Rc::new(Self {
            frames: Allowance::new(bytes / 8 * 3),
            read_ahead_bytes: Cell::new(0),
            read_ahead_bytes_max: bytes / 8,
            waiting_calls: Allowance::new(bytes / 2),
            replies: ReplyBudget::new(bytes / 2),
            reply_turns: Allowance::new(REPLY_TURNS),
        })
    }

    pub fn used_bytes(&self) -> usize {
        let requests = self.frames.taken() + self.waiting_calls.taken();
        requests + self.read_ahead_bytes.get() + self.replies.charged_bytes()
    }

    pub fn new_reader(&self) -> Arc<Reader> {
        Arc::new(Reader::new(self.replies.clone()))
    }

    pub async fn room_for_frame(&self, bytes: usize) -> Share {
        self.frames.take(bytes).await
    }

    pub fn room_to_wait(&self, bytes: usize) -> Option<Share> {
        self.waiting_calls.try_take(bytes)
    }

    pub(super) fn is_short_for_frames(&self) -> bool {
        self.frames.is_awaited()
    }

    /// Hold the turn until the reply is counted.
    pub(super) async fn room_for_reply(&self) -> Share {
        let turn = self.reply_turns.take(1).await;
        while self.is_short_for_replies() {
            runtime::sleep(REPLY_RECHECK).await;
        }
        turn
    }

    pub fn is_short_for_replies(&self) -> bool {
        self.replies.is_short()
    }

    pub(super) fn may_read_ahead(&self) -> bool {
        self.read_ahead_bytes.get() < self.read_ahead_bytes_max
    }
}

/// Counts what one connection has read without having been given room for it.
pub(super) struct ReadAhead<'a> {
    memory: &'a Memory,
    bytes: usize,
}

impl<'a> ReadAhead<'a> {
    pub fn new(memory: &'a Memory) -> Self {
        Self { memory, bytes: 0 }
    }

    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        (self.memory.read_ahead_bytes).update(|all| all - before + bytes);
    }
}

impl Drop for ReadAhead<'_> {
    fn drop(&mut self) {
        self.set(0);
    }
}
