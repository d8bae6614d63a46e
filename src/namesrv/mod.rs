//! The name server: brokers register their topics here, and clients ask where a topic lives.
//!
//! It runs on one core. Routes are kept in memory alone, since brokers register again as soon as
//! they reconnect; the KV config is on disk.

mod kv;
mod routes;
mod service;

use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use corestage_shards::runtime;
use corestage_shards::signal::completion;

use self::kv::KvConfig;
use self::service::NamesrvService;
use crate::config::{NamesrvConfig, buffer_bytes_per_core, usable_memory_bytes};
use crate::durable::LoadError;
use crate::model::Census;
use crate::net::{self, ConnectionLimit, Server};
use crate::tls::Tls;

/// How long a stop waits for clients to take their last answers.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);

/// A running name server.
pub struct NameServer {
    server: Rc<Server<NamesrvService>>,
    stop_accepting: Box<dyn FnOnce(())>,
}

/// Loads the KV config, which blocks, and serves `listener` on this core.
pub fn start(
    config: NamesrvConfig,
    tls: Tls,
    listener: runtime::Listener,
) -> Result<NameServer, LoadError> {
    let kv = KvConfig::load(&config.kv_config_path)?;
    let service = Rc::new(NamesrvService::new(config.clone(), kv));
    let buffer_bytes = buffer_bytes_per_core(usable_memory_bytes(), 1);
    let server = Server::new(
        service,
        config.server_channel_max_idle_time,
        net::Memory::new(buffer_bytes),
        tls,
    );
    let limit = ConnectionLimit::new(config.max_connections, runtime::usable_cpus().len());
    let (stop_accepting, stopped) = completion();
    let acceptor = server.clone();
    let place = async move |accepted| acceptor.serve(accepted);
    runtime::spawn(net::accept(listener, limit, stopped, place));
    runtime::spawn(expire_brokers(Rc::downgrade(&server), config));
    Ok(NameServer {
        server,
        stop_accepting: Box::new(stop_accepting),
    })
}

impl NameServer {
    pub fn census(&self) -> Census {
        Census {
            brokers: self.server.service().routes.borrow().broker_count(),
            connections: self.server.connection_count(),
        }
    }

    /// Closes the port, answers what is in flight and closes every connection.
    pub async fn stop(self) {
        (self.stop_accepting)(());
        self.server.drain(DRAIN_PATIENCE).await;
    }
}

async fn expire_brokers(server: Weak<Server<NamesrvService>>, config: NamesrvConfig) {
    loop {
        runtime::sleep(config.scan_not_active_broker_interval).await;
        let Some(server) = server.upgrade() else {
            return;
        };
        // The close tells a broker that was only stalled to register all of its topics again.
        let routes = &server.service().routes;
        let silent = (routes.borrow_mut()).expire(Instant::now(), config.broker_expiry);
        for connection in silent.into_iter().filter_map(|id| server.connection(id)) {
            connection.close();
        }
    }
}
