//! Pulls, which may wait on their shard for a message.
//!
//! - A pull that waits holds up nothing on its connection, and keeps no part of its request.
//! - Its offset is committed once, when it arrives.
//! - It is answered under the permissions and the subscription that hold when it ends.
//! - Records count against the connection's [`Reader`] for as long as the connection is congested,
//!   so a consumer that stops reading holds a few MiB however many of its pulls wake.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corestage_shards::filter::Filter;
use corestage_shards::signal::{Semaphore, Signal};
use corestage_shards::{
    Consumer, Group, PARKED_PULLS_MAX, Pull, PullLimit, PullStatus, Pulled, QueueId, QueueKey,
    QueueOffset, QueueRange, Reader, SelectionId, Shard, Topic, runtime,
};

use super::filters::{self, Expression};
use super::{Backpressure, Broker, Session, follower, offset_moved, slow_groups};
use crate::auth::Principal;
use crate::clients::Peer;
use crate::config::BrokerConfig;
use crate::model::limits::RECORDS_BYTES_MAX;
use crate::model::{Error, ErrorKind, Perm, Result, names};
use crate::stats::counters::{Operation, Outcome, Traffic};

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
    throttled: Semaphore,
    discharged: Signal,
}

impl Default for Puller {
    fn default() -> Self {
        Self {
            reader: Arc::default(),
            parked: Cell::new(0),
            throttled: Semaphore::new(1),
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

pub struct PullRequest<'a> {
    pub group: &'a str,
    pub topic: &'a str,
    pub queue_id: i32,
    pub offset: i64,
    pub limit: PullLimit,
    /// The group's offset, to be stored on the way.
    pub commit: Option<QueueOffset>,
    /// How long it may wait for a message, if it may.
    pub wait: Option<Duration>,
    /// The kind and the text of a filter, in place of the heartbeat's.
    pub expression: Option<(&'a str, &'a str)>,
    pub subscription_version: i64,
}

pub struct Delivery {
    pub status: PullStatus,
    pub next_offset: QueueOffset,
    pub range: QueueRange,
    pub records: Vec<u8>,
    /// The broker of this group that the consumer should pull from next.
    pub next_broker_id: i64,
}

/// Where a pull's answer goes.
pub trait PullReceiver: 'static {
    /// The pull may wait for long, and should not count against what its connection has in flight.
    fn park(&mut self);

    fn answer(self, result: Result<Delivery>);
}

/// A pull that owns its parts.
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
    who: Principal,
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

impl Broker {
    pub fn pull(
        self: &Rc<Self>,
        who: Principal,
        session: Rc<Session>,
        request: &PullRequest<'_>,
        receiver: impl PullReceiver,
    ) -> Backpressure {
        if let Err(denial) = self.require_consumer(&who, request.group, [request.topic]) {
            receiver.answer(Err(denial));
            return Backpressure::None;
        }
        let (broker, ask) = (self.clone(), Ask::new(self, session.peer, request, who));
        // The first pull of a new group holds its connection, so that commits keep their order.
        if self.metadata.group(request.group).is_none() {
            return Backpressure::wait(async move {
                let group = async {
                    check_broker(&broker)?;
                    broker.metadata.ensure_group(ask.group.as_str()).await?;
                    Ok(())
                };
                let group = group.await;
                runtime::spawn(serve(broker, session, ask, group, receiver));
            });
        }
        let owner = self.router.core_of(self.router.shard_of(&ask.queue()));
        runtime::spawn(serve(broker, session, ask, Ok(()), receiver));
        if self.router.has_room(owner) {
            return Backpressure::None;
        }
        let router = self.router.clone();
        Backpressure::wait(async move { router.room(owner).await })
    }
}

/// `group` tells whether the group was there or could be made.
async fn serve(
    broker: Rc<Broker>,
    session: Rc<Session>,
    ask: Ask,
    group: Result<()>,
    mut receiver: impl PullReceiver,
) {
    let in_flight = broker
        .stats
        .counters
        .begin(Operation::Pull(ask.group.clone()));
    let would_wait = !ask.wait.is_zero() && !broker.is_stopping();
    let parked = would_wait
        .then(|| ParkedPull::take(&broker.parked, &session.puller))
        .flatten();
    if parked.is_some() {
        receiver.park();
    }
    let result = async {
        group?;
        let wait = if parked.is_some() {
            ask.wait
        } else {
            Duration::ZERO
        };
        let could_correct = follower::corrects_offsets(&broker);
        let mut pulled = fetch(&broker, &session, &ask, wait).await?;
        // The rules may have changed while the pull waited.
        broker.require_consumer(&ask.who, ask.group.as_str(), [ask.topic.as_str()])?;
        if !ask.wait.is_zero() {
            follower::admit_long_poll(&broker)?;
        }
        if !(could_correct && follower::corrects_offsets(&broker)) {
            follower::keep_offset(&mut pulled, ask.offset);
        }
        match pulled.status {
            PullStatus::AtEnd if would_wait && parked.is_none() => Err(ErrorKind::LimitExceeded
                .because(format_args!(
                    "{PARKED_PER_CONNECTION_MAX} pulls are already waiting on this connection"
                ))),
            PullStatus::TooManyParked => Err(ErrorKind::LimitExceeded.because(format_args!(
                "{PARKED_PULLS_MAX} pulls are already waiting on this shard"
            ))),
            _ => Ok(pulled),
        }
    };
    let mut pulled = match result.await {
        Ok(pulled) => pulled,
        Err(error) => {
            in_flight.end(Outcome::Refused(error.kind));
            return receiver.answer(Err(error));
        }
    };
    let has_moved = matches!(
        pulled.status,
        PullStatus::OffsetTooSmall | PullStatus::OffsetTooLarge
    );
    if has_moved && broker.router.role.is_master() {
        Box::pin(offset_moved::record(
            &broker,
            &ask.group,
            ask.queue(),
            ask.offset,
            pulled.next_offset,
        ))
        .await;
    }
    let bytes = pulled.records.len();
    receiver.answer(Ok(Delivery {
        status: pulled.status,
        next_offset: pulled.next_offset,
        range: pulled.range,
        next_broker_id: follower::suggest(&broker, &ask.group, &pulled),
        records: std::mem::take(&mut pulled.records),
    }));
    drop(parked);
    if pulled.status != PullStatus::Found {
        return in_flight.end(Outcome::Nothing);
    }
    let traffic = Traffic {
        topic: &ask.topic,
        messages: pulled.message_count,
        bytes,
    };
    in_flight.end(Outcome::Moved(traffic));
    slow_groups::note_lag(&broker, &ask.group, pulled.behind_bytes);
    if session.channel.is_congested() {
        session.channel.decongested().await;
    }
    drop(pulled);
    session.puller.discharged.notify();
}

/// A pull's place among those that may wait. It stands in for the connection's count of requests in
/// flight, so it is kept until the pull is answered.
struct ParkedPull<'a>(&'a Parked, &'a Puller);

impl<'a> ParkedPull<'a> {
    fn take(of_core: &'a Parked, puller: &'a Puller) -> Option<Self> {
        (puller.parked.get() < PARKED_PER_CONNECTION_MAX).then(|| {
            puller.parked.update(|count| count + 1);
            of_core.count.update(|count| count + 1);
            Self(of_core, puller)
        })
    }
}

impl Drop for ParkedPull<'_> {
    fn drop(&mut self) {
        let Self(of_core, puller) = self;
        puller.parked.update(|count| count - 1);
        of_core.count.update(|count| count - 1);
        of_core.ended.notify();
    }
}

async fn fetch(
    broker: &Broker,
    session: &Session,
    ask: &Ask,
    mut wait: Duration,
) -> Result<Pulled> {
    let puller = &session.puller;
    let mut terms = ask.check(broker)?;
    let (mut commit, mut turn, began_with) = (ask.commit, None, terms.selection);
    loop {
        let used = terms.identity();
        let pulled = read(
            broker,
            ask,
            terms,
            std::mem::take(&mut wait),
            commit.take(),
            &puller.reader,
        )
        .await?;
        if pulled.status == PullStatus::Throttled {
            if turn.is_none() {
                turn = Some(puller.throttled.acquire().await);
            }
            while !puller.reader.has_room() && !session.channel.is_closed() {
                session.channel.decongested().await;
                runtime::timeout(
                    THROTTLE_RECHECK,
                    puller.discharged.until(|| puller.reader.has_room()),
                )
                .await;
            }
            if session.channel.is_closed() {
                return Err(ErrorKind::ClientFailed.because("the connection is closed"));
            }
        }
        // Under an outdated filter the pull may have passed messages that the member now wants.
        terms = ask.check(broker)?;
        if let Some(nothing) =
            filters::if_resubscribed(began_with, terms.selection, ask.start(), &pulled)
        {
            return Ok(ask.finish(broker, nothing));
        }
        let is_sent_back = pulled.status == PullStatus::NoMatch && pulled.next_offset < ask.start();
        if pulled.status != PullStatus::Throttled && (terms.identity() == used || is_sent_back) {
            return Ok(ask.finish(broker, pulled));
        }
    }
}

async fn read(
    broker: &Broker,
    ask: &Ask,
    Terms {
        filter, consumer, ..
    }: Terms,
    wait: Duration,
    commit: Option<QueueOffset>,
    reader: &Arc<Reader>,
) -> Result<Pulled> {
    let config = broker.config();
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
    let id = broker.router.shard_of(&pull.queue);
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
    Ok(match broker.router.core_of(id) == broker.router.core() {
        true => job(broker.router.shard(id)).await?,
        false => broker.router.call_shard(id, job).await?,
    })
}

impl Ask {
    fn new(broker: &Broker, peer: Peer, request: &PullRequest<'_>, who: Principal) -> Self {
        Self {
            peer,
            group: Group::new(request.group),
            topic: Topic::new(request.topic),
            queue_id: request.queue_id,
            offset: request.offset,
            limit: PullLimit {
                bytes: request.limit.bytes.min(RECORDS_BYTES_MAX),
                ..request.limit
            },
            commit: request.commit,
            wait: wait(&broker.config(), request.wait),
            expression: request
                .expression
                .map(|(kind, text)| broker.filters.compile(kind, text)),
            who,
            subscription_version: request.subscription_version,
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
    fn check(&self, broker: &Broker) -> Result<Terms> {
        check_broker(broker)?;
        let group = broker.metadata.group(self.group.as_str()).ok_or_else(|| {
            let remark = format_args!("the group {} has been deleted", self.group);
            ErrorKind::NoGroup.because(remark)
        })?;
        if !group.consume_enable {
            return Err(ErrorKind::Forbidden.because(format_args!(
                "the group {} may not consume (consumeEnable)",
                self.group
            )));
        }
        let name = self.topic.as_str();
        let topic = broker
            .metadata
            .topic(name)
            .ok_or_else(|| Error::no_topic(name))?;
        if !topic.perm.contains(Perm::READ) {
            return Err(
                ErrorKind::Forbidden.because(format_args!("the topic {name} may not be read"))
            );
        }
        if !u32::try_from(self.queue_id).is_ok_and(|id| id < topic.read_queues) {
            return Err(ErrorKind::InvalidQueue.because(format_args!(
                "queueId {} is illegal: the topic {name} has {} read queues",
                self.queue_id, topic.read_queues
            )));
        }
        let member = broker.clients.member(self.peer, &self.group);
        let consumer = broker
            .clients
            .consumer(member.as_deref(), &self.group, &self.topic);
        let own = member.as_ref().map(|it| &it.table);
        let (filter, version, selection) = match &self.expression {
            Some(expression) => (
                expression.filter(&broker.config())?,
                None,
                filters::selection_of(own, &self.topic),
            ),
            None => filters::of_heartbeat(
                broker,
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

    fn finish(&self, broker: &Broker, mut pulled: Pulled) -> Pulled {
        if self.offset < 0 {
            (pulled.status, pulled.next_offset) = (PullStatus::OffsetTooSmall, pulled.range.min);
        }
        if let Some(owner) = self.topic.as_str().strip_prefix(names::RETRY_PREFIX)
            && broker.config().filter_support_retry
        {
            filters::sift_retries(&broker.clients, &Group::new(owner), &mut pulled);
        }
        pulled
    }
}

fn check_broker(broker: &Broker) -> Result<()> {
    if Perm(broker.config().broker_permission).contains(Perm::READ) {
        Ok(())
    } else {
        Err(ErrorKind::Forbidden.because("this broker serves no pulls (brokerPermission)"))
    }
}

fn wait(config: &BrokerConfig, asked: Option<Duration>) -> Duration {
    match asked {
        None => Duration::ZERO,
        Some(_) if !config.long_polling_enable => config.short_polling_time,
        Some(asked) => asked,
    }
}
