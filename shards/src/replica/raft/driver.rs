//! Joins the `raft` crate to the shard: its entries are the log's frames, and its commit is the log's safety.
//!
//! - Each change to the crate's state goes through [`Driver::change`], which first proposes the frames that the
//!   shard has written, and afterwards tells the shard whether it still leads. No `.await` lies between.
//! - The crate hears that entries are stored, and a follower answers, only once the log is synced that far.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use raft::eraftpb::{ConfState, Entry, HardState, Message, MessageType};
use raft::{RawNode, Ready, SnapshotStatus, StateRole};

use super::envelope::{Body, Envelope, Incarnation, Letter};
use super::joining::{self, Vote, freshness};
use super::storage::Outline;
use super::{ELECTION_TICKS, HEARTBEAT_TICKS, Member, MemberId, MemberStatus, TICK};
use crate::error::Result;
use crate::log::frame::{Frame, Sequence, Term};
use crate::shard::Standing;
use crate::{LogPosition, Shard};

/// In the crate's encoding, about 64 entries.
const APPEND_BYTES_MAX: u64 = 512;
const APPENDS_IN_FLIGHT_MAX: usize = 32;
const ELECTION_TIMEOUT: Duration = TICK.saturating_mul(ELECTION_TICKS as u32);
/// Keeps a leader from offering again and again what a full disk cannot take.
const SPACE_PAUSE: Duration = Duration::from_millis(100);
const IN_STEP_BYTES_MAX: u64 = 8 << 20;

pub(super) struct Driver<'a> {
    member: &'a Member,
    shard: Rc<Shard>,
    node: RawNode<Outline>,
    vote: Vote,
    random: fastrand::Rng,
    election_ticks: usize,
    next_tick: Duration,
    unsynced: VecDeque<Unsynced>,
    peers: BTreeMap<MemberId, Peer>,
    /// The member that is to lead next, and when this one gives up waiting for that.
    handing_over: Option<(MemberId, Duration)>,
}

/// A `Ready` whose entries are on their way to the disk.
struct Unsynced {
    number: u64,
    end: LogPosition,
    answers: Vec<Message>,
}

struct Peer {
    incarnation: Incarnation,
    log_end: LogPosition,
    is_voter: bool,
    heard: Duration,
}

impl<'a> Driver<'a> {
    pub async fn new(member: &'a Member, mut vote: Vote) -> Result<Self> {
        let shard = member.replica.shard();
        let (start, last) = (shard.first_link().await?, shard.log.link());
        if last.term > vote.term {
            // The store has run as a master since.
            vote = Vote {
                term: last.term,
                cast_for: Some(member.config.id),
                ..vote
            };
        }
        let commit = shard.log.committed().0.max(start.sequence.0);
        let initial = HardState {
            term: vote.term.0,
            vote: vote.cast_for.map_or(0, |id| id.0),
            commit,
            ..HardState::default()
        };
        let group = ConfState::from((member.config.members.iter().map(|id| id.0), []));
        let config = raft::Config {
            id: member.config.id.0,
            election_tick: ELECTION_TICKS,
            heartbeat_tick: HEARTBEAT_TICKS,
            applied: commit,
            max_size_per_msg: APPEND_BYTES_MAX,
            max_inflight_msgs: APPENDS_IN_FLIGHT_MAX,
            check_quorum: true,
            pre_vote: true,
            // The next append or heartbeat brings it.
            skip_bcast_commit: true,
            ..raft::Config::default()
        };
        let outline = Outline {
            initial,
            group,
            start,
            last: last.sequence,
            history: shard.history(),
        };
        let silent = slog::Logger::root(slog::Discard, slog::o!());
        Ok(Self {
            node: RawNode::new(&config, outline, &silent).expect("the settings are valid"),
            vote,
            random: fastrand::Rng::with_seed(member.config.seed),
            election_ticks: ELECTION_TICKS,
            next_tick: member.replica.env.clock.uptime(),
            unsynced: VecDeque::new(),
            peers: BTreeMap::new(),
            handing_over: None,
            member,
            shard,
        })
    }

    pub async fn run(mut self) -> Result<()> {
        let env = &self.member.replica.env;
        while !self.member.stopping.get() {
            self.tick().await?;
            let mut tick_due = env.clock.sleep(self.next_tick.saturating_sub(self.now()));
            while !self.member.stopping.get() && self.now() < self.next_tick {
                if let Some((from, message)) = self.member.next_message() {
                    self.take(from, &message).await?;
                }
                self.change(Self::note_progress);
                self.handle_ready(&[]).await?;
                env.tasks.breathe().await;
                let work = or(
                    self.member.work.until(|| self.has_work()),
                    self.shard.log.progress.until(|| self.has_work()),
                );
                let is_tick_due = or(
                    async {
                        work.await;
                        false
                    },
                    async {
                        (&mut tick_due).await;
                        true
                    },
                );
                if self.shard.life.unless_ended(is_tick_due).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    fn has_work(&self) -> bool {
        let log = &self.shard.log;
        self.member.stopping.get()
            || self.member.successor.get().is_some()
            || !self.member.inbox.borrow().is_empty()
            || log.has_open_frame()
            || log.link().sequence.0 > self.node.raft.raft_log.last_index()
            || self
                .unsynced
                .front()
                .is_some_and(|first| first.end <= log.synced())
    }

    /// Makes up for missed ticks, so that a leader which was paused finds out before it trusts its lead again.
    async fn tick(&mut self) -> Result<()> {
        let missed =
            (self.now().saturating_sub(self.next_tick).as_millis() / TICK.as_millis()) as usize;
        let ticks = if self.is_leader() {
            1 + missed.min(2 * ELECTION_TICKS)
        } else {
            1
        };
        self.next_tick = self.now() + TICK;
        for _ in 0..if self.is_voter() { ticks } else { 0 } {
            self.change(|driver| {
                // The crate draws this from the thread's generator, which a simulation cannot repeat.
                if driver.node.raft.election_elapsed == 0 {
                    driver.election_ticks = driver.random.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
                }
                driver
                    .node
                    .raft
                    .set_randomized_election_timeout(driver.election_ticks);
                driver.node.tick();
            });
            self.handle_ready(&[]).await?;
        }
        self.shard.lease.set(self.next_tick + ELECTION_TIMEOUT / 2);
        if self.shard.log_start() > self.node.store().start.end {
            match self.shard.first_link().await {
                Ok(start) => self.node.mut_store().start = start,
                Err(error) => tracing::warn!("cannot tell where the log starts: {error}"),
            }
        }
        self.publish();
        Ok(())
    }

    async fn take(&mut self, from: MemberId, message: &[u8]) -> Result<()> {
        let decoded = Envelope::decode(message).and_then(|(envelope, bytes)| {
            Some((envelope, Frame::verify_all(self.shard.salt(), bytes)?))
        });
        let Some((envelope, mut frames)) = decoded else {
            tracing::warn!("member {from} sent a damaged message, or frames of another store");
            return Ok(());
        };
        self.change(|driver| driver.hear(from, &envelope));
        let letter = match &envelope.body {
            Body::Raft(letter) => letter,
            Body::Inquiry => {
                joining::report(
                    self.member,
                    from,
                    envelope.from,
                    Term(self.node.raft.term),
                    self.is_voter(),
                );
                return Ok(());
            }
            Body::Report { .. } => return Ok(()),
        };
        // With no space for the next segment, the frame that ends this one must wait. The rest of the message
        // must not: its commit is what lets retention free some.
        if frames.last().is_some_and(Frame::ends_segment) && self.shard.lacks_space_to_roll() {
            self.member.replica.env.clock.sleep(SPACE_PAUSE).await;
            frames.pop();
        }
        let message = letter.to_message(
            from,
            self.member.config.id,
            &frames,
            &self.node.store().group,
        );
        self.change(|driver| {
            if let Some(message) = message.and_then(|message| driver.vet(message, envelope.to)) {
                // The crate's errors say only that it has ignored the message.
                driver.node.step(message).ok();
            }
        });
        self.handle_ready(&frames).await
    }

    /// A peer that has restarted may hold less than it acknowledged, so a leader asks it again.
    fn hear(&mut self, from: MemberId, envelope: &Envelope) {
        let peer = Peer {
            incarnation: envelope.from,
            log_end: envelope.log_end,
            is_voter: envelope.is_voter,
            heard: self.now(),
        };
        let has_restarted = self
            .peers
            .insert(from, peer)
            .is_some_and(|known| known.incarnation != envelope.from);
        let next = self.node.raft.raft_log.last_index() + 1;
        if has_restarted && let Some(progress) = self.node.raft.mut_prs().get_mut(from.0) {
            progress.become_probe();
            (progress.matched, progress.next_idx) = (0, next);
        }
    }

    /// Drops or mends what the crate must not see: it panics at a commit or an acknowledgement past its log.
    fn vet(&self, mut message: Message, addressee: Option<Incarnation>) -> Option<Message> {
        let last = self.node.raft.raft_log.last_index();
        match message.msg_type {
            MessageType::MsgHeartbeat
                if addressee != Some(self.member.incarnation) || message.commit > last =>
            {
                message.commit = 0
            }
            MessageType::MsgAppendResponse
                if message.index > last && message.term == self.node.raft.term =>
            {
                return None;
            }
            // A candidate that has what this member owes could have had its vote before the loss too.
            MessageType::MsgRequestPreVote | MessageType::MsgRequestVote
                if (Term(message.log_term), message.index) < self.vote.owes =>
            {
                return None;
            }
            MessageType::MsgTimeoutNow if !self.is_voter() => return None,
            _ => {}
        }
        Some(message)
    }

    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        if self.shard.is_leading() {
            for _ in self.node.raft.raft_log.last_index()..self.shard.log.close_frame().sequence.0 {
                self.node
                    .propose(Vec::new(), Vec::new())
                    .expect("a shard writes only while the crate takes proposals");
            }
        }
        change(self);
        let raft = &self.node.raft;
        if !self.is_leader()
            || self
                .handing_over
                .is_some_and(|(_, until)| self.now() >= until && raft.lead_transferee.is_none())
        {
            self.handing_over = None;
        }
        self.shard.set_standing(match self.handing_over {
            _ if !(self.is_leader() && raft.commit_to_current_term()) => Standing::Following,
            Some(_) => Standing::HandingOver,
            None => Standing::Leading,
        });
    }

    /// Tells the crate what has been synced, and moves a hand-over on.
    fn note_progress(&mut self) {
        while let Some(synced) = self
            .unsynced
            .pop_front_if(|first| first.end <= self.shard.log.synced())
        {
            self.node.on_persist_ready(synced.number);
            self.post(synced.answers);
        }
        if let Some(successor) = self
            .member
            .successor
            .take()
            .filter(|_| self.shard.is_leading())
        {
            self.handing_over
                .get_or_insert((successor, self.now() + ELECTION_TIMEOUT));
        }
        // Only once every append is committed, so that none has to be answered with a failure.
        let log = &self.node.raft.raft_log;
        if let Some((successor, _)) = self
            .handing_over
            .filter(|&(_, until)| self.now() < until && log.committed == log.last_index())
        {
            self.node.transfer_leader(successor.0);
        }
    }

    /// `frames` are those of the message that was just stepped.
    async fn handle_ready(&mut self, frames: &[Frame<'_>]) -> Result<()> {
        while self.node.has_ready() {
            let mut ready = self.node.ready();
            let cast_for = Some(MemberId(self.node.raft.vote)).filter(|id| id.0 != 0);
            let vote = Vote {
                term: Term(self.node.raft.term),
                cast_for,
                ..self.vote
            };
            if vote != self.vote {
                vote.save(self.member).await?;
                self.vote = vote;
            }
            self.store(&ready, frames).await?;
            // One with no entries waits only for those before it.
            let end = if ready.entries().is_empty() {
                LogPosition(0)
            } else {
                self.shard.log.link().end
            };
            self.unsynced.push_back(Unsynced {
                number: ready.number(),
                end,
                answers: ready.take_persisted_messages(),
            });
            let (messages, applied) = (
                ready.take_messages(),
                ready.committed_entries().last().map(|entry| entry.index),
            );
            let (has_news, restored) =
                (ready.ss().is_some(), ready.snapshot().get_metadata().index);
            self.node.advance_append_async(ready);
            self.post(messages);
            self.shard
                .log
                .commit(Sequence(self.node.raft.raft_log.committed));
            self.change(Self::note_progress);
            if let Some(applied) = applied.or((restored > 0).then_some(restored)) {
                self.node.advance_apply_to(applied);
            }
            if has_news || self.shard.is_leading() != self.member.status.borrow().is_leading {
                self.publish();
            }
        }
        Ok(())
    }

    /// Makes the log hold what the crate has accepted.
    async fn store(&mut self, ready: &Ready, frames: &[Frame<'_>]) -> Result<()> {
        if !ready.snapshot().is_empty() {
            let start = postcard::from_bytes(&ready.snapshot().data)
                .expect("this member encoded the snapshot");
            if self.shard.log.link().end > self.shard.log_start() {
                tracing::warn!(
                    "shard {} is behind the leader's retention; dropping its log to start over",
                    self.shard.id()
                );
            }
            self.member.replica.start_over(start).await?;
            self.reopened();
            let outline = self.node.mut_store();
            (outline.start, outline.last, outline.history) =
                (start, start.sequence, self.shard.history());
        }
        let (Some(first), Some(last)) = (ready.entries().first(), ready.entries().last()) else {
            return Ok(());
        };
        if !self.is_leader() {
            self.store_frames(first, frames).await?;
        } else if self.shard.log.link().sequence.0 < last.index {
            self.shard.begin_term(Term(last.term));
        }
        let is_known = |entry: &Entry| {
            self.node.store().history.term_of(Sequence(entry.index)).0 == entry.term
        };
        if first.index <= self.node.store().last.0 || !is_known(last) {
            self.node.mut_store().history = self.shard.history();
        }
        self.node.mut_store().last = Sequence(last.index);
        Ok(())
    }

    /// Stores a follower's entries from `first` on. Those that it wrote itself, as the leader that it was
    /// until just now, are in the log already.
    async fn store_frames(&mut self, first: &Entry, frames: &[Frame<'_>]) -> Result<()> {
        let end = self.shard.log.link().sequence.0;
        let history = (first.index <= end).then(|| self.shard.history());
        let log = &self.node.raft.raft_log;
        let is_new = |frame: &Frame<'_>| {
            let link = frame.header.link();
            let is_held = link.sequence.0 <= end
                && history
                    .as_ref()
                    .is_none_or(|history| history.term_of(link.sequence) == link.term);
            !is_held && log.match_term(link.sequence.0, link.term.0)
        };
        let Some(new) = frames.iter().position(is_new).map(|start| &frames[start..]) else {
            return Ok(());
        };
        if new[0].header.link().sequence.0 <= end {
            let position = new[0].header.position;
            tracing::info!(
                "shard {} drops {} bytes that were never committed",
                self.shard.id(),
                self.shard.log.link().end - position
            );
            self.member.replica.cut(position).await?;
            self.reopened();
        }
        // A roll waits for the seals before it, and those for their commit.
        let agreed = new[0].header.sequence_before().0;
        self.shard
            .log
            .commit(Sequence(agreed.min(self.node.raft.raft_log.committed)));
        let take = self.shard.take_frames(new);
        let stop = async {
            self.member.work.until(|| self.member.stopping.get()).await;
            Err(crate::Refusal::Stopping.into())
        };
        or(take, stop).await
    }

    /// Closing the old shard has synced all that waited for it.
    fn reopened(&mut self) {
        self.shard = self.member.replica.shard();
        self.unsynced
            .iter_mut()
            .for_each(|unsynced| unsynced.end = LogPosition(0));
    }

    fn post(&mut self, messages: Vec<Message>) {
        for mut message in messages {
            let peer = MemberId(message.to);
            let (Some(letter), Some(outbox)) = (Letter::of(&message), self.member.outbox(peer))
            else {
                continue;
            };
            if letter.start.is_some() {
                // It is one small message. If it is lost, the next append is rejected and it is sent again.
                self.node.report_snapshot(peer.0, SnapshotStatus::Finish);
            }
            let envelope = Envelope {
                from: self.member.incarnation,
                to: self.peers.get(&peer).map(|peer| peer.incarnation),
                log_end: self.shard.log.link().end,
                is_voter: self.is_voter(),
                body: Body::Raft(letter),
            };
            outbox.post(envelope, message.take_entries().into());
        }
    }

    fn publish(&self) {
        let (leader, end) = (
            Some(MemberId(self.node.raft.leader_id)).filter(|id| id.0 != 0),
            self.shard.log.link().end,
        );
        let is_in_step = |peer: &Peer| {
            peer.is_voter
                && self.now() - peer.heard < ELECTION_TIMEOUT / 2
                && end - peer.log_end <= IN_STEP_BYTES_MAX
        };
        let lag_bytes = match leader.and_then(|leader| self.peers.get(&leader)) {
            Some(leader) => leader.log_end - end,
            None => self
                .peers
                .values()
                .filter(|_| self.is_leader())
                .map(|peer| end - peer.log_end)
                .max()
                .unwrap_or(0),
        };
        let status = MemberStatus {
            term: self.node.raft.term,
            leader,
            is_leading: self.shard.is_leading(),
            is_voter: self.is_voter(),
            lag_bytes,
            in_step: self
                .peers
                .iter()
                .filter(|(_, peer)| self.is_leader() && is_in_step(peer))
                .map(|(&id, _)| id)
                .collect(),
        };
        let before = self.member.status.replace(status.clone());
        if (before.leader, before.is_leading) != (status.leader, status.is_leading) {
            self.member.changed.notify();
        }
    }

    fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    /// A vote leaves only after the log is synced, so what is owed need not be synced here.
    fn is_voter(&self) -> bool {
        freshness(self.shard.log.link()) >= self.vote.owes
    }

    fn now(&self) -> Duration {
        self.member.replica.env.clock.uptime()
    }
}
