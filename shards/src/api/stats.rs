//! What a shard counts.

use std::time::Duration;

use crate::{DelayLevel, LogPosition, QueueOffset, Timestamp};

/// Counters run from the start of the process; the rest is the state now.
#[derive(Clone, Debug, Default)]
pub struct ShardStats {
    pub log_start: LogPosition,
    /// The end of what was accepted.
    pub log_end: LogPosition,
    pub log_synced: LogPosition,
    pub segments: usize,
    pub queues: usize,
    /// Appends that wait for the disk to catch up, and how long the first has waited.
    pub waiting_appends: usize,
    pub longest_wait: Duration,
    pub parked_pulls: usize,
    pub pending_timers: u64,
    pub open_transactions: usize,
    /// Those of the pending timers and open transactions whose message could not be read, and is tried again.
    pub unreadable_held: usize,
    /// Since the store was made.
    pub begun_transactions: u64,
    pub disk_full: bool,
    pub last_store_time: Timestamp,
    /// Messages that entered a queue, and their records' bytes.
    pub queued_messages: u64,
    pub queued_bytes: u64,
    /// Entries served from the log's tail in memory.
    pub tail_hits: u64,
    /// Blocks of segments and indexes found in the cache, and read from the disk.
    pub block_hits: u64,
    pub block_misses: u64,
    /// Times that damage was found in a segment or an index.
    pub damage_reports: u64,
    pub sync_latency: LatencyHistogram,
}

/// How far one delay level of one shard has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LevelProgress {
    pub level: DelayLevel,
    pub delivered: QueueOffset,
    pub scheduled: QueueOffset,
}

/// Counts durations in buckets that double.
#[derive(Clone, Debug, Default)]
pub struct LatencyHistogram {
    /// Bucket `n` counts what is within [`bound(n)`](Self::bound) and in no earlier bucket. The last has no bound.
    pub counts: [u64; 20],
    pub total: Duration,
}

impl LatencyHistogram {
    pub fn bound(bucket: usize) -> Duration {
        Duration::from_micros(32 << bucket)
    }

    pub fn record(&mut self, time: Duration) {
        let last = self.counts.len() - 1;
        self.counts[(0..last)
            .find(|&bucket| time <= Self::bound(bucket))
            .unwrap_or(last)] += 1;
        self.total += time;
    }
}
