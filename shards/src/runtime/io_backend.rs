//! Which of the two back ends this process's executors run on. All run on the same one.

use std::sync::OnceLock;

use super::preflight::{RuntimeError, check_io_uring, check_memlock};

static CHOSEN: OnceLock<IoBackend> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoBackend {
    /// glommio.
    Uring,
    /// Our own executor, with the disk on pools of threads.
    Epoll,
}

/// Call this before the first executor starts. With nothing `wanted`, it takes io_uring where that works,
/// and else gives the reason why it took epoll. Nothing tries io_uring once epoll is wanted.
pub fn choose_io_backend(wanted: Option<IoBackend>) -> Result<Option<RuntimeError>, RuntimeError> {
    let (backend, obstacle) = match wanted {
        Some(IoBackend::Uring) => (check_uring().map(|()| IoBackend::Uring)?, None),
        Some(IoBackend::Epoll) => (IoBackend::Epoll, None),
        None => fastest(),
    };
    let chosen = *CHOSEN.get_or_init(|| backend);
    assert_eq!(chosen, backend, "a process has one back end");
    Ok(obstacle)
}

/// `uring` or `epoll`; or `none`, until one is chosen or has started.
pub fn io_backend_name() -> &'static str {
    match CHOSEN.get() {
        Some(IoBackend::Uring) => "uring",
        Some(IoBackend::Epoll) => "epoll",
        None => "none",
    }
}

/// The chosen one. A program that has not chosen gets the fastest that works.
pub(super) fn for_new_executor() -> IoBackend {
    #[cfg(test)]
    if let Some(backend) = UNDER_TEST.get() {
        return backend;
    }
    *CHOSEN.get_or_init(|| fastest().0)
}

fn fastest() -> (IoBackend, Option<RuntimeError>) {
    match check_uring() {
        Ok(()) => (IoBackend::Uring, None),
        Err(obstacle) => (IoBackend::Epoll, Some(obstacle)),
    }
}

/// The limit is raised first, since the probe's ring can count against it. If both fail, a higher
/// limit alone would not help.
pub(super) fn check_uring() -> Result<(), RuntimeError> {
    let memlock = check_memlock();
    match check_io_uring() {
        Err(blocked @ RuntimeError::IoUring(_)) => Err(blocked),
        probed => memlock.and(probed),
    }
}

#[cfg(test)]
thread_local! {
    static UNDER_TEST: std::cell::Cell<Option<IoBackend>> = const { std::cell::Cell::new(None) };
}

/// Runs `test` on a new thread, whose executors are of `backend`.
#[cfg(test)]
pub(super) fn on_backend(backend: IoBackend, test: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name(format!("{backend:?}"));
        let run = || {
            UNDER_TEST.set(Some(backend));
            test();
        };
        thread.spawn_scoped(scope, run).unwrap();
    });
}

#[cfg(test)]
pub(super) fn on_each_backend(test: impl Fn() + Sync) {
    on_backend(IoBackend::Uring, &test);
    on_backend(IoBackend::Epoll, &test);
}
