//! Moving a group to another place in a topic.
//!
//! - A running consumer would overwrite an offset that is changed behind its back, so it is told to
//!   move, in the form that its own language reads, and commits the new offset itself.
//! - With no consumer online it fails with `GroupOffline`, upon which tools commit the offsets themselves. The
//!   exception is 5.x's request for one queue, which tools expect the broker to carry out.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use corestage_shards::{
    Group, QueueId, QueueKey, QueueOffset, Shard, ShardError, TimeSearch, Timestamp, Topic, runtime,
};
use futures_util::future::join_all;
use serde::Serialize;
use smol_str::SmolStr;

use super::members::{Online, members_of, require_version};
use super::survey::{ByQueue, OffsetTable, QueueRows, Span, render, survey, with_offsets};
use crate::auth::Principal;
use crate::broker::Broker;
use crate::clients::{ClientRegistry, Notice, notify};
use crate::json;
use crate::model::{ConsumeType, Error, ErrorKind, Language, Result, Version, excerpt};

#[derive(Clone)]
pub struct Reset {
    pub group: Group,
    pub topic: Topic,
    /// A negative one means the end of each queue.
    pub time: Timestamp,
    pub may_skip: bool,
    pub only_queue: Option<QueueId>,
    /// For `only_queue`, instead of the time.
    pub offset: Option<QueueOffset>,
}

type Targets = OffsetTable<ByQueue<QueueOffset>>;

impl Broker {
    /// Gives the new offsets, as the JSON that Java's consumers were sent.
    pub async fn reset_offsets(&self, who: &Principal, reset: Reset) -> Result<Bytes> {
        self.require_manager(who, reset.group.as_str(), [reset.topic.as_str()])?;
        self.require_master()?;
        carry_out(self, reset).await
    }
}

async fn carry_out(broker: &Broker, reset: Reset) -> Result<Bytes> {
    let online = members_of(broker, &reset.group).await;
    let online = online.filter(|it| it.subscriptions.by_topic.contains_key(&reset.topic));
    reset.check(broker, online.as_ref()).await?;
    let targets = Arc::new(reset.targets(broker).await?);
    let body = written(&targets, json::to_vec).await?;
    match online {
        Some(online) => {
            reset.release(broker, &targets).await;
            reset.tell(broker, online, &targets, &body).await?;
        }
        None => reset.commit(broker, &targets).await?,
    }
    Ok(body)
}

impl Reset {
    async fn check(&self, broker: &Broker, online: Option<&Online>) -> Result<()> {
        let (group, topic) = (excerpt(self.group.as_str()), self.topic.as_str());
        if broker.metadata.topic(topic).is_none() {
            return Err(ErrorKind::NotFound.because(Error::no_topic(topic)));
        }
        if let Some(online) = online {
            let mut clients = online.members.iter().map(|(_, client)| client);
            clients
                .clone()
                .try_for_each(|it| require_version(it, Version::V3_0_7_SNAPSHOT))?;
            let pulls = online.consume_type == Some(ConsumeType::ConsumeActively);
            return match pulls && clients.any(|it| it.language == Language::JAVA) {
                true => Err(ErrorKind::InvalidArgument.because(format_args!(
                    "the group {group:?} has Java pull consumers online, which would ignore the reset; stop them and try again"
                ))),
                false => Ok(()),
            };
        }
        let owner = self.group.clone();
        if broker.metadata.group(owner.as_str()).is_none()
            && with_offsets(broker, move |it, _| *it == owner)
                .await?
                .is_empty()
        {
            let remark = format_args!("the group {group:?} does not exist on this broker");
            return Err(ErrorKind::InvalidArgument.because(remark));
        }
        if self.only_queue.is_some() {
            return Ok(());
        }
        // The tool's commits would not move an offset that is held since before a restart.
        let reset = self.clone();
        let release =
            async move |it: Rc<ClientRegistry>| it.stop_expecting(&reset.group, &reset.topic).await;
        broker.router.call_control(release).await;
        let remark = format_args!("no consumer of {group:?} is online for {topic}");
        Err(ErrorKind::GroupOffline.because(remark))
    }

    async fn targets(&self, broker: &Broker) -> Result<Targets> {
        let topic = self.topic.clone();
        let view = broker.metadata.topic(topic.as_str());
        let view = view.ok_or_else(|| Error::no_topic(topic.as_str()))?;
        // A topic that is being shrunk is still read in queues that take no more writes.
        let count = view.read_queues.max(view.write_queues);
        let ids = match self.only_queue {
            None => 0..count,
            Some(QueueId(id)) if id < count => id..id + 1,
            Some(id) => {
                return Err(
                    ErrorKind::InvalidArgument.because(format_args!("{topic} has no queue {id}"))
                );
            }
        };
        let first = QueueId(ids.start);
        let span = Span {
            topic: topic.clone(),
            ids,
            question: Arc::new(self.clone()),
        };
        let rows = survey(broker, &[span], target).await?.remove(0);
        let rows = rows.into_iter().collect::<Result<_, _>>()?;
        let offset_table = ByQueue::new(broker, vec![QueueRows { topic, first, rows }]);
        Ok(OffsetTable { offset_table })
    }

    /// A held offset would bring back what the reset skips, since the members ask for it again.
    async fn release(&self, broker: &Broker, targets: &Arc<Targets>) {
        let (group, targets) = (self.group.clone(), targets.clone());
        let release = async move |shard: Rc<Shard>| {
            for (queue, &offset) in targets.offset_table.iter() {
                let queue = QueueKey::new(&queue.topic, queue.queue_id as u32);
                shard.reset_held_offset(&group, &queue, offset);
                runtime::yield_if_needed().await;
            }
        };
        broker.router.call_shards(release).await;
    }

    async fn tell(
        &self,
        broker: &Broker,
        Online { members, .. }: Online,
        targets: &Arc<Targets>,
        body: &Bytes,
    ) -> Result<()> {
        let list = match members.iter().any(|(_, it)| it.language == Language::CPP) {
            true => written(targets, as_list).await?,
            false => Bytes::new(),
        };
        let offers = members.iter().map(|(peer, client)| {
            let body = if client.language == Language::CPP {
                &list
            } else {
                body
            };
            let notice = Notice::ResetOffsets {
                group: self.group.clone(),
                topic: self.topic.clone(),
                time: self.time,
                may_skip: self.may_skip,
                offsets: body.clone(),
            };
            notify(&broker.router, *peer, notice)
        });
        let reached = join_all(offers).await;
        let missed = members.iter().zip(reached).filter(|(_, reached)| !reached);
        let missed = Vec::from_iter(missed.map(|((_, client), _)| client.id.as_str()));
        match missed.first() {
            None => Ok(()),
            Some(client) => Err(ErrorKind::InvalidArgument.because(format_args!(
                "{} of {} consumers, {client:?} among them, have gone or do not read, and were not told; try again",
                missed.len(),
                members.len()
            ))),
        }
    }

    async fn commit(&self, broker: &Broker, targets: &Targets) -> Result<()> {
        for (queue, &offset) in targets.offset_table.iter() {
            let topic = self.topic.as_str();
            broker
                .metadata
                .topic(topic)
                .ok_or_else(|| Error::no_topic(topic))?;
            let (group, queue) = (
                self.group.clone(),
                QueueKey::new(topic, queue.queue_id as u32),
            );
            let committed = broker
                .router
                .ask_shard(broker.router.shard_of(&queue), move |shard| {
                    shard.commit_offset(group, queue, offset)
                });
            committed
                .await
                .map_err(|full| ErrorKind::LimitExceeded.because(full))?;
        }
        Ok(broker
            .metadata
            .store(async |it| it.secure_offsets().await)
            .await?)
    }
}

async fn target(
    shard: &Shard,
    queue: &QueueKey,
    reset: &Arc<Reset>,
) -> Result<Result<QueueOffset>, ShardError> {
    let range = shard.range(queue);
    let wanted = match reset.offset {
        Some(offset) if (range.min..=range.max).contains(&offset) => offset,
        Some(offset) => {
            return Ok(Err(ErrorKind::InvalidArgument.because(format_args!(
                "the offset {offset} is outside {queue}, which runs from {} to {}",
                range.min, range.max
            ))));
        }
        None if reset.time.0 < 0 => range.max,
        None => {
            shard
                .offset_by_time(queue, reset.time, TimeSearch::AtOrAfter)
                .await?
        }
    };
    Ok(match shard.committed_offset(&reset.group, queue) {
        _ if reset.may_skip || wanted == range.min => Ok(wanted),
        Some(committed) => Ok(wanted.min(committed)),
        None => Err(ErrorKind::InvalidArgument.because(format_args!(
            "the group has committed no offset in {queue}, so this reset might skip messages; force it"
        ))),
    })
}

async fn written(targets: &Arc<Targets>, write: fn(&Targets) -> Vec<u8>) -> Result<Bytes> {
    let (rows, targets) = (targets.offset_table.row_count(), targets.clone());
    Ok(render(rows, move || write(&targets)).await?.into())
}

/// The only form that C++ reads. Java and Go read the map whose keys are queues.
fn as_list(targets: &Targets) -> Vec<u8> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Entry {
        broker_name: SmolStr,
        offset: QueueOffset,
        queue_id: i32,
        topic: SmolStr,
    }
    let entries = targets.offset_table.iter().map(|(queue, &offset)| Entry {
        broker_name: queue.broker_name,
        offset,
        queue_id: queue.queue_id,
        topic: queue.topic,
    });
    json::to_vec(&OffsetTable {
        offset_table: Vec::from_iter(entries),
    })
}
