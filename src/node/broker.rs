//! The broker's role: an executor on each core, and the order in which its parts start and stop.

use std::net::TcpListener;
use std::sync::Arc;

use corestage_shards::runtime::{self, Cpu};
use corestage_shards::store::{Store, StoreOptions};

use super::NodeError;
use super::supervisor::Lifeline;
use crate::config::BrokerConfig;
use crate::logging::{self, LIFECYCLE};
use crate::net;

/// A new store gets no more shards than this unless `shardCount` asks for them.
const DEFAULT_SHARDS_MAX: usize = 16;

pub(super) struct Prepared {
    config: Arc<BrokerConfig>,
    store: Arc<Store>,
    listeners: Vec<TcpListener>,
    /// One for each executor.
    cpus: Vec<Cpu>,
}

/// Takes the ports and the store. Clients that connect now wait until the broker is ready.
pub(super) fn prepare(mut config: BrokerConfig) -> Result<Prepared, NodeError> {
    let bind = |address| net::bind(address, config.server_socket_backlog, "listenPort");
    let listeners = vec![bind(config.listen_addr())?, bind(config.vip_listen_addr())?];

    let mut cpus = runtime::usable_cpus();
    let store = Store::open(StoreOptions {
        root: config.store_path_root_dir.clone(),
        log_directories: config.store_path_commit_log.clone(),
        shard_count: Some(config.shard_count).filter(|&count| count > 0),
        shard_count_default: cpus.len().min(DEFAULT_SHARDS_MAX),
    })?;
    cpus.truncate(store.manifest().shard_count);

    let notes = config.load_overrides()?;
    config.save_overrides()?;
    logging::set_level(config.log_level);
    logging::write_notes(notes);
    describe_store(&store, &cpus);
    Ok(Prepared {
        config: Arc::new(config),
        store: Arc::new(store),
        listeners,
        cpus,
    })
}

fn describe_store(store: &Store, cpus: &[Cpu]) {
    let root = store.root().display();
    let shards = match store.manifest().shard_count {
        1 => "1 shard".to_owned(),
        count => format!("{count} shards"),
    };
    let cpus: Vec<_> = cpus.iter().map(|cpu| cpu.0).collect();
    tracing::info!(target: LIFECYCLE, "store {root}: {shards} on CPUs {cpus:?}");
    if store.is_volatile() {
        tracing::warn!(target: LIFECYCLE, "the store {root} is on tmpfs and will not survive a reboot");
    }
}

impl Prepared {
    pub fn launch(self, lifeline: Lifeline) -> Result<(), NodeError> {
        lifeline.reporter.fail(NodeError::System {
            action: "serve messages",
            source: std::io::Error::other("this build has no data path"),
        });
        drop((self.config, self.store, self.listeners, self.cpus));
        Ok(())
    }
}
