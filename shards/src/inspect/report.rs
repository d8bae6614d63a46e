//! What an inspection finds. The serialized names are those of the command line's JSON.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use serde::Serialize;

use crate::{LogPosition, PhysicalOffset, QueueKey, QueueOffset, Timestamp};

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verification {
    pub segments: usize,
    pub log_start: LogPosition,
    pub log_end: LogPosition,
    pub entries: u64,
    /// The entries that put a message in a queue.
    pub messages: u64,
    /// The last entries, which the broker was killed before writing to their segment.
    pub entries_only_in_ring: u64,
    pub findings: Vec<Finding>,
}

impl Verification {
    pub fn severity(&self) -> Option<Severity> {
        self.findings
            .iter()
            .map(|finding| finding.problem.severity())
            .max()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub problem: Problem,
    pub file: PathBuf,
    /// Where in the file it starts.
    pub at: u64,
    /// How far it reaches, where that is known.
    pub bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    /// A crash or an earlier repair leaves this behind, and the broker copes.
    Notice,
    /// A file is bad that holds no message.
    Damaged,
    /// Part of the log is bad or gone.
    Corrupt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Problem {
    LogDamaged,
    SegmentCut,
    SegmentMissing,
    EntryImpossible,
    IndexDamaged,
    IndexDisagrees,
    SnapshotDamaged,
    SnapshotDisagrees,
    CheckpointDamaged,
    RepairsDamaged,
    TornTail,
    Repaired,
    TimerSetAside,
    IndexMissing,
    IndexWithoutSegment,
    SnapshotMissing,
    CheckpointMissing,
    CheckpointTorn,
}

impl Problem {
    pub fn severity(self) -> Severity {
        match self {
            Self::LogDamaged | Self::SegmentCut | Self::SegmentMissing | Self::EntryImpossible => {
                Severity::Corrupt
            }
            Self::IndexDamaged
            | Self::IndexDisagrees
            | Self::SnapshotDamaged
            | Self::SnapshotDisagrees
            | Self::CheckpointDamaged
            | Self::RepairsDamaged => Severity::Damaged,
            Self::TornTail
            | Self::Repaired
            | Self::TimerSetAside
            | Self::IndexMissing
            | Self::IndexWithoutSegment
            | Self::SnapshotMissing
            | Self::CheckpointMissing
            | Self::CheckpointTorn => Severity::Notice,
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LogDamaged => "synced data is damaged",
            Self::SegmentCut => "the segment ends early, or the one after it is missing",
            Self::SegmentMissing => "the segment is missing",
            Self::EntryImpossible => {
                "an intact entry contradicts those before it; restore the segment from a backup"
            }
            Self::IndexDamaged => "the index is damaged",
            Self::IndexDisagrees => "the index disagrees with the log",
            Self::SnapshotDamaged => "the snapshot is damaged",
            Self::SnapshotDisagrees => "the snapshot disagrees with the log",
            Self::CheckpointDamaged => {
                "the checkpoint is damaged, so damage in the last segment passes for a torn tail"
            }
            Self::RepairsDamaged => "the list of repairs is damaged",
            Self::TornTail => {
                "a torn tail, past what was known to be synced; the next start moves it aside"
            }
            Self::Repaired => "damage that a repair has given up",
            Self::TimerSetAside => {
                "this delayed message is set aside; the broker delivers it once it can read it"
            }
            Self::IndexMissing => "there is no index; the broker builds it",
            Self::IndexWithoutSegment => {
                "this index's segment was deleted, by retention or by hand; it counts as expired"
            }
            Self::SnapshotMissing => "there is no snapshot; the next start reads the whole log",
            Self::CheckpointMissing => {
                "there is no checkpoint, so damage in the last segment passes for a torn tail"
            }
            Self::CheckpointTorn => {
                "one of the checkpoint's two copies is damaged; the other is used"
            }
        })
    }
}

/// What a repair does, or would do. It also tells what earlier repairs gave up.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Repair {
    /// The shard as it was found.
    pub found: Verification,
    pub given_up: Vec<GivenUp>,
    pub losses: Vec<Loss>,
    pub steps: Vec<Step>,
}

impl Repair {
    /// False if a fault stays that only a backup can mend.
    pub fn is_enough(&self) -> bool {
        self.found
            .findings
            .iter()
            .all(|finding| finding.problem != Problem::EntryImpossible)
    }
}

/// Bytes of a segment that the broker passes over. They stay in the file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GivenUp {
    pub file: PathBuf,
    pub at: u64,
    pub bytes: u64,
    pub content: Knowledge,
}

/// How well it is known what some damaged bytes held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Knowledge {
    /// Only bodies and frame headers are damaged, so each entry still says what it was.
    Known,
    /// The segment's index tells its messages and timers. Only a snapshot tells of transactions.
    Indexed,
    /// Only gaps in offsets and the snapshot tell. More may be gone than is listed.
    Unknown,
}

/// `queue` is `None` where no intact byte names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Loss {
    Messages {
        queue: Option<QueueKey>,
        offsets: Range<QueueOffset>,
    },
    /// A delayed message that had not been delivered.
    Timer {
        queue: Option<QueueKey>,
        id: PhysicalOffset,
        due: Timestamp,
    },
    /// A half message that was neither committed nor rolled back.
    Half {
        queue: Option<QueueKey>,
        id: PhysicalOffset,
    },
    /// The entry that settled this transaction. It stays settled.
    #[serde(rename = "verdict")]
    Resolution { id: PhysicalOffset },
    /// The entry that settled this timer. It stays settled.
    Firing { id: PhysicalOffset },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "action", content = "file", rename_all = "camelCase")]
pub enum Step {
    /// Puts an empty file in the place of a missing segment.
    Create(PathBuf),
    /// Writes the list of repairs.
    Write(PathBuf),
    /// Removes a file that the broker makes again.
    Remove(PathBuf),
}
