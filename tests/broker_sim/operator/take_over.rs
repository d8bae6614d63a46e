//! A slave takes over, and the old master returns as a slave, by the steps in `docs/replication.md`.

use std::time::Duration;

use corestage_shards::runtime;

use super::Operator;
use super::brokers::{Offsets, Stop};
use crate::checker::Message;
use crate::plan::Mode;
use crate::trace::note;

/// A slave that has not answered by then is still waiting for its first copy of the store.
const START_PATIENCE: Duration = Duration::from_secs(4);

fn holds(max_offsets: &Offsets, message: &Message) -> bool {
    let max = max_offsets[message.topic][message.queue];
    message.ack.is_some_and(|(_, offset)| offset < max)
}

impl Operator {
    /// The mode decides among the slaves, and `wanted` only where it leaves a choice.
    pub(super) async fn take_over(&self, how: Stop, wanted: usize) {
        let old = self.master.get();
        self.stop_broker(old, how).await;
        let _no_change = self.changing_topics.acquire().await;
        self.pause(500).await;
        let mut slaves = Vec::new();
        for place in self.others(old) {
            self.start_broker(place);
            let answer = self.until(async || self.max_offsets(place).await.ok_or(String::new()));
            let answer = runtime::timeout(START_PATIENCE, answer).await;
            slaves.extend(answer.map(|offsets| (place, offsets)));
        }
        note!("the slaves' queues end at {slaves:?}");
        slaves.sort_by_key(|it| it.0 != wanted);
        let Some((new, offsets)) = self.choose(slaves) else {
            return;
        };
        note!("TAKE OVER by {}", self.brokers[new].host.name);
        self.world.count("take-overs");
        self.stop_broker(new, Stop::Clean).await;
        self.accept_losses(&offsets);
        (self.checker.topics.borrow_mut()).forget(self.brokers[old].address);
        self.may_diverge.set(true);
        self.master.set(new);
        self.start_broker(new);
        if self.world.one_in(6) {
            self.pause(100).await;
            self.stop_broker(new, self.any_stop()).await;
            self.start_broker(new);
        }
        for topic in 0..self.plan().topics {
            let silent = || "the new master does not serve".to_owned();
            let life = self.until(async || self.find_life(new, topic).await.ok_or_else(silent));
            let life = life.await;
            (self.checker).found_after_take_over(topic, self.brokers[new].address, life);
        }
    }

    /// Under `SYNC_MASTER`, one slave must have all that got `SEND_OK`.
    fn choose(&self, slaves: Vec<(usize, Offsets)>) -> Option<(usize, Offsets)> {
        let messages = self.checker.messages.borrow();
        let lacking = |offsets: &Offsets| {
            let mut promised = messages.iter().filter(|it| it.promised_at().is_some());
            let lacking = promised.find(|it| it.is_replicated && !holds(offsets, it));
            lacking.filter(|_| self.plan().mode == Mode::SyncMaster)
        };
        let complete = slaves.iter().find(|it| lacking(&it.1).is_none());
        if complete.is_none() && slaves.len() + 1 == self.brokers.len() {
            let lacks = slaves.iter().filter_map(|it| lacking(&it.1));
            let lacks = Vec::from_iter(lacks.map(Message::to_string)).join(", and ");
            panic!("lost: no slave has all that got SEND_OK; they lack {lacks}");
        }
        complete.cloned()
    }

    fn accept_losses(&self, max_offsets: &Offsets) {
        let mut messages = self.checker.messages.borrow_mut();
        let count = messages.release(|it| !holds(max_offsets, it));
        self.world
            .count_many("messages: lost as the mode allows", count);
        messages.leave_to_master(|_| true);
    }

    /// Starts a slave empty if it says that it has diverged, which only a loss on its master's side can explain.
    pub(super) async fn mend_if_diverged(&self, place: usize) {
        let status = self.status(place).await.unwrap_or_default().table;
        if status
            .get("replicationDiverged")
            .is_some_and(|it| it == "true")
        {
            let fault = status.get("replicationFault");
            assert!(
                self.may_diverge.get(),
                "diverged without a cause: {fault:?}"
            );
            self.world.count("take-overs: diverged slaves wiped");
            self.wipe(place).await;
        }
    }
}
