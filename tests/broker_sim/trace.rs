//! A line for each event of a run, with its time and its machine. The servers' own logs are among them.

use std::fmt::Debug;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::machines;

/// Adds a line to the trace. The arguments are evaluated only if there is one, so they must change nothing.
macro_rules! note {
    ($($line:tt)+) => {
        tracing::info!(target: "simulator", $($line)+)
    };
}
pub(crate) use note;

pub fn printing(run: impl FnOnce()) {
    tracing::subscriber::with_default(Printer, run);
}

struct Printer;

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = match event.metadata().target() {
            "simulator" => String::new(),
            _ => event.metadata().level().to_string(),
        };
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => line += &format!(" {value:?}"),
            name => line += &format!(" {name}={value:?}"),
        });
        let (time, name) = machines::running_host()
            .map(|host| (host.world.now(), host.name.clone()))
            .unwrap_or_default();
        println!("{:>9.4} {name:<11} {}", time.as_secs_f64(), line.trim());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
