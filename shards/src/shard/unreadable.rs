//! Delayed and half messages that cannot be read. None is dropped for that, since the fault may pass.
//!
//! - A timer is set aside by an entry, so that those behind it in its segment's list can be settled. Once it can
//!   be read it is written again, as retention would carry it forward, and is an ordinary timer from there on.
//! - A transaction stays open, and is read again for each check and each commit.
//! - Either keeps its segment, until it is read or a repair has given its bytes up.

use std::rc::Rc;
use std::time::Duration;

use super::Shard;
use super::append::{Writer, entry_bytes};
use super::read::Copied;
use crate::cache::FileId;
use crate::error::Result;
use crate::log::entry::{Meta, NOTE_BYTES_MAX, StoredTimer, TimerKey};
use crate::state::aside::SET_ASIDE_MAX;
use crate::{LogPosition, ShardError};

/// One I/O error does not cost a timer its place in its level's order.
const READ_TRIES: usize = 3;
/// The pause between two rounds of tries doubles from the one to the other.
const ROUND_PAUSE_MIN: Duration = Duration::from_millis(500);
const ROUND_PAUSE_MAX: Duration = Duration::from_secs(30);
/// Each failure is logged and can keep a bad disk busy, so they are spread out.
const FAILURE_PAUSE: Duration = Duration::from_millis(100);

/// What came of reading a held message.
pub(super) enum Reading {
    Intact(Copied),
    /// A repair has given its bytes up, or its segment is gone. A discard tells the replicas so.
    GivenUp,
    Unreadable(ShardError),
}

impl Reading {
    /// An upper bound on the entry that deals with the message.
    pub fn entry_bytes(&self) -> usize {
        match self {
            Self::Intact(copied) => entry_bytes(copied.record_bytes.len()),
            Self::GivenUp | Self::Unreadable(_) => NOTE_BYTES_MAX,
        }
    }
}

impl Shard {
    /// Reads the held message at `at` with `copy`. An error is one that says nothing about that message.
    pub(super) async fn read_held(
        &self,
        at: LogPosition,
        copy: impl AsyncFn() -> Result<Copied>,
    ) -> Result<Reading> {
        let mut copied = copy().await;
        for _ in 1..READ_TRIES {
            if matches!(copied, Err(ShardError::Io { .. })) {
                copied = copy().await;
            }
        }
        match copied {
            Ok(copied) => Ok(Reading::Intact(copied)),
            Err(error) if !error.is_fault_of_file() => Err(error),
            Err(_) if at < self.log_start() || self.segments.is_given_up(at) => {
                Ok(Reading::GivenUp)
            }
            Err(error) => Ok(Reading::Unreadable(error)),
        }
    }

    /// Sets a pending timer aside, in reserved space. Gives `cause` back if too many are.
    pub(super) fn set_aside(&self, timer: StoredTimer, cause: ShardError) -> Result<()> {
        if self.state.borrow().timers.aside().len() >= SET_ASIDE_MAX {
            return Err(cause);
        }
        self.segments.report(&format_args!(
            "the delayed message {} cannot be read, so it is set aside and will be tried again: {cause}",
            self.physical(timer.key.origin)
        ));
        self.write(timer.setting_aside(), None);
        Ok(())
    }

    /// Notes whether the half message of this transaction could be read, and reports a change.
    pub(super) fn note_half(&self, origin: LogPosition, failure: Option<&ShardError>) {
        let was_unreadable = {
            let transactions = &mut self.state.borrow_mut().transactions;
            match failure {
                Some(_) if !transactions.open.contains_key(&origin) => return,
                Some(_) => !transactions.unreadable.insert(origin),
                None => transactions.unreadable.remove(&origin),
            }
        };
        let id = self.physical(origin);
        match (was_unreadable, failure) {
            (false, Some(cause)) => self.segments.report(&format_args!(
                "the half message {id} cannot be read, so its transaction stays open and will be tried again: {cause}"
            )),
            (true, None) => tracing::info!("the half message {id} can be read again"),
            _ => {}
        }
    }

    /// Why retention cannot delete the segment at `base`.
    pub(super) fn kept_for(&self, base: LogPosition, at: LogPosition) -> ShardError {
        ShardError::HeldUnreadable {
            path: self.segments.directory.path(&FileId::Segment(base).name()),
            at: at - base,
        }
    }

    /// Tries the timers that are set aside again and again, with growing pauses.
    pub(super) async fn keep_retrying_timers(self: Rc<Self>) -> Result<()> {
        let mut pause = ROUND_PAUSE_MIN;
        loop {
            self.env.clock.sleep(pause).await;
            let (end, mut after) = (self.log.accepted(), None);
            while let Some(timer) = self.next_aside(end, after) {
                after = Some(timer.key);
                if !matches!(self.retry(timer, Writer::Shard).await, Ok(Some(_))) {
                    self.env.clock.sleep(FAILURE_PAUSE).await;
                }
            }
            pause = match self.next_aside(end, None) {
                Some(_) => (pause * 2).min(ROUND_PAUSE_MAX),
                None => ROUND_PAUSE_MIN,
            };
        }
    }

    /// For retention: tries the timers that are set aside before `end`, until one still cannot be read.
    /// Gives the bytes of the records that it wrote again.
    pub(super) async fn carry_aside_timers(&self, end: LogPosition) -> Result<u64> {
        let mut carried_bytes = 0;
        while let Some(timer) = self.next_aside(end, None)
            && let Some(bytes) = self.retry(timer, Writer::Cleaner).await?
        {
            carried_bytes += bytes;
        }
        Ok(carried_bytes)
    }

    fn next_aside(&self, end: LogPosition, after: Option<TimerKey>) -> Option<StoredTimer> {
        let next = self.state.borrow().timers.aside().first_before(end, after);
        next.filter(|_| self.is_leading() && !self.closing.get())
    }

    /// Gives the bytes of the record that it wrote again, or `None` if the timer stays aside. No list has
    /// that timer, so it is read without the timer turn, and a slow disk holds up no delivery.
    pub(super) async fn retry(&self, timer: StoredTimer, writer: Writer) -> Result<Option<u64>> {
        let copy = async || self.copy_at(timer.at).await;
        let reading = self.read_held(timer.at, copy).await?;
        if matches!(reading, Reading::Unreadable(_)) {
            return Ok(None);
        }
        let lost = self.segments.lost_copy(timer);
        let (id, mut written) = (self.physical(timer.key.origin), 0);
        loop {
            if let Some(lost) = lost {
                written += self.carry_timers_before(lost).await?;
            }
            self.room(reading.entry_bytes(), writer).await?;
            // Making room can have sealed the lost copy's segment.
            if lost.is_none_or(|lost| self.timers_before(lost).is_none()) {
                break;
            }
        }
        if self.state.borrow().timers.aside().get(timer.key) != Some(timer) {
            return Ok(Some(written));
        }
        let timer = lost.unwrap_or(timer);
        if let Reading::Intact(copied) = reading {
            tracing::info!("the delayed message {id} can be read again");
            written += self.carry_timer(&copied, timer);
            self.timer_added.notify();
        } else {
            tracing::warn!("the delayed message {id} was given up, and is dropped");
            let settles = timer.held();
            self.write(Meta::Discard { settles }, None);
        }
        self.env.tasks.yield_if_needed().await;
        Ok(Some(written))
    }
}
