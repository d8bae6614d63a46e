//! One shard as a member of a Raft group. Elections and commits are the `raft` crate's.
//!
//! - The shard's log is the Raft log: a frame is an entry, its sequence the index. The crate sees only
//!   indexes and terms. The frames are attached when a message leaves, so they are stored and held once.
//! - A frame changes the shard's state when it is appended, and is acknowledged and shown when it is
//!   committed. If it is overruled instead, the log is cut and the shard recovered.
//! - A follower that is behind the leader's retention starts over at the leader's oldest frame. That is all
//!   that a snapshot has to say, because retention carries forward whatever is still needed.
//! - A member that has lost its disk has lost its promises too. [`joining`] keeps it from breaking them.

mod driver;
mod envelope;
mod joining;
mod sender;
mod storage;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::driver::Driver;
use self::envelope::Incarnation;
use self::joining::Vote;
use self::sender::Outbox;
use super::Replica;
use crate::env::{LocalBoxFuture, Priority};
use crate::error::Result;
use crate::signal::Signal;
use crate::{AppendError, Role, ShardError};

const TICK: Duration = Duration::from_millis(50);
const HEARTBEAT_TICKS: usize = 2;
/// A follower stands for election after between once and twice this.
const ELECTION_TICKS: usize = 16;
const INBOX_MESSAGES_MAX: usize = 1024;
const INBOX_BYTES_MAX: usize = 4 << 20;

/// Never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberId(pub u64);

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug)]
pub struct MemberConfig {
    pub id: MemberId,
    /// The whole group, this member included. It is the same on every member, and never changes.
    pub members: Vec<MemberId>,
    /// Another at every start. It spreads the election timeouts and tells this run from earlier ones.
    pub seed: u64,
}

/// The way to the other members. Messages may be lost, repeated or reordered.
pub trait Peers {
    /// Resolves once the connection has taken the message, or at once if there is none.
    /// There is one call at a time for each peer.
    fn send(&self, to: MemberId, message: Vec<u8>) -> LocalBoxFuture<'_, ()>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberStatus {
    pub term: u64,
    pub leader: Option<MemberId>,
    /// This member is the leader, and the first frame of its term is committed.
    pub is_leading: bool,
    /// False from an empty disk until it has caught up.
    pub is_voter: bool,
    /// How far a follower is behind the leader, or the leader's last follower behind it.
    pub lag_bytes: u64,
    /// On the leader: the followers that answer, may vote and have nearly caught up.
    pub in_step: Vec<MemberId>,
    /// Those of them that are [fit](Fitness::Fit).
    pub fit: Vec<MemberId>,
}

/// How well a member could serve clients as the leader. Only availability depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fitness {
    #[default]
    Fit,
    /// It stands for election only after a fit member would have.
    Unfit,
    /// Unfit, and unable to hand over. As the leader it steps down once a fit member is in step.
    Hung,
}

pub struct Member {
    replica: Rc<Replica>,
    config: MemberConfig,
    incarnation: Incarnation,
    outboxes: Vec<Rc<Outbox>>,
    inbox: RefCell<VecDeque<(MemberId, Vec<u8>)>>,
    inbox_bytes: Cell<usize>,
    inbox_room: Signal,
    successor: Cell<Option<MemberId>>,
    fitness: Cell<Fitness>,
    stopping: Cell<bool>,
    stopped: Cell<bool>,
    /// The driver has something to do.
    work: Signal,
    status: RefCell<MemberStatus>,
    /// The leader has changed, or whether this member leads.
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
        assert!(
            config.members.contains(&config.id) && !config.members.contains(&MemberId(0)),
            "{config:?}"
        );
        let vote = Vote::load(&replica).await?;
        let others = config.members.iter().filter(|&&peer| peer != config.id);
        let member = Rc::new(Self {
            incarnation: Incarnation(config.seed),
            outboxes: others.map(|&peer| Rc::new(Outbox::new(peer))).collect(),
            replica,
            config,
            inbox: RefCell::default(),
            inbox_bytes: Cell::new(0),
            inbox_room: Signal::default(),
            successor: Cell::new(None),
            fitness: Cell::default(),
            stopping: Cell::new(false),
            stopped: Cell::new(false),
            work: Signal::default(),
            status: RefCell::default(),
            changed: Signal::default(),
        });
        let tasks = &member.replica.env.tasks;
        for outbox in &member.outboxes {
            tasks.spawn(
                Priority::Normal,
                Box::pin(
                    outbox
                        .clone()
                        .keep_sending(member.replica.clone(), peers.clone()),
                ),
            );
        }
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
        if !self.stopped.get() && self.outbox(from).is_some() {
            self.inbox_bytes.set(self.inbox_bytes.get() + message.len());
            self.inbox.borrow_mut().push_back((from, message));
            self.work.notify();
        }
    }

    pub fn status(&self) -> MemberStatus {
        self.status.borrow().clone()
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
        if self.outbox(to).is_some() {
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
            Driver::new(&self, vote).await?.run().await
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
        self.outboxes.iter().for_each(|outbox| outbox.close());
        self.status.replace_with(|status| MemberStatus {
            term: status.term,
            ..MemberStatus::default()
        });
        self.inbox_room.notify();
        self.changed.notify();
    }

    fn next_message(&self) -> Option<(MemberId, Vec<u8>)> {
        let (from, message) = self.inbox.borrow_mut().pop_front()?;
        self.inbox_bytes.set(self.inbox_bytes.get() - message.len());
        self.inbox_room.notify();
        Some((from, message))
    }

    fn outbox(&self, peer: MemberId) -> Option<&Outbox> {
        self.outboxes
            .iter()
            .map(Rc::as_ref)
            .find(|outbox| outbox.peer == peer)
    }
}
