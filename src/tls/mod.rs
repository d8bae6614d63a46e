//! TLS for the servers' ports and for whatever dials them.
//!
//! - A connection keeps the certificates that it began with. A reload affects only later ones.
//! - Files replace what is in use only if they make a complete, working set.
//! - A peer always proves that it holds the key of the certificate that it shows. Whether that
//!   certificate is checked is the operator's choice.
//! - No session is resumed, so every connection is checked against the authorities of the moment.

pub mod blocking;
mod certificate;
mod contexts;
mod files;
mod key;
mod reload;
mod session;
mod stream;
mod verify;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};

pub use self::certificate::Summary;
pub use self::contexts::provider;
use self::files::Files;
use self::session::Session;
pub use self::stream::Transport;
use crate::config::{TlsConfig, TlsMode};

/// What is wrong with certificates or keys, in words for the operator.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

/// The TLS settings with the certificates that they name. Clones share those.
#[derive(Clone, Default)]
pub struct Tls(Arc<Shared>);

#[derive(Default)]
struct Shared {
    config: TlsConfig,
    /// Each is made when it is first needed, so a start does not wait for a test certificate.
    server: Mutex<Option<Arc<ServerConfig>>>,
    client: Mutex<Option<Arc<ClientConfig>>>,
}

/// Which connections a process has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sides {
    Listens,
    Dials,
    Both,
}

impl Tls {
    /// Reads no file yet.
    pub fn new(config: TlsConfig) -> Self {
        Self(Arc::new(Shared {
            config,
            ..Shared::default()
        }))
    }

    pub fn config(&self) -> &TlsConfig {
        &self.0.config
    }

    /// Reads and checks the files, and describes the certificates in them. It blocks.
    pub fn load(&self, sides: Sides) -> Result<Vec<Summary>, TlsError> {
        self.install(&self.read(sides), sides)
    }

    fn listens(&self, sides: Sides) -> bool {
        sides != Sides::Dials && self.config().mode != TlsMode::Disabled
    }

    fn dials(&self, sides: Sides) -> bool {
        sides != Sides::Listens && self.config().dials_securely()
    }

    fn read(&self, sides: Sides) -> Files {
        Files::read(self.config(), self.listens(sides), self.dials(sides))
    }

    fn install(&self, files: &Files, sides: Sides) -> Result<Vec<Summary>, TlsError> {
        let config = self.config();
        let has_files = config.server_identity().is_some() || config.client_authorities().is_some();
        let server = (self.listens(sides) && has_files).then(|| contexts::server(config, files));
        let client = self.dials(sides).then(|| contexts::client(config, files));
        let (server, client) = (server.transpose()?, client.transpose()?);
        if server.is_some() {
            *lock(&self.0.server) = server;
        }
        *lock(&self.0.client) = client;
        Ok(files.summaries())
    }

    fn server_session(&self, is_http2: bool) -> io::Result<Session> {
        let make = || contexts::server(self.config(), &Files::read(self.config(), true, false));
        let mut config = get_or_make(&self.0.server, make)?;
        if is_http2 {
            Arc::make_mut(&mut config).alpn_protocols = vec![b"h2".to_vec()];
        }
        let connection = ServerConnection::new(config);
        Ok(Session::new(connection.map_err(io::Error::other)?.into()))
    }

    /// `address` is the `host:port` that was dialled.
    fn client_session(&self, address: &str) -> io::Result<Session> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
            .map_err(|_| io::Error::other("its name cannot be used with TLS"))?;
        let make = || contexts::client(self.config(), &Files::read(self.config(), false, true));
        let connection = ClientConnection::new(get_or_make(&self.0.client, make)?, name);
        Ok(Session::new(connection.map_err(io::Error::other)?.into()))
    }
}

fn get_or_make<T>(
    slot: &Mutex<Option<Arc<T>>>,
    make: impl FnOnce() -> Result<Arc<T>, TlsError>,
) -> io::Result<Arc<T>> {
    let mut slot = lock(slot);
    match &*slot {
        Some(made) => Ok(made.clone()),
        None => Ok(slot.insert(make().map_err(io::Error::other)?).clone()),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
