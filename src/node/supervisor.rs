//! The main thread's view of the roles that run on executors.
//!
//! - Roles start one after another and stop in the opposite order.
//! - A failure ends any wait at once. A stop signal during start-up takes effect when that is done.

use std::pin::Pin;
use std::time::{Duration, Instant};

use corestage_shards::runtime;
use futures_channel::{mpsc, oneshot};
use futures_lite::{Stream, StreamExt};

use super::NodeError;
use crate::logging::LIFECYCLE;

/// Wrappers such as `timeout` signal both their child and its group. That is one request to stop.
const SIGNAL_ECHO: Duration = Duration::from_secs(1);

enum Event {
    StopSignal,
    /// A role has no more to do.
    Finished,
    /// The role that was starting is ready, or the one that was stopping has stopped.
    StepDone,
    Failed(NodeError),
}

pub(super) struct Supervisor {
    reporter: Reporter,
    events: Pin<Box<dyn Stream<Item = Event>>>,
    running: Vec<oneshot::Sender<()>>,
    first_signal: Option<Instant>,
    has_finished: bool,
}

/// A role's tie to the supervisor.
pub(super) struct Supervised {
    pub reporter: Reporter,
    stop: oneshot::Receiver<()>,
}

/// Lets any core end the process with an error.
#[derive(Clone)]
pub(super) struct Reporter(mpsc::UnboundedSender<Event>);

impl Supervisor {
    pub fn new(stop_signals: impl Stream<Item = ()> + 'static) -> Self {
        let (sender, reports) = mpsc::unbounded();
        let signals = stop_signals.map(|()| Event::StopSignal);
        Self {
            reporter: Reporter(sender),
            events: Box::pin(futures_util::stream::select(signals, reports)),
            running: Vec::new(),
            first_signal: None,
            has_finished: false,
        }
    }

    /// Launches a role and waits until it is ready.
    pub async fn start(
        &mut self,
        launch: impl FnOnce(Supervised) -> Result<(), NodeError>,
    ) -> Result<(), NodeError> {
        let (order_stop, stop) = oneshot::channel();
        self.running.push(order_stop);
        let reporter = self.reporter.clone();
        launch(Supervised { reporter, stop })?;
        while !self.next_event().await? {}
        Ok(())
    }

    /// Runs `work` on an executor of its own, before any role. `None` if a stop signal comes first.
    pub async fn run_first<T: Send + 'static>(
        &mut self,
        work: impl AsyncFnOnce() -> T + Send + 'static,
    ) -> Result<Option<T>, NodeError> {
        let (reporter, (answer, answered)) = (self.reporter.clone(), oneshot::channel());
        runtime::start_core("start-up", None, Duration::ZERO, async move || {
            // Nobody listens after a stop signal.
            let _ = answer.send(work().await);
            reporter.send(Event::StepDone);
        })?;
        while self.first_signal.is_none() {
            if self.next_event().await? {
                return Ok(answered.await.ok());
            }
        }
        Ok(None)
    }

    pub async fn run_until_stopped(mut self) -> Result<(), NodeError> {
        while self.first_signal.is_none() && !self.has_finished {
            self.next_event().await?;
        }
        while let Some(order_stop) = self.running.pop() {
            // A role that is gone has reported why.
            let _ = order_stop.send(());
            while !self.next_event().await? {}
        }
        Ok(())
    }

    /// Says whether the event was the end of a step.
    async fn next_event(&mut self) -> Result<bool, NodeError> {
        let event = self
            .events
            .next()
            .await
            .expect("the supervisor holds a sender");
        match (event, self.first_signal) {
            (Event::StepDone, _) => return Ok(true),
            (Event::Finished, _) => self.has_finished = true,
            (Event::Failed(error), _) => return Err(error),
            (Event::StopSignal, Some(first)) if first.elapsed() < SIGNAL_ECHO => {}
            (Event::StopSignal, Some(_)) => return Err(NodeError::Interrupted),
            (Event::StopSignal, None) => {
                tracing::info!(target: LIFECYCLE, "stopping; signal again to exit at once");
                self.first_signal = Some(Instant::now());
            }
        }
        Ok(false)
    }
}

impl Supervised {
    /// Reports the role as ready, and waits for the order to stop.
    pub async fn serve(&mut self) {
        self.reporter.send(Event::StepDone);
        if (&mut self.stop).await.is_err() {
            // The process is exiting after a failure elsewhere, and must not look like a clean stop.
            std::future::pending().await
        }
    }

    /// Reports how the role ended.
    pub fn end(self, outcome: Result<(), NodeError>) {
        self.reporter
            .send(outcome.map_or_else(Event::Failed, |()| Event::StepDone));
    }
}

impl Reporter {
    pub fn fail(&self, error: NodeError) {
        self.send(Event::Failed(error));
    }

    /// Stops every role, as a signal would.
    pub fn stop_process(&self) {
        self.send(Event::Finished);
    }

    fn send(&self, event: Event) {
        // Without a supervisor the process is already exiting.
        let _ = self.0.unbounded_send(event);
    }
}
