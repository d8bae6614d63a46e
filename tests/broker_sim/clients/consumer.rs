//! A push consumer: its state, its timers, its heartbeats and its shutdown.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use corestage::model::{
    ConsumeFromWhere, ConsumeType, ConsumerData, HeartbeatData, MessageModel, SubscriptionData,
};
use corestage::protocol::{Request, RequestCode};
use corestage_shards::signal::{Semaphore, Signal};
use corestage_shards::{Timestamp, runtime};

use super::Instance;
use super::instance::TIMEOUT;
use crate::checker::{Checker, Subscription};
use crate::plan::{GroupPlan, Kind, TOPICS};
use crate::trace::note;

/// Where a broadcasting consumer keeps its offsets between runs.
pub type OffsetFile = Rc<RefCell<BTreeMap<usize, i64>>>;

pub struct Consumer {
    pub id: String,
    pub(super) instance: Instance,
    pub(super) checker: Rc<Checker>,
    pub(super) group: usize,
    pub(super) plan: GroupPlan,
    /// With its version.
    pub(super) subscription: RefCell<(Rc<Subscription>, i64)>,
    pub(super) queues: RefCell<BTreeMap<usize, Rc<ProcessQueue>>>,
    pub(super) offsets: RefCell<BTreeMap<usize, i64>>,
    pub(super) file: OffsetFile,
    /// Held while queues are taken up or given up.
    pub(super) rebalancing: Semaphore,
    pub(super) has_popped: Cell<bool>,
    pub(super) is_stopping: Cell<bool>,
    pub(super) stop_asked: Signal,
}

/// A queue that the consumer reads, with the messages that it has pulled and not yet consumed.
#[derive(Default)]
pub(super) struct ProcessQueue {
    pub id: usize,
    /// From offset to number.
    pub messages: RefCell<BTreeMap<i64, usize>>,
    pub offset_max: Cell<i64>,
    pub is_dropped: Cell<bool>,
    pub locked_at: Cell<Option<Duration>>,
    pub changed: Signal,
}

impl Consumer {
    pub fn new(
        checker: &Rc<Checker>,
        id: String,
        group: usize,
        subscription: Rc<Subscription>,
        file: OffsetFile,
    ) -> Rc<Self> {
        Rc::new(Self {
            id,
            instance: Instance::new(checker),
            checker: checker.clone(),
            group,
            plan: checker.plan.groups[group],
            subscription: RefCell::new((subscription, Timestamp::now().0)),
            queues: RefCell::default(),
            offsets: RefCell::default(),
            file,
            rebalancing: Semaphore::new(1),
            has_popped: Cell::new(false),
            is_stopping: Cell::new(false),
            stop_asked: Signal::default(),
        })
    }

    /// Returns once the consumer has been [asked to stop](Self::ask_to_stop), and has shut down.
    pub async fn run(self: Rc<Self>) {
        let timers = self.checker.plan.timers;
        self.instance.refresh_route(self.topic()).await;
        self.heartbeat().await;
        let own = self.clone();
        runtime::spawn(async move { own.instance.keep_route(own.topic()).await });
        self.every(timers.heartbeat, async |it| it.heartbeat().await);
        self.every(timers.commit, async |it| it.commit_all().await);
        if self.plan.kind == Kind::Orderly {
            runtime::spawn(self.clone().keep_locks());
        }
        match self.plan.kind {
            Kind::Pop | Kind::OrderlyPop => runtime::spawn(self.clone().keep_popping()),
            _ => runtime::spawn(self.clone().keep_rebalancing()),
        }
        self.stop_asked.until(|| self.is_stopping.get()).await;
        self.shut_down().await;
    }

    pub fn ask_to_stop(&self) {
        self.is_stopping.set(true);
        self.stop_asked.notify();
    }

    pub fn queue_count(&self) -> usize {
        match self.has_popped.get() {
            true => self.checker.plan.queues,
            false => self.queues.borrow().len(),
        }
    }

    pub async fn subscribe(&self, subscription: Rc<Subscription>) {
        note!("subscribes to {}", subscription.expression());
        self.subscription.borrow_mut().0 = subscription;
        self.announce_new_version().await;
    }

    pub fn has_subscription(&self, subscription: &Rc<Subscription>) -> bool {
        Rc::ptr_eq(&self.subscription.borrow().0, subscription)
    }

    pub(super) fn topic(&self) -> &'static str {
        TOPICS[self.plan.topic]
    }

    pub(super) async fn announce_new_version(&self) {
        let version = Timestamp::now().0.max(self.subscription.borrow().1 + 1);
        self.subscription.borrow_mut().1 = version;
        self.heartbeat().await;
    }

    fn every(self: &Rc<Self>, period: Duration, work: impl AsyncFn(&Self) + 'static) {
        let own = self.clone();
        runtime::spawn(async move {
            runtime::sleep(period / 100 * own.checker.world.draw(1..=100) as u32).await;
            while !own.is_stopping.get() {
                work(&own).await;
                runtime::sleep(period).await;
            }
        });
    }

    async fn heartbeat(&self) {
        for broker in self.instance.brokers() {
            // Two heartbeats that wait for one connection must not arrive in the wrong order.
            if self.instance.connection(broker).await.is_some() {
                let request = Request::new(RequestCode::HEART_BEAT).json_body(&self.describe());
                self.instance.ask(broker, &request, TIMEOUT).await;
            }
        }
    }

    fn describe(&self) -> HeartbeatData {
        let (subscription, version) = &*self.subscription.borrow();
        let consumer = ConsumerData {
            consume_from_where: Some(match self.plan.starts_at_first {
                true => ConsumeFromWhere::ConsumeFromFirstOffset,
                false => ConsumeFromWhere::ConsumeFromLastOffset,
            }),
            consume_type: Some(ConsumeType::ConsumePassively),
            group_name: self.plan.name.into(),
            message_model: Some(match self.plan.kind {
                Kind::Broadcast => MessageModel::Broadcasting,
                _ => MessageModel::Clustering,
            }),
            subscription_data_set: vec![SubscriptionData {
                sub_string: subscription.expression().into(),
                sub_version: *version,
                topic: self.topic().into(),
                ..SubscriptionData::default()
            }],
            unit_mode: false,
        };
        HeartbeatData {
            client_id: self.id.as_str().into(),
            consumer_data_set: vec![consumer],
            producer_data_set: Vec::new(),
        }
    }

    async fn shut_down(&self) {
        let _turn = self.rebalancing.acquire().await;
        let queues = self.queues.borrow().clone();
        queues.values().for_each(|queue| self.drop_queue(queue));
        if self.plan.kind == Kind::Orderly {
            self.unlock_all().await;
        }
        self.commit_all().await;
        let request = Request::new(RequestCode::UNREGISTER_CLIENT)
            .field("clientID", &self.id)
            .field("consumerGroup", self.plan.name);
        for broker in self.instance.brokers() {
            self.instance.ask(broker, &request, TIMEOUT).await;
        }
    }
}
