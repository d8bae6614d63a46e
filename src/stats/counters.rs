//! What has passed through one core's connections since the start. Readers add the cores up.
//!
//! - Only traffic that succeeded makes an entry, so names that a client invents take no memory.
//! - The totals count everything, also what found no room in a table.

use std::cell::{Ref, RefCell};
use std::hash::Hash;
use std::ops::AddAssign;
use std::rc::Rc;
use std::time::Instant;

use corestage_shards::signal::Semaphore;
use corestage_shards::{Group, LatencyHistogram, Topic, runtime};
use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::model::ErrorKind;
use crate::steps;

/// The most entries in each table of one core. A full table takes about 12 MiB.
pub const COUNTED_NAMES_MAX: usize = 114_688;

/// It can be walked in steps.
pub type ByName<K, V> = IndexMap<K, V, RandomState>;

pub struct Counters {
    counts: RefCell<Counts>,
    /// Held to copy the tables or to remove from them, so that no copy has an entry twice.
    walk: Semaphore,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            counts: RefCell::default(),
            walk: Semaphore::new(1),
        }
    }
}

#[derive(Debug, Default)]
pub struct Counts {
    pub totals: Totals,
    pub sent_by_topic: ByName<Topic, Volume>,
    pub consumed_by_subscription: ByName<(Topic, Group), Consumed>,
}

#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub sends: Requests,
    pub pulls: Requests,
    pub send_backs: Requests,
    /// From the arrival of a send until it is as safe as promised.
    pub send_latency: LatencyHistogram,
}

#[derive(Clone, Debug, Default)]
pub struct Requests {
    pub in_flight: u64,
    pub moved: Volume,
    /// Those that were answered without an error and moved nothing.
    pub empty: u64,
    pub refused: HashMap<ErrorKind, u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    pub requests: u64,
    pub messages: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Consumed {
    pub pulled: Volume,
    pub sent_back: Volume,
}

pub enum Operation {
    Send,
    Pull(Group),
    SendBack(Group),
}

pub enum Outcome<'a> {
    /// Messages were stored or handed out. The topic of a send is where it was stored, and that of a send-back
    /// is the one that the message was first sent to.
    Moved(&'a Topic, Volume),
    /// A pull found nothing, or the group takes no retries.
    Nothing,
    Refused(ErrorKind),
}

impl<'a> Outcome<'a> {
    /// `bytes` are those of the records.
    pub fn moved(topic: &'a Topic, messages: usize, bytes: usize) -> Self {
        let volume = Volume {
            requests: 1,
            messages: messages as u64,
            bytes: bytes as u64,
        };
        Self::Moved(topic, volume)
    }
}

/// A request that counts as in flight until this is ended or dropped.
pub struct InFlight {
    counters: Rc<Counters>,
    operation: Operation,
    started: Instant,
}

impl Counters {
    /// Hold this across no `.await`.
    pub fn read(&self) -> Ref<'_, Counts> {
        self.counts.borrow()
    }

    /// A copy of both tables.
    pub async fn by_name(&self) -> (Vec<(Topic, Volume)>, Vec<((Topic, Group), Consumed)>) {
        let _walk = self.walk.acquire().await;
        let sent = self.copy(|it| &it.sent_by_topic).await;
        (sent, self.copy(|it| &it.consumed_by_subscription).await)
    }

    async fn copy<K: Clone, V: Copy>(&self, table: fn(&Counts) -> &ByName<K, V>) -> Vec<(K, V)> {
        let len = table(&self.read()).len();
        let entry = |place| {
            table(&self.read())
                .get_index(place)
                .map(|(name, it)| (name.clone(), *it))
        };
        steps::filter_map(0..len, entry).await
    }

    /// Drops the entries of topics and groups that are gone.
    pub async fn retain(&self, topic: impl Fn(&Topic) -> bool, group: impl Fn(&Group) -> bool) {
        let _walk = self.walk.acquire().await;
        self.retain_in(|it| &mut it.sent_by_topic, &topic).await;
        let exist = |names: &(Topic, Group)| topic(&names.0) && group(&names.1);
        self.retain_in(|it| &mut it.consumed_by_subscription, exist)
            .await;
    }

    async fn retain_in<K, V>(
        &self,
        table: fn(&mut Counts) -> &mut ByName<K, V>,
        stays: impl Fn(&K) -> bool,
    ) {
        let len = table(&mut self.counts.borrow_mut()).len();
        let check = |place| {
            let mut counts = self.counts.borrow_mut();
            let table = table(&mut counts);
            if table.get_index(place).is_some_and(|(name, _)| !stays(name)) {
                table.swap_remove_index(place);
            }
        };
        steps::each(steps::places(len), check).await;
    }

    pub fn begin(self: &Rc<Self>, operation: Operation) -> InFlight {
        self.counts.borrow_mut().totals.of(&operation).in_flight += 1;
        InFlight {
            counters: self.clone(),
            operation,
            started: runtime::recent_time(),
        }
    }
}

impl InFlight {
    pub fn end(self, outcome: Outcome<'_>) {
        let counts = &mut *self.counters.counts.borrow_mut();
        let requests = counts.totals.of(&self.operation);
        match outcome {
            Outcome::Nothing => requests.empty += 1,
            Outcome::Refused(kind) => *requests.refused.entry(kind).or_default() += 1,
            Outcome::Moved(topic, volume) => {
                requests.moved += volume;
                counts.add_by_name(&self, topic, volume);
            }
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let totals = &mut self.counters.counts.borrow_mut().totals;
        totals.of(&self.operation).in_flight -= 1;
    }
}

impl Counts {
    fn add_by_name(&mut self, request: &InFlight, topic: &Topic, volume: Volume) {
        let consumed = &mut self.consumed_by_subscription;
        let names = |group: &Group| (topic.clone(), group.clone());
        match &request.operation {
            Operation::Send => {
                self.totals
                    .send_latency
                    .record(runtime::recent_time() - request.started);
                update(&mut self.sent_by_topic, topic, |it| *it += volume);
            }
            Operation::Pull(group) => update(consumed, &names(group), |it| it.pulled += volume),
            Operation::SendBack(group) => {
                update(consumed, &names(group), |it| it.sent_back += volume)
            }
        }
    }
}

fn update<K: Clone + Eq + Hash, V: Default>(
    table: &mut ByName<K, V>,
    key: &K,
    change: impl FnOnce(&mut V),
) {
    if let Some(value) = table.get_mut(key) {
        change(value);
    } else if table.len() < COUNTED_NAMES_MAX {
        change(table.entry(key.clone()).or_default());
    }
}

impl Totals {
    pub(super) fn add(&mut self, more: &Self) {
        self.send_latency.add(&more.send_latency);
        for (sum, more) in [
            (&mut self.sends, &more.sends),
            (&mut self.pulls, &more.pulls),
            (&mut self.send_backs, &more.send_backs),
        ] {
            sum.in_flight += more.in_flight;
            sum.moved += more.moved;
            sum.empty += more.empty;
            for (&kind, count) in &more.refused {
                *sum.refused.entry(kind).or_default() += count;
            }
        }
    }

    fn of(&mut self, operation: &Operation) -> &mut Requests {
        match operation {
            Operation::Send => &mut self.sends,
            Operation::Pull(_) => &mut self.pulls,
            Operation::SendBack(_) => &mut self.send_backs,
        }
    }
}

impl AddAssign for Volume {
    fn add_assign(&mut self, more: Self) {
        self.requests += more.requests;
        self.messages += more.messages;
        self.bytes += more.bytes;
    }
}

impl Volume {
    /// What was added after `earlier`.
    pub(super) fn since(self, earlier: Self) -> Self {
        Self {
            requests: self.requests.saturating_sub(earlier.requests),
            messages: self.messages.saturating_sub(earlier.messages),
            bytes: self.bytes.saturating_sub(earlier.bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(counters: &Rc<Counters>, topic: &str, refused: Option<ErrorKind>) {
        let topic = Topic::new(topic);
        let in_flight = counters.begin(Operation::Send);
        assert_eq!(counters.read().totals.sends.in_flight, 1);
        let moved = Outcome::moved(&topic, 2, 300);
        in_flight.end(refused.map_or(moved, Outcome::Refused));
    }

    #[test]
    fn a_refused_send_is_counted_by_code_and_makes_no_entry() {
        let counters = Rc::<Counters>::default();
        send(&counters, "Real", None);
        send(&counters, "Invented", Some(ErrorKind::NoTopic));
        let counts = counters.read();
        let volume = Volume {
            requests: 1,
            messages: 2,
            bytes: 300,
        };
        assert_eq!(
            Vec::from_iter(&counts.sent_by_topic),
            [(&Topic::new("Real"), &volume)]
        );
        assert_eq!(counts.totals.sends.refused[&ErrorKind::NoTopic], 1);
        assert_eq!(counts.totals.send_latency.count(), 1);
    }

    #[test]
    fn a_full_table_takes_no_more_names_until_some_are_gone() {
        let counters = Rc::<Counters>::default();
        (0..=COUNTED_NAMES_MAX).for_each(|number| send(&counters, &number.to_string(), None));
        assert_eq!(counters.read().sent_by_topic.len(), COUNTED_NAMES_MAX);
        let requests = counters.read().totals.sends.moved.requests;
        assert_eq!(requests, COUNTED_NAMES_MAX as u64 + 1);
        let swept = counters.clone();
        let sweep = async move { swept.retain(|topic| topic.as_str() == "7", |_| true).await };
        corestage_shards::runtime::block_on(sweep).unwrap();
        send(&counters, "New", None);
        assert_eq!(counters.read().sent_by_topic.len(), 2);
    }
}
