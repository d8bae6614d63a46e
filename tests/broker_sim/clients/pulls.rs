//! Pulling one queue ahead of the application, and handing its messages over.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use corestage::net::CallError;
use corestage::protocol::{Frame, PullOffsets, Request, RequestCode, ResponseCode};
use corestage_shards::record::Record;
use corestage_shards::runtime;

use super::consumer::ProcessQueue;
use super::{Consumer, queue_request};
use crate::checker::{Life, Subscription};
use crate::plan::Kind;
use crate::trace::note;

const FLAG_COMMIT: i32 = 1;
const FLAG_SUSPEND: i32 = 2;
const SUSPEND_MILLIS: i64 = 15_000;
const PULL_TIMEOUT: Duration = Duration::from_secs(30);
/// From `PULL_OFFSET_MOVED` until the new offset is committed and the queue is given up.
const CORRECTION_DELAY: Duration = Duration::from_secs(10);
const RELOCK_PAUSE: Duration = Duration::from_secs(3);
/// A pull that brought nothing and moved nowhere is repeated at once. This stands for the time that takes.
const SPIN_PAUSE: Duration = Duration::from_millis(100);

pub fn pull_request(group: &str, topic: usize, queue: usize, offset: i64) -> Request {
    queue_request(RequestCode::PULL_MESSAGE, topic, queue)
        .field("consumerGroup", group)
        .field("queueOffset", offset)
        .field("maxMsgNums", 32)
}

/// An answer, with what held when its pull was sent.
struct Pulled {
    answer: Frame,
    broker: SocketAddr,
    subscription: Rc<Subscription>,
    deleted: Life,
}

impl Consumer {
    pub(super) async fn keep_pulling(self: Rc<Self>, queue: Rc<ProcessQueue>, mut offset: i64) {
        let mut must_query = self.plan.kind == Kind::Orderly;
        while !queue.is_dropped.get() {
            let pulled = async {
                if self.plan.kind == Kind::Orderly {
                    queue.locked_at.get()?;
                }
                if must_query {
                    (offset, must_query) = (self.find_start(queue.id).await?, false);
                }
                self.pull(queue.id, offset).await
            };
            let Some(pulled) = pulled.await else {
                runtime::sleep(self.checker.plan.timers.after_error).await;
                continue;
            };
            let next = PullOffsets::parse(&pulled.answer)
                .unwrap()
                .next_begin_offset;
            let code = pulled.answer.response_code();
            match code {
                ResponseCode::SUCCESS => self.take_records(&queue, &pulled),
                ResponseCode::PULL_OFFSET_MOVED => return self.correct(&queue, next).await,
                _ if queue.messages.borrow().is_empty() => self.raise_offset(queue.id, next),
                _ => {}
            }
            if std::mem::replace(&mut offset, next) == next && code != ResponseCode::SUCCESS {
                drop(pulled);
                runtime::sleep(SPIN_PAUSE).await;
            }
        }
    }

    /// `None` for whatever makes the Java client pause and try again.
    async fn pull(&self, queue: usize, offset: i64) -> Option<Pulled> {
        let broker = self.instance.any_broker()?;
        let connection = self.instance.connection(broker).await?;
        let is_master = self.instance.master() == Some(broker);
        let commit = self.offset_to_commit(queue).filter(|&it| it > 0);
        let commit = commit.filter(|_| is_master && self.plan.kind != Kind::Broadcast);
        let (subscription, version) = self.subscription.borrow().clone();
        let request = pull_request(self.plan.name, self.plan.topic, queue, offset)
            .field("sysFlag", FLAG_SUSPEND | commit.map_or(0, |_| FLAG_COMMIT))
            .field("commitOffset", commit.unwrap_or(0))
            .field("suspendTimeoutMillis", SUSPEND_MILLIS)
            .field("subVersion", version);
        let deleted = (self.checker.topics.borrow()).deleted_at(self.plan.topic, broker);
        let deadline = self.checker.world.now() + PULL_TIMEOUT;
        let answer = connection.call(&request, PULL_TIMEOUT).await;
        if matches!(answer, Err(CallError::Closed)) && self.checker.plan.timers.misses_closes {
            runtime::sleep(deadline.saturating_sub(self.checker.world.now())).await;
        }
        let answer = answer.ok()?;
        let code = answer.response_code();
        note!(
            "{broker} answers a pull of queue {queue} at {offset}: {code}, {}, next {:?}",
            answer.remark(),
            PullOffsets::parse(&answer)
                .map(|it| it.next_begin_offset)
                .ok(),
        );
        let world = &self.checker.world;
        world.count_many("clients: pulls from a replica", (!is_master).into());
        let statuses = [
            ResponseCode::SUCCESS,
            ResponseCode::PULL_NOT_FOUND,
            ResponseCode::PULL_RETRY_IMMEDIATELY,
            ResponseCode::PULL_OFFSET_MOVED,
        ];
        statuses.contains(&code).then_some(Pulled {
            answer,
            broker,
            subscription,
            deleted,
        })
    }

    fn take_records(&self, queue: &ProcessQueue, pulled: &Pulled) {
        for record in Record::parse_all(pulled.answer.body()) {
            let record = record.expect("a pull returns whole records");
            let number = self.checker.pulled(&record, pulled.broker, pulled.deleted);
            let tag = self.checker.messages.borrow().get(number).tag;
            if pulled.subscription.takes(tag) {
                let offset = record.queue_offset.0 as i64;
                queue.messages.borrow_mut().insert(offset, number);
                queue.offset_max.set(offset);
            }
        }
        queue.changed.notify();
    }

    async fn correct(self: &Rc<Self>, queue: &Rc<ProcessQueue>, offset: i64) {
        self.checker.world.count("clients: offsets moved");
        self.drop_queue(queue);
        runtime::sleep(CORRECTION_DELAY).await;
        let _turn = self.rebalancing.acquire().await;
        let current = self.queues.borrow().get(&queue.id).cloned();
        if current.is_some_and(|it| Rc::ptr_eq(&it, queue)) {
            self.offsets.borrow_mut().insert(queue.id, offset);
            self.give_up(queue).await;
        }
    }

    pub(super) async fn keep_consuming(self: Rc<Self>, queue: Rc<ProcessQueue>) {
        let world = &self.checker.world;
        loop {
            let has_work = || queue.is_dropped.get() || !queue.messages.borrow().is_empty();
            queue.changed.until(has_work).await;
            if world.one_in(8) {
                runtime::sleep(Duration::from_millis(world.draw(..300))).await;
            }
            if queue.is_dropped.get() {
                return;
            }
            if self.plan.kind == Kind::Orderly && !self.is_trusted(&queue) {
                self.lock(&[queue.id]).await;
                if !self.is_trusted(&queue) {
                    runtime::sleep(RELOCK_PAUSE).await;
                }
                continue;
            }
            let mut messages = queue.messages.borrow_mut();
            let (offset, number) = messages.pop_first().unwrap();
            note!("consumes m{number}, at {offset} of queue {}", queue.id);
            self.checker.delivered(self.group, number);
            if self.plan.kind == Kind::Orderly {
                self.offsets.borrow_mut().insert(queue.id, offset + 1);
            } else {
                let first = messages.keys().next().copied();
                self.raise_offset(queue.id, first.unwrap_or(queue.offset_max.get() + 1));
            }
        }
    }
}
