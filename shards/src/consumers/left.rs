//! How far each kind of pop has looked through a window's expired leases, and found only messages that it leaves to others.
//!
//! Without this, the backlog of a slow member would have to be read again by every pop of those that subscribe differently.
//! Forgetting a row costs one such reading.

use std::collections::BTreeMap;

use crate::state::pops::{Deadline, WindowId};
use crate::{Pop, SelectionId, Timestamp};

const ROWS_MAX: usize = 4096;

#[derive(Default)]
pub(crate) struct LeftToOthers(BTreeMap<(WindowId, Vec<SelectionId>), Deadline>);

impl LeftToOthers {
    pub fn last(&self, window: WindowId, pop: &Pop) -> Option<Deadline> {
        self.0.get(&key(window, pop)?).copied()
    }

    pub fn note(&mut self, window: WindowId, pop: &Pop, last: Deadline) {
        if self.0.len() >= ROWS_MAX {
            self.0.clear();
        }
        self.0.extend(key(window, pop).map(|key| (key, last)));
    }

    /// Call it with the first deadline of each entry. It lies before a mark only if the clock has stepped back.
    pub fn note_deadline(&mut self, window: WindowId, deadline: Deadline) {
        let of_window = self.0.range_mut((window, Vec::new())..);
        for (_, last) in of_window.take_while(|it| it.0.0 == window) {
            if deadline <= *last {
                last.0 = Timestamp(i64::MIN);
            }
        }
    }
}

fn key(window: WindowId, pop: &Pop) -> Option<(WindowId, Vec<SelectionId>)> {
    let others = pop.others.iter().map(|it| it.id);
    (!pop.others.is_empty()).then(|| (window, others.chain([pop.selection]).collect()))
}
