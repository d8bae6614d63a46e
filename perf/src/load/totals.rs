//! A set of messages in constant memory, for comparing what was acknowledged with what was read.
//!
//! It keeps sums of hashes, so order does not matter, and a loss cannot cancel a repeat.

use std::hash::BuildHasher;

use anyhow::{Result, ensure};
use corestage_shards::QueueOffset;
use foldhash::quality::FixedState;

use super::stamp::Stamp;

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub messages: u64,
    pub body_bytes: u64,
    /// Over each message's stamp and size.
    contents: u64,
    /// Over each message's stamp and queue, for the `queued` messages where that is known.
    queues: u64,
    queued: u64,
    /// Over each message's id and queue offset, for the `placed` messages where that is known.
    places: u64,
    placed: u64,
}

pub struct Entry {
    /// `None` for a body that is not as we write them.
    pub stamp: Option<Stamp>,
    pub body_bytes: usize,
    /// The queue's position in the plan. A gRPC producer is not told.
    pub queue: Option<usize>,
    /// A broker does not tell a producer where a delayed or transactional message will lie.
    pub offset: Option<QueueOffset>,
}

impl Totals {
    pub fn enter(&mut self, entry: &Entry) {
        let stamp = entry.stamp.map(|stamp| (stamp.id.0, stamp.visible_from));
        let hasher = FixedState::default();
        self.add(&Self {
            messages: 1,
            body_bytes: entry.body_bytes as u64,
            contents: hasher.hash_one((stamp, entry.body_bytes)),
            queues: hasher.hash_one((stamp, entry.queue)),
            queued: entry.queue.is_some().into(),
            places: hasher.hash_one((stamp, entry.offset)),
            placed: entry.offset.is_some().into(),
        });
    }

    pub fn add(&mut self, other: &Self) {
        self.messages += other.messages;
        self.body_bytes += other.body_bytes;
        self.contents = self.contents.wrapping_add(other.contents);
        self.queues = self.queues.wrapping_add(other.queues);
        self.queued += other.queued;
        self.places = self.places.wrapping_add(other.places);
        self.placed += other.placed;
    }

    /// Checks that `read` holds exactly the messages of these totals.
    pub fn reconcile(&self, read: &Self) -> Result<()> {
        let acknowledged = self.messages;
        ensure!(
            read.messages == acknowledged,
            "{acknowledged} messages were acknowledged, but {} were read",
            read.messages
        );
        ensure!(
            read.contents == self.contents
                && (self.queued < acknowledged || read.queues == self.queues),
            "the messages that were read differ from those that were acknowledged"
        );
        ensure!(
            self.placed < acknowledged || read.places == self.places,
            "messages lie at other offsets than were acknowledged"
        );
        Ok(())
    }
}
