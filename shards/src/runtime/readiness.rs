//! Tells a core's sockets when to try again, from one epoll set.
//!
//! glommio would put a poll on the ring for every read. The kernel completes each by interrupting
//! this core, which on a virtual machine costs both the peer and us more than the request does.
//! Here the ring polls only the set, and only once this core has run out of work.
//!
//! - Events are edge-triggered: a direction counts as ready until its user has found it exhausted.
//! - Keys never go stale, because events are handed out in the step that fetches them.

use std::cell::{Cell, RefCell};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use slab::Slab;

const EVENTS_PER_TURN: usize = 256;
/// No socket has this key.
const INTERRUPT: u64 = u64::MAX;
/// After any of these, a short read no longer shows that the next would find nothing.
const IRREGULAR: EventFlags = EventFlags::RDHUP
    .union(EventFlags::HUP)
    .union(EventFlags::ERR)
    .union(EventFlags::PRI);

thread_local! {
    static SET: RefCell<Weak<SocketSet>> = const { RefCell::new(Weak::new()) };
}

pub(super) struct SocketSet {
    epoll: OwnedFd,
    sockets: RefCell<Slab<Rc<Readiness>>>,
}

#[derive(Default)]
pub(super) struct Readiness {
    pub read: Direction,
    pub write: Direction,
    is_irregular: Cell<bool>,
}

#[derive(Default)]
pub(super) struct Direction {
    is_exhausted: Cell<bool>,
    waiter: Cell<Option<Waker>>,
}

/// A socket's place in this core's set.
pub(super) struct Place(Rc<SocketSet>, usize);

impl SocketSet {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            sockets: RefCell::default(),
        })
    }

    /// Makes this the set of this core, for as long as the result is held.
    pub fn install(self) -> Rc<Self> {
        let set = Rc::new(self);
        SET.set(Rc::downgrade(&set));
        set
    }

    /// Makes each write to `eventfd` end a [wait](Self::wait_for_events). That does not count as news.
    pub fn add_interrupt(&self, eventfd: BorrowedFd<'_>) -> io::Result<()> {
        let (key, flags) = (
            EventData::new_u64(INTERRUPT),
            EventFlags::IN | EventFlags::ET,
        );
        Ok(epoll::add(&self.epoll, eventfd, key, flags)?)
    }

    /// Wakes the tasks whose sockets have news, and says whether there was any.
    pub fn hand_out_events(&self) -> bool {
        self.wait_for_events(Duration::ZERO)
    }

    /// The same, after sleeping for up to `time` while there is none. A signal ends the sleep too.
    #[inline]
    pub fn wait_for_events(&self, time: Duration) -> bool {
        let time = Timespec {
            tv_sec: time.as_secs() as _,
            tv_nsec: time.subsec_nanos() as _,
        };
        let mut events = [MaybeUninit::<Event>::uninit(); EVENTS_PER_TURN];
        let fetch = epoll::wait(&self.epoll, &mut events, Some(&time));
        // Only a signal can make that fail, and the events then stay for the next turn.
        let events = fetch.map_or(&[][..], |(fetched, _)| fetched);
        let mut had_news = false;
        for &Event { flags, data, .. } in events {
            if data.u64() == INTERRUPT {
                continue;
            }
            had_news = true;
            let socket = self.sockets.borrow()[data.u64() as usize].clone();
            if flags.intersects(IRREGULAR) {
                socket.is_irregular.set(true);
            }
            if flags.intersects(EventFlags::IN | IRREGULAR) {
                socket.read.refresh();
            }
            if flags.intersects(EventFlags::OUT | EventFlags::HUP | EventFlags::ERR) {
                socket.write.refresh();
            }
        }
        had_news
    }
}

/// Readable while there are events.
impl AsFd for SocketSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Readiness {
    /// A read has left part of its buffer unfilled. That saves asking the socket again.
    pub fn note_short_read(&self) {
        if !self.is_irregular.get() {
            self.read.exhaust();
        }
    }
}

impl Direction {
    pub fn exhaust(&self) {
        self.is_exhausted.set(true);
    }

    /// Only the task that asked last is woken.
    pub fn poll(&self, context: &Context<'_>) -> Poll<()> {
        if !self.is_exhausted.get() {
            return Poll::Ready(());
        }
        let known = self.waiter.take();
        let known = known.filter(|waker| waker.will_wake(context.waker()));
        self.waiter
            .set(known.or_else(|| Some(context.waker().clone())));
        Poll::Pending
    }

    fn refresh(&self) {
        self.is_exhausted.set(false);
        if let Some(waiter) = self.waiter.take() {
            waiter.wake();
        }
    }
}

impl Place {
    /// Whatever the socket is ready for already is reported too.
    pub fn take(socket: BorrowedFd<'_>, readiness: Rc<Readiness>) -> io::Result<Self> {
        let set = SET.with_borrow(Weak::upgrade);
        let set = set.expect("sockets are used only on an executor");
        let key = set.sockets.borrow().vacant_key();
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET | IRREGULAR;
        epoll::add(&set.epoll, socket, EventData::new_u64(key as u64), flags)?;
        set.sockets.borrow_mut().insert(readiness);
        Ok(Self(set, key))
    }

    /// Closing the socket would not do this while another descriptor of it is open.
    pub fn leave(self, socket: BorrowedFd<'_>) {
        let Self(set, key) = self;
        // If the set keeps the socket, its key must stay valid.
        if epoll::delete(&set.epoll, socket).is_ok() {
            let _dropped_after_the_borrow = set.sockets.borrow_mut().remove(key);
        }
    }
}
