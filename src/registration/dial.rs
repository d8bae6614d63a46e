//! Reaches a host by name without ever blocking the executor.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use crate::net::Client;

/// Looks the name up afresh, since a name server that restarts may have moved.
pub(super) async fn connect(address: &str, timeout: Duration) -> io::Result<Client> {
    let candidates = match address.parse::<SocketAddr>() {
        Ok(literal) => vec![literal].into_iter(),
        Err(_) => {
            let name = address.to_owned();
            on_own_thread(move || name.to_socket_addrs()).await?
        }
    };
    let mut failure = io::Error::other("its name has no address");
    for candidate in candidates {
        match Client::connect(candidate, timeout).await {
            Ok(client) => return Ok(client),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Runs work that may block for seconds, which the executor's few helper threads cannot afford.
pub(super) async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (answer, answered) = futures_channel::oneshot::channel();
    std::thread::Builder::new().spawn(move || answer.send(work()).is_ok())?;
    answered.await.map_err(io::Error::other)?
}
