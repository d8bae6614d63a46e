//! One shard as a member of a Raft group. Elections and commits are the `raft` crate's.
//!
//! - The shard's log is the Raft log: a frame is an entry, its sequence the index. The crate sees only
//!   indexes and terms. The frames are attached when a message leaves, so they are stored and held once.
//! - A frame changes the shard's state when it is appended, and is acknowledged and shown when it is
//!   committed. If it is overruled instead, the log is cut and the shard recovered.
//! - A follower that is behind the leader's retention starts over at the leader's oldest frame. That is all
//!   that a snapshot has to say, because retention carries forward whatever is still needed.
//! - A member that has lost its disk has lost its promises too. [`joining`] keeps it from breaking them.
//! - Who votes changes by [entries of the log](driver::members), one member at a time.

mod driver;
mod envelope;
mod joining;
mod promises;
mod sender;
mod storage;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use serde::{Deserialize, Serialize};

use self::driver::Driver;
use self::envelope::{Body, Envelope, Incarnation};
use self::promises::Vote;
use self::sender::Outbox;
use super::{Copies, Replica};
use crate::env::{LocalBoxFuture, Priority};
use crate::error::Result;
use crate::members::{MemberId, Members};
use crate::signal::Signal;
use crate::{AppendError, Role, ShardError};

const TICK: Duration = Duration::from_millis(50);
const HEARTBEAT_TICKS: usize = 2;
/// A follower stands for election after between once and twice this.
const ELECTION_TICKS: usize = 16;
const INBOX_MESSAGES_MAX: usize = 1024;
const INBOX_BYTES_MAX: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct MemberConfig {
    pub id: MemberId,
    /// The group at its founding, or with version 0 whom to ask. It counts only until the shard knows of a later one.
    pub members: Members,
    pub past: Past,
    /// Another at every start. It spreads the election timeouts and tells this run from earlier ones.
    pub seed: u64,
}

/// What a member may have promised its group, if its disk has no record of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Past {
    /// Anything: its disk may have been replaced.
    Unknown,
    /// Nothing. This run has founded the group, or has been added to it.
    Nothing,
    /// As `Unknown`, and its log was a slave's. It fails rather than lose what no other member has.
    Slave,
}

/// The way to the other members. Messages may be lost, repeated or reordered.
pub trait Peers: Copies {
    /// Resolves once the connection has taken the message, or at once if there is none.
    /// There is one call at a time for each peer.
    fn send(&self, to: MemberId, message: Vec<u8>) -> LocalBoxFuture<'_, ()>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberStatus {
    /// The latest that are known to be committed.
    pub members: Arc<Members>,
    pub term: u64,
    pub leader: Option<MemberId>,
    /// This member is the leader, and the first frame of its term is committed.
    pub is_leading: bool,
    /// False for a learner, and from an empty disk until it has caught up.
    pub is_voter: bool,
    /// How far a follower is behind the leader, or the leader's last follower behind it.
    pub lag_bytes: u64,
    /// On the leader: the followers that answer, may vote and have nearly caught up.
    pub in_step: Vec<MemberId>,
    /// Those of them that are [fit](Fitness::Fit).
    pub fit: Vec<MemberId>,
    /// On the leader: the others that answer, each with the bytes that it is behind.
    pub lags: Vec<(MemberId, u64)>,
}

impl MemberStatus {
    fn idle(members: Arc<Members>, term: u64) -> Self {
        Self {
            members,
            term,
            leader: None,
            is_leading: false,
            is_voter: false,
            lag_bytes: 0,
            in_step: Vec::new(),
            fit: Vec::new(),
            lags: Vec::new(),
        }
    }
}

/// How well a member could serve clients as the leader. Only availability depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fitness {
    #[default]
    Fit,
    /// It stands for election only after a fit member would have.
    Unfit,
    /// Unfit, and unable to hand over. As the leader it steps down once a fit member is in step.
    Hung,
    /// Unfit, and about to stop, so that nobody hands over to it.
    Leaving,
}

pub struct Member {
    replica: Rc<Replica>,
    config: MemberConfig,
    incarnation: Incarnation,
    peers: Rc<dyn Peers>,
    wanted: RefCell<Option<Arc<Members>>>,
    outboxes: RefCell<BTreeMap<MemberId, Rc<Outbox>>>,
    inbox: RefCell<VecDeque<(MemberId, Vec<u8>)>>,
    inbox_bytes: Cell<usize>,
    inbox_room: Signal,
    successor: Cell<Option<MemberId>>,
    fitness: Cell<Fitness>,
    has_vote: Cell<bool>,
    /// Its log has all that it may have acknowledged before its disk was emptied.
    owes_nothing: Cell<bool>,
    stopping: Cell<bool>,
    stopped: Cell<bool>,
    /// The driver has something to do.
    work: Signal,
    status: RefCell<MemberStatus>,
    /// The leader or the members have changed, or whether this member leads.
    pub changed: Signal,
}

impl Member {
    /// A fault from here on fails the replica.
    pub async fn start(
        replica: Rc<Replica>,
        config: MemberConfig,
        peers: Rc<dyn Peers>,
    ) -> Result<Rc<Self>> {
        assert_eq!(replica.config.role, Role::Member);
        assert_ne!(config.id, MemberId(0));
        let (vote, members) = promises::load(&replica, &config).await?;
        let member = Rc::new(Self {
            incarnation: Incarnation(config.seed),
            peers,
            wanted: RefCell::default(),
            outboxes: RefCell::default(),
            replica,
            config,
            inbox: RefCell::default(),
            inbox_bytes: Cell::new(0),
            inbox_room: Signal::default(),
            successor: Cell::new(None),
            fitness: Cell::default(),
            has_vote: Cell::new(false),
            owes_nothing: Cell::new(false),
            stopping: Cell::new(false),
            stopped: Cell::new(false),
            work: Signal::default(),
            status: RefCell::new(MemberStatus::idle(Arc::new(members), 0)),
            changed: Signal::default(),
        });
        let tasks = &member.replica.env.tasks;
        tasks.spawn(
            Priority::Background,
            Box::pin(member.clone().keep_healing()),
        );
        tasks.spawn(Priority::Normal, Box::pin(member.clone().run(vote)));
        Ok(member)
    }

    /// Takes a message from an authenticated peer. It waits while the member is behind with its messages.
    pub async fn receive(&self, from: MemberId, message: Vec<u8>) {
        let has_room = || {
            self.inbox.borrow().len() < INBOX_MESSAGES_MAX
                && self.inbox_bytes.get() < INBOX_BYTES_MAX
        };
        self.inbox_room
            .until(|| has_room() || self.stopped.get())
            .await;
        if !self.stopped.get() && self.is_peer(from) {
            self.inbox_bytes.set(self.inbox_bytes.get() + message.len());
            self.inbox.borrow_mut().push_back((from, message));
            self.work.notify();
        }
    }

    pub fn status(&self) -> MemberStatus {
        self.status.borrow().clone()
    }

    /// The latest that are known to be committed.
    pub fn members(&self) -> Arc<Members> {
        self.status.borrow().members.clone()
    }

    /// Whenever this member leads, it moves the group towards `wanted`. Of the learners it promotes those that vote there.
    pub fn set_wanted(&self, wanted: Arc<Members>) {
        self.wanted.replace(Some(wanted));
    }

    /// Call this for each new connection. A member that was removed in its absence learns of that in no other way.
    pub fn greet(&self, peer: MemberId) {
        self.post(peer, None, Body::Members((*self.members()).clone()));
    }

    pub fn set_fitness(&self, fitness: Fitness) {
        self.fitness.set(fitness);
    }

    pub fn is_fit(&self) -> bool {
        self.fitness.get() == Fitness::Fit
    }

    /// If this member leads, it holds appends back, finishes those under way and passes the lead to `to`.
    /// If that takes more than an election timeout, it goes on leading.
    pub fn hand_over(&self, to: MemberId) {
        if self.is_peer(to) && self.members().is_voter(to) {
            self.successor.set(Some(to));
            self.work.notify();
        }
    }

    /// Leaves the group for now. Close the replica afterwards.
    pub async fn stop(&self) {
        self.stopping.set(true);
        self.work.notify();
        self.changed.until(|| self.stopped.get()).await;
    }

    async fn run(self: Rc<Self>, vote: Option<Vote>) {
        let run = async {
            let vote = match vote {
                Some(vote) => vote,
                None => joining::join(&self).await?,
            };
            promises::save_members(&self, &self.members()).await?;
            self.has_vote.set(true);
            let mut driver = Driver::new(&self, vote).await?;
            while let Some(vote) = driver.run().await? {
                driver = Driver::new(&self, vote).await?;
            }
            Ok(())
        };
        match run.await {
            // The shard's own failure is the one to report.
            Ok(()) | Err(ShardError::Refused(AppendError::Stopping | AppendError::Failed)) => {}
            Err(error) => self.replica.fail(error),
        }
        let shard = self.replica.shard();
        shard.log.close_frame();
        shard.set_leadership(crate::shard::Leadership::Following);
        self.stopped.set(true);
        self.outboxes.take().values().for_each(|it| it.close());
        self.status
            .replace_with(|it| MemberStatus::idle(it.members.clone(), it.term));
        self.inbox_room.notify();
        self.changed.notify();
    }

    fn next_message(&self) -> Option<(MemberId, Vec<u8>)> {
        let (from, message) = self.inbox.borrow_mut().pop_front()?;
        self.inbox_bytes.set(self.inbox_bytes.get() - message.len());
        self.inbox_room.notify();
        Some((from, message))
    }

    async fn keep_healing(self: Rc<Self>) {
        let others = || Vec::from_iter(self.members().ids().filter(|&it| self.is_peer(it)));
        let healing = self.replica.keep_healing(&*self.peers, others);
        or(self.changed.until(|| self.stopped.get()), healing).await;
    }

    fn is_peer(&self, id: MemberId) -> bool {
        id != self.config.id && id != MemberId(0)
    }

    fn outbox(&self, peer: MemberId) -> Rc<Outbox> {
        let open = || {
            let outbox = Rc::new(Outbox::new(peer));
            let (replica, peers) = (self.replica.clone(), self.peers.clone());
            let sending = Box::pin(outbox.clone().keep_sending(replica, peers));
            self.replica.env.tasks.spawn(Priority::Normal, sending);
            outbox
        };
        let mut outboxes = self.outboxes.borrow_mut();
        outboxes.entry(peer).or_insert_with(open).clone()
    }

    /// `to` is the run of the peer that this member has last heard from.
    fn envelope(&self, to: Option<Incarnation>, body: Body) -> Envelope {
        let (shard, status) = (self.replica.shard(), self.status.borrow());
        Envelope {
            from: self.incarnation,
            to,
            log_start: shard.log_start(),
            log_end: shard.log.link().end,
            members_version: status.members.version,
            owes_nothing: self.owes_nothing.get(),
            fitness: self.fitness.get(),
            body,
        }
    }

    fn post(&self, peer: MemberId, to: Option<Incarnation>, body: Body) {
        if !self.stopped.get() && self.is_peer(peer) {
            self.outbox(peer).post(self.envelope(to, body));
        }
    }

    /// Takes a peer's word on what is committed, or tells it what it has missed. Says whether this member has learnt anything.
    async fn compare_members(&self, peer: MemberId, envelope: &Envelope) -> Result<bool> {
        match &envelope.body {
            Body::Members(members) if self.adopt(members).await? => return Ok(true),
            _ if envelope.members_version < self.members().version => self.greet(peer),
            _ => {}
        }
        Ok(false)
    }

    /// Records members that are committed, if they are news.
    async fn adopt(&self, members: &Members) -> Result<bool> {
        let known = self.members();
        let is_news =
            members.epoch == known.epoch && members.version > known.version && members.is_sound();
        if is_news {
            // Until there is a vote, the file would vouch for one of an earlier group.
            if self.has_vote.get() {
                promises::save_members(self, members).await?;
            }
            self.status.borrow_mut().members = Arc::new(members.clone());
            self.changed.notify();
        }
        Ok(is_news)
    }
}
