//! The turns and the memory that SQL92 filters of 3,000 `OR` terms cost.

use anyhow::{Result, ensure};
use corestage::protocol::{Envelope, PullHeader, ResponseCode};

use super::watched::{Watched, park};
use crate::client::{Connection, GROUP};
use crate::load::{Limit, SendPlan, Shape};
use crate::report::{Report, Target};
use crate::scenario::fill;

const TERMS: u32 = 3000;
/// As many as one pull looks at.
const MESSAGES: u64 = 800;
const SHARED: u32 = 32;
const MEMORY_MIB: Target = Target::Under(128.0);

pub fn run(broker: &Watched, pulls: u32, report: &mut Report) -> Result<()> {
    let cluster = &broker.cluster;
    let queues = cluster.create_topic("filtered", 1)?;
    let plan = SendPlan::new(&queues, Shape::plain(200), Limit::Requests(MESSAGES));
    fill(cluster, &plan)?;
    let mut connection = Connection::open(cluster.generator.broker)?;
    broker.phase(report, "a pull with 3,000 OR terms", || {
        pull(0, 0).encode(Envelope::call(1), connection.output());
        let reply = connection.await_reply()?;
        let next: u64 = reply.required("nextBeginOffset")?;
        ensure!(
            next == MESSAGES && reply.body().is_empty(),
            "the filter did not pass over every message"
        );
        Ok(())
    })?;

    let pid = cluster.broker.pid();
    for (name, different) in [("shared", SHARED), ("different", pulls)] {
        let (before_mib, mut refused) = (pid.memory_mib()?, Vec::new());
        broker.phase(report, &format!("parking {name} filters"), || {
            let pulls = (0..pulls).map(|number| pull(number % different, MESSAGES));
            park(&mut connection, pulls).map(|answered| refused = answered)
        })?;
        for reply in &refused {
            let is_over_limit = reply.response_code() == ResponseCode::SYSTEM_ERROR;
            ensure!(
                is_over_limit && different > SHARED,
                "a pull was not parked: {reply:?}"
            );
        }
        let grown_mib = pid.peak_memory_mib()? - before_mib;
        report.judge(
            format!("memory for {name} filters"),
            grown_mib,
            "MiB",
            MEMORY_MIB,
        );
        report.figure(
            "pulls refused for their filters' memory",
            refused.len() as f64,
            "",
        );
    }
    Ok(())
}

/// Every message has the property that the terms name, and none has a value that they list.
fn pull(filter: u32, offset: u64) -> PullHeader<'static> {
    let terms = (0..TERMS).map(|term| format!("TAGS='{filter:04}-{term:04}'"));
    PullHeader {
        subscription: Some(Vec::from_iter(terms).join(" OR ").into()),
        expression_type: "SQL92".into(),
        ..PullHeader::new(GROUP, "filtered", 0, offset as i64)
    }
}
