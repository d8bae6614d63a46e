//! The event loop that runs sessions until all are done or one fails.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, poll};
use rustix::io::retry_on_intr;

use crate::client::Connection;
use crate::clock;

/// Requests in one write. Fewer cost system calls; more leave the broker waiting for the first.
pub const BURST: usize = 16;

/// How soon a sleeping thread notices what another has done.
const SLEEP_MAX: Duration = Duration::from_millis(20);

/// One connection's side of a load. Times are those of [`clock::now`].
pub trait Session: Send {
    fn connection(&mut self) -> &mut Connection;

    /// Called once, with the same time for all sessions.
    fn begin(&mut self, start: Duration);

    /// Queues the requests that are due.
    fn issue(&mut self, now: Duration) -> Result<Next>;

    /// Handles the next reply that the connection has read. False if there is none.
    fn take_reply(&mut self, now: Duration) -> Result<bool>;
}

/// What a session waits for.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Reply,
    Time(Duration),
    Nothing,
}

pub fn drive(sessions: Vec<&mut dyn Session>, threads: NonZeroU32) -> Result<()> {
    let threads = sessions.len().min(threads.get() as usize);
    let mut shares: Vec<Vec<&mut dyn Session>> = (0..threads).map(|_| Vec::new()).collect();
    let start = clock::now();
    for (index, session) in sessions.into_iter().enumerate() {
        session.begin(start);
        shares[index % threads].push(session);
    }
    let failed = &AtomicBool::new(false);
    thread::scope(|scope| {
        let spawn = |mut share: Vec<_>| {
            scope.spawn(move || {
                run(&mut share, failed).inspect_err(|_| failed.store(true, Ordering::Relaxed))
            })
        };
        let workers: Vec<_> = shares.into_iter().map(spawn).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().expect("a generator thread panicked"))
    })
}

fn run(sessions: &mut [&mut dyn Session], failed: &AtomicBool) -> Result<()> {
    // The default slack of 50 µs would count as the broker's latency.
    rustix::thread::set_current_timer_slack(NonZeroU64::new(1000))?;
    let mut ready = Vec::new();
    while !failed.load(Ordering::Relaxed) {
        let now = clock::now();
        let mut wake = None;
        for session in sessions.iter_mut() {
            let due = match session.issue(now)? {
                Next::Reply => Some(now + SLEEP_MAX),
                Next::Time(due) => Some(due),
                Next::Nothing => None,
            };
            wake = wake.into_iter().chain(due).min();
            session.connection().flush()?;
        }
        let Some(wake) = wake else { break };

        let mut sockets: Vec<PollFd> = sessions
            .iter_mut()
            .map(|session| session.connection().interest())
            .collect();
        let timeout = wake
            .saturating_sub(clock::now())
            .min(SLEEP_MAX)
            .try_into()?;
        retry_on_intr(|| poll(&mut sockets, Some(&timeout)))?;
        ready.extend((0..sockets.len()).filter(|&index| !sockets[index].revents().is_empty()));
        for index in ready.drain(..) {
            serve(sessions[index])?;
        }
    }
    Ok(())
}

/// Handles the replies that have arrived, and refills the pipeline as it goes.
fn serve(session: &mut dyn Session) -> Result<()> {
    session.connection().fill()?;
    let arrival = clock::now();
    let mut replies = 0;
    while session.take_reply(arrival)? {
        replies += 1;
        if replies % BURST == 0 {
            session.issue(clock::now())?;
        }
    }
    session.issue(clock::now())?;
    session.connection().flush()
}
