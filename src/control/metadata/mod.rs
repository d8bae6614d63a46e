//! Changing topics and groups.
//!
//! - A change is in the journal before anyone sees it, and in every core's view before it is
//!   acknowledged. Its cost does not follow the number of topics.
//! - The JSON files follow in the background.
//! - A deleted topic cannot be made again until its queues and offsets are gone from the disk.

mod batch;
mod catalog;
mod copy;
mod files;
mod journal;
mod updates;

use std::cell::{Cell, Ref, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::signal::{Permits, Signal, completion};
use corestage_shards::{Timestamp, Topic, runtime};
use futures_util::future::join_all;

use self::batch::{Admission, Batch, Purging};
use self::catalog::Table;
pub use self::catalog::{Catalog, Change, Subject};
pub use self::copy::CatalogUpdate;
pub(super) use self::files::{has_been_used, load, load_json};
pub use self::journal::JournalError;
use self::journal::{Journal, Record};
use super::limits::{Limit, WAITING_CHANGES_MAX};
use super::{Control, ControlError, off_executor};
use crate::protocol::body::DataVersion;

/// The least time between a change and the fold that takes it in.
const FOLD_DELAY: Duration = Duration::from_secs(1);
/// A fold costs as much as there are topics, so it rests this many times as long as it worked.
const FOLD_REST_FACTOR: u32 = 20;
const TABLES: [Table; 2] = [Table::Topics, Table::Groups];

type Outcome = Result<Vec<Change>, ControlError>;
type Plan = Box<dyn Fn(&Catalog) -> Outcome>;

struct Proposal {
    plan: Plan,
    done: Box<dyn FnOnce(Outcome)>,
}

pub(super) struct Metadata {
    directory: PathBuf,
    /// Shared only by the holder of `turn`, so that a change never copies it.
    catalog: RefCell<Arc<Catalog>>,
    purging: RefCell<Purging>,
    /// Taken only by the holder of `turn`.
    journal: Cell<Option<Journal>>,
    /// The right to change any of the above.
    turn: Permits,
    proposals: RefCell<Vec<Proposal>>,
    proposed: Signal,
    /// Held while a copy of the catalog exists.
    copy: Permits,
    /// What each of [`TABLES`] has in its file. `None` at first, so that a fold mends a damaged copy.
    folded: Cell<[Option<DataVersion>; 2]>,
    needs_fold: Cell<bool>,
    written: Signal,
}

impl Metadata {
    pub fn new(loaded: files::Loaded) -> Self {
        let interrupted = |topic| (topic, "the broker was restarted".to_owned());
        Self {
            directory: loaded.directory,
            catalog: RefCell::new(Arc::new(loaded.catalog)),
            purging: RefCell::new(loaded.purging.into_iter().map(interrupted).collect()),
            journal: Cell::new(Some(loaded.journal)),
            turn: Permits::new(1),
            proposals: RefCell::default(),
            proposed: Signal::default(),
            copy: Permits::new(1),
            folded: Cell::default(),
            needs_fold: Cell::new(true),
            written: Signal::default(),
        }
    }

    async fn with_journal<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Journal) -> T + Send + 'static,
    ) -> T {
        let mut journal = self.journal.take().expect("the turn is held");
        let (result, journal) = runtime::blocking(move || (work(&mut journal), journal)).await;
        self.journal.set(Some(journal));
        result
    }

    /// Gives the records back once they are on disk. The caller holds the turn.
    async fn write(&self, records: Vec<Record>) -> Result<Vec<Record>, ControlError> {
        let append = |journal: &mut Journal| journal.append(&records).map(|()| records);
        let records = self.with_journal(append).await?;
        self.needs_fold.set(true);
        self.written.notify();
        Ok(records)
    }

    /// The caller holds the turn and `copy`.
    async fn copy_catalog(&self) -> Catalog {
        let shared = self.catalog.borrow().clone();
        runtime::blocking(move || Catalog::clone(&shared)).await
    }
}

impl Control {
    pub fn catalog(&self) -> Ref<'_, Catalog> {
        Ref::map(self.metadata.catalog.borrow(), Arc::as_ref)
    }

    /// Runs slow work, such as writing JSON, on a copy of the catalog and off the executor.
    pub async fn read_catalog<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Catalog) -> T + Send + 'static,
    ) -> Result<T, ControlError> {
        let _copy = self.metadata.copy.acquire().await;
        let turn = self.metadata.turn.acquire().await;
        let catalog = self.metadata.copy_catalog().await;
        drop(turn);
        off_executor(move || Ok(read(&catalog))).await
    }

    /// See [`change`](super::change).
    pub async fn change(
        &self,
        plan: impl Fn(&Catalog) -> Vec<Change> + 'static,
    ) -> Result<(), ControlError> {
        self.commit(plan).await.map(drop)
    }

    /// Like [`change_routes`](super::change_routes), for a plan that may refuse what it finds.
    pub async fn try_change_routes(
        &self,
        plan: impl Fn(&Catalog) -> Result<Vec<Change>, ControlError> + 'static,
    ) -> Result<(), ControlError> {
        self.propose(Box::new(plan)).await?;
        self.registration.settled().await;
        Ok(())
    }

    /// Succeeds once the topic, its messages and its offsets are gone, also if it never existed.
    pub async fn delete_topic(&self, topic: Topic) -> Result<(), ControlError> {
        let change = Change::DeleteTopic(topic.clone());
        if self.commit(move |_| vec![change.clone()]).await?.is_empty() {
            self.retry_purges().await;
        }
        let _turn = self.metadata.turn.acquire().await;
        batch::check_purged(&self.metadata.purging.borrow(), topic.as_str())
    }

    /// Removes what the shards hold of topics that the catalog lacks, as after an edit of its file.
    pub async fn purge_unlisted(&self) -> Result<(), ControlError> {
        let _turn = self.metadata.turn.acquire().await;
        let mut topics = self.core.ask_shards(|shard| shard.topics()).await.concat();
        topics.retain(|topic| self.catalog().topic(topic.as_str()).is_none());
        topics.sort_unstable();
        topics.dedup();
        self.purge(topics.clone()).await;
        let purging = self.metadata.purging.borrow();
        topics
            .iter()
            .try_for_each(|topic| batch::check_purged(&purging, topic.as_str()))
    }

    /// Gives the changes that altered something.
    pub(super) async fn commit(&self, plan: impl Fn(&Catalog) -> Vec<Change> + 'static) -> Outcome {
        self.propose(Box::new(move |catalog| Ok(plan(catalog))))
            .await
    }

    async fn propose(&self, plan: Plan) -> Outcome {
        let (done, outcome) = completion();
        {
            let mut proposals = self.metadata.proposals.borrow_mut();
            Limit::WaitingChanges.check(proposals.len() < WAITING_CHANGES_MAX)?;
            proposals.push(Proposal {
                plan,
                done: Box::new(done),
            });
        }
        self.metadata.proposed.notify();
        outcome.await
    }

    pub(super) async fn restore_metadata(&self) {
        let catalog = self.metadata.catalog.borrow().clone();
        for fault in catalog.groups_without_retries() {
            tracing::warn!("{fault}");
        }
        self.on_every_core(move |core| core.view.fill(&catalog))
            .await;
        self.retry_purges().await;
    }

    /// The one task that writes changes. Those that arrive during a sync share the next.
    pub(super) async fn write_changes(self: Rc<Self>) {
        let metadata = &self.metadata;
        loop {
            let is_wanted = || !metadata.proposals.borrow().is_empty();
            metadata.proposed.until(is_wanted).await;
            let turn = metadata.turn.acquire().await;
            let (records, admitted) = self.next_batch();
            let result = self.write_and_publish(records).await;
            for (proposal, changes) in admitted {
                (proposal.done)(result.clone().map(|()| changes));
            }
            drop(turn);
            // Lets a fold have the turn, however many changes wait.
            runtime::yield_now().await;
        }
    }

    fn next_batch(&self) -> (Vec<Record>, Vec<(Proposal, Vec<Change>)>) {
        let (catalog, purging) = (self.catalog(), self.metadata.purging.borrow());
        let mut batch = Batch::new(&catalog, &purging);
        let mut admitted = Vec::new();
        for proposal in self.metadata.proposals.take() {
            let admission = if self.stopping.get() {
                Admission::Refused(ControlError::Stopping)
            } else if !self.core.replication.may_change_catalog() {
                Admission::Refused(ControlError::NotMaster)
            } else {
                (proposal.plan)(&catalog).map_or_else(Admission::Refused, |it| batch.offer(it))
            };
            match admission {
                Admission::Admitted(changes) if changes.is_empty() => (proposal.done)(Ok(changes)),
                Admission::Admitted(changes) => admitted.push((proposal, changes)),
                Admission::Deferred => self.metadata.proposals.borrow_mut().push(proposal),
                Admission::Refused(error) => (proposal.done)(Err(error)),
            }
        }
        (batch.into_records(Timestamp::now()), admitted)
    }

    async fn write_and_publish(&self, records: Vec<Record>) -> Result<(), ControlError> {
        if records.is_empty() {
            return Ok(());
        }
        let written = self.record(records).await;
        let written = written.inspect_err(|error| {
            tracing::warn!("a change to topics or groups is refused: {error}");
        })?;
        self.purge(self.publish_changes(written).await).await;
        Ok(())
    }

    /// Takes what is on disk to the catalog, the views and the name servers. Gives the deleted topics.
    async fn publish_changes(&self, written: Vec<Record>) -> Vec<Topic> {
        let (mut changes, mut deleted) = (Vec::new(), Vec::new());
        for record in written {
            if let Record::Changed { change, version } = record {
                Arc::make_mut(&mut self.metadata.catalog.borrow_mut()).apply(&change, version);
                changes.push(change);
            }
        }
        let changes = Arc::new(changes);
        let published = changes.clone();
        self.on_every_core(move |core| published.iter().for_each(|it| core.view.apply(it)))
            .await;
        for change in changes.iter() {
            match change {
                Change::PutTopic(topic) => {
                    tracing::debug!("set {topic:?}");
                    self.registration.topic_changed(&topic.topic_name);
                }
                Change::PutGroup(group) => tracing::debug!("set {group:?}"),
                Change::DeleteTopic(topic) => {
                    self.retention.readers.borrow_mut().topic_deleted(topic);
                    deleted.push(topic.clone());
                }
                Change::DeleteGroup(group) => {
                    self.retention.readers.borrow_mut().group_deleted(group);
                    tracing::info!("deleted the group {group}");
                }
            }
        }
        deleted
    }

    pub async fn retry_purges(&self) {
        if !self.metadata.purging.borrow().is_empty() && self.core.replication.owns_catalog() {
            let _turn = self.metadata.turn.acquire().await;
            let topics = self.metadata.purging.borrow().keys().cloned().collect();
            self.purge(topics).await;
        }
    }

    /// Removes what is left of topics that no view has any more. The caller holds the turn.
    async fn purge(&self, topics: Vec<Topic>) {
        if topics.is_empty() {
            return;
        }
        let result = self.remove_queues(&topics).await;
        let mut purging = self.metadata.purging.borrow_mut();
        for topic in topics {
            match &result {
                Ok(()) => {
                    tracing::info!("deleted the topic {topic}");
                    purging.remove(&topic);
                }
                Err(error) => {
                    tracing::warn!(
                        "cannot remove the queues of the deleted topic {topic} yet: {error}"
                    );
                    purging.insert(topic, error.to_string());
                }
            }
        }
    }

    async fn remove_queues(&self, topics: &[Topic]) -> Result<(), ControlError> {
        // A send that found the topic may still be on its way from its core to a shard. Requests
        // between two cores keep their order, so it has arrived once each core has heard from all.
        let mesh = &self.core.mesh;
        let flush = |core| {
            mesh.call(core, |core| async move {
                join_all(core.mesh.cores().map(|to| core.mesh.ask(to, |_| ()))).await;
            })
        };
        join_all(mesh.cores().map(flush)).await;

        let delete = |topic: &Topic| {
            let topic = topic.clone();
            self.core
                .call_shards(|shard| async move { shard.delete_topic(&topic).await })
        };
        for result in join_all(topics.iter().map(delete)).await.concat() {
            result?;
        }
        // Otherwise a crash would hand the old offsets to the topic's next life.
        self.secure_offsets().await?;
        let purged = topics.iter().cloned().map(Record::Purged).collect();
        self.record(purged).await.map(drop)
    }

    pub(super) async fn fold_when_changed(self: Rc<Self>) {
        let metadata = &self.metadata;
        let mut rest = FOLD_DELAY;
        loop {
            metadata.written.until(|| metadata.needs_fold.get()).await;
            if !self.rest(rest).await {
                return;
            }
            let started = Instant::now();
            self.fold().await;
            rest = FOLD_DELAY.max(started.elapsed() * FOLD_REST_FACTOR);
        }
    }

    /// Brings the JSON files up to date and shortens the journal. Changes go on meanwhile.
    pub(super) async fn fold(&self) {
        let _copy = self.metadata.copy.acquire().await;
        if let Err(error) = self.fold_copy().await {
            self.metadata.needs_fold.set(true);
            tracing::warn!("changes to topics and groups stay in the journal for now: {error}");
        }
    }

    async fn fold_copy(&self) -> Result<(), ControlError> {
        let metadata = &self.metadata;
        let turn = metadata.turn.acquire().await;
        if !metadata.needs_fold.replace(false) {
            return Ok(());
        }
        let catalog = metadata.copy_catalog().await;
        let mark = metadata.with_journal(|journal| journal.end()).await;
        let purging = metadata.purging.borrow().clone().into_keys();
        let kept: Vec<_> = purging.map(Record::Purging).collect();
        drop(turn);

        let (directory, folded) = (metadata.directory.clone(), metadata.folded.get());
        let save = move || {
            for (table, folded) in TABLES.into_iter().zip(folded) {
                if folded != Some(catalog.version(table)) {
                    files::save(&directory, &catalog, table)?;
                }
            }
            Ok(TABLES.map(|table| Some(catalog.version(table))))
        };
        metadata.folded.set(off_executor(save).await?);

        let _turn = metadata.turn.acquire().await;
        let forget = move |journal: &mut Journal| journal.forget_before(mark, &kept);
        Ok(metadata.with_journal(forget).await?)
    }
}
