//! Clients acknowledge one message at a time. Those that a core takes in one turn become one entry for each group and queue.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use corestage_shards::{Group, LeaseChange, QueueKey, Receipt, runtime};
use futures_lite::future::yield_now;

use crate::auth::Principal;
use crate::broker::Broker;
use crate::model::Result;

type Sink = Box<dyn FnOnce(Result<()>)>;

#[derive(Default)]
pub struct Acks(RefCell<BTreeMap<(Group, QueueKey), Gathered>>);

#[derive(Default)]
struct Gathered {
    receipts: Vec<Receipt>,
    sinks: Vec<Sink>,
}

impl Broker {
    /// `sink` is told once the acknowledgement is as safe as a send. The caller bounds how many it has in flight.
    pub fn ack(
        self: &Rc<Self>,
        who: &Principal,
        place: (Group, QueueKey),
        receipt: Receipt,
        sink: impl FnOnce(Result<()>) + 'static,
    ) {
        if let Err(error) = self.check_lease_holder(who, &place) {
            return sink(Err(error));
        }
        if self.acks.0.borrow().is_empty() {
            runtime::spawn(self.clone().end_turn());
        }
        let mut acks = self.acks.0.borrow_mut();
        let gathered = acks.entry(place).or_default();
        gathered.receipts.push(receipt);
        gathered.sinks.push(Box::new(sink));
    }

    async fn end_turn(self: Rc<Self>) {
        // A new task may begin at once.
        yield_now().await;
        for (place, gathered) in self.acks.0.take() {
            runtime::spawn(self.clone().ack_all(place, gathered));
        }
    }

    async fn ack_all(
        self: Rc<Self>,
        place: (Group, QueueKey),
        Gathered { receipts, sinks }: Gathered,
    ) {
        match self.change_checked(place, receipts, LeaseChange::Ack).await {
            Ok(results) => {
                (sinks.into_iter().zip(results)).for_each(|(sink, it)| sink(it.map(drop)))
            }
            Err(error) => sinks.into_iter().for_each(|sink| sink(Err(error.clone()))),
        }
    }
}
