//! Lets a long loop of small steps give way to other tasks, without asking the clock at each step.

use crate::env::Tasks;

/// A step is about one look-up in a table.
const STEPS_AT_ONCE: usize = 256;

pub(crate) struct Pace<'a> {
    tasks: &'a dyn Tasks,
    steps: usize,
}

impl<'a> Pace<'a> {
    pub fn new(tasks: &'a dyn Tasks) -> Self {
        Self { tasks, steps: 0 }
    }

    pub fn count(&mut self, steps: usize) {
        self.steps += steps;
    }

    /// Counts one step. Other tasks may run before it returns.
    pub async fn step(&mut self) {
        self.steps += 1;
        if self.steps >= STEPS_AT_ONCE {
            self.steps = 0;
            self.tasks.yield_if_needed().await;
        }
    }
}
