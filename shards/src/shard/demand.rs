//! Which segments retention may delete, given who reads what.
//!
//! Every index lists the end of every queue, and ends only rise. So "this segment or an earlier one holds a
//! message that is kept" turns true once along the log, and is found by halves.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::Shard;
use crate::error::Result;
use crate::index::SealedIndex;
use crate::log::entry::Meta;
use crate::pace::Pace;
use crate::segments::Segment;
use crate::state::queues::Queue;
use crate::state::timers::ROWS_AHEAD;
use crate::tables::ChunkedMap;
use crate::{
    DeletableSegment, DeletionQuery, Group, HeldLog, Holder, Keep, LogPosition, QueueKey,
    QueueOffset, QueueSerial, Timestamp, TopicDemand, TopicKind,
};

/// Deleting a segment is futile if more than this share of it is written again.
const CARRIED_PERCENT_MAX: u64 = 90;

/// The offset from which each queue's messages must be kept, for the queues that have such messages.
type Claims = ChunkedMap<QueueSerial, QueueOffset>;

impl Shard {
    /// The segments that could go, oldest first.
    pub async fn deletable_segments(&self, query: &DeletionQuery) -> Result<Vec<DeletableSegment>> {
        let _turn = self.retention_turn.acquire().await;
        let (list, mut found, mut freed) = (self.segments.list(), Vec::new(), 0);
        let list = &list[..list.partition_point(|it| it.end <= self.seals.snapshot.get().end)];
        // Most passes find nothing expired, and should not look at every queue and offset.
        let has_expired =
            |time: Option<Timestamp>| query.expired_by.is_none_or(|by| time <= Some(by));
        match list.first() {
            Some(oldest) if has_expired(self.last_store_time(oldest).await?) => {}
            _ => return Ok(found),
        }
        let claims = self.claims(&query.keep).await;
        let unclaimed = self.count_unclaimed(list, &claims).await;
        let end = list[..unclaimed].last().map_or(LogPosition(0), |it| it.end);
        let mut dead_letters = self.unread_dead_letters(end, &query.keep).await?;
        let mut restated_bytes = vec![0; unclaimed];
        let measure = |position, meta: Meta| {
            let segment = list.partition_point(|it| it.end <= position);
            restated_bytes[segment] += meta.entry_bytes() as u64;
        };
        self.visit_restatements(end, measure).await;
        for (segment, restated_bytes) in list.iter().zip(restated_bytes) {
            let last_store_time = self.last_store_time(segment).await?;
            let is_useful = found
                .last()
                .is_none_or(|it: &DeletableSegment| !it.is_futile);
            if (freed >= query.bytes_wanted && is_useful) || !has_expired(last_store_time) {
                break;
            }
            let mut dead_letter_bytes = Vec::new();
            for letters in &mut dead_letters {
                dead_letter_bytes.extend(letters.measure_before(self, segment.end).await?);
            }
            let bytes = segment.end - segment.base;
            let carried_bytes = self.held_bytes(segment).await?
                + dead_letter_bytes.iter().map(|it| it.1).sum::<u64>();
            let is_futile = (carried_bytes + restated_bytes) * 100 > bytes * CARRIED_PERCENT_MAX
                && !(query.expired_by.is_some() && self.has_queued_messages(segment).await?);
            freed += bytes.saturating_sub(carried_bytes);
            found.push(DeletableSegment {
                bytes,
                last_store_time,
                carried_bytes,
                dead_letter_bytes,
                is_futile,
            });
            self.env.tasks.yield_if_needed().await;
        }
        Ok(found)
    }

    /// What `keep` makes the log hold on to. It is empty if every sealed segment could go.
    pub async fn held_log(&self, keep: &Keep) -> Result<HeldLog> {
        let _turn = self.retention_turn.acquire().await;
        let (list, claims) = (self.segments.list(), self.claims(keep).await);
        let Some(segment) = list.get(self.count_unclaimed(&list, &claims).await) else {
            return Ok(HeldLog::default());
        };
        let (mut queues, mut runs) = (self.walk_queues(), self.walk_runs(segment));
        let mut found = BTreeSet::new();
        while let Some((key, queue)) = queues.next().await {
            if claims.contains_key(&queue.serial)
                && let Some(run) = runs.find(queue.serial).await?
            {
                self.visit_claims(&key, &queue, keep, &mut queues.pace, |group, from| {
                    found.extend((from < run.end()).then(|| Holder {
                        topic: key.topic.clone(),
                        group: group.cloned(),
                    }));
                });
            }
        }
        let mut holders = Vec::with_capacity(found.len());
        for holder in found {
            holders.push(holder);
            queues.pace.step().await;
        }
        Ok(HeldLog {
            bytes: self.log.accepted() - segment.base,
            holders,
        })
    }

    async fn claims(&self, keep: &Keep) -> Claims {
        let (mut claims, mut queues) = (Claims::default(), self.walk_queues());
        while !matches!(keep, Keep::Nothing)
            && let Some((key, queue)) = queues.next().await
        {
            let mut first = queue.next;
            let note = |_: Option<&Group>, from| first = first.min(from);
            self.visit_claims(&key, &queue, keep, &mut queues.pace, note);
            if first < queue.next {
                claims.insert(queue.serial, first);
            }
        }
        claims
    }

    /// Whether `keep` spares a message of the queue that lies before `end`.
    pub(super) fn is_claimed_below(
        &self,
        end: QueueOffset,
        key: &QueueKey,
        queue: &Queue,
        keep: &Keep,
        pace: &mut Pace<'_>,
    ) -> bool {
        let mut is_claimed = false;
        if end > queue.min {
            self.visit_claims(key, queue, keep, pace, |_, from| is_claimed |= from < end);
        }
        is_claimed
    }

    /// Shows `visit` each group for which `keep` spares messages of the queue, with the first of those. No group
    /// means that nobody reads the topic.
    fn visit_claims(
        &self,
        key: &QueueKey,
        queue: &Queue,
        keep: &Keep,
        pace: &mut Pace<'_>,
        mut visit: impl FnMut(Option<&Group>, QueueOffset),
    ) {
        let (demand, is_early) = match keep {
            Keep::Nothing => return,
            Keep::Awaited(demand) => (demand, false),
            Keep::Protected { demand, .. } => (demand, true),
        };
        let unlisted = TopicDemand::default();
        let topic = demand.0.get(&key.topic).unwrap_or(&unlisted);
        let mut claim = |group: Option<&Group>, from: QueueOffset| {
            let from = self
                .state
                .borrow()
                .gaps
                .skip(queue.serial, from.max(queue.min));
            if from < queue.next {
                visit(group, from);
            }
        };
        match topic.kind {
            TopicKind::NeverRead if is_early => claim(None, queue.min),
            TopicKind::System if is_early => {}
            _ => {
                for reader in topic.readers.iter().filter(|it| it.is_active || !is_early) {
                    let offset = self.committed_offset(&reader.group, key);
                    claim(Some(&reader.group), offset.unwrap_or(queue.min));
                }
                pace.count(topic.readers.len());
            }
        }
    }

    /// How many of the oldest segments no claim reaches. One whose index cannot be read counts as reached.
    async fn count_unclaimed(&self, list: &[Rc<Segment>], claims: &Claims) -> usize {
        let mut candidates = 0..list.len();
        while !candidates.is_empty() {
            let middle = candidates.start + candidates.len() / 2;
            match self.is_reached(&list[middle], claims).await {
                Ok(false) => candidates.start = middle + 1,
                _ => candidates.end = middle,
            }
        }
        candidates.start
    }

    /// Whether this segment or an earlier one has a message that is claimed.
    async fn is_reached(&self, segment: &Rc<Segment>, claims: &Claims) -> Result<bool> {
        let mut runs = self.walk_runs(segment);
        for (&serial, &from) in claims.iter() {
            if runs.find(serial).await?.is_some_and(|run| run.end() > from) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn last_store_time(&self, segment: &Rc<Segment>) -> Result<Option<Timestamp>> {
        let last = async |index: &SealedIndex| Ok(index.times().map(|times| times.last));
        self.segments.ask(segment, last).await
    }

    async fn has_queued_messages(&self, segment: &Rc<Segment>) -> Result<bool> {
        let (mut runs, mut next) = (self.walk_runs(segment), Some(QueueSerial(0)));
        while let Some(serial) = next
            && let Some(run) = runs.first_from(serial).await?
        {
            if run.count > 0 {
                return Ok(true);
            }
            next = run.serial.max(serial).0.checked_add(1).map(QueueSerial);
        }
        Ok(false)
    }

    /// The bytes of the segment's pending timers and open transactions.
    async fn held_bytes(&self, segment: &Rc<Segment>) -> Result<u64> {
        let (mut bytes, mut cursor) = {
            let state = self.state.borrow();
            let spans = state
                .transactions
                .open
                .range(..segment.end)
                .map(|it| it.1.span);
            let spans = spans.filter(|span| (segment.base..segment.end).contains(&span.position));
            let bytes: u64 = spans.map(|span| u64::from(span.bytes)).sum();
            (bytes, state.timers.settled_through(segment.base))
        };
        while let Some(after) = cursor {
            let next = async |index: &SealedIndex| index.timers_after(after, 32 * ROWS_AHEAD).await;
            let rows = self.segments.ask(segment, next).await?;
            bytes += rows
                .iter()
                .map(|row| u64::from(row.span.bytes))
                .sum::<u64>();
            cursor = rows.last().map(|row| Some(row.key));
            self.env.tasks.yield_if_needed().await;
        }
        Ok(bytes)
    }
}
