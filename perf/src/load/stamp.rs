//! What a generated body holds: an id, a time, and then filler that does not compress.

use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

/// The smallest body.
pub const STAMP_BYTES: usize = 16;

const FILLER_PERIOD_BYTES: usize = 1 << 16;

static FILLER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut filler = vec![0; FILLER_PERIOD_BYTES];
    fastrand::Rng::with_seed(0).fill(&mut filler);
    filler
});

/// Names one message. A producer counts up from a random start. As text it is the message's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StampId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub id: StampId,
    /// The earliest that a consumer may see the message: its intended send time, or its due time.
    pub visible_from: Duration,
}

impl Stamp {
    /// A body of at least [`STAMP_BYTES`], with a blank stamp.
    pub fn blank_body(bytes: usize) -> Vec<u8> {
        let filler = FILLER.iter().cycle();
        [0; STAMP_BYTES]
            .iter()
            .chain(filler)
            .copied()
            .take(bytes.max(STAMP_BYTES))
            .collect()
    }

    pub fn to_bytes(self) -> [u8; STAMP_BYTES] {
        (u128::from(self.id.0) << 64 | self.visible_from.as_nanos()).to_be_bytes()
    }

    /// `None` for a body that we did not write, or whose filler has changed.
    pub fn of(body: &[u8]) -> Option<Self> {
        let (stamp, filler) = body.split_first_chunk()?;
        let stamp = u128::from_be_bytes(*stamp);
        let intact = filler
            .chunks(FILLER_PERIOD_BYTES)
            .all(|chunk| FILLER.starts_with(chunk));
        intact.then(|| Self {
            id: StampId((stamp >> 64) as u64),
            visible_from: Duration::from_nanos(stamp as u64),
        })
    }
}

impl StampId {
    pub fn plus(self, count: u64) -> Self {
        Self(self.0.wrapping_add(count))
    }

    pub fn to_hex(self) -> [u8; 16] {
        std::array::from_fn(|digit| b"0123456789ABCDEF"[(self.0 >> (60 - 4 * digit)) as usize & 15])
    }
}

impl fmt::Display for StampId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.to_hex()))
    }
}
