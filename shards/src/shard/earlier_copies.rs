//! Timers whose copy a repair has given up, and for which the copy before it stands in.
//!
//! The other replicas know of no repair: they list the lost copy, and have settled the stand-in. So the entry that
//! writes a stand-in again names the lost copy as what it replaces. A sealed segment's list is settled only in
//! order, so the timers before that copy are carried forward first, and none behind it fires until then.

use std::time::Duration;

use super::Shard;
use super::append::Writer;
use super::delivery::Fate;
use crate::error::Result;
use crate::index::rows::TimerRow;
use crate::log::entry::StoredTimer;

impl Shard {
    /// Tries each stand-in once. One that fails stays aside, and is tried again with the others there.
    pub(super) async fn carry_earlier_copies(&self) {
        let aside: Vec<StoredTimer> = self.state.borrow().timers.aside().iter().collect();
        for timer in aside {
            if self.segments.lost_copy(timer).is_some()
                && let Err(error) = self.retry(timer, Writer::Cleaner).await
            {
                tracing::warn!("a delayed message that a repair has kept is late: {error}");
            }
        }
    }

    /// Gives the bytes of the records that it wrote again.
    pub(super) async fn carry_timers_before(&self, lost: StoredTimer) -> Result<u64> {
        let mut carried_bytes = 0;
        loop {
            let turn = self.timer_turn.acquire().await;
            let lists = self.read_timer_lists().await;
            let Some(rows) = self.timers_before(lost) else {
                return Ok(carried_bytes);
            };
            if rows.is_empty() {
                lists?;
            }
            carried_bytes += self.settle_timers(&rows, Fate::CarryForward).await?;
            drop(turn);
            self.env.clock.sleep(Duration::ZERO).await;
        }
    }

    /// The next rows that precede `lost` in its segment's list. `None` if it is known that none does.
    pub(super) fn timers_before(&self, lost: StoredTimer) -> Option<Vec<TimerRow>> {
        let base = self.segments.containing(lost.at)?.base;
        let mut rows = self.state.borrow().timers.ahead(base)?;
        let is_unread = rows.is_empty();
        rows.retain(|row| row.key < lost.key);
        (is_unread || !rows.is_empty()).then_some(rows)
    }
}
