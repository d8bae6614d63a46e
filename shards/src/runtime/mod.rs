//! The only module that names glommio, and the home of the workarounds that it needs.
//!
//! - Tasks are always detached, because dropping a suspended one leaks it. Stop a task by signalling it.
//! - [`spawn`] polls the new task at once: hold no `RefCell` borrow across it.
//! - A socket has no vectored write: coalesce into one buffer.
//! - Where io_uring is blocked, an executor of our own takes glommio's place. See [`IoBackend`].
//! - A thread may run on another [`backend`], as the simulator's does.

pub mod backend;
mod bulk_throttle;
mod cores;
mod disk;
mod epoll;
mod handles;
mod io_backend;
mod mapping;
mod polling;
mod preflight;
mod readiness;
mod slices;
mod socket;
mod space;
mod stream;
mod streaming;
mod timers;
mod turns;
mod watchdog;

use std::cell::OnceCell;
use std::future::Future;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

pub use cores::{
    CoreHandle, CoreId, Cpu, abort_on_panic, block_on, cpu_count, has_cpu_quota, launch,
    launch_polling, start_core, usable_cpus,
};
use glommio::{Latency, Shares, TaskQueueHandle};
pub use handles::{Listener, Socket};
pub use io_backend::{IoBackend, choose_io_backend, io_backend_name};
pub(crate) use mapping::mapping_id;
pub(crate) use polling::expect_more;
pub use preflight::{RuntimeError, check_io_uring, check_memlock};
pub use slices::{busy_time, recent_time};
pub use socket::{TcpListener, adopt_listener, connect};
pub use space::{Space, space};
pub use stream::{TcpStream, adopt_stream};
pub use turns::{TURNS_KEPT, longest_turn};

use self::slices::Counted;
use crate::Timestamp;
use crate::env::{Clock, Env, LocalBoxFuture, Priority, Tasks};

/// What glommio gives its default queue.
const NORMAL_SHARES: usize = 1000;
const BACKGROUND_SHARES: usize = 250;

thread_local! {
    static BACKGROUND: OnceCell<TaskQueueHandle> = const { OnceCell::new() };
}

/// Runs `task` on this core at normal priority. It may start before this returns.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    if let Some(backend) = backend::installed() {
        return backend.spawn(Priority::Normal, Box::pin(task));
    }
    if epoll::is_running() {
        return epoll::spawn(Priority::Normal, task);
    }
    let executor = glommio::executor();
    if executor.current_task_queue() == TaskQueueHandle::default() {
        executor.spawn_local(Counted { task }).detach();
    } else {
        spawn_into(TaskQueueHandle::default(), task);
    }
}

/// Runs `task` on this core with a small share of its time when it is busy. It starts later.
pub fn spawn_background(task: impl Future<Output = ()> + 'static) {
    if let Some(backend) = backend::installed() {
        return backend.spawn(Priority::Background, Box::pin(task));
    }
    if epoll::is_running() {
        return epoll::spawn(Priority::Background, task);
    }
    let create = || {
        glommio::executor().create_task_queue(
            Shares::Static(BACKGROUND_SHARES),
            Latency::NotImportant,
            "background",
        )
    };
    spawn_into(BACKGROUND.with(|queue| *queue.get_or_init(create)), task);
}

fn spawn_into(queue: TaskQueueHandle, task: impl Future<Output = ()> + 'static) {
    glommio::spawn_local_into(Counted { task }, queue)
        .expect("task queues live as long as their executor")
        .detach();
}

/// The time runs from the first poll.
pub async fn sleep(time: Duration) {
    match backend::installed() {
        Some(backend) => backend.sleep(time).await,
        None => timers::Sleep::new(time).await,
    }
}

/// The result of `work`, or `None` if it takes longer than `time`.
pub async fn timeout<T>(time: Duration, work: impl Future<Output = T>) -> Option<T> {
    let expire = async {
        sleep(time).await;
        None
    };
    futures_lite::future::or(async { Some(work.await) }, expire).await
}

/// Lets every other runnable task of this priority go first.
pub async fn yield_now() {
    match backend::installed() {
        Some(backend) => backend.yield_now().await,
        None if epoll::is_running() => futures_lite::future::yield_now().await,
        None => glommio::executor().yield_task_queue_now().await,
    }
}

/// Yields only if this task has used up its time slice. Cheap enough for a loop.
pub async fn yield_if_needed() {
    if let Some(backend) = backend::installed() {
        return backend.yield_if_needed().await;
    }
    slices::count();
    if !epoll::is_running() {
        glommio::yield_if_needed().await;
    } else if epoll::is_slice_over() {
        futures_lite::future::yield_now().await;
    }
}

/// Runs blocking work on one of this core's few helper threads. The shard's renames and removals
/// use them too, so work that can take seconds, such as a name look-up, belongs in a larger pool.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if epoll::is_running() {
        return epoll::blocking(work).await;
    }
    let Some(backend) = backend::installed() else {
        return glommio::executor().spawn_blocking(work).await;
    };
    let (answer, answered) = mpsc::sync_channel(1);
    backend
        .blocking(Box::new(move || drop(answer.send(work()))))
        .await;
    answered.try_recv().expect("the work has run")
}

/// The disk, clock and scheduler for a shard that lives in `directory`, on this core.
pub async fn env(directory: &Path) -> io::Result<Env> {
    let listed = directory.to_owned();
    blocking(|| std::fs::read_dir(listed).map(drop)).await?;
    if let Some(backend) = backend::installed() {
        return backend.env(directory);
    }
    let core = Rc::new(ThisCore {
        started: Instant::now(),
    });
    Ok(Env {
        disk: Rc::new(disk::DmaDisk::new(directory)),
        clock: core.clone(),
        tasks: core,
    })
}

struct ThisCore {
    started: Instant,
}

impl Clock for ThisCore {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    fn sleep(&self, time: Duration) -> LocalBoxFuture<'static, ()> {
        Box::pin(sleep(time))
    }
}

impl Tasks for ThisCore {
    fn spawn(&self, priority: Priority, task: LocalBoxFuture<'static, ()>) {
        match priority {
            Priority::Normal => spawn(task),
            Priority::Background => spawn_background(task),
        }
    }

    fn yield_if_needed(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(yield_if_needed())
    }

    fn bulk_slice(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(bulk_throttle::bulk_slice())
    }
}

#[cfg(test)]
mod tests {
    use super::io_backend::{on_backend, on_each_backend};
    use super::*;
    use crate::signal::completion;

    #[test]
    fn a_background_task_can_start_a_normal_one() {
        on_backend(IoBackend::Uring, || {
            let queue = block_on(async {
                let (report, reported) = completion();
                spawn_background(async {
                    spawn(async { report(glommio::executor().current_task_queue()) })
                });
                reported.await
            });
            assert_eq!(queue.unwrap(), TaskQueueHandle::default());
        });
    }

    #[test]
    fn a_timeout_takes_any_duration() {
        on_each_backend(|| {
            let results = block_on(async {
                let endless = timeout(Duration::MAX, blocking(|| 7)).await;
                (
                    endless,
                    timeout(Duration::from_millis(1), std::future::pending::<()>()).await,
                )
            });
            assert_eq!(results.unwrap(), (Some(7), None));
        });
    }

    #[test]
    fn only_a_normal_task_starts_at_once() {
        on_each_backend(|| {
            let started = block_on(async {
                let started = Rc::new(std::cell::RefCell::new(Vec::new()));
                let (first, second) = (started.clone(), started.clone());
                spawn_background(async move { first.borrow_mut().push(Priority::Background) });
                spawn(async move { second.borrow_mut().push(Priority::Normal) });
                started.take()
            });
            assert_eq!(started.unwrap(), [Priority::Normal]);
        });
    }

    #[test]
    fn an_endless_loop_that_yields_if_needed_holds_up_nothing_for_good() {
        on_each_backend(|| {
            let answer = block_on(async {
                let (report, reported) = completion();
                spawn_background(async {
                    sleep(Duration::from_millis(1)).await;
                    report(blocking(|| 7).await);
                });
                let endless = async {
                    loop {
                        yield_if_needed().await;
                    }
                };
                futures_lite::future::or(reported, endless).await
            });
            assert_eq!(answer.unwrap(), 7);
        });
    }
}
