//! Runs tasks in an order drawn from the seed, on virtual time.
//!
//! Time passes when nothing can run, and now and then a little while something can.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeBounds;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use corestage_shards::env::LocalBoxFuture;
use fastrand::Rng;

use super::Tally;

/// How long a task that can run may be kept waiting.
const STALL_MAX: Duration = Duration::from_micros(300);
/// A run takes some thousands. This many means that something spins.
const POLLS_MAX: u64 = 3_000_000;

pub struct World {
    pub is_traced: bool,
    /// The tasks that one poll wakes line up by age, so that the order of a hash table cannot change a run.
    pub sorts_wakes: Cell<bool>,
    rng: RefCell<Rng>,
    /// One in this many polls goes to a task picked at random, and the rest to the one that woke first.
    shuffle: u64,
    now: Cell<Duration>,
    idle: Cell<Duration>,
    stall_end: Cell<Duration>,
    serial: Cell<u64>,
    polls: Cell<u64>,
    tasks: RefCell<BTreeMap<u64, Task>>,
    ready: Arc<Mutex<VecDeque<u64>>>,
    /// The owners that are paused, each with its tasks that have woken meanwhile.
    paused: RefCell<BTreeMap<u64, Vec<u64>>>,
    alarms: RefCell<BTreeMap<(Duration, u64), Waker>>,
    busy_devices: Cell<usize>,
    digest: Cell<u64>,
    tally: RefCell<Tally>,
}

struct Task {
    owner: u64,
    /// `None` while it is being polled.
    future: Option<LocalBoxFuture<'static, ()>>,
    bell: Arc<Bell>,
}

struct Bell {
    task: u64,
    rung: AtomicBool,
    ready: Arc<Mutex<VecDeque<u64>>>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        if !self.rung.swap(true, Ordering::Relaxed) {
            self.ready.lock().unwrap().push_back(self.task);
        }
    }
}

impl World {
    pub fn new(seed: u64, is_traced: bool) -> Rc<Self> {
        let mut rng = Rng::with_seed(xxhash_rust::xxh3::xxh3_64(&seed.to_be_bytes()));
        Rc::new(Self {
            is_traced,
            sorts_wakes: Cell::new(false),
            shuffle: [1, 1, 4, 50][rng.u32(..4) as usize],
            rng: RefCell::new(rng),
            now: Cell::default(),
            idle: Cell::default(),
            stall_end: Cell::default(),
            serial: Cell::default(),
            polls: Cell::default(),
            tasks: RefCell::default(),
            ready: Arc::default(),
            paused: RefCell::default(),
            alarms: RefCell::default(),
            busy_devices: Cell::default(),
            digest: Cell::default(),
            tally: RefCell::default(),
        })
    }

    pub fn draw(&self, range: impl RangeBounds<u64>) -> u64 {
        self.rng.borrow_mut().u64(range)
    }

    pub fn below(&self, bound: usize) -> usize {
        self.draw(..bound as u64) as usize
    }

    pub fn one_in(&self, chances: u64) -> bool {
        self.draw(..chances) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn pick_any<T>(&self, choices: impl Iterator<Item = T>) -> Option<T> {
        let mut choices: Vec<T> = choices.collect();
        (!choices.is_empty()).then(|| choices.swap_remove(self.below(choices.len())))
    }

    pub fn noise(&self, bytes: usize) -> Vec<u8> {
        let mut noise = vec![0; bytes];
        self.rng.borrow_mut().fill(&mut noise);
        noise
    }

    pub fn now(&self) -> Duration {
        self.now.get()
    }

    /// The time that has passed with no task able to run and no device at work. A deadline that is
    /// measured by this holds however slow the disk is.
    pub fn idle(&self) -> Duration {
        self.idle.get()
    }

    pub fn count(&self, what: &'static str) {
        self.count_many(what, 1);
    }

    pub fn count_many(&self, what: &'static str, count: u64) {
        self.tally.borrow_mut().add(what, count);
    }

    /// Makes `value` part of the digest.
    pub fn absorb(&self, value: u64) {
        let mixed = self.digest.get().rotate_left(23) ^ value;
        self.digest.set(mixed.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    }

    /// A digest of every poll and every byte written so far, and the counts.
    pub fn outcome(&self) -> (u64, Tally) {
        (self.digest.get(), self.tally.borrow().clone())
    }

    pub fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    pub fn spawn(&self, owner: u64, future: LocalBoxFuture<'static, ()>, at_once: bool) {
        let bell = Arc::new(Bell {
            task: self.next_serial(),
            rung: AtomicBool::new(false),
            ready: self.ready.clone(),
        });
        let task = Task {
            owner,
            future: Some(future),
            bell: bell.clone(),
        };
        self.tasks.borrow_mut().insert(bell.task, task);
        if at_once {
            self.poll(bell.task)
        } else {
            bell.wake()
        }
    }

    pub(super) fn pause(&self, owner: u64) {
        self.paused.borrow_mut().entry(owner).or_default();
    }

    pub(super) fn resume(&self, owner: u64) {
        let woken = self.paused.borrow_mut().remove(&owner);
        self.ready.lock().unwrap().extend(woken.unwrap_or_default());
    }

    /// Drops the tasks of `owner` where they stand.
    pub fn kill(&self, owner: u64) {
        let (killed, kept): (BTreeMap<_, _>, _) = self
            .tasks
            .take()
            .into_iter()
            .partition(|(_, task)| task.owner == owner);
        self.tasks.replace(kept);
        drop(killed);
    }

    /// Runs until `is_done`, which is asked between any two polls. False if `time` passes first.
    pub fn run_until(&self, time: Duration, mut is_done: impl FnMut() -> bool) -> bool {
        let deadline = self.now() + time;
        while !is_done() {
            let next_alarm = self.alarms.borrow().first_key_value().map(|(key, _)| key.0);
            let ready = self.ready.lock().unwrap().len();
            if ready == 0 {
                let until = next_alarm
                    .map_or(deadline, |at| at.min(deadline))
                    .max(self.now());
                if self.busy_devices.get() == 0 {
                    self.idle.set(self.idle() + (until - self.now()));
                }
                self.stall_end.set(until + STALL_MAX);
                self.advance(until);
                if next_alarm.is_none_or(|at| at > deadline) {
                    return is_done();
                }
            } else if let Some(at) =
                next_alarm.filter(|&at| at <= self.stall_end.get() && self.one_in(8))
            {
                self.advance(at);
            } else {
                let place = if self.one_in(self.shuffle) {
                    self.below(ready)
                } else {
                    0
                };
                let task = self.ready.lock().unwrap().remove(place).unwrap();
                self.poll(task);
                if self.sorts_wakes.get() {
                    let mut line = self.ready.lock().unwrap();
                    if line.len() > ready {
                        line.make_contiguous()[ready - 1..].sort_unstable();
                    }
                }
            }
        }
        true
    }

    fn advance(&self, to: Duration) {
        self.now.set(self.now().max(to));
        let mut alarms = self.alarms.borrow_mut();
        while let Some(alarm) = alarms.first_entry().filter(|alarm| alarm.key().0 <= to) {
            alarm.remove().wake();
        }
    }

    fn poll(&self, id: u64) {
        if let Some(task) = self.tasks.borrow().get(&id)
            && let Some(woken) = self.paused.borrow_mut().get_mut(&task.owner)
        {
            return woken.push(id);
        }
        let take = |task: &mut Task| Some((task.future.take()?, task.bell.clone()));
        let Some((mut future, bell)) = self.tasks.borrow_mut().get_mut(&id).and_then(take) else {
            return;
        };
        self.polls.set(self.polls.get() + 1);
        assert!(self.polls.get() < POLLS_MAX, "task {id} or another spins");
        self.absorb(id ^ ((self.now().as_micros() as u64) << 20));
        bell.rung.store(false, Ordering::Relaxed);
        match future.as_mut().poll(&mut Context::from_waker(&bell.into())) {
            Poll::Ready(()) => drop(self.tasks.borrow_mut().remove(&id)),
            Poll::Pending => self.tasks.borrow_mut().get_mut(&id).unwrap().future = Some(future),
        }
    }

    pub fn wake_at(&self, time: Duration, waker: Waker) {
        let key = (time, self.next_serial());
        self.alarms.borrow_mut().insert(key, waker);
    }

    /// Always lets other tasks run first, even for no time.
    pub fn sleep(self: &Rc<Self>, time: Duration) -> Sleep {
        Sleep {
            world: self.clone(),
            key: (self.now().saturating_add(time), self.next_serial()),
            is_set: false,
            is_device: false,
        }
    }

    /// A sleep that is not [idle](Self::idle) time.
    pub(super) fn work(self: &Rc<Self>, time: Duration) -> Sleep {
        self.busy_devices.set(self.busy_devices.get() + 1);
        let mut sleep = self.sleep(time);
        sleep.is_device = true;
        sleep
    }
}

pub struct Sleep {
    world: Rc<World>,
    key: (Duration, u64),
    is_set: bool,
    is_device: bool,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if std::mem::replace(&mut self.is_set, true) && self.world.now() >= self.key.0 {
            return Poll::Ready(());
        }
        self.world
            .alarms
            .borrow_mut()
            .insert(self.key, context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.world.alarms.borrow_mut().remove(&self.key);
        let busy = &self.world.busy_devices;
        busy.set(busy.get() - usize::from(self.is_device));
    }
}
