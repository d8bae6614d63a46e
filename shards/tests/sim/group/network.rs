//! The network of a group: datagrams for Raft, and connections that can break for master and slave.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::env::{Io, LocalBoxFuture};
use corestage_shards::replica::{Copies, MemberId, Peers, Wire};
use corestage_shards::signal::Signal;

use super::Group;
use crate::world::{Machine, Process, World, trace};

pub struct Network {
    world: Rc<World>,
    /// Holds the messages that are on their way, which outlive their senders.
    carrier: Rc<Process>,
    /// From one node to another.
    blocked: RefCell<BTreeSet<(usize, usize)>>,
    /// One in this many messages is lost, one repeated and one very late. 0 for none.
    trouble: Cell<u64>,
    /// The bytes in a second that each Raft link to a node carries, where that is limited.
    bandwidths: RefCell<BTreeMap<usize, u64>>,
    /// When each such link has carried all that it was given.
    busy_until: RefCell<BTreeMap<(usize, usize), Duration>>,
    /// Over those links.
    pub limited_bytes: Cell<u64>,
}

/// How far a sender can be ahead of its link.
const BUFFERED: Duration = Duration::from_millis(500);

impl Network {
    pub fn new(world: &Rc<World>) -> Self {
        Self {
            world: world.clone(),
            carrier: Machine::new(world).start(),
            blocked: RefCell::default(),
            trouble: Cell::new(0),
            bandwidths: RefCell::default(),
            busy_until: RefCell::default(),
            limited_bytes: Cell::new(0),
        }
    }

    /// Cuts some or all of a node's links, in one direction or both.
    pub fn partition(&self, node: usize, size: usize) {
        self.world.count("faults: partitions");
        let (direction, is_partial) = (self.world.draw(..4), self.world.one_in(4));
        let mut blocked = self.blocked.borrow_mut();
        for other in (0..size).filter(|_| !is_partial || self.world.one_in(2)) {
            blocked.extend((direction != 0).then_some((node, other)));
            blocked.extend((direction != 1).then_some((other, node)));
        }
        trace!(self.world, "PARTITION {blocked:?}");
    }

    pub fn degrade(&self) {
        self.trouble.set(self.world.pick(&[4, 12, 50]));
    }

    pub fn limit(&self, to: usize, bytes_per_second: u64) {
        self.world.count("faults: slow links");
        self.bandwidths.borrow_mut().insert(to, bytes_per_second);
    }

    /// How long until the link has carried these bytes too.
    fn carry(&self, link: (usize, usize), bytes: u64) -> Duration {
        let Some(rate) = self.bandwidths.borrow().get(&link.1).copied() else {
            return Duration::ZERO;
        };
        self.limited_bytes.update(|count| count + bytes);
        let (now, mut busy_until) = (self.world.now(), self.busy_until.borrow_mut());
        let until = busy_until.entry(link).or_default();
        *until = now.max(*until) + Duration::from_nanos(bytes * 1_000_000_000 / rate);
        *until - now
    }

    pub fn heal(&self) {
        self.bandwidths.take();
        self.blocked.take();
        self.trouble.set(0);
    }

    pub fn shut_down(&self) {
        self.carrier.kill();
    }

    fn is_blocked(&self, from: usize, to: usize) -> bool {
        self.blocked.borrow().contains(&(from, to))
    }

    fn is_unlucky(&self) -> bool {
        self.trouble.get() > 0 && self.world.one_in(self.trouble.get())
    }

    fn delay(&self) -> Duration {
        Duration::from_micros(match (self.is_unlucky(), self.trouble.get()) {
            (true, _) => self.world.draw(..4_000_000),
            (false, 0) => 200,
            (false, _) => self.world.draw(..20_000),
        })
    }
}

/// One member's way to the others.
pub struct Links {
    pub group: Rc<Group>,
    pub from: usize,
    pub id: MemberId,
}

impl Copies for Links {
    fn connect(&self, to: MemberId) -> Io<'_, Box<dyn Wire>> {
        Box::pin(async move {
            let index = self.group.index_of(to);
            let node = &self.group.nodes[index];
            let is_there = node.id.get() == to && !self.group.network.is_blocked(self.from, index);
            let replica = node.replica().filter(|_| is_there);
            let replica = replica.ok_or(io::ErrorKind::ConnectionRefused)?;
            let (near, far) = Pipe::pair(&self.group, self.from, index);
            node.run(async move { drop(replica.serve_fetches(&far).await) });
            Ok(Box::new(near) as Box<dyn Wire>)
        })
    }
}

impl Peers for Links {
    fn send(&self, to: MemberId, message: Vec<u8>) -> LocalBoxFuture<'_, ()> {
        let (network, id, to) = (&self.group.network, to, self.group.index_of(to));
        let copies = match network.is_blocked(self.from, to) || network.is_unlucky() {
            true => 0,
            false => 1 + usize::from(network.is_unlucky()),
        };
        network
            .world
            .count_many("messages lost", (copies == 0).into());
        network
            .world
            .count_many("messages repeated", (copies == 2).into());
        let carried = network.carry((self.from, to), message.len() as u64);
        for message in std::iter::repeat_n(message, copies) {
            let (group, from, delay) = (self.group.clone(), self.id, carried + network.delay());
            network.carrier.run(async move {
                group.world.sleep(delay).await;
                if let Some(member) = group.nodes[to]
                    .member()
                    .filter(|_| group.nodes[to].id.get() == id)
                {
                    group.nodes[to].run(async move { member.receive(from, message).await });
                }
            });
        }
        Box::pin(async move {
            if carried > BUFFERED {
                network.world.sleep(carried - BUFFERED).await;
            }
        })
    }
}

/// One end of a connection. Dropping it closes both.
pub struct Pipe {
    group: Rc<Group>,
    ends: (usize, usize),
    outgoing: Rc<Lane>,
    incoming: Rc<Lane>,
}

#[derive(Default)]
struct Lane {
    messages: RefCell<VecDeque<Vec<u8>>>,
    is_closed: Cell<bool>,
    changed: Signal,
}

impl Pipe {
    pub fn pair(group: &Rc<Group>, near: usize, far: usize) -> (Self, Self) {
        let (there, back): (Rc<Lane>, Rc<Lane>) = Default::default();
        let end = |ends, outgoing: &Rc<Lane>, incoming: &Rc<Lane>| Self {
            group: group.clone(),
            ends,
            outgoing: outgoing.clone(),
            incoming: incoming.clone(),
        };
        (
            end((near, far), &there, &back),
            end((far, near), &back, &there),
        )
    }
}

impl Wire for Pipe {
    fn send(&self, message: Vec<u8>) -> Io<'_, ()> {
        Box::pin(async move {
            let network = &self.group.network;
            network.world.sleep(network.delay()).await;
            while network.is_blocked(self.ends.0, self.ends.1) {
                network.world.sleep(Duration::from_millis(200)).await;
            }
            self.outgoing
                .changed
                .until(|| {
                    self.outgoing.messages.borrow().len() < 4 || self.outgoing.is_closed.get()
                })
                .await;
            if self.outgoing.is_closed.get() || (network.is_unlucky() && network.world.one_in(4)) {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            self.outgoing.messages.borrow_mut().push_back(message);
            self.outgoing.changed.notify();
            Ok(())
        })
    }

    fn receive(&self) -> Io<'_, Vec<u8>> {
        Box::pin(async {
            let lane = &self.incoming;
            lane.changed
                .until(|| !lane.messages.borrow().is_empty() || lane.is_closed.get())
                .await;
            lane.changed.notify();
            lane.messages
                .borrow_mut()
                .pop_front()
                .ok_or(io::ErrorKind::UnexpectedEof.into())
        })
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        for lane in [&self.outgoing, &self.incoming] {
            lane.is_closed.set(true);
            lane.changed.notify();
        }
    }
}
