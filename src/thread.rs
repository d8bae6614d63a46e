//! Work that may block for seconds, which an executor's few helper threads cannot afford.

use std::io;

use corestage_shards::runtime::{self, backend};

/// Runs `work` in a pool of threads that grows on demand. It runs to its end even if nobody waits for it.
pub async fn run<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if backend::installed().is_some() {
        return runtime::blocking(work).await;
    }
    let (answer, answered) = futures_channel::oneshot::channel();
    blocking::unblock(move || answer.send(work()).is_ok()).detach();
    answered.await.map_err(io::Error::other)?
}

/// Frees a large table in that pool.
pub fn discard(table: impl Send + 'static) {
    if backend::installed().is_none() {
        blocking::unblock(move || drop(table)).detach();
    }
}
