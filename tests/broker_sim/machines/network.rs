//! TCP between machines: bytes arrive in order, after a delay.
//!
//! - A cut holds bytes back until it is healed, and those of a connection that is closed meanwhile are lost.
//! - A machine without power answers nothing. Once it is back, it resets a connection that sends to it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use corestage_shards::runtime::backend::{BackendListener, BackendSocket};

use super::Process;
use crate::world::World;

/// A link between replicas begins with this and its shard.
const REPLICA_PREAMBLE: &[u8] = b"CORESTG";
const SYN_RETRY: Duration = Duration::from_secs(1);

thread_local! {
    static CURRENT: RefCell<Option<Rc<Network>>> = const { RefCell::new(None) };
}

pub struct Network {
    world: Rc<World>,
    /// The two ends of a connection differ in the lowest bit of their place.
    ends: RefCell<Vec<End>>,
    ports: RefCell<BTreeMap<SocketAddr, Port>>,
    cuts: RefCell<Vec<Cut>>,
    without_power: RefCell<BTreeSet<IpAddr>>,
}

/// Between two machines, in both directions.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub hosts: [IpAddr; 2],
    /// Only the link on which this shard is replicated.
    pub shard: Option<u8>,
}

struct Port {
    process: u64,
    waiting: VecDeque<usize>,
    acceptor: Option<Waker>,
}

struct End {
    process: u64,
    local: SocketAddr,
    peer: SocketAddr,
    shard: Option<u8>,
    state: State,
    /// Each piece with the time at which it arrives. An empty one is the end of the stream.
    incoming: VecDeque<(Duration, Vec<u8>)>,
    reader: Option<Waker>,
    has_ended_output: bool,
    /// It has written to a peer whose machine lost its power.
    awaits_reset: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    Reset,
    Closed,
    Vanished,
}

impl Network {
    pub(super) fn install(world: Option<&Rc<World>>) {
        CURRENT.set(world.map(|world| {
            Rc::new(Self {
                world: world.clone(),
                ends: RefCell::default(),
                ports: RefCell::default(),
                cuts: RefCell::default(),
                without_power: RefCell::default(),
            })
        }));
    }

    pub fn current() -> Rc<Self> {
        CURRENT
            .with_borrow(Clone::clone)
            .expect("a simulation runs")
    }

    pub fn cut(&self, cut: Cut) {
        self.cuts.borrow_mut().push(cut);
    }

    pub fn heal(&self) {
        if !self.cuts.take().is_empty() {
            self.send_resets();
            let mut ends = self.ends.borrow_mut();
            let held = ends.iter_mut().filter(|end| !end.incoming.is_empty());
            held.filter_map(|end| end.reader.take())
                .for_each(Waker::wake);
        }
    }

    pub(super) fn power_on(&self, ip: IpAddr) {
        if self.without_power.borrow_mut().remove(&ip) {
            self.send_resets();
        }
    }

    pub(super) fn power_off(&self, ip: IpAddr) {
        self.without_power.borrow_mut().insert(ip);
        let mut ends = self.ends.borrow_mut();
        for id in 0..ends.len() {
            if ends[id].local.ip() == ip && ends[id].state == State::Open {
                ends[id].state = State::Vanished;
                ends[id ^ 1].incoming.clear();
            }
        }
    }

    pub(super) fn close_all_of(&self, process: u64) {
        let mut ports = self.ports.borrow_mut();
        ports.retain(|_, port| port.process != process);
        let count = self.ends.borrow().len();
        for id in (0..count).filter(|&id| self.ends.borrow()[id].process == process) {
            self.close(id);
        }
    }

    pub(super) fn listen(&self, process: &Process, port: u16) -> Arc<dyn BackendListener> {
        let address = SocketAddr::new(process.host.ip, port);
        let port = Port {
            process: process.id,
            waiting: VecDeque::new(),
            acceptor: None,
        };
        let taken = self.ports.borrow_mut().insert(address, port);
        assert!(taken.is_none(), "{address} is bound twice");
        Arc::new(Listener(address, process.id))
    }

    pub(super) async fn connect(
        &self,
        process: &Process,
        address: SocketAddr,
        timeout: Duration,
    ) -> io::Result<Arc<dyn BackendSocket>> {
        let (own, deadline) = (process.host.ip, self.world.now() + timeout);
        self.world.sleep(self.delay()).await;
        while !self.reaches(own, address.ip(), None) {
            let left = deadline.saturating_sub(self.world.now());
            self.world.sleep(left.min(SYN_RETRY)).await;
            if left <= SYN_RETRY {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        let (mut ports, mut ends) = (self.ports.borrow_mut(), self.ends.borrow_mut());
        let port = ports.get_mut(&address);
        let port = port.ok_or(io::ErrorKind::ConnectionRefused)?;
        let id = ends.len();
        let local = SocketAddr::new(own, 50_000 + (id / 2 % 15_000) as u16);
        ends.push(End::new(process.id, local, address));
        ends.push(End::new(port.process, address, local));
        port.waiting.push_back(id + 1);
        port.acceptor.take().into_iter().for_each(Waker::wake);
        Ok(Arc::new(Socket(id)))
    }

    fn delay(&self) -> Duration {
        let most = if self.world.one_in(200) { 30_000 } else { 400 };
        Duration::from_micros(self.world.draw(50..most))
    }

    fn is_cut(&self, from: IpAddr, to: IpAddr, shard: Option<u8>) -> bool {
        self.cuts.borrow().iter().any(|cut| {
            (cut.hosts == [from, to] || cut.hosts == [to, from])
                && (cut.shard.is_none() || cut.shard == shard)
        })
    }

    fn reaches(&self, from: IpAddr, to: IpAddr, shard: Option<u8>) -> bool {
        !self.is_cut(from, to, shard) && !self.without_power.borrow().contains(&to)
    }

    fn send_resets(&self) {
        for end in self.ends.borrow_mut().iter_mut() {
            if end.awaits_reset
                && end.state == State::Open
                && self.reaches(end.local.ip(), end.peer.ip(), end.shard)
            {
                end.state = State::Reset;
                end.reader.take().into_iter().for_each(Waker::wake);
            }
        }
    }

    fn read(&self, id: usize, context: &Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let end = &mut self.ends.borrow_mut()[id];
        if end.state != State::Open {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        let is_cut = self.is_cut(end.local.ip(), end.peer.ip(), end.shard);
        match end.incoming.front_mut().filter(|_| !is_cut) {
            None => end.reader = Some(context.waker().clone()),
            Some((due, _)) if *due > self.world.now() => {
                self.world.wake_at(*due, context.waker().clone());
            }
            Some((_, piece)) => {
                let count = piece.len().min(buffer.len());
                buffer[..count].copy_from_slice(&piece[..count]);
                piece.drain(..count);
                if count > 0 && piece.is_empty() {
                    end.incoming.pop_front();
                }
                return Poll::Ready(Ok(count));
            }
        }
        Poll::Pending
    }

    /// No bytes end the stream.
    fn write(&self, id: usize, bytes: &[u8]) -> io::Result<usize> {
        let mut ends = self.ends.borrow_mut();
        let [own, peer] = ends.get_disjoint_mut([id, id ^ 1]).unwrap();
        if own.state != State::Open || own.has_ended_output {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        own.has_ended_output = bytes.is_empty();
        if let Some(&[shard]) = bytes.strip_prefix(REPLICA_PREAMBLE) {
            (own.shard, peer.shard) = (Some(shard), Some(shard));
        }
        match peer.state {
            State::Open => {
                let due = self.world.now() + self.delay();
                peer.incoming.push_back((due, bytes.to_vec()));
                if let Some(reader) = peer.reader.take() {
                    self.world.wake_at(due, reader);
                }
            }
            State::Vanished => {
                own.awaits_reset = true;
                drop(ends);
                self.send_resets();
            }
            State::Closed | State::Reset => {}
        }
        Ok(bytes.len())
    }

    fn close(&self, id: usize) {
        let _is_closed_already = self.write(id, &[]);
        let mut ends = self.ends.borrow_mut();
        let [own, peer] = ends.get_disjoint_mut([id, id ^ 1]).unwrap();
        if own.state == State::Open {
            own.state = State::Closed;
            if self.is_cut(own.local.ip(), own.peer.ip(), own.shard) {
                peer.incoming.retain(|(_, piece)| piece.is_empty());
            }
        }
        own.incoming.clear();
    }
}

impl End {
    fn new(process: u64, local: SocketAddr, peer: SocketAddr) -> Self {
        Self {
            process,
            local,
            peer,
            shard: None,
            state: State::Open,
            incoming: VecDeque::new(),
            reader: None,
            has_ended_output: false,
            awaits_reset: false,
        }
    }
}

/// Its address, and its process.
#[derive(Debug)]
struct Listener(SocketAddr, u64);

impl BackendListener for Listener {
    fn local_addr(&self) -> SocketAddr {
        self.0
    }

    fn poll_accept(&self, context: &Context<'_>) -> Poll<io::Result<Arc<dyn BackendSocket>>> {
        let network = Network::current();
        let mut ports = network.ports.borrow_mut();
        let port = ports.get_mut(&self.0).expect("the port is open");
        port.acceptor = Some(context.waker().clone());
        match port.waiting.pop_front() {
            Some(id) => Poll::Ready(Ok(Arc::new(Socket(id)))),
            None => Poll::Pending,
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Some(network) = CURRENT.with_borrow(Clone::clone) else {
            return;
        };
        let mut ports = network.ports.borrow_mut();
        if ports.get(&self.0).is_some_and(|it| it.process == self.1) {
            let port = ports.remove(&self.0).unwrap();
            port.waiting.into_iter().for_each(|id| network.close(id));
        }
    }
}

/// The place of its end.
#[derive(Debug)]
struct Socket(usize);

impl BackendSocket for Socket {
    fn local_addr(&self) -> SocketAddr {
        Network::current().ends.borrow()[self.0].local
    }

    fn peer_addr(&self) -> SocketAddr {
        Network::current().ends.borrow()[self.0].peer
    }

    fn poll_read(&self, context: &Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        Network::current().read(self.0, context, buffer)
    }

    fn poll_write(&self, _: &Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(match bytes {
            [] => Ok(0),
            _ => Network::current().write(self.0, bytes),
        })
    }

    fn end_output(&self) -> io::Result<()> {
        Network::current().write(self.0, &[]).map(drop)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(network) = CURRENT.with_borrow(Clone::clone) {
            network.close(self.0);
        }
    }
}
