//! The broker's role: an executor on each core, and the order in which its parts start and stop.
//!
//! - No client is served before every shard has recovered and control has loaded its files.
//! - The broker leaves the routes before it closes its ports, and closes its shards last.
//! - Executors never end, and each holds the store's lock, so it lasts until the process is gone.

use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;

use corestage_shards::mesh::{self, Port};
use corestage_shards::replica::Replica;
use corestage_shards::runtime::{self, Cpu};
use corestage_shards::store::{Manifest, Store, StoreError, StoreOptions};
use corestage_shards::{ShardError, ShardId};
use futures_lite::future::or;
use futures_util::future::join_all;

use super::NodeError;
use super::supervisor::{Lifeline, Reporter, Supervisor};
use crate::acl::{self, Keeper};
use crate::broker::{self, Core, Listeners};
use crate::config::BrokerConfig;
use crate::control::{self, CONTROL_CORE, Reservation};
use crate::http;
use crate::logging::{self, LIFECYCLE};
use crate::metrics::NamesrvProbe;
use crate::replication::{self, Enrolment};

/// A new store gets no more shards than this unless `shardCount` asks for them.
const DEFAULT_SHARDS_MAX: usize = 16;

pub(super) struct Prepared {
    config: Arc<BrokerConfig>,
    monitoring: Option<http::Port>,
    store: Arc<Store>,
    listeners: Listeners,
    enrolment: Enrolment,
    /// One for each executor.
    cpus: Vec<Cpu>,
}

/// Takes the ports and the store. Clients that connect now wait until the broker is ready.
/// `None` if the broker is told to stop while it waits for the other replicas.
pub(super) fn prepare(
    mut config: BrokerConfig,
    supervisor: &mut Supervisor,
) -> Result<Option<Prepared>, NodeError> {
    logging::write_notes(config.load_acl()?);
    let listeners = Listeners::bind(&config)?;
    let (host, port) = (
        config.metrics_prom_exporter_host,
        config.metrics_prom_exporter_port,
    );
    let monitoring = http::Port::bind((host, port).into(), config.metrics_port_is_configured())?;

    let mut cpus = runtime::usable_cpus();
    let options = store_options(&config);
    let mut enrolment = Enrolment::new(&config, Store::exists(&options)?)?;
    if enrolment.needs_peers() {
        let keeper = config.acl().cloned();
        match supervisor.run_first(async || or(enrolment.consult(), watch(keeper)).await)? {
            Some(consulted) => enrolment = consulted?,
            None => return Ok(None),
        }
    }
    let store = Store::open_as(options, enrolment.adopted())?;
    enrolment.store_opened()?;
    cpus.truncate(store.manifest().shard_count);

    let notes = config.load_overrides()?;
    config.save_overrides()?;
    logging::set_level(config.log_level);
    logging::write_notes(notes);
    describe_store(&store, &cpus);
    fit_to_disk(&mut config, &store);
    Ok(Some(Prepared {
        config: Arc::new(config),
        monitoring,
        store: Arc::new(store),
        listeners,
        enrolment,
        cpus,
    }))
}

/// Takes up edits to the ACL files, which may be what a replica that waits for its peers lacks.
async fn watch<T>(keeper: Option<Arc<Keeper>>) -> T {
    while let Some(keeper) = keeper.clone() {
        runtime::sleep(acl::POLL_INTERVAL).await;
        runtime::blocking(move || keeper.poll()).await;
    }
    pending().await
}

pub fn store_options(config: &BrokerConfig) -> StoreOptions {
    StoreOptions {
        root: config.store_path_root_dir.clone(),
        log_directories: config.store_path_commit_log.clone(),
        shard_count: Some(config.shard_count).filter(|&count| count > 0),
        shard_count_default: runtime::usable_cpus().len().min(DEFAULT_SHARDS_MAX),
    }
}

/// Fails if only the different default would make the broker start empty. It writes nothing.
pub fn check_for_apache_store(config: &BrokerConfig) -> Result<(), NodeError> {
    let Some(root) = config.apache_default_store() else {
        return Ok(());
    };
    let own = store_options(config);
    let mut theirs = store_options(config);
    (theirs.root, theirs.log_directories) = (root, Vec::new());
    match Store::exists(&theirs) {
        Err(StoreError::Apache(_)) if !Store::exists(&own)? => {
            Err(NodeError::ApacheStoreLeftBehind(theirs.root, own.root))
        }
        _ => Ok(()),
    }
}

fn fit_to_disk(config: &mut BrokerConfig, store: &Store) {
    let directories: Vec<_> = store.shards().map(|id| store.shard_directory(id)).collect();
    let (fitted, too_small) = Reservation::fitted(config, &directories);
    for volume in too_small {
        tracing::warn!(target: LIFECYCLE, "{volume}");
    }
    if fitted.segment_bytes < config.segment_bytes() {
        let bytes = fitted.segment_bytes;
        tracing::info!(target: LIFECYCLE, "segments have {bytes} bytes, to suit the space on the disk");
        config.mapped_file_size_commit_log = bytes;
    }
    config.staging_ring_bytes = fitted.ring_bytes;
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
    pub fn launch(
        self,
        lifeline: Lifeline,
        namesrv: Option<NamesrvProbe>,
    ) -> Result<(), NodeError> {
        let mut monitoring = self.monitoring.map(|port| (port, namesrv));
        let host = Host {
            config: self.config,
            store: self.store,
            reporter: lifeline.reporter.clone(),
        };
        let mut leader = Some((self.listeners, self.enrolment, lifeline));
        let ports = mesh::ports(self.cpus.len());
        for (index, (port, cpu)) in ports.into_iter().zip(self.cpus).enumerate() {
            let host = host.clone();
            let leader = leader.take_if(|_| index == CONTROL_CORE.0);
            let monitoring = monitoring.take_if(|_| index == CONTROL_CORE.0);
            let busy_poll = host.config.busy_poll;
            runtime::launch_polling(
                &format!("core-{index}"),
                Some(cpu),
                busy_poll,
                async move || {
                    let site =
                        monitoring.map(|(port, namesrv)| http::Site::for_broker(port, namesrv));
                    match (host.open_core(port).await, leader) {
                        (Err(error), _) => host.reporter.fail(error),
                        (Ok(core), Some((listeners, enrolment, mut lifeline))) => {
                            let outcome = lead(
                                &core,
                                site,
                                listeners,
                                (host.store.manifest(), enrolment),
                                &mut lifeline,
                            )
                            .await;
                            lifeline.end(outcome);
                        }
                        (Ok(_), None) => {}
                    }
                    pending::<()>().await;
                },
            )?;
        }
        Ok(())
    }
}

/// What every executor starts from.
#[derive(Clone)]
struct Host {
    config: Arc<BrokerConfig>,
    store: Arc<Store>,
    reporter: Reporter,
}

impl Host {
    /// Recovers this core's shards, and then answers the mesh.
    async fn open_core(&self, port: Port<Core>) -> Result<Rc<Core>, NodeError> {
        let mesh = port.open();
        let shard_count = self.store.manifest().shard_count;
        let mut shards = Vec::new();
        for id in broker::shards_of(mesh.core(), mesh.cores().len(), shard_count) {
            shards.push(self.open_shard(id).await?);
        }
        Ok(Core::serve(mesh, self.config.clone(), shard_count, shards))
    }

    async fn open_shard(&self, id: ShardId) -> Result<Rc<Replica>, NodeError> {
        let path = self.store.shard_directory(id);
        let env = runtime::env(&path).await;
        let env = env.map_err(|source| StoreError::Unwritable { path, source })?;
        let config = broker::shard_config(&self.config, id, self.store.manifest());
        let replica = Replica::open(env, config).await.map_err(NodeError::part)?;
        let (watched, reporter) = (replica.clone(), self.reporter.clone());
        runtime::spawn(async move { reporter.fail(NodeError::part(watched.failure().await)) });
        Ok(replica)
    }
}

/// The broker's life, as the control core conducts it.
async fn lead(
    core: &Rc<Core>,
    site: Option<Rc<http::Site>>,
    listeners: Listeners,
    (manifest, enrolment): (Manifest, Enrolment),
    lifeline: &mut Lifeline,
) -> Result<(), NodeError> {
    // A core answers only once it has opened its shards.
    core.ask_shards(|_| ()).await;
    replication::prepare(core, &enrolment);
    control::start(core).await.map_err(NodeError::part)?;
    let (watched, reporter) = (core.clone(), lifeline.reporter.clone());
    runtime::spawn(
        async move { reporter.fail(NodeError::part(watched.replication.failure().await)) },
    );
    replication::start(core, manifest, enrolment).await?;
    // Only now are the offsets checked against the queues, after a take-over too.
    core.ask_shards(|shard| shard.release_timers()).await;
    broker::start(core, listeners).await;
    describe_broker(&core.config());
    control::register(core).await;
    if let Some(site) = site {
        site.broker_started(core);
    }

    lifeline.serve().await;

    replication::hand_over(core).await;
    control::unregister(core).await;
    broker::stop(core).await;
    let left = replication::stop(core).await;
    // No failure may keep another part's data from the disk.
    let closed = join_all(core.mesh.cores().map(|id| core.mesh.call(id, close_shards))).await;
    let saved = control::stop(core).await;
    closed
        .into_iter()
        .flatten()
        .chain([left])
        .collect::<Result<(), _>>()
        .map_err(NodeError::part)?;
    saved.map_err(NodeError::part)
}

async fn close_shards(core: Rc<Core>) -> Vec<Result<(), ShardError>> {
    join_all(core.replicas().iter().map(|replica| replica.close())).await
}

fn describe_broker(config: &BrokerConfig) {
    tracing::info!(
        target: LIFECYCLE,
        "broker {} of {} listening on {} and {}, advertised as {}",
        config.broker_name,
        config.broker_cluster_name,
        config.listen_addr(),
        config.vip_listen_addr(),
        config.advertised_addr(),
    );
}
