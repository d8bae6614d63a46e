//! Starts executors, one to a thread and pinned to a CPU.

use std::future::Future;
use std::sync::mpsc;
use std::time::Duration;
use std::{fmt, io, thread};

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement, PoolPlacement};

use super::io_backend::{self, IoBackend};
use super::preflight::RuntimeError;
use super::readiness::SocketSet;
use super::slices::{self, Counted, Preemptor};
use super::{backend, epoll, polling, timers, watchdog};

/// Always resident. Larger demands fall back on the allocator.
const IO_MEMORY_BYTES: usize = 8 << 20;
pub(super) const BLOCKING_THREADS: usize = 3;

/// An executor's number, from 0. Control lives on core 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CoreId(pub usize);

impl fmt::Display for CoreId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A CPU as the kernel numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu(pub usize);

/// The CPUs of this process's CPU set, and no more of them than its cgroup quota pays for. Never empty.
pub fn usable_cpus() -> Vec<Cpu> {
    if let Some(backend) = backend::installed() {
        return backend.usable_cpus();
    }
    let quota = thread::available_parallelism().map_or(1, usize::from);
    let allowed = core_affinity::get_core_ids().unwrap_or_default();
    let cpus: Vec<Cpu> = allowed
        .iter()
        .take(quota)
        .map(|core| Cpu(core.id))
        .collect();
    if cpus.is_empty() { vec![Cpu(0)] } else { cpus }
}

/// How many CPUs were usable at the first call, which must come before the calling thread is pinned.
pub fn cpu_count() -> usize {
    static COUNT: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    match backend::installed() {
        Some(backend) => backend.usable_cpus().len(),
        None => *COUNT.get_or_init(|| usable_cpus().len()),
    }
}

/// Whether a cgroup quota pays for fewer CPUs than the CPU set has. Other processes then run on those CPUs too.
pub fn has_cpu_quota() -> bool {
    let allowed = || core_affinity::get_core_ids().map_or(0, |it| it.len());
    backend::installed().is_none() && usable_cpus().len() < allowed()
}

/// Makes a panic on any thread end the process. One dead executor would leave its peers waiting for ever.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// Starts an executor on a new thread and runs `main` there. Returns once the executor exists.
pub fn launch<T, F>(
    name: &str,
    cpu: Option<Cpu>,
    main: impl FnOnce() -> F + Send + 'static,
) -> Result<CoreHandle<T>, RuntimeError>
where
    T: Send + 'static,
    F: Future<Output = T>,
{
    launch_polling(name, cpu, Duration::ZERO, main)
}

/// [`launch`], for an executor that looks for more work for up to `busy_poll` before it sleeps.
pub fn launch_polling<T, F>(
    name: &str,
    cpu: Option<Cpu>,
    busy_poll: Duration,
    main: impl FnOnce() -> F + Send + 'static,
) -> Result<CoreHandle<T>, RuntimeError>
where
    T: Send + 'static,
    F: Future<Output = T>,
{
    let (report, started) = mpsc::channel();
    let io_backend = io_backend::for_new_executor();
    let run = move || {
        // The executor's helper threads inherit the CPU set, so they are made before this thread is pinned.
        let executor = Executor::new(io_backend);
        let executor = executor.map_err(|error| report.send(error)).ok()?;
        if let Some(Cpu(id)) =
            cpu.filter(|&Cpu(id)| !core_affinity::set_for_current(core_affinity::CoreId { id }))
        {
            tracing::warn!("could not pin an executor to CPU {id}; it runs unpinned");
        }
        drop(report);
        Some(executor.run(busy_poll, async { main().await }))
    };
    let thread = thread::Builder::new()
        .name(name.to_owned())
        .stack_size(8 << 20)
        .spawn(run);
    let thread = thread.map_err(failed)?;
    match started.recv() {
        Ok(error) => Err(error),
        Err(mpsc::RecvError) => Ok(CoreHandle(thread)),
    }
}

/// [`launch_polling`], for an executor that nobody joins. It runs on this thread's back end, if there is one.
pub fn start_core<F: Future<Output = ()> + 'static>(
    name: &str,
    cpu: Option<Cpu>,
    busy_poll: Duration,
    main: impl FnOnce() -> F + Send + 'static,
) -> Result<(), RuntimeError> {
    match backend::installed() {
        Some(backend) => backend.start_core(Box::new(|| Box::pin(main()))),
        None => drop(launch_polling(name, cpu, busy_poll, main)?),
    }
    Ok(())
}

/// Runs `main` on an executor on this thread, unpinned. A thread can do so only once.
pub fn block_on<T>(main: impl Future<Output = T>) -> Result<T, RuntimeError> {
    Ok(Executor::new(io_backend::for_new_executor())?.run(Duration::ZERO, main))
}

enum Executor {
    Uring(Box<UringExecutor>),
    Epoll(epoll::Executor),
}

impl Executor {
    fn new(io_backend: IoBackend) -> Result<Self, RuntimeError> {
        Ok(match io_backend {
            IoBackend::Uring => Self::Uring(Box::new(UringExecutor::new()?)),
            IoBackend::Epoll => Self::Epoll(epoll::Executor::new().map_err(failed)?),
        })
    }

    fn run<T>(self, busy_poll: Duration, main: impl Future<Output = T>) -> T {
        match self {
            Self::Uring(executor) => executor.run(busy_poll, main),
            Self::Epoll(executor) => executor.run(busy_poll, main),
        }
    }
}

fn failed(error: io::Error) -> RuntimeError {
    RuntimeError::Executor(error.to_string())
}

/// glommio's executor, and what ours adds to it.
struct UringExecutor(LocalExecutor, SocketSet, Preemptor);

impl UringExecutor {
    fn new() -> Result<Self, RuntimeError> {
        io_backend::check_uring()?;
        let executor = LocalExecutorBuilder::new(Placement::Unbound)
            .preempt_timer(slices::BACKSTOP)
            .io_memory(IO_MEMORY_BYTES)
            .blocking_thread_pool_placement(PoolPlacement::Unbound(BLOCKING_THREADS))
            .make()
            .map_err(|error| RuntimeError::of_ring(error.into(), failed))?;
        Ok(Self(
            executor,
            SocketSet::new().map_err(failed)?,
            Preemptor::new().map_err(failed)?,
        ))
    }

    fn run<T>(self, busy_poll: Duration, main: impl Future<Output = T>) -> T {
        let Self(executor, sockets, preemptor) = self;
        let task = async {
            let _preemptor = preemptor.install();
            let _timers = timers::install();
            glommio::spawn_local(polling::watch(sockets.install(), busy_poll)).detach();
            let result = main.await;
            polling::forget_sleeper();
            result
        };
        executor.run(watchdog::guard(Counted { task }))
    }
}

pub struct CoreHandle<T>(thread::JoinHandle<Option<T>>);

impl<T> CoreHandle<T> {
    /// Waits for the core's main future and gives its result.
    pub fn join(self) -> T {
        match self.0.join() {
            Ok(result) => result.expect("a handle exists only for an executor that started"),
            Err(panic) => std::panic::resume_unwind(panic),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::io_backend::on_each_backend;

    #[test]
    fn a_core_runs_on_its_cpu_alone() {
        on_each_backend(|| {
            let cpu = *usable_cpus().last().unwrap();
            let core = launch("test", Some(cpu), || async { usable_cpus() }).unwrap();
            assert_eq!(core.join(), [cpu]);
        });
    }
}
