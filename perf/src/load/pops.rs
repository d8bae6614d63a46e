//! The loads of RocketMQ 5's clients: gRPC, and POP over either protocol. Each has one connection on one thread.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::driver::drive;
use super::grpc_producer::GrpcProducer;
use super::popper::{Grpc, PopPlan, Popper, Protocol, Remoting};
use super::producer::Progress;
use super::{Generator, Received, SendPlan, Sent};

impl Generator {
    pub fn send_by_grpc(self, plan: &SendPlan) -> Result<Sent> {
        let mut producer = GrpcProducer::connect(self.grpc_address()?, plan, Progress::of(plan))?;
        drive(vec![&mut producer], self.threads)?;
        Ok(producer.sent)
    }

    /// Pops what has been `sent`, and checks that it is exactly that.
    pub fn pop(self, plan: &PopPlan, sent: &Sent) -> Result<Received> {
        self.pop_by(Remoting::connect(self.endpoint(), plan)?, plan, sent)
    }

    /// [`pop`](Self::pop) over gRPC.
    pub fn receive(self, plan: &PopPlan, sent: &Sent) -> Result<Received> {
        self.pop_by(Grpc::connect(self.grpc_address()?, plan)?, plan, sent)
    }

    /// Sends over gRPC to a consumer that waits there, until all that was acknowledged has arrived.
    pub fn deliver_by_grpc(self, sends: &SendPlan, pops: &PopPlan) -> Result<Received> {
        let (server, progress) = (self.grpc_address()?, Progress::of(sends));
        let mut popper = Popper::new(Grpc::connect(server, pops)?, pops, Arc::clone(&progress));
        let mut producer = GrpcProducer::connect(server, sends, progress)?;
        drive(vec![&mut popper, &mut producer], self.threads)?;
        producer.sent.totals.reconcile(&popper.received.totals)?;
        Ok(popper.received)
    }

    fn pop_by(self, protocol: impl Protocol, plan: &PopPlan, sent: &Sent) -> Result<Received> {
        let mut popper = Popper::new(protocol, plan, Progress::finished(sent));
        drive(vec![&mut popper], self.threads)?;
        sent.totals.reconcile(&popper.received.totals)?;
        Ok(popper.received)
    }

    fn grpc_address(self) -> Result<SocketAddr> {
        self.grpc.context("this server has no gRPC port")
    }
}
