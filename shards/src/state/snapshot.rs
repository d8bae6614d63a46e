//! What must outlive segments, as of the start of one.
//!
//! Postcard encodes it, so the order of these fields and of theirs is part of the store format. Each format
//! adds its part at the end, so the snapshot of an earlier one is simply shorter.

use serde::de::DeserializeOwned;

use super::State;
use super::group_table::GroupTable;
use super::transactions::Transactions;
use crate::checksum::Salt;
use crate::env::Tasks;
use crate::log::frame::Link;
use crate::{ClientId, QueueOffset};

/// The format whose parts a snapshot has. It follows those of format 1, which had no such number.
const VERSION: u32 = 2;

/// A snapshot whose large tables have yet to be encoded.
pub(crate) struct Snapshot {
    encoded: Vec<u8>,
    offsets: GroupTable<QueueOffset>,
    owners: GroupTable<ClientId>,
}

impl Snapshot {
    pub fn of(state: &State, link: Link) -> Self {
        let parts = (
            link,
            &state.history,
            &state.queues,
            &state.timers,
            &state.transactions,
            &state.timers.supplement,
            VERSION,
            &state.gaps,
            state.owners_are_unknown,
        );
        Self {
            encoded: postcard::to_stdvec(&parts).expect("the state is plain data"),
            offsets: state.offsets.clone(),
            owners: state.owners.clone(),
        }
    }

    /// The content of the file.
    pub async fn encode(&self, salt: Salt, tasks: &dyn Tasks) -> Vec<u8> {
        let payload = self.offsets.encode(self.encoded.clone(), tasks).await;
        salt.wrap(&self.owners.encode(payload, tasks).await)
    }
}

impl State {
    /// The state in a snapshot file, with the link that the log goes on from. `None` if it is damaged.
    pub fn from_snapshot(salt: Salt, content: &[u8]) -> Option<(Self, Link)> {
        let rest = &mut salt.unwrap(content)?;
        let link: Link = take(rest)?;
        let mut state = Self::new(link.end);
        (state.history, state.queues, state.timers) = take(rest)?;
        state.transactions = take::<Transactions>(rest)?.counted();
        if !rest.is_empty() {
            state.timers.supplement = take(rest)?;
        }
        if !rest.is_empty() {
            take::<u32>(rest).filter(|&version| version == VERSION)?;
            (state.gaps, state.owners_are_unknown) = take(rest)?;
            (state.offsets, state.owners) = take(rest)?;
        }
        Some((state, link))
    }
}

fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let value;
    (value, *bytes) = postcard::take_from_bytes(bytes).ok()?;
    Some(value)
}
