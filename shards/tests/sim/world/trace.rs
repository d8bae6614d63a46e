//! What a run leaves behind: counts of what it reached, and on request a line for each event.

use std::collections::BTreeMap;
use std::fmt::Debug;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// Prints a line if the world is traced. The arguments must not draw from the generator.
macro_rules! trace {
    ($world:expr, $($line:tt)+) => {
        if $world.is_traced {
            println!("{:>11.6} {}", $world.now().as_secs_f64(), format_args!($($line)+));
        }
    };
}
pub(crate) use trace;

/// How often each thing happened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally(pub BTreeMap<&'static str, u64>);

impl Tally {
    pub fn add(&mut self, what: &'static str, count: u64) {
        if count > 0 {
            *self.0.entry(what).or_default() += count;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(what, &count)| self.add(what, count));
    }
}

/// Puts what the code under test logs among the lines of a trace.
pub struct LogPrinter;

impl Subscriber for LogPrinter {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        let level = event.metadata().level();
        event.record(&mut |_: &tracing::field::Field, text: &dyn Debug| {
            println!("{level:>11} {text:?}");
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
