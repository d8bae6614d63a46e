//! The load generator: producers and consumers, a connection each, on a few polling threads.
//!
//! - At a fixed rate, latency counts from when a request should have left. A stall therefore shows
//!   in every request that it held up, not only in the one that was in flight.
//! - Memory does not grow with the length of a run, verification included.

mod consumer;
mod driver;
mod grpc_producer;
mod null;
mod pace;
mod popper;
mod pops;
mod producer;
mod stamp;
mod template;
#[cfg(test)]
mod tests;
mod totals;
mod window;

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::{Result, ensure};
use corestage_shards::{QueueKey, QueueOffset};

use crate::client::{Admin, Endpoint, PATIENCE, Security};
use crate::clock;
use consumer::{Consumer, Cursor};
pub use consumer::{PullPlan, Received};
use driver::{Session, drive};
pub use null::NullBroker;
pub use pace::Limit;
pub use popper::PopPlan;
use producer::{Producer, Progress};
pub use producer::{SendPlan, Sent};
pub use stamp::{STAMP_BYTES, Stamp, StampId};
pub use template::{Delivery, Shape};

/// Puts load on one broker.
#[derive(Clone, Copy)]
pub struct Generator {
    pub broker: SocketAddr,
    /// Where it serves gRPC, if it does.
    pub grpc: Option<SocketAddr>,
    pub security: Security,
    pub threads: NonZeroU32,
}

impl Generator {
    pub fn new(broker: SocketAddr) -> Self {
        Self {
            broker,
            grpc: None,
            security: Security::default(),
            threads: NonZeroU32::MIN,
        }
    }

    pub fn admin(self) -> Result<Admin> {
        Admin::connect(self.endpoint())
    }

    fn endpoint(self) -> Endpoint {
        Endpoint {
            address: self.broker,
            security: self.security,
        }
    }

    pub fn send(self, plan: &SendPlan) -> Result<Sent> {
        let mut producers = Producer::connect(self.endpoint(), plan, &Progress::of(plan))?;
        drive(sessions(&mut producers).collect(), self.threads)?;
        Ok(Sent::total(producers))
    }

    /// Reads each queue from its offset in `starts` up to that in `ends`.
    pub fn pull(
        self,
        plan: &PullPlan,
        starts: &[QueueOffset],
        ends: &[QueueOffset],
    ) -> Result<Received> {
        let cursors = Cursor::all(plan.queues, starts, ends.iter().copied());
        let mut consumers = Consumer::connect(self.endpoint(), plan, cursors, None)?;
        drive(sessions(&mut consumers).collect(), self.threads)?;
        Ok(Received::total(consumers))
    }

    /// Checks that from `starts` on, the queues hold exactly what was acknowledged.
    pub fn read_back(
        self,
        queues: &[QueueKey],
        starts: &[QueueOffset],
        sent: &Sent,
    ) -> Result<Received> {
        let ends = self.await_ends(queues, starts, sent)?;
        let received = self.pull(&PullPlan::new(queues), starts, &ends)?;
        sent.totals.reconcile(&received.totals)?;
        Ok(received)
    }

    /// Runs the plans at once, each with long-polling consumers on its queues, until all that was
    /// acknowledged has arrived. The plans must not share a queue.
    pub fn end_to_end(self, plans: &[SendPlan]) -> Result<Vec<(Sent, Received)>> {
        let mut flows = Vec::new();
        for plan in plans {
            let starts = self.admin()?.ends(plan.queues)?;
            let progress = Progress::of(plan);
            let cursors = Cursor::all(
                plan.queues,
                &starts,
                std::iter::repeat(QueueOffset(u64::MAX)),
            );
            let pulls = PullPlan {
                connections: plan.connections,
                in_flight: NonZeroU32::MAX,
                ..PullPlan::new(plan.queues)
            };
            let consumers = Consumer::connect(
                self.endpoint(),
                &pulls,
                cursors,
                Some(Arc::clone(&progress)),
            )?;
            flows.push((
                Producer::connect(self.endpoint(), plan, &progress)?,
                consumers,
                starts,
            ));
        }
        let all = flows
            .iter_mut()
            .flat_map(|(producers, consumers, _)| sessions(consumers).chain(sessions(producers)));
        drive(all.collect(), self.threads)?;

        let mut outcomes = Vec::new();
        for (plan, (producers, consumers, starts)) in plans.iter().zip(flows) {
            let (sent, received) = (Sent::total(producers), Received::total(consumers));
            ensure!(
                received.early == 0,
                "{} messages arrived before they were due",
                received.early
            );
            // Once retention has taken a message, only the count can still be checked.
            if received.expired == 0 {
                sent.totals.reconcile(&received.totals)?;
            }
            self.await_ends(plan.queues, &starts, &sent)?;
            outcomes.push((sent, received));
        }
        Ok(outcomes)
    }

    /// Waits until the queues have grown by what was sent: a broker may index after it acknowledges.
    pub fn await_ends(
        self,
        queues: &[QueueKey],
        starts: &[QueueOffset],
        sent: &Sent,
    ) -> Result<Vec<QueueOffset>> {
        let mut admin = self.admin()?;
        let acknowledged = sent.totals.messages;
        let (ends, held) = clock::retry(PATIENCE + sent.held_for, || {
            let ends = admin.ends(queues)?;
            let held: u64 = ends
                .iter()
                .zip(starts)
                .map(|(&end, &start)| end - start)
                .sum();
            ensure!(
                held >= acknowledged,
                "the queues hold {held} of {acknowledged} acknowledged messages"
            );
            Ok((ends, held))
        })?;
        ensure!(
            held == acknowledged,
            "the queues grew by {held} messages, but {acknowledged} were acknowledged"
        );
        Ok(ends)
    }
}

fn sessions<S: Session>(sessions: &mut [S]) -> impl Iterator<Item = &mut dyn Session> {
    sessions
        .iter_mut()
        .map(|session| session as &mut dyn Session)
}
