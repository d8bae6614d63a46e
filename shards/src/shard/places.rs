//! Places in the log that another log can refer to, so that a replica can tell whether it has got that far.

use serde::{Deserialize, Serialize};

use super::Shard;
use crate::log::frame::Term;
use crate::{AppendError, LogPosition, QueueSerial, Topic};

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
    /// A new master has continued the log from an earlier point. These [oldest queues](Shard::oldest_queues) are from
    /// before that.
    Missed(Vec<(Topic, QueueSerial)>),
}

impl Shard {
    /// The last place that neither a power cut nor an election can take from this log.
    pub fn durable_place(&self) -> LogPlace {
        let position = self.log.synced().min(self.log.safe());
        let term = self.state.borrow().history.term_before(position);
        LogPlace { term, position }
    }

    /// The serial of each topic's oldest queue. Only a deletion of the topic changes it.
    pub fn oldest_queues(&self) -> Vec<(Topic, QueueSerial)> {
        let state = self.state.borrow();
        let topics = state.queues.topics();
        topics
            .map(|(topic, serial)| (topic.clone(), serial))
            .collect()
    }

    /// For a slave that takes over and is [behind](Reach::Behind) a place. Its clock, from which its term comes, is behind its
    /// master's. Without a later term, its own slaves would wait for that place for ever.
    pub async fn pass_by(&self, place: LogPlace) -> Result<(), AppendError> {
        self.log.close_frame();
        let later = Term(place.term.0.saturating_add(1));
        if self.log.link().term < later {
            self.begin_term(later);
        }
        self.durable().await
    }

    pub fn reach(&self, place: LogPlace) -> Reach {
        let (state, last) = (self.state.borrow(), self.log.link());
        match state.history.left_after(place.term) {
            Some((term, left_at)) if (term, left_at) < (place.term, place.position) => {
                let mut older = self.oldest_queues();
                older.retain(|(_, serial)| serial.0 < left_at.0);
                Reach::Missed(older)
            }
            _ if (last.term, last.end) < (place.term, place.position) => Reach::Behind,
            _ => Reach::Reached,
        }
    }
}
