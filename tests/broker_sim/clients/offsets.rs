//! A consumer's offsets: held in memory, read when it takes up a queue, and committed on a timer.

use std::net::SocketAddr;
use std::time::Duration;

use corestage::protocol::{Request, RequestCode};

use super::instance::TIMEOUT;
use super::{Consumer, queue_request};
use crate::plan::Kind;
use crate::trace::note;

const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

impl Consumer {
    /// `None` leaves the queue for the next rebalance.
    pub(super) async fn find_start(&self, queue: usize) -> Option<i64> {
        let stored = match self.plan.kind {
            Kind::Broadcast => self.file.borrow().get(&queue).copied(),
            _ => self.query_offset(queue).await?,
        };
        match stored {
            Some(offset) => drop(self.offsets.borrow_mut().insert(queue, offset)),
            None if self.plan.starts_at_first => return Some(0),
            None => {
                let request = queue_request(RequestCode::GET_MAX_OFFSET, self.plan.topic, queue);
                let master = self.instance.master()?;
                let answer = self.instance.ask(master, &request, TIMEOUT).await?;
                return Some(answer.required("offset").unwrap());
            }
        }
        stored
    }

    /// No answer gives `None`. Any code but `SUCCESS` is taken to mean that the group has no offset.
    async fn query_offset(&self, queue: usize) -> Option<Option<i64>> {
        let broker = self.keeper_of_offsets().await?;
        let request = self.offset_request(RequestCode::QUERY_CONSUMER_OFFSET, queue);
        let answer = self.instance.call(broker, &request, QUERY_TIMEOUT).await?;
        let offset = answer.success().map(|it| it.required("offset").unwrap());
        note!("{broker} says that queue {queue} is at {offset:?}");
        if let Ok(offset) = offset {
            let source = "the answer to an offset query";
            self.checker.check_offset(self.group, queue, offset, source);
        }
        Some(offset.ok())
    }

    pub(super) fn raise_offset(&self, queue: usize, offset: i64) {
        let mut offsets = self.offsets.borrow_mut();
        let own = offsets.entry(queue).or_insert(offset);
        *own = offset.max(*own);
    }

    pub(super) async fn commit_all(&self) {
        let queues = Vec::from_iter(self.queues.borrow().keys().copied());
        for queue in queues {
            self.commit(queue).await;
        }
    }

    pub(super) async fn commit(&self, queue: usize) {
        let Some(offset) = self.offset_to_commit(queue) else {
            return;
        };
        if self.plan.kind == Kind::Broadcast {
            self.file.borrow_mut().insert(queue, offset);
        } else if let Some(broker) = self.keeper_of_offsets().await {
            self.checker.world.count("clients: commits");
            let request = self.offset_request(RequestCode::UPDATE_CONSUMER_OFFSET, queue);
            let request = request.field("commitOffset", offset);
            self.instance.send_one_way(broker, &request).await;
        }
    }

    pub(super) fn offset_to_commit(&self, queue: usize) -> Option<i64> {
        let offset = *self.offsets.borrow().get(&queue)?;
        self.checker.check_commit(self.group, queue, offset);
        Some(offset)
    }

    async fn keeper_of_offsets(&self) -> Option<SocketAddr> {
        if self.instance.master().is_none() {
            self.instance.refresh_route(self.topic()).await;
        }
        self.instance.any_broker()
    }

    fn offset_request(&self, code: RequestCode, queue: usize) -> Request {
        queue_request(code, self.plan.topic, queue).field("consumerGroup", self.plan.name)
    }
}
