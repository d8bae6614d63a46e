//! What members send each other: an envelope in postcard's encoding, and then any frames.

use raft::eraftpb::{ConfState, Entry, Message, MessageType};
use serde::{Deserialize, Serialize};

use super::Fitness;
use crate::LogPosition;
use crate::log::frame::{Frame, Link, Term};
use crate::members::{MemberId, Members};

/// Tells one run of a member from the others. What a leader knows of an earlier run need not hold for this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Incarnation(pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Envelope {
    pub from: Incarnation,
    /// The run of the receiver that the sender last heard from.
    pub to: Option<Incarnation>,
    /// A follower deletes nothing that its leader still has.
    pub log_start: LogPosition,
    pub log_end: LogPosition,
    /// Of the last members that the sender knows to be committed.
    pub members_version: u64,
    /// The sender's log has all that it may have acknowledged before its disk was emptied.
    pub owes_nothing: bool,
    pub fitness: Fitness,
    pub body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Body {
    Raft(Letter),
    /// From a member that has no record of its votes.
    Inquiry {
        last: Link,
    },
    Report(Report),
    /// These are committed.
    Members(Members),
    /// In place of an append whose first frame, of the term `next`, a repair has touched.
    Repaired {
        append: Letter,
        next: Term,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Report {
    pub term: Term,
    pub last: Link,
    /// The log has the last frame of the member that asked.
    pub has_yours: bool,
    pub members: Members,
}

/// A Raft message without its entries, which the receiver reads off the frames.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Letter {
    kind: u8,
    pub term: u64,
    pub log_term: u64,
    pub index: u64,
    commit: u64,
    commit_term: u64,
    reject: bool,
    reject_hint: u64,
    context: Vec<u8>,
    /// For a snapshot: what the leader's oldest frame continues.
    pub start: Option<Link>,
}

/// What one member may send another. Any other type is for the crate's own use.
const KINDS: [MessageType; 10] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgSnapshot,
    MessageType::MsgTimeoutNow,
];

/// Far beyond any real term or index, and far enough from overflow for the crate's arithmetic.
const NUMBER_MAX: u64 = 1 << 62;

impl Envelope {
    pub fn encode(&self, frames: &[u8]) -> Vec<u8> {
        let mut message = postcard::to_extend(self, Vec::with_capacity(160 + frames.len()))
            .expect("an envelope is plain data");
        message.extend_from_slice(frames);
        message
    }

    /// With the bytes of its frames.
    pub fn decode(message: &[u8]) -> Option<(Self, &[u8])> {
        let (envelope, frames) = postcard::take_from_bytes::<Self>(message).ok()?;
        let largest = match &envelope.body {
            Body::Raft(letter) | Body::Repaired { append: letter, .. } => letter
                .term
                .max(letter.index)
                .max(letter.reject_hint)
                .max(letter.commit),
            Body::Inquiry { .. } | Body::Members(_) => 0,
            Body::Report(it) => it.term.max(it.last.term).0,
        };
        (largest < NUMBER_MAX).then_some((envelope, frames))
    }
}

impl Letter {
    /// `None` for a message that is not for another member.
    pub fn of(message: &Message) -> Option<Self> {
        let is_snapshot = message.msg_type == MessageType::MsgSnapshot;
        Some(Self {
            kind: KINDS.iter().position(|&kind| kind == message.msg_type)? as u8,
            term: message.term,
            log_term: message.log_term,
            index: message.index,
            commit: message.commit,
            commit_term: message.commit_term,
            reject: message.reject,
            reject_hint: message.reject_hint,
            context: message.context.to_vec(),
            start: if is_snapshot {
                Some(postcard::from_bytes(&message.get_snapshot().data).ok()?)
            } else {
                None
            },
        })
    }

    /// Leaves out the frames up to `committed`. The crate would ignore the whole append for them, and then refuse all that follow.
    pub fn skip_committed(&mut self, frames: &mut Vec<Frame<'_>>, committed: u64) {
        let is_committed = |frame: &Frame<'_>| frame.header.link().sequence.0 <= committed;
        let count = frames.partition_point(is_committed);
        if let Some(last) = frames.drain(..count).next_back() {
            let link = last.header.link();
            (self.index, self.log_term) = (link.sequence.0, link.term.0);
        }
    }

    /// `None` if no member would send this with these frames.
    pub fn to_message(
        &self,
        from: MemberId,
        to: MemberId,
        frames: &[Frame<'_>],
        group: &ConfState,
    ) -> Option<Message> {
        let mut message = Message {
            msg_type: *KINDS.get(usize::from(self.kind))?,
            from: from.0,
            to: to.0,
            term: Some(self.term).filter(|&term| term > 0)?,
            log_term: self.log_term,
            index: self.index,
            commit: self.commit,
            commit_term: self.commit_term,
            reject: self.reject,
            reject_hint: self.reject_hint,
            context: self.context.clone().into(),
            ..Message::default()
        };
        for (index, frame) in (self.index + 1..).zip(frames) {
            let link = frame.header.link();
            if link.sequence.0 != index
                || !(self.log_term.max(1)..=self.term).contains(&link.term.0)
            {
                return None;
            }
            message.entries.push(Entry {
                index,
                term: link.term.0,
                ..Entry::default()
            });
        }
        if message.msg_type == MessageType::MsgSnapshot {
            let is_sane = |start: &Link| {
                (1..NUMBER_MAX).contains(&start.sequence.0)
                    && (1..=self.term).contains(&start.term.0)
            };
            message.set_snapshot(super::storage::snapshot(self.start.filter(is_sane)?, group));
        }
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ShardId;
    use crate::checksum::Salt;
    use crate::log::frame::{Digest, HEADER_BYTES, Header};
    use crate::store::StoreId;

    #[test]
    fn an_append_that_straddles_the_commit_goes_on_from_there() {
        let salt = Salt::new(StoreId(1), ShardId(0));
        for (committed, start, indexes) in [
            (0, (0, 0), &[1, 2, 3][..]),
            (2, (2, 4), &[3]),
            (9, (3, 5), &[]),
        ] {
            let mut link = Link::unknown(LogPosition(0));
            let mut frames = Vec::from([3, 4, 5].map(|term| {
                let bytes = HEADER_BYTES as u32;
                let header = Header::after(link, salt, Term(term), bytes, Digest::default());
                link = header.link();
                Frame {
                    header,
                    entries: Vec::new(),
                    bytes: &[],
                }
            }));
            let mut letter = Letter::of(&Message {
                msg_type: MessageType::MsgAppend,
                term: 5,
                ..Message::default()
            })
            .unwrap();
            letter.skip_committed(&mut frames, committed);
            let append =
                letter.to_message(MemberId(1), MemberId(2), &frames, &ConfState::default());
            let append = append.unwrap();
            assert_eq!((append.index, append.log_term), start);
            assert_eq!(
                Vec::from_iter(append.entries.iter().map(|it| it.index)),
                indexes
            );
        }
    }
}
