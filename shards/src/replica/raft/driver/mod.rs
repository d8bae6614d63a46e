//! Joins the `raft` crate to the shard: its entries are the log's frames, and its commit is the log's safety.
//!
//! - Each change to the crate's state goes through [`Driver::change`], which first proposes the frames that the
//!   shard has written, and afterwards tells the shard whether it still leads. No `.await` lies between.
//! - The crate hears that entries are stored, and a follower answers, only once the log is synced that far.

pub(super) mod members;
mod peers;
mod storing;

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use raft::eraftpb::{HardState, Message};
use raft::{RawNode, StateRole};

use self::peers::Peer;
use super::joining::latest_members;
use super::promises::{Vote, freshness};
use super::storage::Outline;
use super::{ELECTION_TICKS, Fitness, HEARTBEAT_TICKS, Member, TICK};
use crate::error::Result;
use crate::log::frame::{Frame, Sequence, Term};
use crate::members::{MemberId, Members};
use crate::shard::Leadership;
use crate::{LogPosition, Shard};

/// In the crate's encoding, about 64 entries.
const APPEND_BYTES_MAX: u64 = 512;
const APPENDS_IN_FLIGHT_MAX: usize = 32;
/// How much longer a member that is not fit waits before it stands.
const UNFIT_TICKS: usize = ELECTION_TICKS * 3 / 2;
const ELECTION_TIMEOUT: Duration = TICK.saturating_mul(ELECTION_TICKS as u32);

pub(super) struct Driver<'a> {
    member: &'a Member,
    shard: Rc<Shard>,
    node: RawNode<Outline>,
    vote: Vote,
    /// Those that the crate has been told of.
    members: Members,
    /// The committed ones that the peers have been told of.
    announced: Arc<Members>,
    /// A learner has caught up once it has this entry, which was the last committed one at that time.
    recent_commit: (u64, Duration),
    /// The log has grown behind the crate's back, so this driver must give way to a new one.
    is_patched: bool,
    random: fastrand::Rng,
    election_ticks: usize,
    next_tick: Duration,
    unsynced: VecDeque<Unsynced>,
    peers: BTreeMap<MemberId, Peer>,
    /// The member that is to lead next, and when this one gives up waiting for that.
    handing_over: Option<(MemberId, Duration)>,
    /// Where the present leader's log ended when this member first heard from it.
    catch_up_to: Option<LogPosition>,
}

/// A `Ready` whose entries are on their way to the disk.
struct Unsynced {
    number: u64,
    end: LogPosition,
    answers: Vec<Message>,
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
        let members = latest_members(member);
        let config = raft::Config {
            id: member.config.id.0,
            election_tick: ELECTION_TICKS,
            max_election_tick: 2 * ELECTION_TICKS + UNFIT_TICKS,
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
            group: members::conf_state(&members),
            start,
            last: last.sequence,
            history: shard.history(),
        };
        let silent = slog::Logger::root(slog::Discard, slog::o!());
        Ok(Self {
            node: RawNode::new(&config, outline, &silent).expect("the settings are valid"),
            vote,
            members,
            announced: member.members(),
            recent_commit: (commit, Duration::ZERO),
            is_patched: false,
            random: fastrand::Rng::with_seed(member.config.seed),
            election_ticks: ELECTION_TICKS,
            next_tick: member.replica.env.clock.uptime(),
            unsynced: VecDeque::new(),
            peers: BTreeMap::new(),
            handing_over: None,
            catch_up_to: None,
            member,
            shard,
        })
    }

    /// Gives the vote with which a new driver must go on, or `None` once the member stops.
    pub async fn run(mut self) -> Result<Option<Vote>> {
        let env = &self.member.replica.env;
        if self.members.voters().eq([self.member.config.id]) && self.owes_nothing() {
            // It only fails for a node that may not stand.
            self.change(|driver| _ = driver.node.campaign());
        }
        while !self.member.stopping.get() {
            self.tick().await?;
            let mut tick_due = env.clock.sleep(self.next_tick.saturating_sub(self.now()));
            while !self.member.stopping.get() && self.now() < self.next_tick {
                if let Some((from, message)) = self.member.next_message() {
                    self.take(from, &message).await?;
                }
                if self.is_patched {
                    return Ok(Some(self.vote));
                }
                self.change(Self::note_progress);
                self.handle_ready(&[]).await?;
                env.tasks.yield_if_needed().await;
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
                if self.shard.supervisor.unless_ended(is_tick_due).await? {
                    break;
                }
            }
        }
        Ok(None)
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
        for _ in 0..if self.owes_nothing() { ticks } else { 0 } {
            self.change(|driver| {
                // The crate draws this from the thread's generator, which a simulation cannot repeat.
                if driver.node.raft.election_elapsed == 0 {
                    driver.election_ticks = driver.random.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
                }
                let ticks =
                    driver.election_ticks + usize::from(!driver.member.is_fit()) * UNFIT_TICKS;
                driver.node.raft.set_randomized_election_timeout(ticks);
                driver.node.tick();
            });
            self.handle_ready(&[]).await?;
        }
        if self.member.fitness.get() == Fitness::Hung && self.fit_successors().next().is_some() {
            let term = self.node.raft.term;
            self.change(|driver| driver.node.raft.become_follower(term, raft::INVALID_ID));
            self.handle_ready(&[]).await?;
        }
        if self.shard.log_start() > self.node.store().start.end {
            match self.shard.first_link().await {
                Ok(start) => self.node.mut_store().start = start,
                Err(error) => tracing::warn!("cannot tell where the log starts: {error}"),
            }
        }
        self.move_members_on().await?;
        self.note_caught_up();
        self.publish();
        Ok(())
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
        self.shard.set_leadership(match self.handing_over {
            _ if !(self.is_leader() && raft.commit_to_current_term()) => Leadership::Following,
            Some(_) => Leadership::HandingOver,
            None => Leadership::Leading,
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
                // On a full disk the wait may be long, and the member must not pass for the leader meanwhile.
                self.publish();
                vote.save(self.member).await?;
                self.catch_up_to.take_if(|_| vote.term != self.vote.term);
                self.vote = vote;
            }
            self.store(&ready, frames).await?;
            let has_taken_frames = !frames.is_empty() || !ready.snapshot().is_empty();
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
            if has_taken_frames {
                self.change(Self::follow_members);
            }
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

    fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    /// A vote leaves only after the log is synced, so what is owed need not be synced here.
    fn owes_nothing(&self) -> bool {
        let owes_nothing = freshness(self.shard.log.link()) >= self.vote.owes;
        self.member.owes_nothing.set(owes_nothing);
        owes_nothing
    }

    fn now(&self) -> Duration {
        self.member.replica.env.clock.uptime()
    }
}
