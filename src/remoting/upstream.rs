//! One client's connection to a leader. Requests and answers pass as they are, under the client's own numbers.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corestage_shards::replica::MemberId;
use corestage_shards::runtime;
use corestage_shards::signal::Signal;
use futures_lite::future::or;

use super::forwarder::Incoming;
use super::table::Place;
use super::{Remoting, pop, pull};
use crate::model::ErrorKind;
use crate::net::{Client, Connection, ConnectionPermit, Flow, Responder, SMALL_BYTES, Service};
use crate::protocol::{Frame, Refusal, Request, RequestCode, Response};
use crate::replication::{HAND_OVER_PATIENCE, HOLD_MAX, Onward, Replication};

/// With this much on its way to the leader, the client is not read.
const UNSENT_BYTES_MAX: usize = 256 << 10;
/// Longer than the leader waits for a client's answer.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct Upstream {
    pub leader: MemberId,
    pub opened: Instant,
    to_client: Rc<Connection>,
    to_leader: OnceCell<Client>,
    /// By the client's number, and then by the order of sending, since a client may repeat a number.
    pending: RefCell<BTreeMap<(i32, u64), Pending>>,
    held: RefCell<Vec<Pending>>,
    sent: Cell<u64>,
    answered: Signal,
    _counted: (Rc<()>, ConnectionPermit),
}

/// A request that the leader has yet to answer, by what becomes of it if the leader never does.
enum Pending {
    Again(Box<Incoming>),
    Once(Responder),
    Pull(Responder, i64),
    Pop(Responder, RequestCode),
    /// The client has had its answer long ago.
    Replayed,
}

impl Upstream {
    pub fn open(remoting: &Remoting, to_client: &Rc<Connection>, onward: Onward) -> Rc<Self> {
        let upstream = Rc::new(Self {
            leader: onward.leader,
            opened: Instant::now(),
            to_client: to_client.clone(),
            to_leader: OnceCell::new(),
            pending: RefCell::default(),
            held: RefCell::default(),
            sent: Cell::new(0),
            answered: Signal::default(),
            _counted: (remoting.upstreams.clone(), onward.permit),
        });
        let (ends, memory) = (
            (to_client.peer(), to_client.local()),
            remoting.upstream_memory.clone(),
        );
        upstream
            .to_leader
            .get_or_init(|| Client::over(onward.stream, ends, memory, upstream.clone()));
        upstream
    }

    pub fn connection(&self) -> &Connection {
        self.to_leader.get().expect("it is set at the opening")
    }

    pub fn send(self: &Rc<Self>, request: Incoming) -> Flow {
        let opaque = self.pass_on(&request.frame);
        self.pending
            .borrow_mut()
            .insert(opaque, Pending::of(request));
        if self.connection().unsent_bytes() < UNSENT_BYTES_MAX {
            return Flow::Continue;
        }
        let own = self.clone();
        Flow::pause(async move { own.connection().flushed().await })
    }

    /// Tells the leader what an earlier one was told, and waits until it knows.
    pub async fn replay(&self, heartbeat: &Frame) {
        let opaque = self.pass_on(heartbeat);
        self.pending.borrow_mut().insert(opaque, Pending::Replayed);
        let known = self.settled(|it| !matches!(it, Pending::Replayed));
        runtime::timeout(HAND_OVER_PATIENCE, known).await;
    }

    pub async fn pops_answered(&self) {
        self.settled(|it| !matches!(it, Pending::Pop(..))).await;
    }

    /// Closes the connection of a client that has gone, once the leader has taken its last requests.
    pub async fn finish(&self) {
        let taken = self.settled(|it| matches!(it, Pending::Pull(..) | Pending::Pop(..)));
        runtime::timeout(HOLD_MAX, taken).await;
        self.connection().close();
    }

    /// Keeps a long poll from the leader, until it is ended.
    pub fn hold(&self, poll: Incoming) {
        self.held.borrow_mut().push(Pending::of(poll));
    }

    /// Has the clients of the long polls ask again.
    pub fn end_long_polls(&self) {
        self.held
            .take()
            .into_iter()
            .for_each(|it| drop(it.give_up()));
        let is_poll = |_: &_, it: &mut Pending| matches!(it, Pending::Pull(..) | Pending::Pop(..));
        let polls = Vec::from_iter(self.pending.borrow_mut().extract_if(.., is_poll));
        polls.into_iter().for_each(|(_, poll)| drop(poll.give_up()));
    }

    /// Closes the connection once a former leader has answered what it has. Gives what is to be sent again, in order.
    pub async fn close(&self, replication: &Rc<Replication>) -> Vec<Incoming> {
        // One that is alive may be holding a send, and would pass it on after the client's next.
        let given_up = async {
            let half = HAND_OVER_PATIENCE / 2;
            runtime::sleep(half).await;
            if runtime::timeout(half, replication.is_answering(self.leader)).await == Some(true) {
                runtime::sleep(HOLD_MAX).await;
            }
        };
        // Only a pull can stay parked there.
        or(self.settled(|it| matches!(it, Pending::Pull(..))), given_up).await;
        self.connection().close();
        self.end_long_polls();
        let mut pending = Vec::from_iter(self.pending.take());
        pending.sort_by_key(|((_, order), _)| *order);
        Vec::from_iter(pending.into_iter().filter_map(|(_, it)| it.give_up()))
    }

    fn pass_on(&self, request: &Frame) -> (i32, u64) {
        // Whoever closes this finds the request among the pending ones.
        let _has_closed = self.connection().pass_on(request);
        (request.opaque(), self.sent.replace(self.sent.get() + 1))
    }

    async fn settled(&self, may_stay: fn(&Pending) -> bool) {
        let is_settled =
            || self.connection().is_closed() || self.pending.borrow().values().all(may_stay);
        self.answered.until(is_settled).await;
    }
}

impl Service for Upstream {
    /// The leader's calls go to the client under numbers of this member's.
    fn handle(self: &Rc<Self>, call: Frame, responder: Responder) -> Flow {
        let request = Request::new(call.request_code()).with_content_of(&call);
        let client = self.to_client.clone();
        if call.is_one_way() {
            let _has_closed = client.send_one_way(&request);
            return Flow::pause(async move { client.decongested().await });
        }
        runtime::spawn(async move {
            let answer = client.call(&request, CALL_TIMEOUT).await;
            let copy = |it: Frame| {
                Response::new(it.response_code())
                    .remark(it.remark())
                    .with_content_of(&it)
            };
            responder.send(answer.map(copy).map_err(Refusal::system_error));
        });
        Flow::Continue
    }

    async fn answered(self: &Rc<Self>, answer: Frame) {
        let is_large = answer.frame_bytes() >= SMALL_BYTES;
        let _turn = match is_large {
            true => self.to_client.room_for_reply(answer.frame_bytes()).await,
            false => None,
        };
        let (mut pending, opaque) = (self.pending.take(), answer.opaque());
        let first = pending
            .extract_if((opaque, 0)..=(opaque, u64::MAX), |_, _| true)
            .next();
        self.pending.replace(pending);
        match first.map(|it| it.1) {
            Some(Pending::Again(request)) => request.responder.send(answer),
            Some(Pending::Once(it) | Pending::Pull(it, _) | Pending::Pop(it, _)) => it.send(answer),
            Some(Pending::Replayed) | None => drop(answer),
        }
        drop(_turn);
        self.answered.notify();
        self.to_client.decongested().await;
    }

    fn closed(self: &Rc<Self>, _: &Rc<Connection>) {
        self.answered.notify();
    }
}

impl Pending {
    fn of(mut request: Incoming) -> Self {
        if matches!(request.row.place, Place::Pull | Place::Pop) {
            // The leader bounds these.
            request.responder.park();
        }
        let (frame, code) = (&request.frame, request.frame.request_code());
        match request.row.place {
            Place::MasterOnce => Self::Once(request.responder),
            Place::Pull => {
                let offset = frame.required("queueOffset").unwrap_or(0);
                Self::Pull(request.responder, offset)
            }
            Place::Pop => Self::Pop(request.responder, code),
            _ => Self::Again(Box::new(request)),
        }
    }

    fn give_up(self) -> Option<Incoming> {
        match self {
            Self::Again(request) => return Some(*request),
            Self::Once(responder) => responder.send(Refusal::from(ErrorKind::Unavailable.because(
                "the group's leader was lost before it answered, and may or may not have done this",
            ))),
            Self::Pull(responder, offset) => responder.send(pull::nothing(offset)),
            Self::Pop(responder, RequestCode::NOTIFICATION) => {
                responder.send(pop::notification(false))
            }
            Self::Pop(responder, _) => responder.send(pop::NOTHING),
            Self::Replayed => {}
        }
        None
    }
}

/// Answers a pull or a pop that it has found nothing.
pub(super) fn end_long_poll(request: Incoming) {
    drop(Pending::of(request).give_up());
}
