//! The damage that the operator has given up on. A scan passes over these ranges and stops at any other.
//!
//! Segments are never rewritten, so a repair keeps every byte that it gives up.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::LogPosition;
use crate::checksum::Salt;
use crate::directory::{Directory, REPAIRS};
use crate::error::Result;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Repairs(pub Vec<Range<LogPosition>>);

impl Repairs {
    /// A damaged list counts as empty, so the damage that it listed is reported again.
    pub async fn load(directory: &Directory, salt: Salt) -> Result<Self> {
        let content = directory.read(REPAIRS).await?.unwrap_or_default();
        Ok(salt
            .unwrap(&content)
            .and_then(|payload| postcard::from_bytes(payload).ok())
            .unwrap_or_default())
    }

    pub fn cover(&self, damage: &Range<LogPosition>) -> bool {
        self.0
            .iter()
            .any(|repaired| repaired.start <= damage.start && damage.end <= repaired.end)
    }
}
