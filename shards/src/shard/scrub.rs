//! Reads the sealed segments slowly, so that damage is found while another replica still has the bytes.

use std::rc::Rc;
use std::time::Duration;

use super::Shard;
use super::leadership::Leadership;
use crate::LogPosition;
use crate::directory::{SEGMENT, name_at};
use crate::env::Access;
use crate::error::Result;
use crate::log::walk::Walk;
use crate::segments::Segment;

/// After each MiB.
const READ_PAUSE: Duration = Duration::from_millis(125);
/// A broker that has just started has better things to do.
const FIRST_DELAY_MAX: Duration = Duration::from_secs(600);

impl Shard {
    pub(super) async fn keep_scrubbing(self: Rc<Self>, interval: Duration) -> Result<()> {
        let clock = &self.env.clock;
        clock.sleep(interval.min(FIRST_DELAY_MAX)).await;
        loop {
            let (began, mut segments) = (clock.uptime(), self.segments.list().to_vec());
            // So that a broker which restarts often does not only ever read the first few.
            let first = clock.now().0.unsigned_abs() as usize % segments.len().max(1);
            segments.rotate_left(first);
            for segment in segments.iter().filter(|it| self.is_final(it)) {
                if let Err(error) = self.scrub(segment).await
                    && segment.base >= self.log_start()
                {
                    self.segments.report(&error);
                }
            }
            clock
                .sleep(interval.saturating_sub(clock.uptime() - began))
                .await;
        }
    }

    async fn scrub(&self, segment: &Segment) -> Result<()> {
        if self.is_repaired(segment) {
            return self
                .repaired_stretches(segment.base..segment.end)
                .await
                .map(drop);
        }
        let mut walk = self.walk(segment.base, Access::Read).await?;
        while walk.link.end < segment.end && segment.base >= self.log_start() {
            if !walk.step().await? {
                return Err(self.segments.corrupt(segment.base, walk.link.end));
            }
            self.env.clock.sleep(READ_PAUSE).await;
        }
        Ok(())
    }

    pub(crate) async fn walk(&self, base: LogPosition, access: Access) -> Result<Walk> {
        let (directory, name) = (&self.segments.directory, name_at(base, SEGMENT));
        Ok(Walk::new(
            directory.open(&name, access).await?,
            self.salt(),
            base,
        ))
    }

    /// The segments in which damage has been met, as far as they can be written to. A leader seals the active one for that.
    pub(crate) fn segments_to_heal(&self) -> Vec<Rc<Segment>> {
        let damaged = &self.segments.damaged;
        damaged
            .borrow_mut()
            .retain(|&base| base >= self.log_start());
        let may_roll = self.leadership.get() == Leadership::Leading && !self.closing.get();
        if may_roll && damaged.borrow().contains(&self.active_base()) {
            // With no spare, the next round tries again.
            self.roll().ok();
        }
        let sealed = Vec::from_iter(
            damaged
                .borrow()
                .iter()
                .filter_map(|&it| self.segments.containing(it)),
        );
        // A repair's notes stand in for what it gave up, so those bytes must not come back.
        Vec::from_iter(
            sealed
                .into_iter()
                .filter(|it| self.is_final(it) && !self.is_repaired(it)),
        )
    }

    pub(crate) fn note_healed(&self, segment: &Segment) {
        self.segments.note_healed(segment);
    }

    /// Whether its file is whole, and can never be cut.
    fn is_final(&self, segment: &Segment) -> bool {
        segment.end <= self.log.last_file().min(self.log.safe())
    }

    fn is_repaired(&self, segment: &Segment) -> bool {
        let touched = self.segments.repairs.first_touched(segment.base);
        touched.is_some_and(|at| at < segment.end)
    }
}
