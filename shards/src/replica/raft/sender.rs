//! Sends to one peer, and attaches to each append the frames that it names.
//!
//! - What waits here is one range of frames, so a slow or dead peer costs next to no memory.
//! - An append that continues the range lengthens it. Any other replaces it, since the leader has gone back or started over.
//! - Other messages go out between two shipments, so none waits behind a backlog.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use super::Peers;
use super::envelope::{Body, Envelope};
use crate::LogPosition;
use crate::error::Result;
use crate::log::frame::{Sequence, Term};
use crate::members::MemberId;
use crate::replica::Replica;
use crate::signal::Signal;

/// Past this the oldest is dropped. Raft sends again what it still needs.
const WAITING_MAX: usize = 256;

/// A frame, by what Raft knows of it.
pub(super) type FrameId = (Sequence, Term);

/// The frames after `before`, up to `last`. There may be none.
#[derive(Clone)]
pub(super) struct Append {
    pub envelope: Envelope,
    pub before: FrameId,
    pub last: FrameId,
}

pub(super) struct Outbox {
    pub peer: MemberId,
    waiting: RefCell<VecDeque<Envelope>>,
    append: RefCell<Option<Append>>,
    closed: Cell<bool>,
    changed: Signal,
}

/// Where the last shipment began and ended. Finding any other frame can take a read of its segment.
type Ends = [Option<(FrameId, LogPosition)>; 2];

impl Outbox {
    pub fn new(peer: MemberId) -> Self {
        Self {
            peer,
            waiting: RefCell::default(),
            append: RefCell::default(),
            closed: Cell::new(false),
            changed: Signal::default(),
        }
    }

    pub fn post(&self, envelope: Envelope) {
        let mut waiting = self.waiting.borrow_mut();
        if waiting.len() >= WAITING_MAX {
            waiting.pop_front();
        }
        waiting.push_back(envelope);
        self.changed.notify();
    }

    pub fn post_append(&self, mut append: Append) {
        let is_continued = |it: &Append| it.last == append.before && it.term() == append.term();
        if let Some(earlier) = self.append.take().filter(is_continued) {
            append.before = earlier.before;
        }
        self.append.replace(Some(append));
        self.changed.notify();
    }

    /// For when the peer would refuse it.
    pub fn drop_append(&self) {
        self.append.take();
    }

    pub fn close(&self) {
        self.closed.set(true);
        self.changed.notify();
    }

    pub async fn keep_sending(self: Rc<Self>, replica: Rc<Replica>, peers: Rc<dyn Peers>) {
        let has_work = || !self.waiting.borrow().is_empty() || self.append.borrow().is_some();
        let mut ends = Ends::default();
        loop {
            self.changed.until(|| self.closed.get() || has_work()).await;
            if self.closed.get() {
                return;
            }
            for envelope in self.waiting.take() {
                peers.send(self.peer, envelope.encode(&[])).await;
            }
            let append = self.append.borrow().clone();
            if let Some(append) = append {
                let read = read_first(&replica, &append, &mut ends).await;
                let read = read.unwrap_or_else(|error| {
                    let peer = self.peer;
                    tracing::warn!("member {peer} cannot be sent the frames it needs: {error}");
                    None
                });
                if let Some(message) = self.take_first(&append, read) {
                    peers.send(self.peer, message).await;
                }
            }
            replica.env.tasks.yield_if_needed().await;
        }
    }

    /// Makes a message of what was read for `append`, unless another has replaced that meanwhile.
    /// The leader might as well have made that message itself.
    fn take_first(&self, append: &Append, read: Option<Read>) -> Option<Vec<u8>> {
        let mut waiting = self.append.borrow_mut();
        let is_same = |it: &mut Append| (it.before, it.term()) == (append.before, append.term());
        let mut rest = waiting.take_if(is_same)?;
        let Body::Raft(letter) = &mut rest.envelope.body else {
            return None;
        };
        (letter.index, letter.log_term) = (rest.before.0.0, rest.before.1.0);
        let (frames, last) = match read? {
            Read::Frames(frames, last) => (frames, last),
            Read::Repaired(next) => {
                let append = letter.clone();
                rest.envelope.body = Body::Repaired { append, next };
                return Some(rest.envelope.encode(&[]));
            }
        };
        let message = rest.envelope.encode(&frames);
        rest.before = last;
        *waiting = Some(rest).filter(|it| it.last.0.0 > last.0.0);
        Some(message)
    }
}

impl Append {
    /// The leader's.
    fn term(&self) -> Option<u64> {
        match &self.envelope.body {
            Body::Raft(letter) => Some(letter.term),
            _ => None,
        }
    }
}

enum Read {
    /// One shipment, and its last frame.
    Frames(Vec<u8>, FrameId),
    /// The first frame has this term, and cannot be shipped as it is.
    Repaired(Term),
}

/// `None` if the log no longer holds the frames that were meant.
async fn read_first(
    replica: &Replica,
    &Append { before, last, .. }: &Append,
    ends: &mut Ends,
) -> Result<Option<Read>> {
    if before == last {
        return Ok(Some(Read::Frames(Vec::new(), last)));
    }
    let shard = replica.shard();
    let position = match ends.iter().flatten().find(|it| it.0 == before) {
        Some(&(_, position)) => Some(position),
        None => shard.position_after(before.0).await?,
    };
    // A log that has the last frame has the same ones before it.
    let Some(position) = position.filter(|_| shard.has_frame(last.0, last.1)) else {
        return Ok(None);
    };
    let count = usize::try_from(last.0.0 - before.0.0).unwrap_or(usize::MAX);
    let shipment = shard.read_frames(position, shard.log.link().end, count);
    Ok(shipment.await?.and_then(|shipment| {
        if shipment.needs_patch {
            let next = shard.history().term_of(Sequence(before.0.0 + 1));
            return Some(Read::Repaired(next));
        }
        let end = shipment.headers.last()?.link();
        let shipped = (end.sequence, end.term);
        // The log may have been cut during the read, and have other frames there by now.
        shard.has_frame(end.sequence, end.term).then(|| {
            *ends = [Some((before, position)), Some((shipped, end.end))];
            Read::Frames(shipment.bytes, shipped)
        })
    }))
}
