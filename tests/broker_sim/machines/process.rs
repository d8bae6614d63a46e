//! A process and its cores. While a task is polled, the runtime and the clocks are those of its core.
//!
//! As on glommio, a normal task that a normal one spawns starts at once, and a core starts the others in order.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::Timestamp;
use corestage_shards::env::{Clock, LocalBoxFuture, Priority, Tasks};

use super::{Host, Network, system_calls};

type Task = LocalBoxFuture<'static, ()>;

thread_local! {
    static RUNNING: RefCell<Option<(Core, Priority)>> = const { RefCell::new(None) };
}

pub struct Process {
    pub host: Rc<Host>,
    pub started: Duration,
    pub(super) id: u64,
    cores: RefCell<Vec<Core>>,
}

#[derive(Clone)]
pub(super) struct Core(Rc<CoreState>);

struct CoreState {
    process: Rc<Process>,
    id: u64,
    has_ended: Cell<bool>,
    starting: RefCell<VecDeque<(Priority, Task)>>,
}

/// `None` between polls, and while a process is being killed.
pub(super) fn running_core() -> Option<Core> {
    RUNNING.with_borrow(|it| Some(it.as_ref()?.0.clone()))
}

pub fn running_host() -> Option<Rc<Host>> {
    running_core().map(|core| core.process().host.clone())
}

/// Restores what was running before.
struct Entered(Option<(Core, Priority)>);

impl Entered {
    fn new(running: Option<(Core, Priority)>) -> Self {
        if let Some((core, _)) = &running {
            let host = &core.process().host;
            system_calls::set_clocks(host.world.now(), host.wall_time());
        }
        Self(RUNNING.replace(running))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        RUNNING.set(self.0.take());
    }
}

impl Process {
    pub fn start(host: &Rc<Host>) -> Rc<Self> {
        Network::current().power_on(host.ip);
        Rc::new(Self {
            host: host.clone(),
            started: host.world.now(),
            id: host.world.next_serial(),
            cores: RefCell::default(),
        })
    }

    /// Runs `main` on a new core, whose other tasks end with it.
    pub fn run(self: &Rc<Self>, main: impl Future<Output = ()> + 'static) {
        let core = Core(Rc::new(CoreState {
            process: self.clone(),
            id: self.host.world.next_serial(),
            has_ended: Cell::new(false),
            starting: RefCell::default(),
        }));
        self.cores.borrow_mut().push(core.clone());
        let own = core.clone();
        let main = async move {
            main.await;
            own.end();
        };
        core.start_later(Priority::Normal, Box::pin(main));
    }

    /// Adds a task to the first core.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.cores.borrow()[0].start_later(Priority::Normal, Box::pin(task));
    }

    pub fn is_running(&self) -> bool {
        !self.cores.borrow().is_empty()
    }

    /// kill -9. Its peers see its connections close, and its writes in flight may still land.
    pub fn kill(&self) {
        self.cores.take().iter().for_each(Core::end);
        Network::current().close_all_of(self.id);
    }

    /// Its peers hear nothing until the machine is back.
    pub fn cut_power(&self) {
        Network::current().power_off(self.host.ip);
        self.kill();
        self.host.cut_power();
    }
}

impl Core {
    pub fn process(&self) -> &Rc<Process> {
        &self.0.process
    }

    fn end(&self) {
        let _nothing_runs = Entered::new(None);
        self.0.has_ended.set(true);
        self.process().host.world.kill(self.0.id);
        drop(self.0.starting.take());
    }

    fn start_later(&self, priority: Priority, task: Task) {
        self.0.starting.borrow_mut().push_back((priority, task));
        self.add(None);
    }

    /// Without a task to start at once, it takes the core's next when it is first polled.
    fn add(&self, mut started: Option<(Priority, Task)>) {
        let (core, at_once) = (self.clone(), started.is_some());
        let task = poll_fn(move |context| {
            let next = || core.0.starting.borrow_mut().pop_front().unwrap();
            let (priority, task) = started.get_or_insert_with(next);
            let _entered = Entered::new(Some((core.clone(), *priority)));
            task.as_mut().poll(context)
        });
        let world = &self.process().host.world;
        world.spawn(self.0.id, Box::pin(task), at_once);
    }
}

impl Tasks for Core {
    fn spawn(&self, priority: Priority, task: Task) {
        let parent = RUNNING.with_borrow(|it| it.as_ref().map(|it| it.1));
        match (parent, priority) {
            _ if self.0.has_ended.get() => {}
            (None, _) => {}
            (Some(Priority::Normal), Priority::Normal) => self.add(Some((priority, task))),
            (Some(_), _) => self.start_later(priority, task),
        }
    }

    fn yield_if_needed(&self) -> Task {
        let world = &self.process().host.world;
        match world.draw(..64) {
            0 => Box::pin(world.sleep(Duration::from_micros(world.draw(..2_000)))),
            1..8 => Box::pin(futures_lite::future::yield_now()),
            _ => Box::pin(async {}),
        }
    }
}

impl Clock for Core {
    fn now(&self) -> Timestamp {
        Timestamp(self.process().host.wall_time().as_millis() as i64)
    }

    fn uptime(&self) -> Duration {
        self.process().host.world.now() - self.process().started
    }

    fn sleep(&self, time: Duration) -> Task {
        Box::pin(self.process().host.world.sleep(time))
    }
}
