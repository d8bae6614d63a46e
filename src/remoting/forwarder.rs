//! What a Raft member does with a connection's requests while another member leads.
//!
//! - They go to the leader in their order. After a change, the next leader gets none until the last has answered, or counts as hung.
//! - During an election they are held. If no leader can be had, this member answers as a slave would.
//! - Java consumers send heartbeats to every member. Only a connection that uses this member as its master is passed on, and
//!   each new leader is then given its last heartbeat.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::pending;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corestage_shards::runtime;
use corestage_shards::signal::{Semaphore, Signal};
use futures_lite::future::or;
use futures_util::future::join_all;

use super::dispatch::answer;
use super::table::{Handler, Place, Row};
use super::upstream::{Upstream, end_long_poll};
use super::{Remoting, pull};
use crate::auth::Principal;
use crate::config::Part;
use crate::net::{Connection, Flow, Responder};
use crate::protocol::{Frame, RequestCode};
use crate::replication::{ClientPort, Forwarded, HAND_OVER_PATIENCE, Replication};
use crate::router::Serving;

/// How long a connection counts as using this member as its master.
const USE_TIME: Duration = Duration::from_secs(120);
/// A larger heartbeat is not kept, and the next leader waits for the client's next one.
const HEARTBEAT_BYTES_MAX: usize = 64 << 10;
/// Keeps a client from asking in a loop, while two members disagree about the leader.
const MISDIRECTED_PAUSE: Duration = Duration::from_millis(20);

/// A request that has been authenticated.
pub(super) struct Incoming {
    pub row: Row,
    pub who: Principal,
    pub frame: Frame,
    pub responder: Responder,
}

pub(super) struct Forwarder {
    remoting: Rc<Remoting>,
    connection: Rc<Connection>,
    last_use: Cell<Option<Instant>>,
    heartbeat: RefCell<Option<(Frame, Instant)>>,
    upstream: RefCell<Option<Rc<Upstream>>>,
    /// Held while the upstream is replaced.
    turn: Semaphore,
    is_in_turn: Cell<bool>,
    /// Since when no leader has been found.
    waiting_since: Cell<Option<Instant>>,
    is_forgotten: Cell<bool>,
    /// An upstream has been opened, or the connection forgotten.
    changed: Signal,
}

impl Remoting {
    /// False for nearly all requests of a leader, and for all of any other kind of broker.
    #[inline]
    pub(super) fn may_forward(&self, place: Place) -> bool {
        let role = &self.router.role;
        role.part == Part::Member
            && (role.serving() != Serving::Here
                || place == Place::Both
                || Rc::strong_count(&self.upstreams) > 1)
    }

    #[inline(never)]
    pub(super) fn direct(self: &Rc<Self>, request: Incoming) -> Flow {
        let connection = request.responder.connection();
        let known = self.forwarders.borrow().get(&connection.id()).cloned();
        let uses_master = match request.row.place {
            Place::Here => return self.serve_here(request),
            Place::Both => {
                let forwarder = known.unwrap_or_else(|| Forwarder::start(self, connection));
                return forwarder.change_groups(request);
            }
            Place::Copy => false,
            Place::Pull => !pull::means_this_replica(self, &request.frame, connection),
            Place::Master | Place::MasterOnce | Place::Pop => true,
        };
        let is_idle = known.is_none() && self.router.role.serving() == Serving::Here;
        if is_idle || !(uses_master || known.as_ref().is_some_and(|it| it.is_in_use())) {
            return self.serve_here(request);
        }
        let forwarder = known.unwrap_or_else(|| Forwarder::start(self, connection));
        if uses_master {
            forwarder.last_use.set(Some(Instant::now()));
        }
        forwarder.forward(request)
    }

    /// Whether this core has requests in progress, apart from those that are held.
    pub(super) fn is_busy(&self) -> bool {
        self.server().requests_in_flight() >= Rc::strong_count(&self.held)
    }

    /// Ends each connection that is being forwarded. Behind a stable address its client is still busy, and loses a request that
    /// crosses the reset. So each ends at a quiet moment of its own, if one comes.
    pub(super) async fn end_forwarded(&self) {
        let forwarders = BTreeMap::from_iter(self.forwarders.borrow().clone());
        join_all(forwarders.values().map(|it| it.end())).await;
    }

    fn serve_here(self: &Rc<Self>, request: Incoming) -> Flow {
        self.serve(
            request.row.handler,
            request.who,
            request.frame,
            request.responder,
        )
    }
}

impl Forwarder {
    fn start(remoting: &Rc<Remoting>, connection: &Rc<Connection>) -> Rc<Self> {
        let forwarder = Rc::new(Self {
            remoting: remoting.clone(),
            connection: connection.clone(),
            last_use: Cell::new(None),
            heartbeat: RefCell::default(),
            upstream: RefCell::default(),
            turn: Semaphore::new(1),
            is_in_turn: Cell::new(false),
            waiting_since: Cell::new(None),
            is_forgotten: Cell::new(false),
            changed: Signal::default(),
        });
        remoting
            .forwarders
            .borrow_mut()
            .insert(connection.id(), forwarder.clone());
        runtime::spawn(forwarder.clone().follow_leader());
        forwarder
    }

    fn is_in_use(&self) -> bool {
        self.last_use
            .get()
            .is_some_and(|it| it.elapsed() < USE_TIME)
    }

    fn upstream(&self) -> Option<Rc<Upstream>> {
        self.upstream.borrow().clone()
    }

    fn serving(&self) -> Serving {
        self.remoting.router.role.serving()
    }

    fn is_current(&self, upstream: &Upstream) -> bool {
        self.serving() == Serving::Leader(upstream.leader) && !upstream.connection().is_closed()
    }

    fn forward(self: &Rc<Self>, request: Incoming) -> Flow {
        let is_free = !self.is_in_turn.get() && self.turn.waiting() == 0;
        match self.upstream() {
            None if is_free && self.serving() == Serving::Here => self.remoting.serve_here(request),
            Some(upstream) if is_free && self.is_current(&upstream) => {
                self.send(&upstream, request)
            }
            _ => {
                let (own, held) = (self.clone(), self.remoting.held.clone());
                Flow::pause(async move {
                    let upstream = own.renew(true).await;
                    drop(held);
                    own.place(upstream, request).finish().await;
                })
            }
        }
    }

    fn place(&self, upstream: Option<Rc<Upstream>>, request: Incoming) -> Flow {
        match upstream {
            Some(upstream) => self.send(&upstream, request),
            None => self.remoting.serve_here(request),
        }
    }

    fn send(&self, upstream: &Rc<Upstream>, request: Incoming) -> Flow {
        match request.row.place {
            Place::Pull | Place::Pop if self.remoting.is_ending.get() => upstream.hold(request),
            // The member before is about to close this connection, and would drop what the pop had leased by then.
            Place::Pop
                if self.connection.hops() > 0 && upstream.opened.elapsed() < HAND_OVER_PATIENCE =>
            {
                runtime::spawn(async move {
                    runtime::sleep(MISDIRECTED_PAUSE).await;
                    end_long_poll(request);
                })
            }
            _ => return upstream.send(request),
        }
        Flow::Continue
    }

    /// Takes a heartbeat or an unregistration, here and then on the leader.
    fn change_groups(self: &Rc<Self>, request: Incoming) -> Flow {
        let (own, Handler::Task(_, task)) = (self.clone(), request.row.handler) else {
            return self.remoting.serve_here(request);
        };
        let is_kept = request.frame.request_code() == RequestCode::HEART_BEAT
            && request.frame.frame_bytes() <= HEARTBEAT_BYTES_MAX;
        let kept = is_kept.then(|| (request.frame.detached(), Instant::now()));
        if self.serving() == Serving::Here && self.upstream().is_none() && !self.is_in_turn.get() {
            self.last_use.set(Some(Instant::now()));
            self.heartbeat.replace(kept);
            return self.remoting.serve_here(request);
        }
        self.heartbeat.take();
        Flow::pause(async move {
            let (remoting, broker) = (&own.remoting, &own.remoting.broker);
            let call = remoting.call(request.who.clone(), request.frame.clone(), &own.connection);
            let session = call.session.clone();
            let here = async { task(broker, call)?.await }.await;
            // Producers send heartbeats only to a master.
            if is_kept && here.is_ok() && !broker.is_consumer(&session) {
                own.last_use.set(Some(Instant::now()));
            }
            if own.is_in_use() {
                own.forward(request).finish().await;
            } else {
                own.renew(false).await;
                answer(request.responder, here);
            }
            own.heartbeat.replace(kept);
        })
    }

    /// Ends an upstream that is of no more use, and opens one if that `is_wanted` and there is a leader to be had.
    async fn renew(&self, is_wanted: bool) -> Option<Rc<Upstream>> {
        let _turn = self.turn.acquire().await;
        self.is_in_turn.set(true);
        let upstream = self.replace_upstream(is_wanted).await;
        self.is_in_turn.set(false);
        upstream
    }

    async fn replace_upstream(&self, is_wanted: bool) -> Option<Rc<Upstream>> {
        let since = self.waiting_since.get().unwrap_or_else(Instant::now);
        let (old, mut unanswered) = (self.upstream(), Vec::new());
        if let Some(old) = &old {
            if self.is_current(old) && self.is_in_use() {
                return Some(old.clone());
            }
            unanswered = old.close(&self.remoting.router.service()).await;
            self.upstream.take();
        }
        let new = match is_wanted || !unanswered.is_empty() {
            true => self.open(since).await,
            false => None,
        };
        for request in unanswered {
            // A leader that closes the connection because of a request must not get it again and again.
            let is_same =
                |it: &Rc<Upstream>| old.as_ref().is_some_and(|old| old.leader == it.leader);
            self.place(new.clone().filter(|it| !is_same(it)), request)
                .finish()
                .await;
        }
        new
    }

    async fn open(&self, waiting_since: Instant) -> Option<Rc<Upstream>> {
        let (remoting, connection) = (&self.remoting, &self.connection);
        let config = remoting.router.config();
        let client = Forwarded {
            port: match connection.local().port() == config.listen_port {
                true => ClientPort::Remoting,
                false => ClientPort::Vip,
            },
            client: connection.peer(),
            hops: connection.hops(),
        };
        let replication = remoting.router.service::<Replication>();
        let found = replication.find_leader(client, waiting_since).await;
        let has_failed = found.is_none() && self.serving() != Serving::Here;
        self.waiting_since.set(has_failed.then_some(waiting_since));
        let upstream = Upstream::open(remoting, connection, found?);
        self.upstream.replace(Some(upstream.clone()));
        self.changed.notify();
        let heartbeat = self.heartbeat.borrow().clone();
        if let Some((frame, _)) =
            heartbeat.filter(|it| it.1.elapsed() < config.channel_expired_timeout)
        {
            upstream.replay(&frame).await;
        }
        Some(upstream)
    }

    /// Moves a client that is not asking just now, too. It ends with the connection.
    async fn follow_leader(self: Rc<Self>) {
        let mut known = self.serving();
        while !self.connection.is_closed() {
            let lost = async {
                self.changed.until(|| self.upstream().is_some()).await;
                match self.upstream() {
                    Some(upstream) => upstream.connection().closed().await,
                    None => pending().await,
                }
            };
            let moved = self.remoting.router.role.serving_leaves(known);
            or(self.connection.closed(), or(moved, lost)).await;
            let has_moved = std::mem::replace(&mut known, self.serving()) != known;
            if has_moved && !matches!(known, Serving::Nowhere(_)) {
                self.waiting_since.take();
            }
            let is_member = self.is_in_use() && self.heartbeat.borrow().is_some();
            if !self.connection.is_closed() {
                self.renew(has_moved && is_member).await;
            }
        }
        // A client may send its last requests and hang up at once.
        self.changed.until(|| self.is_forgotten.get()).await;
        let _turn = self.turn.acquire().await;
        // A request that was served here after the close has made one anew.
        self.remoting.end_session(&self.connection);
        if let Some(upstream) = self.upstream.take() {
            upstream.finish().await;
        }
    }

    async fn end(&self) {
        let quiet = async {
            // Only the leader can end a pop, since it may be leasing messages for it just now.
            if let Some(upstream) = self.upstream() {
                upstream.pops_answered().await;
                self.connection.quiet().await;
            }
        };
        runtime::timeout(HAND_OVER_PATIENCE, quiet).await;
        if let Some(upstream) = self.upstream() {
            upstream.end_long_polls();
            self.connection.reset();
        }
    }

    /// The connection has had its last request.
    pub fn forget(&self) {
        self.is_forgotten.set(true);
        self.changed.notify();
    }
}
