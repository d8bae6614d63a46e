//! An outgoing connection on this core.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::runtime;

use super::{Connection, Flow, Memory, Responder, Service, driver};
use crate::protocol::{Frame, Refusal};
use crate::thread;
use crate::tls::{Tls, Transport};

/// Owns a [`Connection`], and closes it when dropped. It never reconnects: its owner waits for
/// [`Connection::closed`] and decides.
#[derive(Debug)]
pub struct Client(Rc<Connection>);

impl Client {
    /// Connects to a `host:port`, with TLS if the config says so, and refuses whatever the server may
    /// ask in turn. The name is looked up afresh, since a server that restarts may have moved.
    pub async fn dial(name: &str, timeout: Duration, tls: &Tls) -> io::Result<Self> {
        let tls = tls.config().use_tls.then_some((tls, name));
        let mut connected = Err(io::Error::other("its name has no address"));
        for address in resolve(name).await? {
            connected = Self::connect(address, timeout, tls, Rc::new(RefuseAll)).await;
            if connected.is_ok() {
                break;
            }
        }
        connected
    }

    /// Passes the server's own requests to `service`. `tls` comes with the name that was looked up.
    pub async fn connect(
        address: SocketAddr,
        timeout: Duration,
        tls: Option<(&Tls, &str)>,
        service: Rc<impl Service>,
    ) -> io::Result<Self> {
        let stream = runtime::connect(address, timeout).await?;
        stream.set_nodelay(true)?;
        let local = stream.local_addr()?;
        // Dialling a free port of this machine again and again ends up being given that very port.
        if local == address {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let stream = match tls {
            Some((tls, name)) => tls.call(stream, name, timeout).await?,
            None => Transport::plain(stream),
        };
        Ok(Self::over(
            stream,
            (address, local),
            Memory::new(usize::MAX),
            service,
        ))
    }

    /// For a stream that is connected already, with its two ends.
    pub fn over(
        stream: Transport,
        (peer, local): (SocketAddr, SocketAddr),
        memory: Rc<Memory>,
        service: Rc<impl Service>,
    ) -> Self {
        let connection = Rc::new(Connection::new(peer, local, memory));
        let client = Self(connection.clone());
        runtime::spawn(async move { driver::drive(stream, &connection, &service).await });
        client
    }
}

impl Deref for Client {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Looks a `host:port` up without blocking the executor.
pub async fn resolve(name: &str) -> io::Result<std::vec::IntoIter<SocketAddr>> {
    if let Ok(literal) = name.parse() {
        return Ok(vec![literal].into_iter());
    }
    let name = name.to_owned();
    thread::run(move || name.to_socket_addrs()).await
}

struct RefuseAll;

impl Service for RefuseAll {
    fn handle(self: &Rc<Self>, request: Frame, responder: Responder) -> Flow {
        responder.send(Refusal::unsupported(request.request_code()));
        Flow::Continue
    }
}
