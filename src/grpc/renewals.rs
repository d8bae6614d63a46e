//! Keeps a push consumer's messages hidden for as long as it works on them, and frees them when it leaves.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corestage_shards::signal::Signal;
use corestage_shards::{
    ClientId, Group, LeaseChange, LeaseId, QueueKey, QueueOffset, Receipt, runtime,
};

use crate::auth::Principal;
use crate::broker::Broker;
use crate::clients::Peer;

/// How often the leases are looked at within the length of one.
const ROUNDS: u32 = 4;
/// A message that a consumer has had for this long is given to another.
const RENEWED_MAX: Duration = Duration::from_secs(3 * 3600);
/// For the last acks of a consumer that has left.
const RELEASE_DELAY: Duration = Duration::from_secs(1);
/// How long a consumer has to connect again.
const RETURN_TIME: Duration = Duration::from_secs(5);
/// For one client. Past it, a lease simply runs out. The SDKs hold about a thousand.
const RENEWALS_MAX: usize = 65_536;

type Place = (Group, QueueKey);

pub struct Renewals {
    broker: Rc<Broker>,
    peer: Peer,
    client: ClientId,
    /// Of the last call that has added any.
    who: RefCell<Principal>,
    /// Each with the time of its first grant.
    leases: RefCell<BTreeMap<(Place, QueueOffset), (LeaseId, Instant)>>,
    is_running: Cell<bool>,
    /// Once the client has left: whether it has said goodbye.
    ending: Cell<Option<bool>>,
    ended: Signal,
}

/// The leases of one answer, of which it is not yet known whether the client has got it.
pub struct Renewed {
    renewals: Rc<Renewals>,
    leases: Vec<(Place, Receipt)>,
    /// How much longer the client waits for the answer.
    time_left: Duration,
}

impl Renewed {
    /// A client throws away an answer that is late. Its leases must run out, or its messages would be hidden for hours.
    pub async fn keep_if(self, has_arrived: impl Future<Output = bool>) {
        let time = self.time_left.min(self.renewals.invisible());
        if runtime::timeout(time, has_arrived).await != Some(true) {
            self.give_up();
        }
    }

    pub fn give_up(self) {
        for (place, receipt) in self.leases {
            self.renewals.remove(place, receipt);
        }
    }
}

impl Renewals {
    pub fn new(broker: &Rc<Broker>, peer: Peer, client: &ClientId) -> Rc<Self> {
        Rc::new(Self {
            broker: broker.clone(),
            peer,
            client: client.clone(),
            who: RefCell::default(),
            leases: RefCell::default(),
            is_running: Cell::new(false),
            ending: Cell::new(None),
            ended: Signal::default(),
        })
    }

    fn invisible(&self) -> Duration {
        self.broker.config().default_invisible_time
    }

    pub fn add(
        self: &Rc<Self>,
        who: &Principal,
        added: Vec<(Place, Receipt)>,
        time_left: Duration,
    ) -> Renewed {
        let (mut leases, now) = (self.leases.borrow_mut(), Instant::now());
        for (place, receipt) in added.iter().take(RENEWALS_MAX - leases.len()) {
            leases.insert((place.clone(), receipt.offset), (receipt.lease, now));
        }
        self.who.replace(who.clone());
        if !self.is_running.replace(true) {
            runtime::spawn(self.clone().run());
        }
        Renewed {
            renewals: self.clone(),
            leases: added,
            time_left,
        }
    }

    pub fn remove(&self, place: Place, receipt: Receipt) {
        let (mut leases, key) = (self.leases.borrow_mut(), (place, receipt.offset));
        if leases.get(&key).is_some_and(|it| it.0 == receipt.lease) {
            leases.remove(&key);
        }
    }

    pub fn end(&self, has_said_goodbye: bool) {
        self.ending.set(Some(has_said_goodbye));
        self.ended.notify();
    }

    async fn run(self: Rc<Self>) {
        let has_ended = || self.ending.get().is_some();
        let period = self.invisible() / ROUNDS;
        while runtime::timeout(period, self.ended.until(has_ended))
            .await
            .is_none()
        {
            (self.leases.borrow_mut()).retain(|_, it| it.1.elapsed() < RENEWED_MAX);
            self.renew(period, self.invisible()).await;
        }
        // One that is back may still have the messages, or may never have got them. So their leases run out.
        if self.ending.get() == Some(true) || !self.comes_back().await {
            self.renew(Duration::ZERO, RELEASE_DELAY).await;
        }
        self.leases.take();
        self.is_running.set(false);
    }

    async fn comes_back(&self) -> bool {
        runtime::sleep(RETURN_TIME).await;
        let first = self.leases.borrow().keys().next().cloned();
        let Some(((group, _), _)) = first.filter(|_| !self.broker.is_stopping()) else {
            return true;
        };
        let who = self.who.borrow().clone();
        let members = self.broker.consumer_ids(&who, self.peer, group).await;
        members.is_ok_and(|it| it.contains(&self.client))
    }

    /// Those that the client has had for `age`. What fails is tried again in the next round.
    async fn renew(&self, age: Duration, invisible: Duration) {
        let (who, mut by_place) = (self.who.borrow().clone(), BTreeMap::<_, Vec<_>>::new());
        for (&(ref place, offset), &(lease, since)) in self.leases.borrow().iter() {
            if since.elapsed() >= age {
                (by_place.entry(place.clone()).or_default()).push(Receipt { offset, lease });
            }
        }
        let renew = async |(place, receipts): (Place, Vec<Receipt>)| {
            let change = LeaseChange::Renew(invisible);
            let results =
                (self.broker).change_leases(&who, place.clone(), receipts.clone(), change);
            for (result, receipt) in results.await.into_iter().flatten().zip(receipts) {
                if result.is_err() {
                    self.remove(place.clone(), receipt);
                }
            }
        };
        futures_util::future::join_all(by_place.into_iter().map(renew)).await;
    }
}
