//! What a thread may [`install`] in place of our executors and the kernel's sockets.
//!
//! Every function of this module's parent asks for it first, which costs one read of a thread-local.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Cpu, Space};
use crate::env::{Env, Io, LocalBoxFuture, Priority};

thread_local! {
    static INSTALLED: Cell<Option<&'static dyn Backend>> = const { Cell::new(None) };
}

/// Makes a core's main task, on that core.
pub type CoreMain = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

/// Each method keeps the promises of the function that has its name.
pub trait Backend {
    fn usable_cpus(&self) -> Vec<Cpu>;
    /// The core's other tasks end with its main one.
    fn start_core(&self, main: CoreMain);
    fn spawn(&self, priority: Priority, task: LocalBoxFuture<'static, ()>);
    fn sleep(&self, time: Duration) -> LocalBoxFuture<'static, ()>;
    fn yield_now(&self) -> LocalBoxFuture<'static, ()>;
    fn yield_if_needed(&self) -> LocalBoxFuture<'static, ()>;
    /// The work may take seconds, and runs to its end even if nobody waits for it.
    fn blocking(&self, work: Box<dyn FnOnce() + Send>) -> LocalBoxFuture<'static, ()>;
    /// The directory exists.
    fn env(&self, directory: &Path) -> io::Result<Env>;
    fn space(&self, path: &Path) -> io::Result<Option<Space>>;
    fn listen(&self, address: SocketAddr) -> io::Result<Arc<dyn BackendListener>>;
    fn connect(
        &self,
        address: SocketAddr,
        timeout: Duration,
    ) -> Io<'static, Arc<dyn BackendSocket>>;
}

/// An open port, which closes when it is dropped.
pub trait BackendListener: Send + Sync + std::fmt::Debug {
    fn local_addr(&self) -> SocketAddr;
    fn poll_accept(&self, context: &Context<'_>) -> Poll<io::Result<Arc<dyn BackendSocket>>>;
}

/// One end of a connection, which closes when it is dropped.
pub trait BackendSocket: Send + Sync + std::fmt::Debug {
    fn local_addr(&self) -> SocketAddr;
    fn peer_addr(&self) -> SocketAddr;
    fn poll_read(&self, context: &Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>>;
    fn poll_write(&self, context: &Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>>;
    /// The peer reads the end of the stream after what was written.
    fn end_output(&self) -> io::Result<()>;
}

/// Call this before the thread uses the runtime.
pub fn install(backend: &'static dyn Backend) {
    INSTALLED.set(Some(backend));
}

/// `None` on a thread that runs on one of our executors, or on none.
#[inline]
pub fn installed() -> Option<&'static dyn Backend> {
    INSTALLED.get()
}
