//! What a broker knows besides its messages: topics, groups, members, saved offsets and retention.
//!
//! - [`Control`] lives on one core and works at background priority. It is the only writer; every
//!   core reads its own [`View`].
//! - The functions that take a [`Core`] may be called on any core, unless they say otherwise.
//! - Deleting a topic relies on one rule for whoever writes to a shard: between finding the topic in
//!   the view and handing the work to the mesh there is no `.await`. After one, look it up again.
//!
//! A broker calls, on the control core: [`start`] once every core serves the mesh, [`register`] once
//! it listens, [`unregister`] when it is told to stop, and [`stop`] once requests have ended.

mod builtin;
mod calls;
mod disagreements;
mod error;
mod filters;
pub mod limits;
pub mod members;
mod membership;
mod metadata;
mod offsets;
mod retention;
mod routes;
pub mod starts;
mod view;

use std::cell::{Cell, OnceCell, RefCell};
use std::future::Future;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::runtime::{self, CoreId};
use corestage_shards::signal::{Signal, completion};
use futures_util::future::join_all;

pub use self::builtin::{GROUPS as BUILTIN_GROUPS, is_reserved_topic, reserved_topics};
pub use self::calls::*;
pub use self::error::ControlError;
pub use self::filters::Ledger as FilterLedger;
pub use self::members::{Subscription, Subscriptions};
pub use self::membership::{
    connection_closed, find_producer, heartbeat, pick_producer, producers_of,
};
pub use self::metadata::{Catalog, CatalogUpdate, Change, Subject};
pub use self::retention::{Disk, Reservation, disk, disk_refusal};
pub use self::view::{GroupView, TopicView, View};

use self::disagreements::DisagreementFile;
use self::filters::FilterFile;
use self::members::{Consumers, Producers};
use self::metadata::Metadata;
use self::offsets::OffsetFile;
use self::retention::Retention;
use self::starts::Starts;
use crate::broker::{Core, Peer};
use crate::config::BrokerConfig;
use crate::registration::Registration;

pub const CONTROL_CORE: CoreId = CoreId(0);

pub struct Control {
    core: Rc<Core>,
    metadata: Metadata,
    offsets: OffsetFile,
    filters: FilterFile,
    disagreements: DisagreementFile,
    retention: Retention,
    pub consumers: RefCell<Consumers<Peer>>,
    pub producers: RefCell<Producers<Peer>>,
    pub starts: RefCell<Starts>,
    pub registration: Rc<Registration>,
    stopping: Cell<bool>,
    stop_began: Signal,
}

/// Where the control core keeps its [`Control`].
#[derive(Default)]
pub struct Slot(OnceCell<Rc<Control>>);

impl Slot {
    /// Only on the control core, after [`start`].
    pub fn get(&self) -> &Rc<Control> {
        self.0.get().expect("control has started on this core")
    }
}

/// Loads a store's metadata as a start does, and counts its topics, groups and committed offsets. It blocks.
pub fn count_saved(directory: &std::path::Path) -> Result<[u64; 3], ControlError> {
    let offsets = offsets::load(directory, !metadata::has_been_used(directory))?;
    let catalog = metadata::load(directory.to_owned())?.catalog;
    Ok([
        catalog.topics().len(),
        catalog.groups().len(),
        offsets.len(),
    ]
    .map(|count| count as u64))
}

/// Loads the metadata into every core and the offsets into every shard, and starts control's tasks.
pub async fn start(core: &Rc<Core>) -> Result<(), ControlError> {
    let config = core.config();
    let directory = config.metadata_dir();
    let load = move || {
        let is_new = !metadata::has_been_used(&directory);
        let offsets = offsets::load(&directory, is_new)?;
        let filters = filters::load(&directory);
        let readers = retention::load_readers(&directory);
        let disagreements = DisagreementFile::load(&directory);
        let metadata = metadata::load(directory)?;
        Ok((metadata, offsets, filters, readers, disagreements))
    };
    let (metadata, saved_offsets, filters, readers, disagreements) = off_executor(load).await?;
    let mut consumers = Consumers::default();
    consumers.expect(&disagreements, Instant::now());
    let control = Rc::new(Control {
        core: core.clone(),
        metadata: Metadata::new(metadata),
        offsets: OffsetFile::new(&config.metadata_dir()),
        filters: FilterFile::new(&config.metadata_dir(), filters),
        disagreements: DisagreementFile::new(&config.metadata_dir(), disagreements),
        retention: Retention::new(readers),
        consumers: RefCell::new(consumers),
        starts: RefCell::default(),
        producers: RefCell::default(),
        registration: Registration::new(config),
        stopping: Cell::new(false),
        stop_began: Signal::default(),
    });
    let first = core.control.0.set(control.clone());
    assert!(first.is_ok(), "control is started twice");

    control.restore_offsets(saved_offsets).await?;
    control.restore_metadata().await;
    control.announce();
    runtime::spawn_background(control.clone().write_changes());
    control.provide_builtins().await?;
    control.start_retention().await;

    runtime::spawn_background(control.clone().fold_when_changed());
    runtime::spawn_background(control.clone().save_periodically());
    runtime::spawn_background(control.clone().expire_members());
    runtime::spawn_background(control.clone().clean_periodically());
    Ok(())
}

/// Starts registering with the name servers, and waits briefly for the first round.
pub async fn register(core: &Core) {
    let control = core.control.get();
    let topics = Rc::new(routes::Topics(control.clone()));
    control.registration.start(topics).await;
}

pub async fn unregister(core: &Core) {
    core.control.get().registration.stop().await;
}

/// Ends control's tasks and saves everything. Every core must still serve the mesh. It fails only if
/// something is lost: topics and groups are safe in the journal.
pub async fn stop(core: &Core) -> Result<(), ControlError> {
    let control = core.control.get();
    control.stopping.set(true);
    control.stop_began.notify();
    control.stop_retention().await;
    control.save_filters().await;
    let disagreements = control.save_disagreements().await;
    let offsets = control.save_offsets().await.and(disagreements);
    control.fold().await;
    offsets
}

/// Runs `job` on the control core, as a background task. Jobs from one core start in the order
/// they were made, and the request is made now, not at the first poll.
pub fn call<T, F, J>(core: &Core, job: J) -> impl Future<Output = T> + use<T, F, J>
where
    T: Send + 'static,
    F: Future<Output = T> + 'static,
    J: FnOnce(Rc<Control>) -> F + Send + 'static,
{
    let (done, answer) = completion();
    core.mesh.request(
        CONTROL_CORE,
        |core, responder| {
            let control = core.control.get().clone();
            runtime::spawn_background(async move { responder.answer(job(control).await) });
        },
        done,
    );
    answer
}

/// Like [`call`], for a job that does not wait.
pub fn ask<T, J>(core: &Core, job: J) -> impl Future<Output = T> + use<T, J>
where
    T: Send + 'static,
    J: FnOnce(&Control) -> T + Send + 'static,
{
    call(core, |control| async move { job(&control) })
}

impl Control {
    pub fn config(&self) -> Arc<BrokerConfig> {
        self.core.config()
    }

    /// Sleeps, and says whether the broker still runs.
    async fn rest(&self, time: Duration) -> bool {
        runtime::timeout(time, self.stop_began.until(|| self.stopping.get())).await;
        !self.stopping.get()
    }

    /// Hands `job` to every core now. The future ends once all have run it.
    fn on_every_core<J>(&self, job: J) -> impl Future<Output = Vec<()>> + use<J>
    where
        J: FnOnce(&Rc<Core>) + Clone + Send + 'static,
    {
        let mesh = &self.core.mesh;
        join_all(mesh.cores().map(|core| mesh.ask(core, job.clone())))
    }

    async fn save_periodically(self: Rc<Self>) {
        while self
            .rest(self.core.config().flush_consumer_offset_interval)
            .await
        {
            if let Err(error) = self.save_disagreements().await {
                tracing::warn!("a restart would let go of held offsets: {error}");
            }
            if let Err(error) = self.save_offsets().await {
                tracing::warn!("consumer offsets are held in memory alone for now: {error}");
            }
            self.save_filters().await;
            self.retry_purges().await;
        }
    }
}

/// Runs work on whole files, which can take seconds, on a thread of its own.
async fn off_executor<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ControlError> + Send + 'static,
) -> Result<T, ControlError> {
    let done = crate::thread::run(|| Ok(work())).await;
    done.map_err(|error| ControlError::Thread(error.into()))?
}
