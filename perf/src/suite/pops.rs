//! One run of each load that needs RocketMQ 5. Each has a new group, since the last one's pops may still be waiting.

use std::time::Duration;

use anyhow::Result;
use corestage_shards::{QueueKey, QueueOffset};

use super::Context;
use super::figure::Sample;
use super::host::Server;
use super::work::{BODY_BYTES, MESSAGES_PER_MIB, Meter, RUN_BYTES_MAX, fill};
use crate::latency::Latencies;
use crate::load::{Limit, PopPlan, SendPlan, Shape};
use crate::server::Pid;

const POPS_IN_FLIGHT: usize = 4;
const MESSAGES_MIN: u64 = 2000;
const MESSAGES_MAX: u64 = (RUN_BYTES_MAX >> 20) * MESSAGES_PER_MIB;

pub fn send(server: &Server, queues: &[QueueKey], length: Duration) -> Result<Sample> {
    let (generator, limit) = (server.generator, Limit::Either(length, MESSAGES_MAX));
    let starts = generator.admin()?.ends(queues)?;
    let meter = Meter::start(server, Pid::own())?;
    let sent = generator.send_by_grpc(&SendPlan::new(queues, Shape::plain(BODY_BYTES), limit))?;
    let messages = sent.totals.messages;
    let sample = meter.stop(
        Sample::of(messages, sent.elapsed, sent.latencies.clone()),
        messages,
    )?;
    generator.read_back(queues, &starts, &sent)?;
    Ok(sample)
}

pub fn deliver(
    context: &Context,
    server: &Server,
    queues: &[QueueKey],
    length: Duration,
) -> Result<Sample> {
    let pops = new_group(server, queues)?.0;
    let sends = SendPlan {
        rate: Some(context.fixed_grpc_rate().0),
        ..context.paced(queues, length)
    };
    let meter = Meter::start(server, Pid::own())?;
    let received = server.generator.deliver_by_grpc(&sends, &pops)?;
    let messages = received.totals.messages;
    meter.stop(
        Sample::of(messages, received.elapsed, received.latencies),
        messages,
    )
}

/// The messages are sent first, which is not measured.
pub fn pop(server: &Server, queues: &[QueueKey], messages: u64, by_grpc: bool) -> Result<Sample> {
    let (generator, (plan, starts)) = (server.generator, new_group(server, queues)?);
    let messages = messages.clamp(MESSAGES_MIN, MESSAGES_MAX);
    let sent = fill(generator, queues, Shape::plain(BODY_BYTES), messages)?;
    generator.await_ends(queues, &starts, &sent)?;
    let meter = Meter::start(server, Pid::own())?;
    let received = match by_grpc {
        true => generator.receive(&plan, &sent)?,
        false => generator.pop(&plan, &sent)?,
    };
    meter.stop(
        Sample::of(messages, received.elapsed, Latencies::default()),
        messages,
    )
}

/// Also gives the queues' ends, where it starts.
fn new_group(server: &Server, queues: &[QueueKey]) -> Result<(PopPlan, Vec<QueueOffset>)> {
    let mut admin = server.generator.admin()?;
    let starts = admin.ends(queues)?;
    let plan = PopPlan {
        group: admin.create_group(queues, &starts)?,
        topic: queues[0].topic.clone(),
        pops_in_flight: POPS_IN_FLIGHT,
        acks: true,
    };
    Ok((plan, starts))
}
