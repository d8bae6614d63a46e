//! Makes the shard's log hold what the `raft` crate has accepted, cutting it or starting it over if need be.

use futures_lite::future::or;
use raft::Ready;
use raft::eraftpb::Entry;

use super::Driver;
use crate::LogPosition;
use crate::error::Result;
use crate::log::frame::{Frame, Sequence, Term};
use crate::members::MemberId;
use crate::replica::raft::sender::FrameId;

impl Driver<'_> {
    /// `frames` are those of the message that was just stepped.
    pub(super) async fn store(&mut self, ready: &Ready, frames: &[Frame<'_>]) -> Result<()> {
        if !ready.snapshot().is_empty() {
            let start = postcard::from_bytes(&ready.snapshot().data)
                .expect("this member encoded the snapshot");
            if self.shard.log.link().end > self.shard.log_start() {
                tracing::warn!(
                    "shard {} is behind the leader's retention; dropping its log to start over",
                    self.shard.id()
                );
            }
            self.member.replica.start_over(start).await?;
            self.reopened();
            let outline = self.node.mut_store();
            (outline.start, outline.last, outline.history) =
                (start, start.sequence, self.shard.history());
        }
        let (Some(first), Some(last)) = (ready.entries().first(), ready.entries().last()) else {
            return Ok(());
        };
        if !self.is_leader() {
            self.store_frames(first, frames).await?;
        } else if self.shard.log.link().sequence.0 < last.index {
            self.shard.begin_term(Term(last.term));
        }
        let is_known = |entry: &Entry| {
            self.node.store().history.term_of(Sequence(entry.index)).0 == entry.term
        };
        if first.index <= self.node.store().last.0 || !is_known(last) {
            self.node.mut_store().history = self.shard.history();
        }
        self.node.mut_store().last = Sequence(last.index);
        Ok(())
    }

    /// Stores a follower's entries from `first` on. Those that it wrote itself, as the leader that it was
    /// until just now, are in the log already.
    async fn store_frames(&mut self, first: &Entry, frames: &[Frame<'_>]) -> Result<()> {
        let end = self.shard.log.link().sequence.0;
        let history = (first.index <= end).then(|| self.shard.history());
        let log = &self.node.raft.raft_log;
        let is_new = |frame: &Frame<'_>| {
            let link = frame.header.link();
            let is_held = link.sequence.0 <= end
                && history
                    .as_ref()
                    .is_none_or(|history| history.term_of(link.sequence) == link.term);
            !is_held && log.match_term(link.sequence.0, link.term.0)
        };
        let Some(new) = frames.iter().position(is_new).map(|start| &frames[start..]) else {
            return Ok(());
        };
        if new[0].header.link().sequence.0 <= end {
            let position = new[0].header.position;
            tracing::info!(
                "shard {} drops {} bytes that were never committed",
                self.shard.id(),
                self.shard.log.link().end - position
            );
            self.member.replica.cut(position).await?;
            self.reopened();
        }
        // A roll waits for the seals before it, and those for their commit.
        let agreed = new[0].header.sequence_before().0;
        self.shard
            .log
            .commit(Sequence(agreed.min(self.node.raft.raft_log.committed)));
        let take = self.shard.take_frames(new);
        let stop = async {
            self.member.work.until(|| self.member.stopping.get()).await;
            Err(crate::AppendError::Stopping.into())
        };
        or(take, stop).await
    }

    /// The leader cannot ship the frame after `before`, which this member lacks, so it fetches what is left of that.
    pub(super) async fn take_patch(&mut self, leader: MemberId, before: FrameId) -> Result<()> {
        let (replica, following) = (&self.member.replica, Sequence(before.0.0 + 1));
        let has_more = self.shard.log.link().sequence.0 >= following.0;
        if !self.shard.has_frame(before.0, before.1) {
            return Ok(());
        } else if has_more {
            let is_overruled = following.0 > self.node.raft.raft_log.committed;
            let Some(position) = self
                .shard
                .position_after(before.0)
                .await?
                .filter(|_| is_overruled)
            else {
                return Ok(());
            };
            replica.cut(position).await?;
        } else {
            let fetched = async {
                let wire = self.member.peers.connect(leader).await?;
                replica.fetch_patch(&*wire).await
            };
            match fetched.await {
                Ok(patch) => replica.apply_patch(patch).await?,
                Err(error) => {
                    tracing::warn!("cannot fetch a repaired range from member {leader}: {error}");
                    return Ok(());
                }
            }
        }
        self.is_patched = true;
        Ok(())
    }

    /// Closing the old shard has synced all that waited for it.
    fn reopened(&mut self) {
        self.shard = self.member.replica.shard();
        self.catch_up_to = None;
        self.unsynced
            .iter_mut()
            .for_each(|unsynced| unsynced.end = LogPosition(0));
    }
}
