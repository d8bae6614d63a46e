//! Requests about who is connected, and those that the broker passes on to a consumer.

use std::collections::BTreeMap;

use corestage_shards::{ClientId, Group, Topic};
use serde::Serialize;
use smol_str::SmolStr;

use super::answers::{listing, listing_as};
use super::{Answer, Call};
use crate::broker::admin::survey::render;
use crate::clients::{ClientReport, ConsumerOffsets};
use crate::model::{MessageQueue, SubscriptionData};
use crate::protocol::{FieldError, Response, ResponseCode};

pub async fn consumer_connections(call: Call) -> Answer {
    let group = call.group("consumerGroup")?;
    let online = call.broker.consumer_connections(&call.who, group).await?;
    let topics = online.subscription_table.as_ref().map_or(0, BTreeMap::len);
    listing(online.connection_set.len() + topics, online).await
}

pub async fn producer_connections(call: Call) -> Answer {
    let online = call
        .admin()?
        .producer_connections(call.group("producerGroup")?)
        .await?;
    listing(online.connection_set.len(), online).await
}

pub async fn all_producers(call: Call) -> Answer {
    let by_group = call.admin()?.all_producers().await;
    listing_as("data", by_group.values().map(Vec::len).sum(), by_group).await
}

pub async fn subscription(call: Call) -> Answer {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Body {
        group: Group,
        subscription_data: Option<SubscriptionData>,
        topic: Topic,
    }
    let (group, topic) = (call.group("group")?, call.topic()?);
    let subscription_data = call.broker.subscription(&call.who, &group, &topic)?;
    listing(
        1,
        Body {
            group,
            subscription_data,
            topic,
        },
    )
    .await
}

pub async fn assignment(call: Call) -> Answer {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Assignment {
        message_queue: MessageQueue,
        mode: &'static str,
    }
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Body {
        message_queue_assignments: Option<Vec<Assignment>>,
    }
    let query = call.frame.json_body()?;
    let queues = call
        .broker
        .assign_queues(&call.who, call.session.peer, &query)
        .await?;
    let rows = queues.as_ref().map_or(0, Vec::len);
    let assign = |message_queue| Assignment {
        message_queue,
        mode: "PULL",
    };
    let message_queue_assignments = queues.map(|it| it.into_iter().map(assign).collect());
    listing(
        rows,
        Body {
            message_queue_assignments,
        },
    )
    .await
}

pub async fn consumer_status(call: Call) -> Answer {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Body {
        consumer_table: BTreeMap<ClientId, ConsumerOffsets>,
        /// Only a client's answer fills this.
        message_queue_table: ConsumerOffsets,
    }
    let (group, topic) = (call.group("group")?, call.topic()?);
    let only = call
        .name_if_any("clientAddr")?
        .as_deref()
        .map(ClientId::new);
    let consumer_table = call
        .broker
        .consumer_status(&call.who, group, topic, only)
        .await?;
    let rows = consumer_table.values().map(BTreeMap::len).sum();
    listing(
        rows,
        Body {
            consumer_table,
            message_queue_table: ConsumerOffsets::new(),
        },
    )
    .await
}

pub async fn running_info(call: Call) -> Answer {
    let ((group, client), with_stacks) = (member(&call)?, call.is_set("jstackEnable")?);
    pass_on(
        call.admin()?
            .running_info(group, client, with_stacks)
            .await?,
    )
    .await
}

pub async fn consume_directly(call: Call) -> Answer {
    let (id, (group, client)) = (call.frame.required("msgId")?, member(&call)?);
    pass_on(
        call.broker
            .consume_directly(&call.who, group, client, id)
            .await?,
    )
    .await
}

fn member(call: &Call) -> Result<(Group, ClientId), FieldError> {
    let group = call.group("consumerGroup")?;
    Ok((
        group,
        ClientId::new(&call.frame.required::<SmolStr>("clientId")?),
    ))
}

async fn pass_on(
    ClientReport {
        status,
        remark,
        body,
    }: ClientReport,
) -> Answer {
    let body = render(1, move || body.into()).await?;
    Ok(Response::new(ResponseCode(status))
        .remark(remark)
        .body(body))
}
