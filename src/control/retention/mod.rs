//! Deleting old segments, and refusing sends while the disk is full.
//!
//! - Each filesystem that holds shards is judged and swept by itself. Its segments go oldest first, and no
//!   more of them than the policy asks for.
//! - A pass goes through a shard's log at most once. Pending timers and open transactions move to the
//!   log's end instead of going, so a shard that held little else rests before it is swept again.

mod host;
mod policy;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::signal::Permits;
use corestage_shards::{
    DeletedSegment, LogPosition, OldestSegment, ShardError, ShardId, Timestamp, runtime,
};
use foldhash::HashMap;
use futures_util::future::join_all;

use self::host::Volume;
use self::policy::{Situation, Sweep};
pub use self::{host::disk, policy::Disk, policy::refusal as disk_refusal};
use super::{Control, ControlError};

/// How long a shard rests, unless it takes in another segment's worth first.
const REST: Duration = Duration::from_secs(600);
/// A shard rests if a pass carried forward more than this share of what it deleted.
const CARRIED_PERCENT_MAX: u64 = 90;

pub(super) struct Retention {
    turn: Permits,
    resting: RefCell<HashMap<ShardId, Rest>>,
}

struct Rest {
    /// A wider sweep ends the rest.
    sweep: Sweep,
    until: Instant,
    until_log_end: LogPosition,
}

/// One shard's part in a pass.
struct Lap {
    shard: ShardId,
    segments_left: usize,
    /// `None` once the shard has no more to give.
    oldest: Option<OldestSegment>,
    deleted: Tally,
}

#[derive(Default)]
struct Tally {
    segments: usize,
    sum: DeletedSegment,
}

impl Tally {
    fn add(&mut self, deleted: DeletedSegment) {
        self.segments += 1;
        self.sum.bytes += deleted.bytes;
        self.sum.carried_bytes += deleted.carried_bytes;
        self.sum.unconsumed_messages += deleted.unconsumed_messages;
    }

    fn was_fruitless(&self) -> bool {
        self.sum.carried_bytes * 100 > self.sum.bytes * CARRIED_PERCENT_MAX
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            turn: Permits::new(1),
            resting: RefCell::default(),
        }
    }
}

impl Retention {
    /// Waits for a pass that is under way. It ends early once the broker is stopping.
    pub async fn finished(&self) {
        self.turn.acquire().await;
    }

    fn is_resting(&self, shard: ShardId, sweep: Sweep, log_end: LogPosition) -> bool {
        self.resting.borrow().get(&shard).is_some_and(|rest| {
            sweep <= rest.sweep && Instant::now() < rest.until && log_end < rest.until_log_end
        })
    }
}

impl Control {
    /// Deletes the expired segments now, whatever the hour.
    pub async fn delete_expired(&self) -> Result<(), ControlError> {
        self.clean(true).await?;
        match self.stopping.get() {
            true => Err(ControlError::Stopping),
            false => Ok(()),
        }
    }

    pub(super) async fn clean_periodically(self: Rc<Self>) {
        while self.rest(self.core.config().clean_resource_interval).await {
            if let Err(error) = self.clean(false).await {
                tracing::warn!("cannot delete an old segment: {error}");
            }
        }
    }

    /// Looks at the shards' disks, and tells every core whether to refuse sends.
    pub(super) async fn check_disks(&self) -> Vec<Volume> {
        let config = self.core.config();
        let directories = self
            .core
            .ask_shards(|shard| shard.directory().to_owned())
            .await;
        let volumes = runtime::blocking(move || host::volumes(&directories)).await;
        let was_refusing = self.core.view.sends_refused().is_some();
        let cause = volumes
            .iter()
            .find_map(|volume| policy::refusal(&config, volume.disk?, was_refusing));
        match &cause {
            Some(cause) if !was_refusing => tracing::warn!("{cause}"),
            Some(_) => {}
            None if was_refusing => tracing::info!("the disk has space again; sends are accepted"),
            None => return volumes,
        }
        let cause = cause.map(Arc::from);
        self.on_every_core(|core| core.view.set_sends_refused(cause))
            .await;
        volumes
    }

    async fn clean(&self, is_requested: bool) -> Result<(), ShardError> {
        let _turn = self.retention.turn.acquire().await;
        let mut result = Ok(());
        for volume in self.check_disks().await {
            result = result.and(self.clean_volume(volume, is_requested).await);
        }
        result
    }

    async fn clean_volume(&self, volume: Volume, is_requested: bool) -> Result<(), ShardError> {
        let stats = join_all(
            volume
                .shards
                .iter()
                .map(|&id| self.core.ask_shard(id, |shard| shard.stats())),
        )
        .await;
        let situation = Situation {
            disk: volume.disk,
            local_hour: runtime::blocking(|| host::local_hour(Timestamp::now())).await,
            is_requested,
            is_out_of_segments: stats.iter().any(|stats| stats.disk_full),
        };
        let sweep = policy::sweep(&self.core.config(), situation);
        if sweep == Sweep::Nothing {
            return Ok(());
        }

        let mut result = Ok(());
        let mut laps = Vec::new();
        for (shard, stats) in volume.shards.into_iter().zip(stats) {
            if is_requested || !self.retention.is_resting(shard, sweep, stats.log_end) {
                let mut lap = Lap {
                    shard,
                    segments_left: stats.segments,
                    oldest: None,
                    deleted: Tally::default(),
                };
                result = result.and(self.find_oldest(&mut lap).await);
                laps.push(lap);
            }
        }
        result = result.and(self.sweep(&mut laps, situation).await);
        for lap in laps.iter().filter(|lap| lap.deleted.was_fruitless()) {
            self.rest_shard(lap.shard, sweep).await;
        }
        if laps.iter().any(|lap| lap.deleted.segments > 0) {
            self.check_disks().await;
        }
        result
    }

    /// A shard that fails leaves the pass, and the others go on.
    async fn sweep(&self, laps: &mut [Lap], mut situation: Situation) -> Result<(), ShardError> {
        let (mut expired, mut forced) = (Tally::default(), Tally::default());
        let mut result = Ok(());
        while !self.stopping.get() {
            let candidates = laps.iter_mut().filter_map(|lap| Some((lap.oldest?, lap)));
            let Some((segment, lap)) = candidates.min_by_key(|(it, _)| it.last_store_time) else {
                break;
            };
            let config = self.core.config();
            let has_expired = policy::has_expired(&config, segment, Timestamp::now());
            let tally = match policy::sweep(&config, situation) {
                Sweep::Expired | Sweep::Any if has_expired => &mut expired,
                Sweep::Any => &mut forced,
                _ => break,
            };
            lap.oldest = None;
            let deletion = self.core.call_shard(lap.shard, |shard| async move {
                shard.delete_oldest_segment().await
            });
            match deletion.await {
                Ok(Some(deleted)) => {
                    tally.add(deleted);
                    lap.deleted.add(deleted);
                    // Counted and not measured: some filesystems show freed space only later.
                    let freed = deleted.bytes.saturating_sub(deleted.carried_bytes);
                    situation.disk = situation.disk.map(|disk| disk.after_freeing(freed));
                    result = result.and(self.find_oldest(lap).await);
                }
                Ok(None) => {}
                Err(error) => result = result.and(Err(error)),
            }
        }
        report(&expired, &forced);
        result
    }

    async fn find_oldest(&self, lap: &mut Lap) -> Result<(), ShardError> {
        if lap.segments_left > 0 {
            lap.segments_left -= 1;
            let oldest =
                self.core.call_shard(
                    lap.shard,
                    |shard| async move { shard.oldest_segment().await },
                );
            lap.oldest = oldest.await?;
        }
        Ok(())
    }

    async fn rest_shard(&self, shard: ShardId, sweep: Sweep) {
        tracing::info!(
            "shard {shard} is left alone for a while: its old segments hold little but pending timers and open transactions"
        );
        let log_end = self.core.ask_shard(shard, |it| it.stats().log_end).await;
        let rest = Rest {
            sweep,
            until: Instant::now() + REST,
            until_log_end: log_end + self.core.config().segment_bytes(),
        };
        self.retention.resting.borrow_mut().insert(shard, rest);
    }
}

fn report(expired: &Tally, forced: &Tally) {
    if expired.segments > 0 {
        tracing::info!(
            "deleted {} expired segments ({} bytes), with {} unconsumed messages",
            expired.segments,
            expired.sum.bytes,
            expired.sum.unconsumed_messages
        );
    }
    if forced.segments > 0 {
        tracing::warn!(
            "the disk is short of space: deleted {} segments ({} bytes) before they expired, with {} unconsumed messages; add space, or set cleanFileForciblyEnable=false to refuse sends instead",
            forced.segments,
            forced.sum.bytes,
            forced.sum.unconsumed_messages
        );
    }
}
