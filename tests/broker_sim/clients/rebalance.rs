//! Sharing out the queues by the broker's list of members, on a timer and on each notice.

use std::ops::Range;
use std::rc::Rc;

use corestage::protocol::body::ConsumerIdList;
use corestage::protocol::{Request, RequestCode};
use corestage_shards::runtime;

use super::Consumer;
use super::consumer::ProcessQueue;
use super::instance::TIMEOUT;
use crate::plan::Kind;
use crate::trace::note;

impl Consumer {
    pub(super) async fn keep_rebalancing(self: Rc<Self>) {
        let notices = &self.instance.notices;
        loop {
            let turn = self.rebalancing.acquire().await;
            if self.is_stopping.get() {
                return;
            }
            if let Some(share) = self.share().await {
                self.take_only(share).await;
            }
            drop(turn);
            let notice = notices.came.until(|| notices.has_come.get());
            runtime::timeout(self.checker.plan.timers.rebalance, notice).await;
            notices.has_come.set(false);
        }
    }

    /// `None` if the broker gives no list, and then nothing changes.
    async fn share(&self) -> Option<Range<usize>> {
        let (queues, broker) = (self.checker.plan.queues, self.instance.any_broker()?);
        if self.plan.kind == Kind::Broadcast {
            return Some(0..queues);
        }
        let request = Request::new(RequestCode::GET_CONSUMER_LIST_BY_GROUP)
            .field("consumerGroup", self.plan.name);
        let answer = self.instance.ask(broker, &request, TIMEOUT).await?;
        let list: ConsumerIdList = answer.json_body().unwrap();
        let mut members = list.consumer_id_list;
        members.sort();
        let start =
            |place: usize| place * (queues / members.len()) + place.min(queues % members.len());
        let place = members.iter().position(|it| *it == self.id);
        Some(place.map_or(0..0, |place| start(place)..start(place + 1)))
    }

    async fn take_only(self: &Rc<Self>, share: Range<usize>) {
        let before = self.queues.borrow().clone();
        for queue in before.values().filter(|it| !share.contains(&it.id)) {
            self.give_up(queue).await;
        }
        let mut added = Vec::new();
        for id in share.filter(|id| !before.contains_key(id)) {
            added.extend(self.take_up(id).await);
        }
        for (queue, offset) in added {
            runtime::spawn(self.clone().keep_consuming(queue.clone()));
            runtime::spawn(self.clone().keep_pulling(queue, offset));
        }
        if !before.keys().eq(self.queues.borrow().keys()) {
            self.announce_new_version().await;
        }
    }

    async fn take_up(&self, id: usize) -> Option<(Rc<ProcessQueue>, i64)> {
        if self.plan.kind == Kind::Orderly && !self.lock(&[id]).await?.contains(&id) {
            return None;
        }
        let granted = self.checker.world.now();
        self.offsets.borrow_mut().remove(&id);
        let offset = self.find_start(id).await?;
        note!("takes up queue {id} at {offset}");
        let queue = Rc::new(ProcessQueue {
            id,
            ..ProcessQueue::default()
        });
        self.queues.borrow_mut().insert(id, queue.clone());
        if self.plan.kind == Kind::Orderly {
            self.trust(&queue, granted);
        }
        Some((queue, offset))
    }

    /// The caller holds the turn to rebalance.
    pub(super) async fn give_up(self: &Rc<Self>, queue: &ProcessQueue) {
        note!("gives up queue {}", queue.id);
        self.drop_queue(queue);
        self.commit(queue.id).await;
        self.offsets.borrow_mut().remove(&queue.id);
        self.queues.borrow_mut().remove(&queue.id);
        if self.plan.kind == Kind::Orderly {
            self.unlock(queue).await;
        }
    }

    /// Nothing more is pulled or consumed from it.
    pub(super) fn drop_queue(&self, queue: &ProcessQueue) {
        if !queue.is_dropped.replace(true) {
            self.distrust(queue);
            queue.changed.notify();
        }
    }
}
