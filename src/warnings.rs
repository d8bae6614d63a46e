//! Warnings about something that is tried again and again.

use std::cell::RefCell;
use std::time::{Duration, Instant};

const REPEAT_INTERVAL: Duration = Duration::from_secs(60);
/// Past this many different warnings in an interval, further ones are dropped.
const RECENT_MAX: usize = 16;

#[derive(Default)]
pub struct RepeatedWarnings(RefCell<Vec<(String, Instant)>>);

impl RepeatedWarnings {
    /// Logs the warning, unless it was logged lately.
    pub fn warn(&self, text: String) {
        let mut recent = self.0.borrow_mut();
        recent.retain(|(_, at)| at.elapsed() < REPEAT_INTERVAL);
        if recent.len() < RECENT_MAX && recent.iter().all(|(known, _)| *known != text) {
            tracing::warn!("{text}");
            recent.push((text, Instant::now()));
        }
    }

    /// The trouble is over, so its return is news.
    pub fn forget(&self) {
        self.0.borrow_mut().clear();
    }
}
