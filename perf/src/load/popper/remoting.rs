//! The requests of the Java push consumer in POP mode.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Context, Result};
use corestage::protocol::{Envelope, Frame, Request, RequestCode, ResponseCode};
use corestage_shards::record::Record;
use corestage_shards::{Group, QueueId, QueueOffset, Topic, properties};
use foldhash::HashMap;

use super::{Asked, BATCH, INVISIBLE, POLL_TIME, PopPlan, Popped, Protocol};
use crate::client::{Connection, Endpoint};
use crate::load::window::Window;
use crate::server::BROKER_NAME;

pub struct Remoting {
    connection: Connection,
    group: Group,
    topic: Topic,
    window: Window<Asked>,
}

pub struct Receipt {
    queue: QueueId,
    offset: QueueOffset,
    extra_info: String,
}

impl Remoting {
    pub fn connect(server: Endpoint, plan: &PopPlan) -> Result<Self> {
        Ok(Self {
            connection: Connection::open(server)?,
            group: plan.group.clone(),
            topic: plan.topic.clone(),
            window: Window::new(NonZeroU32::MAX),
        })
    }

    fn request(&mut self, request: Request, asked: Asked, now: Duration) {
        let request = request
            .field("consumerGroup", self.group.as_str())
            .field("topic", self.topic.as_str());
        let envelope = Envelope::call(self.window.open(asked, now));
        self.connection.request(|out| request.encode(envelope, out));
    }
}

impl Protocol for Remoting {
    type Receipt = Receipt;

    fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    fn has_room(&self) -> bool {
        self.window.has_room()
    }

    fn pop(&mut self, now: Duration) {
        let request = Request::new(RequestCode::POP_MESSAGE)
            .field("queueId", -1)
            .field("maxMsgNums", BATCH as u64)
            .field("invisibleTime", INVISIBLE.as_millis() as u64)
            .field("pollTime", POLL_TIME.as_millis() as u64)
            .field("bornTime", now.as_millis() as u64)
            .field("initMode", 0)
            .field("expType", "TAG")
            .field("exp", "*")
            .field("order", false);
        self.request(request, Asked::Pop, now);
    }

    fn ack(&mut self, receipt: Receipt, now: Duration) {
        let request = Request::new(RequestCode::ACK_MESSAGE)
            .field("queueId", receipt.queue.0)
            .field("offset", receipt.offset.0)
            .field("extraInfo", receipt.extra_info);
        self.request(request, Asked::Ack, now);
    }

    fn take_answer(
        &mut self,
        now: Duration,
        found: impl FnMut(Popped<'_>, Receipt),
    ) -> Result<Option<Asked>> {
        let Some(reply) = self.connection.take_reply()? else {
            return Ok(None);
        };
        let asked = self.window.close(&reply, now)?;
        match asked {
            Asked::Pop if reply.response_code() == ResponseCode::POLLING_TIMEOUT => {}
            Asked::Pop => read(&reply.success().context("a pop was refused")?, found)?,
            Asked::Ack => _ = reply.success().context("an ack was refused")?,
        }
        Ok(Some(asked))
    }
}

/// A record's own receipt counts. Otherwise the client makes one, from the first offset of the record's queue in the answer.
fn read(reply: &Frame, mut found: impl FnMut(Popped<'_>, Receipt)) -> Result<()> {
    let (time, revive_queue): (i64, i32) =
        (reply.required("popTime")?, reply.required("reviveQid")?);
    let (invisible, mut starts) = (INVISIBLE.as_millis(), HashMap::default());
    for record in Record::parse_all(reply.body()) {
        let record = record.context("a record is malformed")?;
        let (body, queue, offset) = (record.body, record.queue_id, record.queue_offset);
        let start = *starts.entry(queue).or_insert(offset);
        let made = || {
            format!("{start} {time} {invisible} {revive_queue} 0 {BROKER_NAME} {queue} {offset}")
        };
        let extra_info =
            properties::get_str(record.properties, "POP_CK").map_or_else(made, str::to_owned);
        found(
            Popped {
                body,
                queue,
                offset,
            },
            Receipt {
                queue,
                offset,
                extra_info,
            },
        );
    }
    Ok(())
}
