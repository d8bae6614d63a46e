//! Opening a port and accepting connections on it.
//!
//! - A port has one owner: SO_REUSEPORT is never set.
//! - An IPv4 peer has an IPv4 address, also on a listener for both families.
//! - No failure to accept ends the loop, and none makes it spin.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use corestage_shards::runtime::{self, Listener, backend};
use rustix::process::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};

use super::connection::canonical;
use crate::warnings::Limiter;

/// After a kill, the kernel may hold the old process's listener for a moment.
const BIND_PATIENCE: Duration = Duration::from_secs(2);
const BIND_RETRY: Duration = Duration::from_millis(20);
const ACCEPT_RETRY: Duration = Duration::from_millis(20);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}; {}", self.remedy())]
pub struct BindError {
    pub address: SocketAddr,
    /// The config key that sets the port.
    pub port_key: &'static str,
    pub cause: io::Error,
}

impl BindError {
    fn remedy(&self) -> String {
        let key = self.port_key;
        match self.cause.kind() {
            io::ErrorKind::AddrInUse => {
                format!(
                    "stop the process that has the port, or choose another with --set {key}=PORT"
                )
            }
            io::ErrorKind::PermissionDenied => {
                format!("choose a port above 1023 with --set {key}=PORT")
            }
            io::ErrorKind::AddrNotAvailable => {
                "set bindAddress to an address of this machine".to_owned()
            }
            _ => format!("check bindAddress, {key} and the limit on open files"),
        }
    }
}

/// Opens a port; `port_key` is the setting to name if that fails. It blocks while a taken port is
/// tried again. An IPv6 wildcard takes IPv4 connections too.
pub fn bind(
    address: SocketAddr,
    backlog: u32,
    port_key: &'static str,
) -> Result<Listener, BindError> {
    let started = Instant::now();
    loop {
        let bound = match backend::installed() {
            Some(backend) => backend.listen(address).map(Listener::Backend),
            None => bind_once(address, backlog).map(Listener::Kernel),
        };
        let cause = match bound {
            Ok(listener) => return Ok(listener),
            Err(cause) => cause,
        };
        if cause.kind() != io::ErrorKind::AddrInUse || started.elapsed() >= BIND_PATIENCE {
            return Err(BindError {
                address,
                port_key,
                cause,
            });
        }
        std::thread::sleep(BIND_RETRY);
    }
}

/// Like [`bind`], with one try, and always on the kernel's sockets.
pub fn bind_once(address: SocketAddr, backlog: u32) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit this. Replies are coalesced before they reach the kernel.
    socket.set_tcp_nodelay(true)?;
    // And this, with which a slow reader's progress shows in small steps, so that it does not pass for stuck.
    // A sandbox may lack the option.
    let _ = socket.set_tcp_notsent_lowat(2 * super::memory::STUCK_BYTES as u32);
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(backlog.try_into().unwrap_or(i32::MAX))?;
    Ok(socket.into())
}

/// A new connection that belongs to no core yet. Send it to one and [serve](super::Server::serve) it.
#[derive(Debug)]
pub struct Accepted {
    pub(super) stream: runtime::Socket,
    pub(super) peer: SocketAddr,
    pub(super) local: SocketAddr,
    pub(super) permit: ConnectionPermit,
}

impl Accepted {
    /// For another protocol: the socket, its peer, and what counts it against the limit until dropped.
    pub fn into_parts(self) -> (runtime::Socket, SocketAddr, ConnectionPermit) {
        (self.stream, self.peer, self.permit)
    }
}

/// The connections of the whole process. Together they must leave the store its descriptors.
static PROCESS_CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

/// How many descriptors connections may take: all but what the shards and the rest of the process need.
fn descriptors_for_connections(shard_count: usize) -> usize {
    let limit = getrlimit(Resource::Nofile)
        .current
        .map_or(usize::MAX, |limit| limit as usize);
    limit - (256 + 64 * shard_count).min(limit / 2)
}

/// A bound on open connections, which its clones share across listeners and cores.
#[derive(Debug, Clone)]
pub struct ConnectionLimit {
    open: Arc<AtomicUsize>,
    max: usize,
    process_max: usize,
}

impl ConnectionLimit {
    /// `shard_count` is that of a broker in this process, or the most that it is likely to have.
    pub fn new(max: usize, shard_count: usize) -> Self {
        Self {
            open: Arc::default(),
            max,
            process_max: descriptors_for_connections(shard_count),
        }
    }

    pub fn open(&self) -> usize {
        self.open.load(Ordering::Relaxed)
    }

    pub fn admit(&self) -> Option<ConnectionPermit> {
        let others = self.open.fetch_add(1, Ordering::Relaxed);
        let in_process = PROCESS_CONNECTIONS.fetch_add(1, Ordering::Relaxed);
        Some(ConnectionPermit(self.open.clone()))
            .filter(|_| others < self.max && in_process < self.process_max)
    }
}

/// One connection's share of a [`ConnectionLimit`].
#[derive(Debug)]
pub struct ConnectionPermit(Arc<AtomicUsize>);

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
        PROCESS_CONNECTIONS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Passes each new connection to `place` until `stop` resolves, and then closes the port.
/// Connections past `limit` are closed at once.
pub async fn accept(
    listener: Listener,
    limit: ConnectionLimit,
    stop: impl Future<Output = ()>,
    mut place: impl AsyncFnMut(Accepted),
) {
    let listener = runtime::adopt_listener(listener);
    let warnings = Limiter::once_in(WARNING_INTERVAL);
    let warn = |problem: String| {
        if warnings.is_due(Instant::now()) {
            tracing::warn!("{problem}");
        }
    };
    let accepting = async {
        loop {
            runtime::yield_if_needed().await;
            let stream = match listener.accept().await {
                Ok(stream) => stream,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    warn(format!(
                        "cannot accept a connection: {error}; check `ulimit -n`"
                    ));
                    runtime::sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            // A peer that has already reset the connection has no address.
            let (Ok(peer), Ok(local)) = (stream.peer_addr(), stream.local_addr()) else {
                continue;
            };
            let (peer, local) = (canonical(peer), canonical(local));
            match limit.admit() {
                Some(permit) => {
                    place(Accepted {
                        stream,
                        peer,
                        local,
                        permit,
                    })
                    .await
                }
                None => warn(format!(
                    "refusing {peer}: {} connections are open; raise maxConnections ({}) or `ulimit -n`, which leaves room for {}",
                    limit.open(),
                    limit.max,
                    limit.process_max
                )),
            }
        }
    };
    futures_lite::future::or(stop, accepting).await;
}
