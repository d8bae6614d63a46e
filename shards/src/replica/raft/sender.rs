//! Sends to one peer, and attaches to each append the frames that it names.
//!
//! What waits here is only the names of frames, so a slow or dead peer costs next to no memory.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use raft::eraftpb::Entry;

use super::envelope::{Body, Envelope};
use super::{MemberId, Peers};
use crate::error::Result;
use crate::log::frame::{Link, Sequence};
use crate::replica::Replica;
use crate::signal::Signal;

/// Past this the oldest is dropped. Raft sends again what it still needs.
const WAITING_MAX: usize = 256;

pub(super) struct Outbox {
    pub peer: MemberId,
    waiting: RefCell<VecDeque<(Envelope, Vec<Entry>)>>,
    closed: Cell<bool>,
    changed: Signal,
}

impl Outbox {
    pub fn new(peer: MemberId) -> Self {
        Self {
            peer,
            waiting: RefCell::default(),
            closed: Cell::new(false),
            changed: Signal::default(),
        }
    }

    pub fn post(&self, envelope: Envelope, entries: Vec<Entry>) {
        let mut waiting = self.waiting.borrow_mut();
        if waiting.len() >= WAITING_MAX {
            waiting.pop_front();
        }
        waiting.push_back((envelope, entries));
        self.changed.notify();
    }

    pub fn close(&self) {
        self.closed.set(true);
        self.changed.notify();
    }

    pub async fn keep_sending(self: Rc<Self>, replica: Rc<Replica>, peers: Rc<dyn Peers>) {
        // The last frame sent. A follower that is catching up is sent the next one next.
        let mut sent = None;
        loop {
            self.changed
                .until(|| self.closed.get() || !self.waiting.borrow().is_empty())
                .await;
            let Some((envelope, entries)) = self
                .waiting
                .borrow_mut()
                .pop_front()
                .filter(|_| !self.closed.get())
            else {
                return;
            };
            if entries.is_empty() {
                peers.send(self.peer, envelope.encode(&[])).await;
            } else if let Err(error) = self
                .send_frames(&replica, &*peers, envelope, &entries, &mut sent)
                .await
            {
                tracing::warn!(
                    "member {} cannot be sent the frames it needs: {error}",
                    self.peer
                );
            }
            replica.env.tasks.yield_if_needed().await;
        }
    }

    /// Sends an append as one or more, each of which the leader might as well have made itself.
    /// It gives up where the log no longer holds the frames that were meant.
    async fn send_frames(
        &self,
        replica: &Replica,
        peers: &dyn Peers,
        mut envelope: Envelope,
        mut entries: &[Entry],
        sent: &mut Option<Link>,
    ) -> Result<()> {
        while let (Body::Raft(letter), false) = (&envelope.body, entries.is_empty()) {
            let shard = replica.shard();
            let position = match sent
                .filter(|sent| (sent.sequence.0, sent.term.0) == (letter.index, letter.log_term))
            {
                Some(sent) => Some(sent.end),
                None => shard.position_after(Sequence(letter.index)).await?,
            };
            let Some(position) = position else { break };
            let Some(shipment) = shard
                .read_frames(position, shard.log.link().end, entries.len())
                .await?
            else {
                break;
            };
            let links = shipment.headers.iter().map(|header| header.link());
            let are_meant = links
                .clone()
                .zip(entries)
                .all(|(link, entry)| (link.sequence.0, link.term.0) == (entry.index, entry.term));
            let Some(last) = links.clone().next_back().filter(|_| are_meant) else {
                break;
            };
            peers
                .send(self.peer, envelope.encode(&shipment.bytes))
                .await;
            (*sent, entries) = (Some(last), &entries[shipment.headers.len()..]);
            if let Body::Raft(letter) = &mut envelope.body {
                (letter.index, letter.log_term) = (last.sequence.0, last.term.0);
            }
        }
        Ok(())
    }
}
