//! A machine has a disk and a wall clock, which outlive its processes. A process has tasks.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::Timestamp;
use corestage_shards::env::{Clock, Env, LocalBoxFuture, Priority, Tasks};

use super::{SimDisk, World, trace};

pub struct Machine {
    pub world: Rc<World>,
    pub disk: SimDisk,
    /// What the wall clock showed when the world began, as it now seems.
    epoch: Cell<Timestamp>,
    pub has_stepped_back: Cell<bool>,
}

impl Machine {
    pub fn new(world: &Rc<World>) -> Rc<Self> {
        Rc::new(Self {
            world: world.clone(),
            disk: SimDisk::new(world),
            epoch: Cell::new(Timestamp(1_700_000_000_000)),
            has_stepped_back: Cell::new(false),
        })
    }

    pub fn wall_time(&self) -> Timestamp {
        self.epoch.get() + self.world.now()
    }

    pub fn step_clock(&self, millis: i64) {
        trace!(self.world, "the clock steps by {millis} ms");
        self.world.count(if millis < 0 {
            "clock: steps back"
        } else {
            "clock: steps forward"
        });
        self.has_stepped_back.update(|has| has || millis < 0);
        self.epoch.set(Timestamp(self.epoch.get().0 + millis));
    }

    pub fn start(self: &Rc<Self>) -> Rc<Process> {
        Rc::new(Process {
            machine: self.clone(),
            id: self.world.next_serial(),
            started: self.world.now(),
        })
    }
}

pub struct Process {
    machine: Rc<Machine>,
    id: u64,
    started: Duration,
}

impl Process {
    pub fn env(self: &Rc<Self>) -> Env {
        Env {
            disk: Rc::new(self.machine.disk.clone()),
            clock: self.clone(),
            tasks: self.clone(),
        }
    }

    pub fn run(&self, task: impl Future<Output = ()> + 'static) {
        self.machine.world.spawn(self.id, Box::pin(task), false);
    }

    /// Runs the world until `task` ends, and not a poll longer. `None` if `is_cut_short` comes first.
    pub fn finish_unless<T: 'static>(
        &self,
        task: impl Future<Output = T> + 'static,
        is_cut_short: impl Fn() -> bool,
    ) -> Option<T> {
        let (slot, mut result) = (Rc::new(Cell::new(None)), None);
        let filled = slot.clone();
        self.run(async move { filled.set(Some(task.await)) });
        let has_ended = self.machine.world.run_until(Duration::from_secs(300), || {
            result = slot.take();
            result.is_some() || is_cut_short()
        });
        assert!(has_ended, "a task that was waited for is stuck");
        result
    }

    pub fn finish<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> T {
        self.finish_unless(task, || false).unwrap()
    }

    /// SIGSTOP: no task runs, while time passes.
    pub fn pause(&self) {
        self.machine.world.pause(self.id);
    }

    pub fn resume(&self) {
        self.machine.world.resume(self.id);
    }

    /// kill -9. Writes in flight may still land.
    pub fn kill(&self) {
        self.machine.world.kill(self.id);
    }
}

impl Clock for Process {
    fn now(&self) -> Timestamp {
        self.machine.wall_time()
    }

    fn uptime(&self) -> Duration {
        self.machine.world.now() - self.started
    }

    fn sleep(&self, time: Duration) -> LocalBoxFuture<'static, ()> {
        Box::pin(self.machine.world.sleep(time))
    }
}

impl Tasks for Process {
    fn spawn(&self, priority: Priority, task: LocalBoxFuture<'static, ()>) {
        let world = &self.machine.world;
        if priority == Priority::Background && world.one_in(8) {
            let busy_core = world.work(Duration::from_micros(world.draw(..5_000)));
            let late = async move {
                busy_core.await;
                task.await;
            };
            world.spawn(self.id, Box::pin(late), false);
        } else {
            world.spawn(self.id, task, world.one_in(2));
        }
    }

    fn yield_if_needed(&self) -> LocalBoxFuture<'static, ()> {
        let world = &self.machine.world;
        match world.draw(..16) {
            0 => Box::pin(world.work(Duration::from_micros(world.draw(..2_000)))),
            1..8 => Box::pin(futures_lite::future::yield_now()),
            _ => Box::pin(async {}),
        }
    }
}
