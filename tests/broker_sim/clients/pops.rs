//! A consumer in POP mode. Its application is slow at times, fails at times, and at times never answers.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::time::Duration;

use corestage::protocol::{Request, RequestCode, ResponseCode};
use corestage_shards::record::Record;
use corestage_shards::{Timestamp, properties, runtime};

use super::instance::TIMEOUT;
use super::{Consumer, queue_request};
use crate::checker::Popped;
use crate::plan::Kind;
use crate::trace::note;

const POLL_TIME: Duration = Duration::from_secs(4);

struct Held {
    popped: Popped,
    offset: i64,
    receipt: String,
}

impl Consumer {
    pub(super) async fn keep_popping(self: Rc<Self>) {
        while !self.is_stopping.get() {
            let Some(by_queue) = self.pop().await else {
                runtime::sleep(self.checker.plan.timers.after_error).await;
                continue;
            };
            self.has_popped.set(true);
            for (queue, batch) in by_queue {
                if self.plan.kind == Kind::OrderlyPop {
                    (self.checker).check_offset(
                        self.group,
                        queue,
                        batch[0].offset,
                        "an orderly pop",
                    );
                }
                runtime::spawn(self.clone().consume_popped(queue, batch));
            }
        }
    }

    async fn pop(&self) -> Option<BTreeMap<usize, Vec<Held>>> {
        let (checker, master) = (&self.checker, self.instance.master()?);
        let invisible = Duration::from_millis(checker.world.draw(300..2000));
        // With no answer, the broker may go on passing messages over by it at any time.
        let subscription = ManuallyDrop::new(self.subscription.borrow().0.clone());
        let is_orderly = self.plan.kind == Kind::OrderlyPop;
        let poll_time = POLL_TIME * self.has_popped.get().into();
        let request = Request::new(RequestCode::POP_MESSAGE)
            .field("consumerGroup", self.plan.name)
            .field("topic", self.topic())
            .field("queueId", -1)
            .field("maxMsgNums", checker.world.pick(&[1, 3, 32]))
            .field("invisibleTime", invisible.as_millis() as u64)
            .field("pollTime", poll_time.as_millis() as u64)
            .field("initMode", i32::from(!self.plan.starts_at_first))
            .field("exp", subscription.expression())
            .field("order", is_orderly);
        let (deleted, asked) = (
            checker.topics.borrow().deleted_at(self.plan.topic, master),
            checker.asking(),
        );
        let answer = (self.instance.call(master, &request, poll_time + TIMEOUT)).await?;
        drop(ManuallyDrop::into_inner(subscription));
        let code = answer.response_code();
        if ![ResponseCode::SUCCESS, ResponseCode::POLLING_TIMEOUT].contains(&code) {
            note!("{master} refuses a pop: {code}: {}", answer.remark());
            return None;
        }
        let mut by_queue = BTreeMap::<_, Vec<_>>::new();
        for record in Record::parse_all(answer.body()).map(Option::unwrap) {
            let receipt = properties::get_str(record.properties, "POP_CK").unwrap();
            let popped = Popped {
                number: checker.pulled(&record, master, deleted),
                repeats: record.reconsume_times,
                granted: Timestamp(receipt.split(' ').nth(1).unwrap().parse().unwrap()),
                invisible,
                asked,
            };
            note!("pops m{} from {master}: {receipt}", popped.number);
            checker.popped(popped, is_orderly);
            let queue = by_queue.entry(record.queue_id.0 as usize).or_default();
            queue.push(Held {
                popped,
                offset: record.queue_offset.0 as i64,
                receipt: receipt.to_owned(),
            });
        }
        Some(by_queue)
    }

    async fn consume_popped(self: Rc<Self>, queue: usize, batch: Vec<Held>) {
        for held in batch {
            let is_done = self.consume_one(queue, held).await.is_some();
            if !is_done && self.plan.kind == Kind::OrderlyPop {
                return;
            }
        }
    }

    async fn consume_one(&self, queue: usize, mut held: Held) -> Option<()> {
        let (checker, world) = (&self.checker, &self.checker.world);
        runtime::sleep(Duration::from_millis(world.pick(&[0, 0, 0, 5, 50, 700]))).await;
        let about = |code, held: &Held| {
            queue_request(code, self.plan.topic, queue)
                .field("consumerGroup", self.plan.name)
                .field("offset", held.offset)
                .field("extraInfo", &held.receipt)
        };
        let master = self.instance.master()?;
        if world.one_in(8) {
            let millis = world.pick(&[0, 100, 1500]);
            let request = about(RequestCode::CHANGE_MESSAGE_INVISIBLETIME, &held);
            let until = world.now() + Duration::from_millis(millis);
            checker.hiding(&held.popped, until, false);
            let request = request.field("invisibleTime", millis);
            let answer = self.instance.ask(master, &request, TIMEOUT).await?;
            checker.hiding(&held.popped, until, true);
            let time: i64 = answer.required("popTime").unwrap();
            held.receipt = format!("0 {time} {millis} 0 0 - {queue}");
        }
        if world.one_in(8) {
            return None;
        }
        checker.delivered(self.group, held.popped.number);
        let (request, asked) = (about(RequestCode::ACK_MESSAGE, &held), checker.asking());
        self.instance.ask(master, &request, TIMEOUT).await?;
        note!("{master} has the ack of m{}", held.popped.number);
        checker.acked(held.popped.number, asked);
        Some(())
    }
}
