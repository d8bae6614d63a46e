//! Asks producers about one shard's open transactions, and retires those that nobody commits or rolls back.
//!
//! - A check counts only if it was handed to a producer's connection.
//! - Age retires nothing, since it may be that of an outage or of a clock's step. See [`is_given_up`].
//! - Retiring takes three logged steps: expire, copy to `TRANS_CHECK_MAX_TIME_TOPIC`, abandon. After
//!   the first no commit or rollback is taken, and a round that finds a transaction between the first and the
//!   last looks for the copy before making one. So a message is delivered or copied, and only once.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corestage_shards::record::Record;
use corestage_shards::{
    Deferral, Group, KeyQuery, OpenTransaction, PhysicalOffset, QueueKey, Resolution, Shard,
    ShardId, StoredMessage, Timestamp, Topic, properties, runtime,
};
use foldhash::{HashMap, HashSet};
use futures_lite::future::or;
use futures_util::future::join_all;

use super::{Broker, produce};
use crate::auth::Access;
use crate::clients::{Notice, Peer};
use crate::config::BrokerConfig;
use crate::model::limits::RECORDS_BYTES_MAX;
use crate::model::names::TRANSACTION_CHECK_MAX_TOPIC as EXPIRED_TOPIC;
use crate::model::{MessageId, Result, property};
use crate::warnings::Limiter;

/// Transactions that are looked at together. Each may have its message in memory.
const PAGE: usize = 16;
/// A message has one copy for each time that it was resumed and expired again.
const COPIES_SEARCHED: usize = 16;
/// How long a stop waits for a round. On a leader that is cut off, its steps never commit.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// The least time between two warnings of a shard about transactions that nobody was asked about.
const WARNING_PAUSE: Duration = Duration::from_secs(600);
const WARNED_GROUPS_MAX: usize = 5;

pub async fn run(broker: Rc<Broker>, id: ShardId) {
    let (mut unasked, warnings) = (Unasked::default(), Limiter::once_in(WARNING_PAUSE));
    let interval = || broker.config().transaction_check_interval;
    while broker.tasks.sleep(interval()).await {
        let round = Round {
            broker: &broker,
            shard: &broker.router.shard(id),
            absent: RefCell::default(),
            unasked_before: unasked,
            unasked: RefCell::default(),
            never_asked: RefCell::default(),
        };
        let give_up = async {
            broker.stopping().await;
            runtime::sleep(STOP_TIMEOUT).await;
        };
        or(round.run(), give_up).await;
        unasked = round.unasked.into_inner();
        let never_asked = round.never_asked.into_inner();
        let groups = never_asked.len();
        for (group, count) in to_warn_of(&warnings, never_asked, Instant::now()) {
            tracing::warn!(
                producer_group = ?group.as_str(),
                groups,
                "{count} transactions of shard {id} stay open, and count towards its limit, because no producer \
                 of their group could ever be asked about them; start a transactional producer of that group \
                 that may send to their topic, and let it commit them or roll them back"
            );
        }
    }
}

/// The producer groups with the most transactions, unless the last warning is too recent.
fn to_warn_of(
    warnings: &Limiter,
    counts: HashMap<Group, usize>,
    now: Instant,
) -> Vec<(Group, usize)> {
    if counts.is_empty() || !warnings.is_due(now) {
        return Vec::new();
    }
    let mut groups: Vec<_> = counts.into_iter().collect();
    groups.sort_unstable_by_key(|&(_, count)| std::cmp::Reverse(count));
    groups.truncate(WARNED_GROUPS_MAX);
    groups
}

/// The open transactions for which every round since some time has found nobody to ask, with that time.
type Unasked = HashMap<PhysicalOffset, Instant>;

/// Whether a transaction that stays open is retired, after `checks` and an `absence` of its producers.
///
/// A running master waits `fileReservedTime` for a producer to come back, and no shorter than all the checks would
/// have taken. One whose producer was never asked waits for one however long that takes.
fn is_given_up(config: &BrokerConfig, checks: u16, absence: Duration) -> bool {
    let checks_max = u16::try_from(config.transaction_check_max).unwrap_or(u16::MAX);
    let interval = config.transaction_check_interval;
    let all_checks = interval.saturating_mul(checks_max.into());
    checks >= checks_max || (checks > 0 && absence > config.file_reserved_time.max(all_checks))
}

struct Round<'a> {
    broker: &'a Rc<Broker>,
    shard: &'a Shard,
    /// The groups that had no producer when this round asked.
    absent: RefCell<HashSet<Group>>,
    /// As the round before left it, and as this one does.
    unasked_before: Unasked,
    unasked: RefCell<Unasked>,
    /// How many transactions of each group are in both, and have had no check at all.
    never_asked: RefCell<HashMap<Group, usize>>,
}

impl Round<'_> {
    async fn run(&self) {
        let (mut after, mut failures, mut first_failure) = (None, 0, None);
        while !self.broker.is_stopping() && self.broker.router.role.is_master() {
            let page = self.shard.transactions(after, PAGE);
            let Some(last) = page.last() else { break };
            after = Some(last.id);
            let results = join_all(page.iter().map(|open| self.visit(open))).await;
            for error in results.into_iter().filter_map(Result::err) {
                failures += 1;
                first_failure.get_or_insert(error);
            }
            runtime::yield_if_needed().await;
        }
        // A member that was deposed meanwhile has left them to its successor.
        let is_ours = self.broker.router.role.is_master() && self.shard.is_leading();
        if let Some(cause) = first_failure.filter(|_| is_ours) {
            let shard = self.shard.id();
            tracing::warn!(
                "{failures} transactions of shard {shard} wait for the next round of checks: {cause}"
            );
        }
    }

    async fn visit(&self, open: &OpenTransaction) -> Result<()> {
        let config = self.broker.config();
        let age = Timestamp::now().since(open.store_time);
        if open.expired {
            return self.retire(open).await;
        }
        if age < open.immunity.unwrap_or(config.transaction_timeout) {
            return Ok(());
        }
        let is_over = |absence| is_given_up(&config, open.checks, absence);
        if !is_over(Duration::ZERO) && (self.check(open).await? || !is_over(self.absence(open))) {
            return Ok(());
        }
        // Expiry shuts a commit out, so it waits while there is no message to copy.
        if self.shard.half_message(open.id).await?.is_some()
            && self.shard.expire_transaction(open.id).await?
        {
            self.retire(open).await?;
        }
        Ok(())
    }

    /// Notes that this round found nobody to ask, and gives how long that has been so.
    fn absence(&self, open: &OpenTransaction) -> Duration {
        let known = self.unasked_before.get(&open.id).copied();
        if known.is_some() && open.checks == 0 {
            let mut counts = self.never_asked.borrow_mut();
            *counts.entry(open.producer_group.clone()).or_default() += 1;
        }
        let since = known.unwrap_or_else(Instant::now);
        self.unasked.borrow_mut().insert(open.id, since);
        since.elapsed()
    }

    /// Whether a producer was asked.
    async fn check(&self, open: &OpenTransaction) -> Result<bool> {
        let group = &open.producer_group;
        if self.absent.borrow().contains(group) {
            return Ok(false);
        }
        let Some(producer) = self.broker.clients.pick_producer(group).await else {
            self.absent.borrow_mut().insert(group.clone());
            return Ok(false);
        };
        // A commit or a rollback may have come while the message was being read.
        if let Some(half) = self.shard.half_message(open.id).await?
            && self.shard.transaction(open.id).is_some()
            && self.ask(producer, open, half.record()).await
        {
            self.shard.count_check(open.id).await?;
            return Ok(true);
        }
        Ok(false)
    }

    /// Whether the question went to a producer. Any account can join any producer group, so a member
    /// that may not see the message must not keep it from the others.
    async fn ask(&self, picked: Peer, open: &OpenTransaction, half: Record<'_>) -> bool {
        let (topic, question) = (Topic::new(half.topic), question(open, half));
        let offer = |peer: Peer| {
            let (topic, question) = (topic.clone(), question.clone());
            let offer = move |broker: &Rc<Broker>| {
                let access = Access::Publish(topic.as_str());
                let producer = broker.clients.connected(peer);
                let producer = producer.filter(|it| broker.authorizer.allows(&it.who, access));
                producer.is_some_and(|it| it.channel.offer(&question))
            };
            self.broker.router.ask(peer.core, offer)
        };
        if offer(picked).await {
            return true;
        }
        if self.broker.authorizer().is_on() {
            let others = self.broker.clients.producers_of(&open.producer_group).await;
            let mut others = Vec::from_iter(others.into_keys());
            fastrand::shuffle(&mut others);
            for other in others {
                if offer(other).await {
                    return true;
                }
            }
        }
        false
    }

    async fn retire(&self, open: &OpenTransaction) -> Result<()> {
        let Some(half) = self.shard.half_message(open.id).await? else {
            return Ok(());
        };
        let (broker, record) = (self.broker, half.record());
        let (queue, id) = (QueueKey::new(EXPIRED_TOPIC, 0), id(open, &record));
        broker.metadata.ensure_topic(EXPIRED_TOPIC, 1, 0).await?;
        // A unique key to find the copy by, and a number to tell it from that of another transaction.
        let number = open.number.to_string();
        let mut marked = property::replace(record.properties, property::TRANSACTION_NUMBER, number);
        if properties::get_str(&marked, properties::UNIQUE_KEY).is_none() {
            properties::push(&mut marked, properties::UNIQUE_KEY, id.to_string());
        }
        let marked = with_check_times(&marked, open.checks);
        let copy_shard = broker.router.shard_of(&queue);
        if !(open.expired && self.has_copy(&queue, &marked).await?) {
            let copy = produce::copy(&record, queue, marked, Deferral::None);
            broker.store(copy).await?;
        }
        // The two are different logs, and a power cut could keep the abandonment without the copy.
        let durable = async |shard: Rc<Shard>| shard.durable().await;
        broker.router.call_shard(copy_shard, durable).await?;
        self.shard.settle(open.id, Resolution::Abandon).await?;
        tracing::warn!(
            producer_group = ?open.producer_group.as_str(),
            "the transaction {id} for {} was neither committed nor rolled back after {} checks; \
             its message is now in {EXPIRED_TOPIC}",
            record.topic,
            open.checks
        );
        Ok(())
    }

    async fn has_copy(&self, queue: &QueueKey, marked: &[u8]) -> Result<bool> {
        let query = KeyQuery {
            topic: queue.topic.clone(),
            key: properties::get_str(marked, properties::UNIQUE_KEY)
                .unwrap_or_default()
                .to_owned(),
            from: Timestamp(0),
            to: Timestamp(i64::MAX),
            messages_max: COPIES_SEARCHED,
            bytes_max: RECORDS_BYTES_MAX,
        };
        let router = &self.broker.router;
        let search = async |shard: Rc<Shard>| shard.query(query).await;
        let copies = router.call_shard(router.shard_of(queue), search).await?;
        let number = |it| properties::get(it, property::TRANSACTION_NUMBER);
        let identity = |it| (property::real_queue(it), number(it));
        let mut records = copies.iter().map(StoredMessage::record);
        Ok(records.any(|copy| identity(copy.properties) == identity(marked)))
    }
}

fn question(open: &OpenTransaction, half: Record<'_>) -> Notice {
    let properties = with_check_times(half.properties, open.checks.saturating_add(1));
    let mut body = Vec::new();
    // Retention may have carried the record elsewhere; the producer must see the names that it knows.
    let named = Record {
        physical_offset: open.id,
        queue_offset: open.number,
        properties: &properties,
        ..half
    };
    named.encode(&mut body);
    let id = id(open, &half);
    let unique_key = properties::get_str(half.properties, properties::UNIQUE_KEY);
    Notice::CheckTransaction {
        id,
        number: open.number,
        unique_key: unique_key.map_or_else(|| id.to_string(), str::to_owned),
        topic: Topic::new(half.topic),
        record: body.into(),
    }
}

/// The count is a courtesy, so properties with no room for it stay as they are.
fn with_check_times(original: &[u8], checks: u16) -> Vec<u8> {
    let counted = property::replace(original, property::CHECK_TIMES, checks.to_string());
    if counted.len() <= properties::BYTES_MAX {
        counted
    } else {
        original.to_vec()
    }
}

fn id(open: &OpenTransaction, half: &Record<'_>) -> MessageId {
    MessageId {
        store_host: half.store_host,
        physical_offset: open.id,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_name_the_largest_groups_and_keep_their_distance() {
        let group = |count: usize| (Group::new(format!("g{count}").as_str()), count);
        let counts = || (1..=8).map(group).collect();
        let (warnings, start) = (Limiter::once_in(WARNING_PAUSE), Instant::now());
        let due = |counts, now| to_warn_of(&warnings, counts, now);
        assert!(due(HashMap::default(), start).is_empty());
        assert_eq!(due(counts(), start), [8, 7, 6, 5, 4].map(group));
        assert!(due(counts(), start + WARNING_PAUSE / 2).is_empty());
        assert_eq!(due(counts(), start + WARNING_PAUSE).len(), 5);
    }

    #[test]
    fn only_checks_or_a_long_absence_after_one_retire_a_transaction() {
        let minutes = |count: u64| Duration::from_secs(60 * count);
        let mut config = BrokerConfig::default();
        (config.transaction_check_max, config.file_reserved_time) = (15, minutes(60));
        assert!(!is_given_up(&config, 0, Duration::MAX));
        assert!(!is_given_up(&config, 14, minutes(60)));
        assert!(is_given_up(&config, 1, minutes(61)));
        assert!(is_given_up(&config, 15, Duration::ZERO));
        config.file_reserved_time = Duration::ZERO;
        assert!(!is_given_up(&config, 1, minutes(15)));
        assert!(is_given_up(&config, 1, minutes(16)));
    }
}
