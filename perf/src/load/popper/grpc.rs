//! The calls of an SDK's simple consumer.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use corestage::grpc::messages::*;
use corestage_shards::{QueueId, QueueOffset};
use foldhash::HashMap;

use super::{Asked, BATCH, INVISIBLE, POLL_TIME, PopPlan, Popped, Protocol};
use crate::client::Connection;
use crate::client::grpc::{Channel, StreamId, require_ok};
use crate::server::BROKER_NAME;

const SIMPLE_CONSUMER: i32 = 3;
const TAG: i32 = 1;
const MESSAGE_NOT_FOUND: i32 = 40_401;

pub struct Grpc {
    channel: Channel,
    receive: ReceiveMessageRequest,
    /// Each call replaces its entry.
    ack: AckMessageRequest,
    in_flight: HashMap<StreamId, Asked>,
}

impl Grpc {
    pub fn connect(server: SocketAddr, plan: &PopPlan) -> Result<Self> {
        let (group, topic) = (
            Resource::named(plan.group.as_str()),
            Resource::named(plan.topic.as_str()),
        );
        let expression = Some(FilterExpression {
            kind: TAG,
            expression: "*".into(),
        });
        let subscription = Subscription {
            group: group.clone(),
            subscriptions: vec![SubscriptionEntry {
                topic: topic.clone(),
                expression: expression.clone(),
            }],
            long_polling_timeout: Some(POLL_TIME.into()),
            ..Subscription::default()
        };
        let mut channel = Channel::open(server)?;
        channel.introduce(&TelemetryCommand {
            settings: Some(Settings {
                client_type: Some(SIMPLE_CONSUMER),
                subscription: Some(subscription),
                ..Settings::default()
            }),
            ..TelemetryCommand::default()
        })?;
        let queue = MessageQueue {
            topic: topic.clone(),
            broker: Some(Broker {
                name: BROKER_NAME.into(),
                ..Broker::default()
            }),
            ..MessageQueue::default()
        };
        Ok(Self {
            channel,
            receive: ReceiveMessageRequest {
                group: group.clone(),
                message_queue: Some(queue),
                filter_expression: expression,
                batch_size: BATCH as i32,
                invisible_duration: Some(INVISIBLE.into()),
                long_polling_timeout: Some(POLL_TIME.into()),
                ..ReceiveMessageRequest::default()
            },
            ack: AckMessageRequest {
                group,
                topic,
                entries: vec![AckMessageEntry::default()],
            },
            in_flight: HashMap::default(),
        })
    }
}

impl Protocol for Grpc {
    type Receipt = AckMessageEntry;

    fn connection(&mut self) -> &mut Connection {
        &mut self.channel.connection
    }

    fn has_room(&self) -> bool {
        self.channel.has_room()
    }

    fn pop(&mut self, _: Duration) {
        let stream = self.channel.call("ReceiveMessage", &self.receive);
        self.in_flight.insert(stream, Asked::Pop);
    }

    fn ack(&mut self, receipt: AckMessageEntry, _: Duration) {
        self.ack.entries[0] = receipt;
        let stream = self.channel.call("AckMessage", &self.ack);
        self.in_flight.insert(stream, Asked::Ack);
    }

    fn take_answer(
        &mut self,
        _: Duration,
        mut found: impl FnMut(Popped<'_>, AckMessageEntry),
    ) -> Result<Option<Asked>> {
        let Some((stream, mut answer)) = self.channel.take_answer()? else {
            return Ok(None);
        };
        let asked = self.in_flight.remove(&stream);
        let asked = asked.context("the server has ended the Telemetry stream")?;
        let status = answer.next::<Outcome>()?.and_then(|it| it.status);
        if status
            .as_ref()
            .is_none_or(|it| it.code != MESSAGE_NOT_FOUND)
        {
            require_ok(&status)?;
        }
        while let Some(ReceiveMessageResponse { message, .. }) = answer.next()? {
            let Some(message) = message else { continue };
            let system = message.system_properties.unwrap_or_default();
            let popped = Popped {
                body: &message.body,
                queue: QueueId(system.queue_id.try_into()?),
                offset: QueueOffset(system.queue_offset.unwrap_or(-1).try_into()?),
            };
            let receipt = AckMessageEntry {
                message_id: system.message_id,
                receipt_handle: system.receipt_handle.context("a message has no handle")?,
            };
            found(popped, receipt);
        }
        Ok(Some(asked))
    }
}
