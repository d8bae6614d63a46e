//! Takes commits from memory to the log, about once a second.
//!
//! A shard that cannot write its log, because it follows or because its disk is full, keeps its commits in a
//! file beside it. It logs them as soon as it can.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;

use crate::directory::COMMITS;
use crate::encoder::Encoder;
use crate::error::Result;
use crate::log::entry::{GroupValue, Meta};
use crate::shard::Shard;
use crate::shard::append::Writer;
use crate::signal::{Semaphore, completion};
use crate::{AppendError, CommittedOffset, Done, Group, QueueKey, Role, ShardError};

const SAVE_PERIOD: Duration = Duration::from_secs(1);
/// For the slave of a synchronous master. Clients give a request 3 s.
const SLAVE_PATIENCE: Duration = Duration::from_secs(1);

/// The file of the commits that are not in the log.
pub(in crate::shard) struct CommitsFile {
    pub turn: Semaphore,
    /// The version of the offsets that it holds. `None` if there is no file.
    version: Cell<Option<u64>>,
    lacks_space: Cell<bool>,
}

impl CommitsFile {
    pub fn new(exists: bool) -> Self {
        Self {
            turn: Semaphore::new(1),
            version: Cell::new(exists.then_some(u64::MAX)),
            lacks_space: Cell::new(false),
        }
    }
}

impl Shard {
    /// Resolves once every offset that was changed before the call is as safe as a send, and synced too.
    pub async fn secure_offsets(&self) -> Result<()> {
        match self.log_offsets().await {
            Ok(()) => self.durable().await?,
            // The file is as good as the log only where no replica could take over.
            Err(AppendError::DiskFull)
                if self.config.role != Role::Member && self.slaves.best(|_| true).is_none() =>
            {
                self.durable().await?
            }
            Err(refusal) => return Err(refusal.into()),
        }
        let (done, answered) = completion();
        self.answer(
            self.log.safe(),
            Default::default(),
            Done::Call(Box::new(done)),
        );
        or(
            async { drop(answered.await) },
            self.env.clock.sleep(SLAVE_PATIENCE),
        )
        .await;
        self.save_commits().await
    }

    /// Resolves once every offset that was changed before the call is on this shard's own disk.
    pub async fn save_offsets(&self) -> Result<()> {
        if self.log_offsets().await.is_ok() {
            self.log.sync().await?;
        }
        self.save_commits().await
    }

    /// Takes offsets from outside the log, whatever the bound, and keeps them on this shard's disk.
    pub async fn take_in_offsets(&self, offsets: Vec<CommittedOffset>) -> Result<()> {
        for it in offsets {
            let mut unlogged = self.offsets.borrow_mut();
            unlogged.replace(it.group, it.queue, Some(it.offset));
        }
        self.save_commits().await
    }

    pub(in crate::shard) async fn keep_saving_offsets(self: Rc<Self>) -> Result<()> {
        loop {
            self.env.clock.sleep(SAVE_PERIOD).await;
            self.restate_what_is_owed().await;
            if self.log_offsets().await.is_ok() && self.commits_file.version.get().is_none() {
                continue;
            }
            let saved = match self.save_offsets().await {
                Err(ShardError::Refused(_)) => continue,
                saved => saved,
            };
            let lacks_space = saved.as_ref().is_err_and(ShardError::is_disk_full);
            match (saved, self.commits_file.lacks_space.replace(lacks_space)) {
                (Err(error), false) if lacks_space => {
                    tracing::warn!("{error}; the newest consumer offsets are in memory alone")
                }
                (Err(error), _) if !lacks_space => return Err(error),
                _ => {}
            }
        }
    }

    async fn log_offsets(&self) -> Result<(), AppendError> {
        if !self.is_leading() {
            return Err(AppendError::NotLeader);
        }
        let (mut subject, mut pace) = (None, self.pace());
        while let Some((queue, group)) = self.next_changed(&mut subject) {
            self.log_commit(group, queue).await?;
            pace.step().await;
        }
        Ok(())
    }

    /// Logs the group's last commit in the queue, unless the log has it.
    pub(in crate::shard) async fn log_commit(
        &self,
        group: &Group,
        queue: &QueueKey,
    ) -> Result<(), AppendError> {
        let is_unlogged = || self.offsets.borrow().change(group, queue).is_some();
        while is_unlogged() && !self.log_offset(group, queue)? {
            self.log_moved().await?;
        }
        Ok(())
    }

    /// Logs as many commits as the log takes without a wait.
    pub(in crate::shard) fn log_offsets_now(&self) {
        let mut subject = None;
        while let Some((queue, group)) = self.next_changed(&mut subject) {
            if self.log_offset(group, queue) != Ok(true) {
                return;
            }
        }
    }

    /// False if there is no room yet.
    fn log_offset(&self, group: &Group, queue: &QueueKey) -> Result<bool, AppendError> {
        let offset = self.committed_offset(group, queue);
        if offset != self.state.borrow().offsets.get(group, queue).copied() {
            let meta = Meta::Offset(GroupValue::new(group, queue, offset));
            if !self.try_room(meta.entry_bytes(), Writer::Offsets)? {
                return Ok(false);
            }
            self.write(meta, None);
        }
        self.offsets.borrow_mut().logged(group, queue);
        Ok(true)
    }

    async fn save_commits(&self) -> Result<()> {
        let _turn = self.commits_file.turn.acquire().await;
        if let Some(refusal) = self.supervisor.refusal() {
            return Err(refusal.into());
        }
        let saved = self.write_commits().await;
        // The next sync, which may be the log's, could hide this failure.
        if let Err(error @ ShardError::SyncFailed { .. }) = &saved {
            self.supervisor.fail(error.clone());
        }
        saved
    }

    /// The caller holds the file's turn.
    pub(in crate::shard) async fn write_commits(&self) -> Result<()> {
        let (directory, version) = (&self.segments.directory, self.offsets.borrow().version);
        let saved = &self.commits_file.version;
        if saved.get() == Some(version) {
            return Ok(());
        }
        let (mut subject, mut pace) = (None, self.pace());
        let (mut encoder, mut count) = (Encoder::new(&*self.env.tasks), 0_usize);
        while let Some(subject) = self.next_changed(&mut subject) {
            let commit = (self.offsets.borrow_mut()).unlogged(&self.state.borrow(), subject);
            if let Some(commit) = commit {
                encoder.put(&commit);
                count += 1;
            }
            encoder.pause().await;
            pace.step().await;
        }
        if count > 0 {
            encoder.put_first(&count);
            let content = encoder.wrap(self.salt()).await;
            directory.replace(COMMITS, &content).await?;
            saved.set(Some(version));
        } else if saved.get().is_some() {
            directory.remove(COMMITS).await?;
            directory.sync().await?;
            saved.set(None);
        }
        Ok(())
    }
}
