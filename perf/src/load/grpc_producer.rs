//! A connection that sends over gRPC, with one message in each call as the SDKs do.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use corestage::grpc::messages::{
    Message, Publishing, Resource, SendMessageRequest, SendMessageResponse, Settings,
    SystemProperties, TelemetryCommand,
};
use corestage_shards::Timestamp;
use foldhash::HashMap;

use super::driver::{Next, Session};
use super::pace::Pace;
use super::producer::{Progress, SendPlan, Sent};
use super::stamp::{STAMP_BYTES, Stamp, StampId};
use super::totals::Entry;
use crate::client::grpc::{Channel, StreamId, require_ok};
use crate::client::{Connection, PATIENCE};

const PRODUCER: i32 = 1;
const NORMAL: i32 = 1;
const IDENTITY: i32 = 1;

pub(super) struct GrpcProducer {
    channel: Channel,
    /// Each send changes its id and its body.
    request: SendMessageRequest,
    body: Vec<u8>,
    pace: Pace,
    in_flight: HashMap<StreamId, Stamp>,
    in_flight_max: usize,
    next_id: StampId,
    last_answer: Duration,
    /// Taken when this producer has finished.
    progress: Option<Arc<Progress>>,
    pub sent: Sent,
}

impl GrpcProducer {
    /// The server chooses among the queues of the plan's topic.
    pub fn connect(server: SocketAddr, plan: &SendPlan, progress: Arc<Progress>) -> Result<Self> {
        let (mut channel, topic) = (Channel::open(server)?, plan.queues[0].topic.as_str());
        let publishing = Publishing {
            topics: Vec::from_iter(Resource::named(topic)),
            ..Publishing::default()
        };
        channel.introduce(&TelemetryCommand {
            settings: Some(Settings {
                client_type: Some(PRODUCER),
                publishing: Some(publishing),
                ..Settings::default()
            }),
            ..TelemetryCommand::default()
        })?;
        let system = SystemProperties {
            tag: Some("TagA".into()),
            body_encoding: IDENTITY,
            message_type: NORMAL,
            born_timestamp: Some(Timestamp::now().into()),
            born_host: "localhost".into(),
            ..SystemProperties::default()
        };
        let messages = vec![Message {
            topic: Resource::named(topic),
            system_properties: Some(system),
            ..Message::default()
        }];
        let rate = plan.rate.map(|it| f64::from(it.get()));
        Ok(Self {
            channel,
            request: SendMessageRequest { messages },
            body: Stamp::blank_body(plan.shape.body_bytes),
            pace: Pace::new(plan.limit, rate, 0, plan.connections),
            in_flight: HashMap::default(),
            in_flight_max: plan.in_flight.get() as usize,
            next_id: StampId(fastrand::u64(..)),
            last_answer: Duration::ZERO,
            progress: Some(progress),
            sent: Sent::default(),
        })
    }

    fn send(&mut self, visible_from: Duration) {
        let (id, message) = (self.next_id, &mut self.request.messages[0]);
        let stamp = Stamp { id, visible_from };
        self.body[..STAMP_BYTES].copy_from_slice(&stamp.to_bytes());
        message.body = self.body.clone().into();
        message.system_properties.get_or_insert_default().message_id =
            format!("010000000000000000{id}");
        let stream = self.channel.call("SendMessage", &self.request);
        self.in_flight.insert(stream, stamp);
        self.next_id = id.plus(1);
    }
}

impl Session for GrpcProducer {
    fn connection(&mut self) -> &mut Connection {
        &mut self.channel.connection
    }

    fn begin(&mut self, start: Duration) {
        (self.pace.start, self.last_answer) = (start, start);
    }

    fn issue(&mut self, now: Duration) -> Result<Next> {
        let is_silent = !self.in_flight.is_empty() && now > self.last_answer + PATIENCE;
        ensure!(!is_silent, "no answer within {PATIENCE:?}");
        while self.in_flight.len() < self.in_flight_max && self.channel.has_room() {
            match self.pace.take(now) {
                Ok(intended) => self.send(intended),
                Err(Next::Nothing) if self.in_flight.is_empty() => {
                    if let Some(progress) = self.progress.take() {
                        progress.finish(self.sent.totals.messages);
                    }
                    return Ok(Next::Nothing);
                }
                Err(Next::Nothing) => break,
                Err(next) => return Ok(next),
            }
        }
        Ok(Next::Reply)
    }

    fn take_reply(&mut self, now: Duration) -> Result<bool> {
        let Some((stream, answer)) = self.channel.take_answer()? else {
            return Ok(false);
        };
        let stamp = self.in_flight.remove(&stream);
        let stamp = stamp.context("the server has ended the Telemetry stream")?;
        require_ok(&answer.only::<SendMessageResponse>()?.status)?;
        self.sent.totals.enter(&Entry {
            stamp: Some(stamp),
            body_bytes: self.body.len(),
            queue: None,
            offset: None,
        });
        (self.sent.latencies).record(now.saturating_sub(stamp.visible_from));
        (self.sent.elapsed, self.last_answer) = (now.saturating_sub(self.pace.start), now);
        Ok(true)
    }
}
