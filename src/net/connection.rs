//! The handle of one connection, accepted or outgoing. It holds no socket: frames are queued here,
//! and the connection's own task writes all that one turn of the core has queued in one go.
//!
//! - The queue holds only whole frames, none larger than a peer accepts.
//! - `unsent_bytes` counts the queue and the part of the current write that is still to go.
//! - Output that is not small is charged to the connection's reader until its buffer is given back.
//! - The phase only moves forward, and a closed connection has no call waiting.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use corestage_shards::signal::{Signal, completion};
use corestage_shards::{Charge, Reader, SMALL_REPLY_BYTES, runtime};
use futures_lite::future::or;

use super::allowance::Share;
use super::memory::SMALL_BYTES;
use super::{Calls, Memory, buffers};
use crate::protocol::{FRAME_BYTES_MAX, Frame, Refusal, Reply, ReplyTo, Request};

/// With this much unsent, no further request is handled. It is about what a socket can buffer.
const UNSENT_BYTES_PAUSE: usize = 4 << 20;
/// With this much unsent the connection is closed. Only answers to requests that were taken in
/// earlier can go past the pause, so this is the last defence against a peer that never reads.
const UNSENT_BYTES_MAX: usize = 512 << 20;
/// With this many requests unanswered, no further one is handled.
pub(super) const IN_FLIGHT_MAX: usize = 16_384;
/// The most calls that may wait for the peer's answer.
const CALLS_MAX: usize = 65_536;
/// A shard may drop a charge without a word to this core.
const READER_RECHECK: Duration = Duration::from_millis(50);
const QUIET_TIME: Duration = Duration::from_millis(2);

/// Unique in this process, across cores and for all time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

impl ConnectionId {
    pub fn unused() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }
}

pub struct Connection {
    id: ConnectionId,
    peer: SocketAddr,
    local: SocketAddr,
    pub(super) has_checked_certificate: Cell<bool>,
    pub(super) hops: u8,
    /// It ends with a reset, and not in order.
    pub(super) resets: Cell<bool>,
    phase: Cell<Phase>,
    pub(super) memory: Rc<Memory>,
    reader: Arc<Reader>,
    /// How many [`FrameRoom`]s it has.
    large_frames: Rc<Cell<usize>>,
    queue: RefCell<Output>,
    unsent_bytes: Cell<usize>,
    in_flight: Cell<usize>,
    /// How many idle sweeps have passed since a byte was read or written.
    quiet_sweeps: Cell<u32>,
    calls: RefCell<Calls<Answer>>,
    queued: Signal,
    /// Unsent bytes or requests in flight have fallen.
    relieved: Signal,
    phase_changed: Signal,
}

/// Frames to be written.
#[derive(Default)]
pub(super) struct Output {
    pub bytes: Vec<u8>,
    charge: Option<Charge>,
}

/// The memory for one frame that is not small.
pub(super) struct FrameRoom {
    _share: Share,
    count: Rc<Cell<usize>>,
}

impl Drop for FrameRoom {
    fn drop(&mut self) {
        self.count.update(|count| count - 1);
    }
}

type Answer = Box<dyn FnOnce(Result<Frame, CallError>)>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    /// Nothing more is read; what was read is still answered.
    Draining,
    Closed,
}

/// Why a request of ours got no answer.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("the connection is closed")]
    Closed,
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("{CALLS_MAX} requests are already waiting for an answer")]
    TooManyCalls,
    #[error("the frame would have {bytes} bytes; the limit is {FRAME_BYTES_MAX}")]
    TooLarge { bytes: usize },
}

impl Connection {
    pub(super) fn new(peer: SocketAddr, local: SocketAddr, memory: Rc<Memory>) -> Self {
        Self {
            id: ConnectionId::unused(),
            peer: canonical(peer),
            local: canonical(local),
            has_checked_certificate: Cell::new(false),
            hops: 0,
            resets: Cell::new(false),
            phase: Cell::new(Phase::Open),
            reader: memory.new_reader(),
            memory,
            large_frames: Rc::default(),
            queue: RefCell::default(),
            unsent_bytes: Cell::new(0),
            in_flight: Cell::new(0),
            quiet_sweeps: Cell::new(0),
            calls: RefCell::new(Calls::new(None)),
            queued: Signal::default(),
            relieved: Signal::default(),
            phase_changed: Signal::default(),
        }
    }

    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// An IPv4 peer has an IPv4 address here, on a dual-stack listener too.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// Our end, whose port tells which listener accepted the connection.
    pub fn local(&self) -> SocketAddr {
        self.local
    }

    /// Whether the peer is a client whose certificate passed the check against the trust file.
    pub fn has_checked_certificate(&self) -> bool {
        self.has_checked_certificate.get()
    }

    /// How many servers have forwarded the connection. Such a one needs an answer to every request, so that it knows
    /// when a one-way request has been dealt with.
    pub fn hops(&self) -> u8 {
        self.hops
    }

    pub fn is_closed(&self) -> bool {
        self.phase.get() == Phase::Closed
    }

    pub async fn closed(&self) {
        self.reached(Phase::Closed).await;
    }

    /// Closes the connection. Of the unsent output, only what the socket takes at once still goes.
    pub fn close(&self) {
        self.advance(Phase::Closed);
        let waiting = std::mem::take(&mut self.calls.borrow_mut().waiting);
        for answer in waiting.into_values() {
            answer(Err(CallError::Closed));
        }
    }

    /// Resolves when the peer waits for nothing but long polls, and has been silent for a moment.
    pub async fn quiet(&self) {
        while !self.is_closed() && (self.note_sweep() < 2 || self.in_flight() > 0) {
            runtime::sleep(QUIET_TIME).await;
        }
    }

    /// Reads no more, answers what is in flight, and ends with a reset.
    pub fn reset(&self) {
        self.resets.set(self.hops == 0);
        self.advance(Phase::Draining);
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes.get()
    }

    /// Whether the peer is so far behind that no large reply should be prepared for it now.
    pub fn is_congested(&self) -> bool {
        let is_behind = match self.unsent_bytes() {
            ..SMALL_BYTES => false,
            UNSENT_BYTES_PAUSE.. => true,
            _ => self.memory.is_short_for_replies(),
        };
        is_behind && !self.is_closed()
    }

    /// What pulls are charged to.
    pub fn reader(&self) -> &Arc<Reader> {
        &self.reader
    }

    /// Waits until a reply of `bytes` is worth preparing, or the connection is closed. Hold the result until it is counted.
    pub async fn room_for_reply(&self, bytes: usize) -> Option<Share> {
        let (reader, is_small) = (&self.reader, bytes <= SMALL_REPLY_BYTES);
        // One that has stopped reading must not take the turns of those that have not.
        let is_due = || {
            reader.has_room_for(bytes)
                || (!is_small && reader.charged_bytes() == 0)
                || self.is_closed()
        };
        while !is_due() {
            runtime::timeout(READER_RECHECK, self.relieved.until(is_due)).await;
        }
        if is_small {
            return None;
        }
        let closed = async {
            self.closed().await;
            None
        };
        or(closed, async { Some(self.memory.room_for_reply().await) }).await
    }

    /// Waits until the connection is no longer [congested](Self::is_congested), or is closed.
    pub async fn decongested(&self) {
        self.relieved.until(|| !self.is_congested()).await;
    }

    /// Waits until the socket has taken all output, or the connection is closed.
    pub async fn flushed(&self) {
        self.relieved
            .until(|| self.unsent_bytes() == 0 || self.is_closed())
            .await;
    }

    /// Queues a request that gets no answer.
    pub fn send_one_way(&self, request: &Request) -> Result<(), CallError> {
        self.send(request, true).map(drop)
    }

    /// Queues another peer's request as it is. Its answer goes to [`Service::answered`](super::Service::answered).
    pub fn pass_on(&self, request: &Frame) -> Result<(), CallError> {
        self.enqueue(|out| out.extend_from_slice(request.as_bytes()))
    }

    /// Sends a request and waits for its response, whatever code that has. Calls may overlap.
    pub async fn call(&self, request: &Request, timeout: Duration) -> Result<Frame, CallError> {
        let exchange = async {
            self.decongested().await;
            if self.calls.borrow().waiting.len() >= CALLS_MAX {
                return Err(CallError::TooManyCalls);
            }
            let opaque = self.send(request, false)?;
            let (answer, answered) = completion();
            self.calls
                .borrow_mut()
                .waiting
                .insert(opaque, Box::new(answer));
            let _forget = ForgetCall(self, opaque);
            answered.await
        };
        runtime::timeout(timeout, exchange)
            .await
            .unwrap_or(Err(CallError::Timeout(timeout)))
    }

    fn send(&self, request: &Request, one_way: bool) -> Result<i32, CallError> {
        let write = |to, out: &mut _| request.encode(to, out);
        self.enqueue(|out| self.calls.borrow_mut().frame(one_way, write, out))
    }

    pub(super) fn reply(&self, to: ReplyTo, reply: &impl Reply) {
        if let Err(error @ CallError::TooLarge { .. }) = self.enqueue(|out| reply.encode(to, out)) {
            let refusal = Refusal::system_error(format_args!("the answer is too large: {error}"));
            // This fails only on a closed connection, where there is nobody left to tell.
            let _ = self.enqueue(|out| refusal.encode(to, out));
        }
    }

    fn enqueue<T>(&self, write_frame: impl FnOnce(&mut Vec<u8>) -> T) -> Result<T, CallError> {
        if self.unsent_bytes() > UNSENT_BYTES_MAX && !self.is_closed() {
            tracing::warn!(peer = %self.peer, "closing a connection that does not read its replies");
            self.close();
        }
        if self.is_closed() {
            return Err(CallError::Closed);
        }
        let Output {
            bytes: queue,
            charge,
        } = &mut *self.queue.borrow_mut();
        if queue.capacity() == 0 {
            *queue = buffers::take();
        }
        let start = queue.len();
        let written = write_frame(queue);
        let bytes = queue.len() - start;
        if bytes > FRAME_BYTES_MAX {
            queue.truncate(start);
            queue.shrink_to_fit();
            return Err(CallError::TooLarge { bytes });
        }
        if queue.len() >= SMALL_BYTES {
            // In steps, since the count is shared with other cores.
            let charge = charge.get_or_insert_with(|| self.reader.charge_anyway(0));
            charge.resize(queue.len() / SMALL_BYTES * SMALL_BYTES);
        }
        self.unsent_bytes.set(self.unsent_bytes() + bytes);
        self.queued.notify();
        Ok(written)
    }
}

/// What the connection's task and its server use.
impl Connection {
    pub(super) fn advance(&self, phase: Phase) {
        self.phase.set(self.phase.get().max(phase));
        self.phase_changed.notify();
        self.queued.notify();
        self.relieved.notify();
    }

    pub(super) async fn reached(&self, phase: Phase) {
        self.phase_changed.until(|| self.phase.get() >= phase).await;
    }

    pub(super) fn begin_request(&self) {
        self.in_flight.set(self.in_flight.get() + 1);
    }

    pub(super) fn end_request(&self) {
        self.in_flight.set(self.in_flight.get() - 1);
        self.relieved.notify();
    }

    pub(super) fn has_room(&self) -> bool {
        self.in_flight.get() < IN_FLIGHT_MAX && !self.is_congested()
    }

    pub(super) async fn room(&self) {
        self.relieved
            .until(|| self.has_room() || self.is_closed())
            .await;
    }

    /// Waits until every request in flight is answered and the answers are sent.
    pub(super) async fn settled(&self) {
        let settled = || self.in_flight.get() == 0 && self.unsent_bytes() == 0;
        self.relieved.until(|| settled() || self.is_closed()).await;
    }

    /// Gives back a response that no call waits for.
    pub(super) fn deliver(&self, response: Frame) -> Option<Frame> {
        let Some(answer) = self.calls.borrow_mut().waiting.remove(&response.opaque()) else {
            return Some(response);
        };
        answer(Ok(response));
        None
    }

    pub(super) fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    /// All that is queued; `None` once the connection is closed and nothing is left.
    pub(super) async fn next_output(&self) -> Option<Output> {
        self.queued
            .until(|| !self.queue.borrow().bytes.is_empty() || self.is_closed())
            .await;
        Some(self.queue.take()).filter(|output| !output.bytes.is_empty())
    }

    pub(super) async fn room_for_frame(&self, bytes: usize) -> Box<FrameRoom> {
        let _share = self.memory.room_for_frame(bytes).await;
        let count = self.large_frames.clone();
        count.update(|count| count + 1);
        Box::new(FrameRoom { _share, count })
    }

    /// Whether it holds memory that other connections wait for.
    pub(super) fn is_in_the_way(&self) -> bool {
        (self.large_frames.get() > 0 && self.memory.is_short_for_frames())
            || (self.reader.charged_bytes() > 0 && self.memory.is_short_for_replies())
    }

    pub(super) fn note_sent(&self, bytes: usize) {
        self.unsent_bytes.set(self.unsent_bytes() - bytes);
        self.note_activity();
        self.relieved.notify();
    }

    pub(super) fn note_activity(&self) {
        self.quiet_sweeps.set(0);
    }

    /// Counts one more sweep, and tells how many there have been since the last activity.
    pub(super) fn note_sweep(&self) -> u32 {
        self.quiet_sweeps
            .set(self.quiet_sweeps.get().saturating_add(1));
        self.quiet_sweeps.get()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "connection {} with {}", self.id.0, self.peer)
    }
}

/// Removes a call that timed out or was dropped.
struct ForgetCall<'a>(&'a Connection, i32);

impl Drop for ForgetCall<'_> {
    fn drop(&mut self) {
        self.0.calls.borrow_mut().waiting.remove(&self.1);
    }
}

/// C++ clients cannot read a record whose born host is IPv6, even a mapped one.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
