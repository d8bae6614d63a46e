//! The process's own limits and signals.

use std::{io, thread};

use futures_channel::mpsc;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use crate::logging::LIFECYCLE;

/// Below this, a modest number of clients runs the process out of descriptors.
const OPEN_FILES_ADVISED: u64 = 4096;

/// The usual soft limit of 1024 exists for programs that use `select`.
pub(super) fn raise_open_files_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = Rlimit {
        current: maximum,
        maximum,
    };
    let limit = setrlimit(Resource::Nofile, raised).map_or(current, |()| maximum);
    if let Some(limit) = limit.filter(|&limit| limit < OPEN_FILES_ADVISED) {
        tracing::warn!(
            target: LIFECYCLE,
            "only {limit} files and connections can be open at once; \
             raise the hard limit with `ulimit -n`, or LimitNOFILE in a systemd unit"
        );
    }
}

/// One item for each SIGTERM and Ctrl-C.
pub(super) fn stop_signals() -> io::Result<mpsc::UnboundedReceiver<()>> {
    let (sender, stop_signals) = mpsc::unbounded();
    // Catching SIGXFSZ turns `ulimit -f` from a silent death into a write error with a message.
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGXFSZ])?;
    let watch = move || {
        let stops = signals.forever().filter(|&signal| signal != SIGXFSZ);
        // Nobody listens once the process is exiting.
        stops.for_each(|_| drop(sender.unbounded_send(())));
    };
    thread::Builder::new().name("signals".into()).spawn(watch)?;
    Ok(stop_signals)
}
