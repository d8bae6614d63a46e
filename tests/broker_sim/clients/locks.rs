//! An orderly consumer's queue locks. It asks only the master, and an error changes nothing.

use std::rc::Rc;
use std::time::Duration;

use corestage::model::{MessageQueue, QueueLocks};
use corestage::protocol::body::LockedQueues;
use corestage::protocol::{Request, RequestCode};
use corestage_shards::runtime;

use super::Consumer;
use super::consumer::ProcessQueue;
use crate::checker::LOCK_TRUST;
use crate::plan::BROKER_NAME;
use crate::trace::note;

const FIRST_RENEWAL: Duration = Duration::from_secs(1);
const RENEWAL_PERIOD: Duration = Duration::from_secs(20);
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const UNLOCK_DELAY: Duration = Duration::from_secs(20);

impl Consumer {
    pub(super) async fn keep_locks(self: Rc<Self>) {
        runtime::sleep(FIRST_RENEWAL).await;
        while !self.is_stopping.get() {
            let (next, ids) = (runtime::sleep(RENEWAL_PERIOD), self.queue_ids());
            let renew = async {
                if let Some(granted) = self.lock(&ids).await {
                    let queues = self.queues.borrow();
                    let lost = ids.iter().filter(|id| !granted.contains(id));
                    lost.filter_map(|id| queues.get(id))
                        .for_each(|queue| self.distrust(queue));
                }
            };
            futures_lite::future::zip(next, renew).await;
        }
    }

    /// Gives the queues that were granted, and trusts those that the consumer reads.
    pub(super) async fn lock(&self, ids: &[usize]) -> Option<Vec<usize>> {
        let master = self.instance.master().filter(|_| !ids.is_empty())?;
        let request = self.lock_request(RequestCode::LOCK_BATCH_MQ, ids);
        let answer = self.instance.ask(master, &request, LOCK_TIMEOUT);
        let answer = runtime::timeout(LOCK_TIMEOUT + LOCK_TIMEOUT / 100, answer).await??;
        let locked: LockedQueues = answer.json_body().unwrap();
        let granted = Vec::from_iter(locked.locked.iter().map(|it| it.queue_id as usize));
        note!("{master} grants the locks {granted:?} of {ids:?}");
        let world = &self.checker.world;
        world.count_many("clients: locks granted", granted.len() as u64);
        world.count_many("clients: locks refused", (ids.len() - granted.len()) as u64);
        let queues = self.queues.borrow();
        for queue in granted.iter().filter_map(|id| queues.get(id)) {
            self.trust(queue, world.now());
        }
        Some(granted)
    }

    pub(super) fn trust(&self, queue: &ProcessQueue, granted: Duration) {
        if !queue.is_dropped.get() {
            queue.locked_at.set(Some(granted));
            let (lock, now) = ((self.plan.name, queue.id), self.checker.world.now());
            let mut locks = self.checker.locks.borrow_mut();
            locks.trust(lock, &self.id, granted, now);
        }
    }

    pub(super) fn distrust(&self, queue: &ProcessQueue) {
        queue.locked_at.set(None);
        let mut locks = self.checker.locks.borrow_mut();
        locks.give_up((self.plan.name, queue.id), &self.id);
    }

    pub(super) fn is_trusted(&self, queue: &ProcessQueue) -> bool {
        let now = self.checker.world.now();
        queue
            .locked_at
            .get()
            .is_some_and(|at| now < at + LOCK_TRUST)
    }

    /// With messages in hand the release comes later. The Java client sends it even if it has taken the queue up again
    /// by then, which no broker can make safe, so this one does not.
    pub(super) async fn unlock(self: &Rc<Self>, queue: &ProcessQueue) {
        let (own, id) = (self.clone(), queue.id);
        if queue.messages.borrow().is_empty() {
            return self.send_unlock(id).await;
        }
        runtime::spawn(async move {
            runtime::sleep(UNLOCK_DELAY).await;
            let _turn = own.rebalancing.acquire().await;
            if !own.queue_ids().contains(&id) {
                own.send_unlock(id).await;
            }
        });
    }

    pub(super) async fn unlock_all(&self) {
        if let Some(master) = self.instance.master() {
            let request = self.lock_request(RequestCode::UNLOCK_BATCH_MQ, &self.queue_ids());
            self.instance.ask(master, &request, LOCK_TIMEOUT).await;
        }
    }

    async fn send_unlock(&self, id: usize) {
        if let Some(master) = self.instance.master() {
            note!("unlocks queue {id} at {master}");
            let request = self.lock_request(RequestCode::UNLOCK_BATCH_MQ, &[id]);
            self.instance.send_one_way(master, &request).await;
        }
    }

    fn queue_ids(&self) -> Vec<usize> {
        self.queues.borrow().keys().copied().collect()
    }

    fn lock_request(&self, code: RequestCode, ids: &[usize]) -> Request {
        let queue = |&id| MessageQueue {
            broker_name: BROKER_NAME.into(),
            queue_id: id as i32,
            topic: self.topic().into(),
        };
        Request::new(code).json_body(&QueueLocks {
            client_id: self.id.as_str().into(),
            consumer_group: self.plan.name.into(),
            mq_set: ids.iter().map(queue).collect(),
        })
    }
}
