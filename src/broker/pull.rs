//! Pulls, which may wait on their shard for a message.
//!
//! - A pull that waits holds up nothing on its connection, and keeps no part of its frame.
//! - Its offset is committed once, when it arrives.
//! - It is answered under the permissions and the subscription that hold when it ends.
//! - Records count against the connection's [`Reader`] for as long as the connection is congested,
//!   so a consumer that stops reading holds a few MiB however many of its pulls wake.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corestage_shards::filter::Filter;
use corestage_shards::signal::Signal;
use corestage_shards::{
    Consumer, Group, PARKED_PULLS_MAX, Pull, PullLimit, PullStatus, Pulled, QueueId, QueueKey,
    QueueOffset, Reader, SelectionId, Shard, Topic, runtime,
};

use super::filters::{self, Expression};
use super::hooks::{Operation, Outcome, Traffic};
use super::intake::RECORDS_BYTES_MAX;
use super::refusals::{forbidden, no_such_topic};
use super::turns::Turns;
use super::{Call, Core, Peer, Session, follower, offset_moved};
use crate::acl::{Access, Pass};
use crate::config::BrokerConfig;
use crate::control;
use crate::net::{Flow, Responder};
use crate::protocol::body::Perm;
use crate::protocol::{PullHeader, PullOffsets, PullReply, Refusal, ResponseCode, names};

/// The most pulls that may wait for one connection. A client has one for each queue that it reads.
const PARKED_PER_CONNECTION_MAX: usize = 32_768;
/// A shard may drop a charge without a word to this core, so a throttled pull also looks this often.
const THROTTLE_RECHECK: Duration = Duration::from_millis(50);
/// How far a pull checks its commit for messages that other members want, before it goes on.
const COMMIT_CHECK_STEPS: usize = 16;

/// What the pulls of one connection share.
pub struct Puller {
    reader: Arc<Reader>,
    parked: Cell<usize>,
    /// Throttled pulls try again one at a time, in order.
    throttled: Turns,
    discharged: Signal,
}

impl Default for Puller {
    fn default() -> Self {
        Self {
            reader: Arc::default(),
            parked: Cell::new(0),
            throttled: Turns::new(1),
            discharged: Signal::default(),
        }
    }
}

impl Puller {
    pub fn leave(&self) {
        self.reader.leave();
    }
}

/// The pulls of one core's connections that may be waiting on a shard.
#[derive(Default)]
pub struct Parked {
    count: Cell<usize>,
    ended: Signal,
}

impl Parked {
    pub async fn all_answered(&self) {
        self.ended.until(|| self.count.get() == 0).await;
    }
}

/// A pull, copied out of its frame.
struct Ask {
    peer: Peer,
    group: Group,
    topic: Topic,
    queue_id: i32,
    offset: i64,
    limit: PullLimit,
    commit: Option<QueueOffset>,
    wait: Duration,
    /// `None` leaves it to the member's heartbeat.
    expression: Option<Expression>,
    subscription_version: i64,
    pass: Pass,
}

/// What a pull is served under.
struct Terms {
    filter: Filter,
    /// Of the heartbeat's subscription, if that gave the filter.
    version: Option<i64>,
    selection: Option<SelectionId>,
    consumer: Consumer,
}

impl Terms {
    /// If this changes, a pull's result is out of date.
    fn identity(&self) -> impl PartialEq + use<> {
        let is_disputed = self.consumer.disagreement.is_some();
        (self.version).map(|version| (version, self.consumer.member, is_disputed))
    }
}

pub fn pull(call: Call, responder: Responder) -> Flow {
    let Call {
        core,
        session,
        frame,
        pass,
    } = call;
    let ask = match PullHeader::parse(&frame) {
        Ok(header) if header.names_lite_topic => {
            responder.send(Refusal::system_error(
                "this broker has no lite topics (liteTopic)",
            ));
            return Flow::Continue;
        }
        Ok(header) => Ask::new(&core, session.peer(), &header, pass),
        Err(error) => {
            responder.send(Refusal::from(error));
            return Flow::Continue;
        }
    };
    let owner = core.core_of(core.shard_of(&ask.queue()));
    // The first pull of a new group holds its connection, so that commits keep their order.
    if core.view.group(ask.group.as_str()).is_none() {
        return Flow::pause(async move {
            let group = match check_broker(&core) {
                Ok(()) => control::ensure_group(&core, ask.group.as_str())
                    .await
                    .map(drop)
                    .map_err(Refusal::from),
                refused => refused,
            };
            runtime::spawn(serve(core, session, ask, group, responder));
        });
    }
    runtime::spawn(serve(core.clone(), session, ask, Ok(()), responder));
    if core.mesh.has_room(owner) {
        Flow::Continue
    } else {
        Flow::pause(async move { core.mesh.room(owner).await })
    }
}

/// `group` tells whether the group was there or could be made.
async fn serve(
    core: Rc<Core>,
    session: Rc<Session>,
    ask: Ask,
    group: Result<(), Refusal>,
    mut responder: Responder,
) {
    let operation = Operation::Pull {
        topic: ask.topic.clone(),
        group: ask.group.clone(),
    };
    let context = core.hooks.before(operation, session.address());
    let would_wait = !ask.wait.is_zero() && !core.is_stopping();
    let berth = would_wait
        .then(|| Berth::take(&core.parked, &session.puller))
        .flatten();
    if berth.is_some() {
        responder.park();
    }
    let result = async {
        group?;
        let wait = if berth.is_some() {
            ask.wait
        } else {
            Duration::ZERO
        };
        let could_correct = follower::corrects_offsets(&core);
        let mut pulled = fetch(&core, &session, &ask, wait).await?;
        ask.check_access(&core)?;
        if !ask.wait.is_zero() {
            follower::admit_long_poll(&core)?;
        }
        if !(could_correct && follower::corrects_offsets(&core)) {
            follower::keep_offset(&mut pulled, ask.offset);
        }
        if pulled.status == PullStatus::AtEnd && would_wait && berth.is_none() {
            return Err(Refusal::system_error(format_args!(
                "{PARKED_PER_CONNECTION_MAX} pulls are already waiting on this connection"
            )));
        }
        Ok((status(&pulled)?, pulled))
    };
    let ((code, remark), mut pulled) = match result.await {
        Ok(answer) => answer,
        Err(refusal) => {
            core.hooks.after(context, Outcome::Refused(refusal.code));
            return responder.send(refusal);
        }
    };
    if code == ResponseCode::PULL_OFFSET_MOVED && core.replication.is_master() {
        Box::pin(offset_moved::record(
            &core,
            &ask.group,
            ask.queue(),
            ask.offset,
            pulled.next_offset,
        ))
        .await;
    }
    let bytes = pulled.records.len();
    responder.send(PullReply {
        code,
        remark,
        offsets: PullOffsets {
            next_begin_offset: pulled.next_offset.0 as i64,
            min_offset: pulled.range.min.0 as i64,
            max_offset: pulled.range.max.0 as i64,
            suggest_which_broker_id: follower::suggest(&core, &ask.group, &pulled),
        },
        records: &[std::mem::take(&mut pulled.records)],
    });
    drop(berth);
    if code != ResponseCode::SUCCESS {
        return core.hooks.after(context, Outcome::Nothing);
    }
    let traffic = Traffic {
        topic: &ask.topic,
        messages: pulled.message_count,
        bytes,
    };
    core.hooks.after(context, Outcome::Moved(traffic));
    control::note_lag(&core, ask.group.as_str(), pulled.behind_bytes);
    session.connection.decongested().await;
    drop(pulled);
    session.puller.discharged.notify();
}

/// A pull's place among those that may wait. It stands in for the connection's count of requests in
/// flight, so it is kept until the pull is answered.
struct Berth<'a>(&'a Parked, &'a Puller);

impl<'a> Berth<'a> {
    fn take(of_core: &'a Parked, puller: &'a Puller) -> Option<Self> {
        (puller.parked.get() < PARKED_PER_CONNECTION_MAX).then(|| {
            puller.parked.update(|count| count + 1);
            of_core.count.update(|count| count + 1);
            Self(of_core, puller)
        })
    }
}

impl Drop for Berth<'_> {
    fn drop(&mut self) {
        let Self(of_core, puller) = self;
        puller.parked.update(|count| count - 1);
        of_core.count.update(|count| count - 1);
        of_core.ended.notify();
    }
}

async fn fetch(
    core: &Core,
    session: &Session,
    ask: &Ask,
    mut wait: Duration,
) -> Result<Pulled, Refusal> {
    let puller = &session.puller;
    let mut terms = ask.check(core)?;
    let (mut commit, mut turn, began_with) = (ask.commit, None, terms.selection);
    loop {
        let used = terms.identity();
        let pulled = read(
            core,
            ask,
            terms,
            std::mem::take(&mut wait),
            commit.take(),
            &puller.reader,
        )
        .await?;
        if pulled.status == PullStatus::Throttled {
            if turn.is_none() {
                turn = Some(puller.throttled.take().await);
            }
            while !puller.reader.has_room() && !session.is_closed() {
                session.connection.decongested().await;
                runtime::timeout(
                    THROTTLE_RECHECK,
                    puller.discharged.until(|| puller.reader.has_room()),
                )
                .await;
            }
            if session.is_closed() {
                return Err(Refusal::system_error("the connection is closed"));
            }
        }
        // Under an outdated filter the pull may have passed messages that the member now wants.
        terms = ask.check(core)?;
        if let Some(nothing) =
            filters::if_resubscribed(began_with, terms.selection, ask.start(), &pulled)
        {
            return Ok(ask.finish(core, nothing));
        }
        let is_sent_back = pulled.status == PullStatus::NoMatch && pulled.next_offset < ask.start();
        if pulled.status != PullStatus::Throttled && (terms.identity() == used || is_sent_back) {
            return Ok(ask.finish(core, pulled));
        }
    }
}

async fn read(
    core: &Core,
    ask: &Ask,
    Terms {
        filter, consumer, ..
    }: Terms,
    wait: Duration,
    commit: Option<QueueOffset>,
    reader: &Arc<Reader>,
) -> Result<Pulled, Refusal> {
    let config = core.config();
    let limit = |messages: u32, bytes: u32| PullLimit {
        messages: ask.limit.messages.min(messages as usize),
        bytes: ask.limit.bytes.min(bytes as usize),
    };
    let pull = Pull {
        queue: ask.queue(),
        offset: ask.start(),
        filter,
        hot: limit(
            config.max_transfer_count_on_message_in_memory,
            config.max_transfer_bytes_on_message_in_memory,
        ),
        cold: limit(
            config.max_transfer_count_on_message_in_disk,
            config.max_transfer_bytes_on_message_in_disk,
        ),
        wait,
        reader: reader.clone(),
    };
    let group = ask.group.clone();
    let id = core.shard_of(&pull.queue);
    let job = async move |shard: Rc<Shard>| {
        let queue = &pull.queue;
        // Consumers also commit by a request of its own, which reports a full table.
        let committed = commit.map(|offset| shard.commit_as(&consumer, &group, queue, offset));
        if let Some(missed) = shard.note_pull(&consumer, &group, queue, pull.offset) {
            return Ok(Pulled::nothing(
                PullStatus::NoMatch,
                missed,
                shard.range(queue),
            ));
        }
        if committed == Some(Ok(true)) || consumer.disagreement.is_some() {
            Box::pin(shard.check_commit(&group, queue, COMMIT_CHECK_STEPS)).await;
        }
        shard.pull(pull).await
    };
    Ok(match core.core_of(id) == core.mesh.core() {
        true => job(core.shard(id)).await?,
        false => core.call_shard(id, job).await?,
    })
}

impl Ask {
    /// The rules may have changed while the pull waited.
    fn check_access(&self, core: &Core) -> Result<(), Refusal> {
        let uses = [
            Access::Join(self.group.as_str()),
            Access::Subscribe(self.topic.as_str()),
        ];
        (uses.into_iter()).try_for_each(|access| core.guard.require(&self.pass, access))
    }

    fn new(core: &Core, peer: Peer, header: &PullHeader<'_>, pass: Pass) -> Self {
        let positive = |count: i32| usize::try_from(count).ok().filter(|&count| count > 0);
        let bytes = header
            .max_msg_bytes
            .and_then(positive)
            .unwrap_or(usize::MAX);
        Self {
            peer,
            group: Group::new(&header.consumer_group),
            topic: Topic::new(&header.topic),
            queue_id: header.queue_id,
            offset: header.queue_offset,
            limit: PullLimit {
                messages: positive(header.max_msg_nums).unwrap_or(1),
                bytes: bytes.min(RECORDS_BYTES_MAX),
            },
            commit: header
                .commit_offset
                .and_then(|offset| offset.try_into().ok())
                .map(QueueOffset),
            wait: wait(&core.config(), header.suspend_timeout_millis),
            expression: header
                .subscription
                .as_ref()
                .map(|text| core.filters.compile(&header.expression_type, text)),
            pass,
            subscription_version: header.sub_version,
        }
    }

    /// A negative offset lies outside every queue, as the largest one does.
    fn start(&self) -> QueueOffset {
        QueueOffset(u64::try_from(self.offset).unwrap_or(u64::MAX))
    }

    fn queue(&self) -> QueueKey {
        QueueKey {
            topic: self.topic.clone(),
            id: QueueId(self.queue_id as u32),
        }
    }

    /// Upstream's checks, in its order.
    fn check(&self, core: &Core) -> Result<Terms, Refusal> {
        check_broker(core)?;
        let group = core.view.group(self.group.as_str()).ok_or_else(|| {
            let remark = format_args!("the group {} has been deleted", self.group);
            Refusal::new(ResponseCode::SUBSCRIPTION_GROUP_NOT_EXIST, remark)
        })?;
        if !group.config.consume_enable {
            return Err(forbidden(format_args!(
                "the group {} may not consume (consumeEnable)",
                self.group
            )));
        }
        let name = self.topic.as_str();
        let topic = core.view.topic(name).ok_or_else(|| no_such_topic(name))?;
        if !topic.perm.contains(Perm::READ) {
            return Err(forbidden(format_args!("the topic {name} may not be read")));
        }
        if !u32::try_from(self.queue_id).is_ok_and(|id| id < topic.read_queues) {
            return Err(Refusal::system_error(format_args!(
                "queueId {} is illegal: the topic {name} has {} read queues",
                self.queue_id, topic.read_queues
            )));
        }
        let member = core.view.member(self.peer, &self.group);
        let consumer = (core.view).consumer(member.as_deref(), &self.group, &self.topic);
        let own = member.as_ref().map(|it| &it.table);
        let (filter, version, selection) = match &self.expression {
            Some(expression) => (
                expression.filter(&core.config())?,
                None,
                filters::selection_of(own, &self.topic),
            ),
            None => filters::of_heartbeat(
                core,
                &group,
                own,
                consumer.disagreement.is_some(),
                &self.topic,
                self.subscription_version,
            )
            .map(|(filter, version, selection)| (filter, Some(version), Some(selection)))?,
        };
        Ok(Terms {
            filter,
            version,
            selection,
            consumer,
        })
    }

    fn finish(&self, core: &Core, mut pulled: Pulled) -> Pulled {
        if self.offset < 0 {
            (pulled.status, pulled.next_offset) = (PullStatus::OffsetTooSmall, pulled.range.min);
        }
        if let Some(owner) = self.topic.as_str().strip_prefix(names::RETRY_PREFIX)
            && core.config().filter_support_retry
        {
            filters::sift_retries(&core.view, &Group::new(owner), &mut pulled);
        }
        pulled
    }
}

fn check_broker(core: &Core) -> Result<(), Refusal> {
    if Perm(core.config().broker_permission).contains(Perm::READ) {
        Ok(())
    } else {
        Err(forbidden("this broker serves no pulls (brokerPermission)"))
    }
}

fn wait(config: &BrokerConfig, asked_millis: Option<i64>) -> Duration {
    match asked_millis {
        None => Duration::ZERO,
        Some(_) if !config.long_polling_enable => config.short_polling_time,
        Some(millis) => Duration::from_millis(millis.clamp(0, i32::MAX.into()) as u64),
    }
}

/// The code and upstream's word for it, which tools print.
fn status(pulled: &Pulled) -> Result<(ResponseCode, &'static str), Refusal> {
    let (code, remark) = match pulled.status {
        PullStatus::Found => (ResponseCode::SUCCESS, "FOUND"),
        PullStatus::NoMatch | PullStatus::Throttled => {
            (ResponseCode::PULL_RETRY_IMMEDIATELY, "NO_MATCHED_MESSAGE")
        }
        PullStatus::AtEnd => (ResponseCode::PULL_NOT_FOUND, "OFFSET_OVERFLOW_ONE"),
        PullStatus::OffsetTooSmall => (ResponseCode::PULL_OFFSET_MOVED, "OFFSET_TOO_SMALL"),
        PullStatus::OffsetTooLarge => (ResponseCode::PULL_OFFSET_MOVED, "OFFSET_OVERFLOW_BADLY"),
        PullStatus::TooManyParked => {
            let remark = format_args!("{PARKED_PULLS_MAX} pulls are already waiting on this shard");
            return Err(Refusal::system_error(remark));
        }
    };
    Ok((
        code,
        if pulled.range.max == QueueOffset(0) {
            "NO_MESSAGE_IN_QUEUE"
        } else {
            remark
        },
    ))
}
