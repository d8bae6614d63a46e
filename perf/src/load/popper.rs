//! A connection that pops messages and acknowledges each by itself, as the clients of both protocols do.

mod grpc;
mod remoting;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};
use corestage_shards::{Group, QueueId, QueueOffset, Topic};

pub(super) use self::grpc::Grpc;
pub(super) use self::remoting::Remoting;
use super::consumer::Received;
use super::driver::{Next, Session};
use super::producer::Progress;
use super::stamp::Stamp;
use super::totals::Entry;
use crate::client::{Connection, PATIENCE};

/// What the clients ask for.
const BATCH: usize = 32;
const POLL_TIME: Duration = Duration::from_secs(15);
/// No lease runs out during a run, so no message may come twice.
const INVISIBLE: Duration = Duration::from_secs(3600);
const ACKS_IN_FLIGHT: usize = 64;
/// No pop is begun while this many messages wait to be acknowledged.
const UNACKED_MAX: usize = 1024;

pub struct PopPlan {
    pub group: Group,
    /// Its queues must have the ids of their places in the plan that filled them.
    pub topic: Topic,
    pub pops_in_flight: usize,
    /// Otherwise the messages stay in flight.
    pub acks: bool,
}

pub(super) trait Protocol: Send {
    type Receipt: Send;

    fn connection(&mut self) -> &mut Connection;

    fn has_room(&self) -> bool;

    fn pop(&mut self, now: Duration);

    fn ack(&mut self, receipt: Self::Receipt, now: Duration);

    /// Shows `found` the messages of the next answer, if that is a pop's.
    fn take_answer(
        &mut self,
        now: Duration,
        found: impl FnMut(Popped<'_>, Self::Receipt),
    ) -> Result<Option<Asked>>;
}

#[derive(Clone, Copy)]
pub(super) enum Asked {
    Pop,
    Ack,
}

pub(super) struct Popped<'a> {
    body: &'a [u8],
    queue: QueueId,
    offset: QueueOffset,
}

pub(super) struct Popper<P: Protocol> {
    protocol: P,
    pops_left: usize,
    acks_left: usize,
    acks: bool,
    unacked: VecDeque<P::Receipt>,
    /// A message counts as consumed once it is acknowledged.
    progress: Arc<Progress>,
    start: Duration,
    last_advance: Duration,
    /// The latencies are from each message's intended send time to its arrival.
    pub received: Received,
}

impl<P: Protocol> Popper<P> {
    pub fn new(protocol: P, plan: &PopPlan, progress: Arc<Progress>) -> Self {
        Self {
            protocol,
            pops_left: plan.pops_in_flight,
            acks_left: ACKS_IN_FLIGHT,
            acks: plan.acks,
            unacked: VecDeque::new(),
            progress,
            start: Duration::ZERO,
            last_advance: Duration::ZERO,
            received: Received::default(),
        }
    }
}

impl<P: Protocol> Session for Popper<P> {
    fn connection(&mut self) -> &mut Connection {
        self.protocol.connection()
    }

    fn begin(&mut self, start: Duration) {
        (self.start, self.last_advance) = (start, start);
    }

    fn issue(&mut self, now: Duration) -> Result<Next> {
        if self.progress.outstanding() == Some(0) {
            return Ok(Next::Nothing);
        }
        ensure!(
            now < self.last_advance + PATIENCE,
            "acknowledged messages never arrived"
        );
        while self.protocol.has_room() {
            if self.pops_left > 0 && self.unacked.len() < UNACKED_MAX {
                self.pops_left -= 1;
                self.protocol.pop(now);
            } else if let Some(receipt) = self.unacked.pop_front_if(|_| self.acks_left > 0) {
                self.acks_left -= 1;
                self.protocol.ack(receipt, now);
            } else {
                break;
            }
        }
        Ok(Next::Reply)
    }

    fn take_reply(&mut self, now: Duration) -> Result<bool> {
        let (received, mut consumed) = (&mut self.received, 0);
        let found = |it: Popped<'_>, receipt| {
            let stamp = Stamp::of(it.body);
            received.totals.enter(&Entry {
                stamp,
                body_bytes: it.body.len(),
                queue: Some(it.queue.0 as usize),
                offset: Some(it.offset),
            });
            if let Some(stamp) = stamp {
                (received.latencies).record(now.saturating_sub(stamp.visible_from));
            }
            match self.acks {
                true => self.unacked.push_back(receipt),
                false => consumed += 1,
            }
        };
        match self.protocol.take_answer(now, found)? {
            None => return Ok(false),
            Some(Asked::Pop) => self.pops_left += 1,
            Some(Asked::Ack) => (self.acks_left, consumed) = (self.acks_left + 1, 1),
        }
        if consumed > 0 {
            self.progress
                .consumed
                .fetch_add(consumed, Ordering::Relaxed);
            (received.elapsed, self.last_advance) = (now.saturating_sub(self.start), now);
        }
        Ok(true)
    }
}
