//! Work that may block for seconds, which an executor's few helper threads cannot afford.

use std::io;

/// Runs `work` on a thread of its own.
pub async fn run<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (answer, answered) = futures_channel::oneshot::channel();
    std::thread::Builder::new().spawn(move || answer.send(work()).is_ok())?;
    answered.await.map_err(io::Error::other)?
}
