//! Places in the log that another log can refer to, so that a replica can tell whether it has got that far.

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::Shard;
use crate::log::frame::Term;
use crate::{LogPosition, Topic};

/// The end of a frame, which means the same on every copy of the log. Its JSON form is part of the store format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPlace {
    term: Term,
    pub(super) position: LogPosition,
}

/// How one copy of a log stands to a place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    Reached,
    Behind,
    /// A new master has continued the log from an earlier point. These topics still have queues from before that.
    Missed(Vec<Topic>),
}

impl Shard {
    /// The last place that neither a power cut nor an election can take from this log.
    pub fn durable_place(&self) -> LogPlace {
        let position = self.log.synced().min(self.log.safe());
        let term = self.state.borrow().history.term_before(position);
        LogPlace { term, position }
    }

    pub fn reach(&self, place: LogPlace) -> Reach {
        let (state, last) = (self.state.borrow(), self.log.link());
        match state.history.left_after(place.term) {
            Some(left_at) if left_at < place.position => {
                let queues = state.queues.0.iter();
                let older = queues.filter(|(_, queue)| queue.serial.0 < left_at.0);
                let topics: IndexSet<_> = older.map(|(key, _)| key.topic.clone()).collect();
                Reach::Missed(topics.into_iter().collect())
            }
            _ if (last.term, last.end) < (place.term, place.position) => Reach::Behind,
            _ => Reach::Reached,
        }
    }
}
