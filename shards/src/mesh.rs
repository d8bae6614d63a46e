//! Runs a closure on another core and brings its answer back, without locks.
//!
//! - Every ordered pair of cores has two bounded channels, one for requests and one for replies. Replies
//!   are drained first and never wait behind a request, so two full cores cannot deadlock.
//! - Requests from one core to another run in the order they were made.
//! - What does not fit in a channel waits on the sending core, and the mesh sets no bound on that. Whoever takes
//!   work from outside does: it counts what it has in flight, or waits for [`Mesh::room`] before it takes more.
//!   The requests bound the waiting replies.
//! - Frequent requests are [gathered](Mesh::gather) into one [`Job`], which goes there and back with no allocation.
//! - A core is woken once for all that was sent to it in one turn.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::future::{Future, poll_fn};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::task::Poll;

use atomic_waker::AtomicWaker;
use rtrb::{Consumer, Producer, PushError, RingBuffer};
use slab::Slab;

use crate::runtime::{self, CoreId};
use crate::signal::{Signal, completion};

const CHANNEL_CAPACITY: usize = 1024;

type Closure<S> = Box<dyn FnOnce(&Rc<Mesh<S>>, &Rc<S>) + Send>;
type Answer = Box<dyn Any + Send>;
type Callback = Box<dyn FnOnce(Answer)>;

/// It runs on the core that it is sent to, and again on the one that it is [given back](Mesh::give_back) to.
pub trait Job<S>: Any + Send {
    fn run(self: Box<Self>, state: &Rc<S>);
}

enum Request<S> {
    Closure(Closure<S>),
    Job(Box<dyn Job<S>>),
}

enum Reply<S> {
    /// For a ticket. `None` if the [`ReplySender`] was dropped.
    Answer(usize, Option<Answer>),
    Job(Box<dyn Job<S>>),
}

/// Makes the ends of a mesh between `cores` cores, each of which has a state of type `S`.
pub fn ports<S>(cores: usize) -> Vec<Port<S>> {
    let wakeups: Arc<[Wakeup]> = (0..cores).map(|_| Wakeup::default()).collect();
    let mut ports: Vec<Port<S>> = (0..cores)
        .map(|core| Port {
            core: CoreId(core),
            wakeups: wakeups.clone(),
            outboxes: Vec::new(),
            inboxes: Vec::new(),
        })
        .collect();
    for from in 0..cores {
        for to in 0..cores {
            let capacity = if from == to { 1 } else { CHANNEL_CAPACITY };
            let (requests, request_inbox) = Channel::new(capacity);
            let (replies, reply_inbox) = Channel::new(capacity);
            ports[from].outboxes.push(Outbox {
                requests,
                replies,
                gathering: None,
                unannounced: false,
            });
            ports[to].inboxes.push(Inbox {
                requests: request_inbox,
                replies: reply_inbox,
            });
        }
    }
    ports
}

/// One core's end of the mesh, on its way to that core.
pub struct Port<S> {
    core: CoreId,
    wakeups: Arc<[Wakeup]>,
    outboxes: Vec<Outbox<S>>,
    inboxes: Vec<Inbox<S>>,
}

impl<S: 'static> Port<S> {
    /// Call this on the core's executor. The core can send at once, and answers after [`Mesh::serve`].
    pub fn open(self) -> Rc<Mesh<S>> {
        let mesh = Rc::new(Mesh {
            core: self.core,
            wakeups: self.wakeups,
            state: OnceCell::new(),
            outboxes: RefCell::new(self.outboxes),
            callbacks: RefCell::default(),
            sent: Signal::default(),
            drained: Signal::default(),
        });
        runtime::spawn(mesh.clone().pump(self.inboxes));
        mesh
    }
}

pub struct Mesh<S> {
    core: CoreId,
    wakeups: Arc<[Wakeup]>,
    state: OnceCell<Rc<S>>,
    outboxes: RefCell<Vec<Outbox<S>>>,
    callbacks: RefCell<Slab<Callback>>,
    sent: Signal,
    drained: Signal,
}

impl<S: 'static> Mesh<S> {
    /// Starts running requests against `state`. Those of other cores have waited until now.
    pub fn serve(&self, state: Rc<S>) {
        assert!(
            self.state.set(state).is_ok(),
            "core {} is served twice",
            self.core
        );
        self.wakeups[self.core.0].waker.wake();
    }

    pub fn core(&self) -> CoreId {
        self.core
    }

    pub fn cores(&self) -> impl ExactSizeIterator<Item = CoreId> + use<S> {
        (0..self.wakeups.len()).map(CoreId)
    }

    /// Runs `job` on `core`. If that is this core it runs before this returns, so hold no borrow.
    pub fn post(&self, core: CoreId, job: impl FnOnce(&Rc<S>) + Send + 'static) {
        if core == self.core {
            job(self.state());
        } else {
            self.send(core, |outbox| {
                outbox.request(Box::new(|_, state| job(state)))
            });
        }
    }

    /// Like [`post`](Self::post), and `done` runs here with whatever the job answers, at any later time.
    pub fn request<T: Send + 'static>(
        &self,
        core: CoreId,
        job: impl FnOnce(&Rc<S>, ReplySender<T>) + Send + 'static,
        done: impl FnOnce(T) + 'static,
    ) {
        if core == self.core {
            return job(self.state(), ReplySender(Some(Route::Here(Box::new(done)))));
        }
        let callback = |answer: Answer| {
            done(
                *answer
                    .downcast()
                    .expect("an answer has its callback's type"),
            )
        };
        let ticket = self.callbacks.borrow_mut().insert(Box::new(callback));
        let origin = self.core;
        let job: Closure<S> = Box::new(move |mesh, state| {
            job(
                state,
                ReplySender(Some(Route::Back {
                    mesh: mesh.clone(),
                    origin,
                    ticket,
                })),
            );
        });
        self.send(core, |outbox| outbox.request(job));
    }

    /// Adds to the last request for another `core`, if that was gathered in this turn too and `fits`, and else to a `new`
    /// one. None of the closures may use the mesh.
    pub fn gather<J: Job<S>>(
        &self,
        core: CoreId,
        fits: impl FnOnce(&J) -> bool,
        new: impl FnOnce() -> Box<J>,
        add: impl FnOnce(&mut J),
    ) {
        self.send(core, |outbox| {
            let last = outbox.gathering.as_deref_mut();
            let last = last.and_then(|job| (job as &mut dyn Any).downcast_mut::<J>());
            if let Some(job) = last.filter(|job| fits(job)) {
                return add(job);
            }
            outbox.end_gathering();
            let mut job = new();
            add(&mut job);
            outbox.gathering = Some(job);
        });
    }

    /// Sends a job back to the core that gathered it, as a reply.
    pub fn give_back(&self, core: CoreId, job: Box<dyn Job<S>>) {
        self.send(core, |outbox| outbox.replies.push(Reply::Job(job)));
    }

    /// Runs `job` on `core` and gives its result. The request is made now, not at the first poll.
    pub fn ask<T, J>(&self, core: CoreId, job: J) -> impl Future<Output = T> + use<S, T, J>
    where
        T: Send + 'static,
        J: FnOnce(&Rc<S>) -> T + Send + 'static,
    {
        let (done, answer) = completion();
        self.request(core, |state, reply| reply.answer(job(state)), done);
        answer
    }

    /// Like [`ask`](Self::ask), for a job that waits. It runs as a task of its own.
    pub fn call<T, F, J>(&self, core: CoreId, job: J) -> impl Future<Output = T> + use<S, T, F, J>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        J: FnOnce(Rc<S>) -> F + Send + 'static,
    {
        let (done, answer) = completion();
        let start = |state: &Rc<S>, reply: ReplySender<T>| {
            let work = job(state.clone());
            runtime::spawn(async move { reply.answer(work.await) });
        };
        self.request(core, start, done);
        answer
    }

    /// Whether a request for `core` would go straight into its channel.
    pub fn has_room(&self, core: CoreId) -> bool {
        self.outboxes.borrow()[core.0].requests.waiting.is_empty()
    }

    pub async fn room(&self, core: CoreId) {
        self.drained.until(|| self.has_room(core)).await;
    }

    fn state(&self) -> &Rc<S> {
        self.state
            .get()
            .expect("a core serves before it sends to itself")
    }

    fn send(&self, core: CoreId, push: impl FnOnce(&mut Outbox<S>)) {
        let outbox = &mut self.outboxes.borrow_mut()[core.0];
        push(outbox);
        outbox.unannounced = true;
        self.sent.notify();
    }

    async fn pump(self: Rc<Self>, mut inboxes: Vec<Inbox<S>>) {
        loop {
            // Registering before looking means that whatever arrives after the look wakes this task.
            let mut looked = false;
            let turn = poll_fn(|context| {
                if std::mem::replace(&mut looked, true) {
                    return Poll::Ready(());
                }
                self.wakeups[self.core.0].waker.register(context.waker());
                self.receive(&mut inboxes);
                self.announce();
                Poll::Pending
            });
            futures_lite::future::or(turn, self.sent.notified()).await;
        }
    }

    fn receive(self: &Rc<Self>, inboxes: &mut [Inbox<S>]) {
        for (inbox, sender) in inboxes.iter_mut().zip(&*self.wakeups) {
            let mut taken = drain(&mut inbox.replies, |reply| match reply {
                Reply::Answer(ticket, answer) => {
                    let callback = self.callbacks.borrow_mut().remove(ticket);
                    if let Some(answer) = answer {
                        callback(answer);
                    }
                }
                Reply::Job(job) => job.run(self.state()),
            });
            if let Some(state) = self.state.get() {
                taken += drain(&mut inbox.requests, |request| match request {
                    Request::Closure(job) => job(self, state),
                    Request::Job(job) => job.run(state),
                });
            }
            if taken > 0 {
                runtime::expect_more();
                fence(Ordering::SeqCst);
                if sender.needs_room.load(Ordering::Relaxed) {
                    sender.waker.wake();
                }
            }
        }
    }

    /// Moves waiting messages into their channels and wakes the cores that have news.
    fn announce(&self) {
        let mut outboxes = self.outboxes.borrow_mut();
        outboxes.iter_mut().for_each(Outbox::end_gathering);
        let needs_room = &self.wakeups[self.core.0].needs_room;
        if outboxes.iter().any(Outbox::is_backed_up) {
            // Pairs with the fence in `receive`: either we see the room, or the receiver sees the flag.
            needs_room.store(true, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            for outbox in outboxes.iter_mut() {
                outbox.unannounced |= outbox.replies.refill() | outbox.requests.refill();
            }
            needs_room.store(outboxes.iter().any(Outbox::is_backed_up), Ordering::Relaxed);
            self.drained.notify();
        }
        for (outbox, wakeup) in outboxes.iter_mut().zip(&*self.wakeups) {
            if std::mem::take(&mut outbox.unannounced) {
                wakeup.waker.wake();
            }
        }
    }
}

/// Takes what is in the channel now, and no more, so that a fast sender cannot hold the turn.
fn drain<T>(channel: &mut Consumer<T>, take: impl FnMut(T)) -> usize {
    let count = channel.slots();
    std::iter::from_fn(|| channel.pop().ok())
        .take(count)
        .for_each(take);
    count
}

/// Answers one request. Dropping it instead drops the caller's callback uncalled.
pub struct ReplySender<T>(Option<Route<T>>);

enum Route<T> {
    Here(Box<dyn FnOnce(T)>),
    Back {
        mesh: Rc<dyn Replies>,
        origin: CoreId,
        ticket: usize,
    },
}

impl<T: Send + 'static> ReplySender<T> {
    /// For a request from this core, the callback runs before this returns.
    pub fn answer(mut self, value: T) {
        match self.0.take() {
            Some(Route::Here(done)) => done(value),
            Some(Route::Back {
                mesh,
                origin,
                ticket,
            }) => {
                mesh.reply(origin, ticket, Some(Box::new(value)));
            }
            None => unreachable!("only this method and `drop` take the route"),
        }
    }
}

impl<T> Drop for ReplySender<T> {
    fn drop(&mut self) {
        if let Some(Route::Back {
            mesh,
            origin,
            ticket,
        }) = self.0.take()
        {
            mesh.reply(origin, ticket, None);
        }
    }
}

/// Hides the state's type from [`ReplySender`].
trait Replies {
    fn reply(&self, core: CoreId, ticket: usize, answer: Option<Answer>);
}

impl<S: 'static> Replies for Mesh<S> {
    fn reply(&self, core: CoreId, ticket: usize, answer: Option<Answer>) {
        self.send(core, |outbox| {
            outbox.replies.push(Reply::Answer(ticket, answer))
        });
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Wakeup {
    waker: AtomicWaker,
    needs_room: AtomicBool,
}

struct Inbox<S> {
    requests: Consumer<Request<S>>,
    replies: Consumer<Reply<S>>,
}

struct Outbox<S> {
    requests: Channel<Request<S>>,
    replies: Channel<Reply<S>>,
    /// The newest request, while more may be added to it.
    gathering: Option<Box<dyn Job<S>>>,
    unannounced: bool,
}

impl<S> Outbox<S> {
    fn request(&mut self, job: Closure<S>) {
        self.end_gathering();
        self.requests.push(Request::Closure(job));
    }

    fn end_gathering(&mut self) {
        if let Some(job) = self.gathering.take() {
            self.requests.push(Request::Job(job));
        }
    }

    fn is_backed_up(&self) -> bool {
        !self.requests.waiting.is_empty() || !self.replies.waiting.is_empty()
    }
}

struct Channel<T> {
    ring: Producer<T>,
    waiting: VecDeque<T>,
}

impl<T> Channel<T> {
    fn new(capacity: usize) -> (Self, Consumer<T>) {
        let (ring, consumer) = RingBuffer::new(capacity);
        (
            Self {
                ring,
                waiting: VecDeque::new(),
            },
            consumer,
        )
    }

    fn push(&mut self, message: T) {
        if !self.waiting.is_empty() {
            self.waiting.push_back(message);
        } else if let Err(PushError::Full(message)) = self.ring.push(message) {
            self.waiting.push_back(message);
        }
    }

    /// Says whether anything moved.
    fn refill(&mut self) -> bool {
        let count = self.ring.slots().min(self.waiting.len());
        for message in self.waiting.drain(..count) {
            assert!(
                self.ring.push(message).is_ok(),
                "a channel with {count} free slots is full"
            );
        }
        count > 0
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const REQUESTS: usize = 20 * CHANNEL_CAPACITY;

    #[derive(Default)]
    struct Seen {
        requests: Cell<usize>,
        peer_done: Cell<bool>,
        changed: Signal,
    }

    #[test]
    fn two_cores_that_flood_each_other_get_every_answer_in_order() {
        let flood = |port: Port<Seen>| async move {
            let (mesh, seen) = (port.open(), Rc::new(Seen::default()));
            mesh.serve(seen.clone());
            let peer = CoreId(1 - mesh.core().0);
            let count = |seen: &Rc<Seen>| seen.requests.replace(seen.requests.get() + 1);
            let answers: Vec<_> = (0..REQUESTS).map(|_| mesh.ask(peer, count)).collect();
            mesh.room(peer).await;
            for (number, answer) in answers.into_iter().enumerate() {
                assert_eq!(answer.await, number);
            }
            mesh.post(peer, |seen| {
                seen.peer_done.set(true);
                seen.changed.notify();
            });
            mesh.room(peer).await;
            runtime::yield_now().await;
            seen.changed.until(|| seen.peer_done.get()).await;
            seen.requests.get()
        };
        let launch = |port| runtime::launch("test", None, move || flood(port)).unwrap();
        let cores: Vec<_> = ports(2).into_iter().map(launch).collect();
        cores
            .into_iter()
            .for_each(|core| assert_eq!(core.join(), REQUESTS));
    }

    #[test]
    fn gathered_requests_travel_together_and_keep_their_place_among_the_others() {
        type Runs = RefCell<Vec<Vec<u8>>>;
        struct Numbers(Vec<u8>);
        impl Job<Runs> for Numbers {
            fn run(self: Box<Self>, runs: &Rc<Runs>) {
                runs.borrow_mut().push(self.0);
            }
        }
        let runs = runtime::block_on(async {
            let meshes = Vec::from_iter(ports::<Runs>(2).into_iter().map(Port::open));
            meshes.iter().for_each(|mesh| mesh.serve(Rc::default()));
            let (mesh, peer) = (&meshes[0], CoreId(1));
            let gather = |number| {
                let (fits, new) = (|it: &Numbers| it.0.len() < 3, || Box::new(Numbers(vec![])));
                mesh.gather(peer, fits, new, |it| it.0.push(number));
            };
            (1..=4).for_each(gather);
            mesh.post(peer, |runs| runs.borrow_mut().push(vec![0]));
            (5..=6).for_each(gather);
            mesh.ask(peer, |runs| runs.take()).await
        });
        assert_eq!(runs.unwrap(), [&[1, 2, 3][..], &[4], &[0], &[5, 6]]);
    }

    #[test]
    fn a_call_to_the_own_core_needs_no_channel() {
        let answer = runtime::block_on(async {
            let mesh = ports(1).remove(0).open();
            mesh.serve(Rc::new(20));
            mesh.call(CoreId(0), |state| async move { *state + 1 })
                .await
        });
        assert_eq!(answer.unwrap(), 21);
    }
}
