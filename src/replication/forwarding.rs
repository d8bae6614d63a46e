//! The way from a member that does not lead to the one that does, for the front ends.
//!
//! - Each client's connection gets one of its own, which the leader serves as if that client had made it. So order,
//!   back-pressure, signatures and the client's address need nothing more.
//! - It goes to the replication port, since the leader takes the other member's word for who the client is.
//! - A member that is called in error passes the connection on in turn.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corestage_shards::replica::MemberId;
use corestage_shards::signal::Signal;
use corestage_shards::{ShardId, runtime};
use futures_lite::future::or;
use futures_lite::{AsyncReadExt, AsyncWriteExt};
use serde::{Deserialize, Serialize};

use super::Replication;
use super::handshake::HandshakeError;
use super::identity::Purpose;
use crate::net::{ConnectionLimit, ConnectionPermit};
use crate::router::Serving;
use crate::tls::Transport;

/// How long a request is held while there is no leader to be had. Clients give it 3 s.
pub const HOLD_MAX: Duration = Duration::from_millis(2500);
/// How long a former leader has to answer what it was sent, before it counts as hung.
pub const HAND_OVER_PATIENCE: Duration = Duration::from_secs(1);
/// What such a connection calls its shard. It may go to any core.
pub(super) const ANY_SHARD: ShardId = ShardId(u8::MAX - 1);
const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// Also once the hold has run out.
const DIAL_TIME_MIN: Duration = Duration::from_millis(500);
/// Members that disagree about the leader must not pass a connection around for ever.
const HOPS_MAX: u8 = 3;
/// The leader's word that it serves the connection.
const TAKEN: [u8; 1] = [1];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClientPort {
    Remoting,
    Vip,
    Grpc,
}

/// A client's connection, as it came to this member.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Forwarded {
    pub port: ClientPort,
    pub client: SocketAddr,
    /// How many members it has passed before.
    pub hops: u8,
}

/// A connection that another member has forwarded to this core.
pub struct Arrival {
    pub stream: Transport,
    pub forwarded: Forwarded,
    pub via: MemberId,
    pub permit: ConnectionPermit,
}

/// A client's connection to the leader.
pub struct Onward {
    pub leader: MemberId,
    pub stream: Transport,
    /// It takes a descriptor, as the client's own does.
    pub permit: ConnectionPermit,
}

struct FrontEnd {
    ports: &'static [ClientPort],
    limit: ConnectionLimit,
    serve: Box<dyn Fn(Arrival)>,
}

/// One core's.
#[derive(Default)]
pub(super) struct FrontEnds {
    open: RefCell<Vec<FrontEnd>>,
    is_closed: Cell<bool>,
    /// How often each member has said that it is stopping.
    releases: RefCell<BTreeMap<MemberId, u64>>,
    released: Signal,
}

impl Replication {
    /// Has `serve` take what other members forward to this core, within the limit on the clients' connections.
    pub fn take_forwarded(
        &self,
        ports: &'static [ClientPort],
        limit: ConnectionLimit,
        serve: impl Fn(Arrival) + 'static,
    ) {
        let serve = Box::new(serve);
        self.front_ends.open.borrow_mut().push(FrontEnd {
            ports,
            limit,
            serve,
        });
    }

    pub fn refuse_forwarded(&self) {
        self.front_ends.is_closed.set(true);
    }

    /// Connects to the leader, and waits for one if need be. `None` if this member leads, or must answer as best it can.
    ///
    /// The hold counts from `waiting_since`, so that the requests behind a held one are not held as long again.
    pub async fn find_leader(&self, client: Forwarded, waiting_since: Instant) -> Option<Onward> {
        let role = &self.router.role;
        loop {
            let serving = role.serving();
            let since = match serving {
                Serving::Here => return None,
                Serving::Leader(_) if client.hops >= HOPS_MAX => return None,
                Serving::Leader(_) => waiting_since,
                Serving::Nowhere(since) => since.min(waiting_since),
            };
            let time_left = || HOLD_MAX.saturating_sub(since.elapsed());
            let attempt = async {
                if let Serving::Leader(leader) = serving {
                    match runtime::timeout(
                        time_left().max(DIAL_TIME_MIN),
                        self.forward_to(leader, client),
                    )
                    .await
                    {
                        Some(Ok(onward)) => return Some(onward),
                        Some(Err(error)) => self
                            .warnings
                            .warn(format!("cannot forward a client to the leader: {error}")),
                        None => {}
                    }
                }
                runtime::sleep(time_left().min(REDIAL_PAUSE)).await;
                None
            };
            let changed = async {
                role.serving_leaves(serving).await;
                None
            };
            let found = or(changed, attempt).await;
            if found.is_some() || (time_left().is_zero() && role.serving() == serving) {
                return found;
            }
        }
    }

    pub async fn is_answering(&self, member: MemberId) -> bool {
        let contacts = self.contacts();
        let dial = contacts.dial_member(member, ANY_SHARD, Purpose::Probe);
        dial.await.is_ok()
    }

    /// Asks the leader to end the pops of the clients that this member forwards, and to send away those of gRPC.
    pub async fn release_forwarded(&self) {
        if let Serving::Leader(leader) = self.router.role.serving() {
            let contacts = self.contacts();
            let dial = contacts.dial_member(leader, ANY_SHARD, Purpose::Release);
            runtime::timeout(HAND_OVER_PATIENCE, dial).await;
        }
    }

    /// Resolves when `via` next asks for that.
    pub async fn released(&self, via: MemberId) {
        let count = || self.front_ends.releases.borrow().get(&via).copied();
        let before = count();
        self.front_ends.released.until(|| count() != before).await;
    }

    async fn forward_to(
        &self,
        leader: MemberId,
        client: Forwarded,
    ) -> Result<Onward, HandshakeError> {
        let permit = ConnectionLimit::new(usize::MAX, self.router.shard_count).admit();
        let permit = permit.ok_or_else(|| io::Error::from(rustix::io::Errno::MFILE))?;
        let purpose = Purpose::Forward(Forwarded {
            hops: client.hops + 1,
            ..client
        });
        let mut stream = self
            .contacts()
            .dial_member(leader, ANY_SHARD, purpose)
            .await?;
        let refused = |_| {
            HandshakeError::Refused(
                "it no longer leads, is stopping, has too many connections, or has that port closed".to_owned(),
            )
        };
        stream.read_exact(&mut [0]).await.map_err(refused)?;
        Ok(Onward {
            leader,
            stream,
            permit,
        })
    }

    /// A member cuts a gRPC connection when it learns of another leader, so only the leader may take one. Nobody tells a
    /// member that was removed who leads.
    async fn may_take_whole(&self, via: MemberId) -> bool {
        let role = &self.router.role;
        if let nowhere @ Serving::Nowhere(_) = role.serving() {
            runtime::timeout(HOLD_MAX, role.serving_leaves(nowhere)).await;
        }
        let contacts = self.contacts();
        role.serving() == Serving::Here || contacts.members.iter().any(|it| it.has_removed(via))
    }

    pub(super) async fn take_in(
        &self,
        mut stream: Transport,
        forwarded: Forwarded,
        via: MemberId,
    ) -> Result<(), HandshakeError> {
        if forwarded.port == ClientPort::Grpc && !self.may_take_whole(via).await {
            return Ok(());
        }
        let front_ends = &self.front_ends;
        let is_it =
            |it: &&FrontEnd| it.ports.contains(&forwarded.port) && !front_ends.is_closed.get();
        let Some(permit) = front_ends
            .open
            .borrow()
            .iter()
            .find(is_it)
            .and_then(|it| it.limit.admit())
        else {
            return Ok(());
        };
        stream.write_all(&TAKEN).await?;
        stream.flush().await?;
        if let Some(front_end) = front_ends.open.borrow().iter().find(is_it) {
            (front_end.serve)(Arrival {
                stream,
                forwarded,
                via,
                permit,
            });
        }
        Ok(())
    }

    pub(super) async fn release(&self, via: MemberId) {
        let note = move |it: &Rc<Self>| {
            *it.front_ends.releases.borrow_mut().entry(via).or_default() += 1;
            it.front_ends.released.notify();
        };
        self.router.ask_all(note).await;
    }
}
