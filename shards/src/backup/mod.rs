//! One shard's part in a backup and a restore. All of this blocks.
//!
//! A backup reads the files while the broker writes them, and takes no lock. That works because a log only grows at its
//! end and shrinks at its start, and because frames prove by themselves that they are whole and continue each other.

mod rebuild;
mod segment;
mod source;
mod tail;

use serde::{Deserialize, Serialize};

pub use self::rebuild::{Cut, Rebuild};
pub use self::segment::Sealed;
pub use self::source::{SMALL_FILES, Source, View};
pub use self::tail::{Piece, Tail};
use crate::LogPosition;
pub use crate::directory::{REPAIRS, SNAPSHOT};
use crate::log::frame::Header;

/// Names a frame, and through the chain of checksums all the frames before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameId {
    pub position: LogPosition,
    pub checksum: u32,
}

impl From<&Header> for FrameId {
    fn from(header: &Header) -> Self {
        Self {
            position: header.position,
            checksum: header.link().checksum.unwrap_or_default(),
        }
    }
}
