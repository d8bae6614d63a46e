//! A producer's timer messages, most of which it recalls: in time, just in time or too late.
//!
//! They go to the topic that has the broker's name, which no fault deletes.

use std::rc::Rc;
use std::time::Duration;

use corestage::protocol::{Request, RequestCode, ResponseCode};
use corestage_shards::runtime;

use super::Producer;
use super::instance::TIMEOUT;
use crate::checker::{Fate, Timer};
use crate::plan::BROKER_NAME;
use crate::trace::note;

pub const TIMER_DELAY_MAX: Duration = Duration::from_secs(4);

impl Producer {
    pub(super) async fn send_and_recall(self: Rc<Self>) -> Option<()> {
        let (instance, checker) = (&self.instance, &self.instance.checker);
        let (world, number) = (&checker.world, checker.leases.borrow().timers.len());
        let (sent, fate) = (checker.asking(), Fate::Unknown);
        (checker.leases.borrow_mut().timers).push(Timer { sent, fate });
        let set = |fate| checker.leases.borrow_mut().timers[number].fate = fate;

        let delay = world.draw(50..TIMER_DELAY_MAX.as_millis() as u64);
        let properties = format!("UNIQ_KEY\u{1}r{number}\u{2}TIMER_DELAY_MS\u{1}{delay}");
        let request = Request::new(RequestCode::SEND_MESSAGE_V2)
            .field("b", BROKER_NAME)
            .field("e", 0)
            .field("i", properties)
            .body(vec![0; world.below(3000)]);
        let answer = instance.ask(instance.master()?, &request, TIMEOUT).await?;
        note!("the timer r{number} is stored, for {delay} ms");
        set(Fate::Due);
        let pauses = [0, world.draw(..delay), delay - world.draw(..5), 2 * delay];
        runtime::sleep(Duration::from_millis(world.pick(&pauses))).await;
        let master = instance.master().filter(|_| !world.one_in(5))?;

        set(Fate::Unknown);
        let handle: String = answer.required("recallHandle").unwrap();
        let request = Request::new(RequestCode::RECALL_MESSAGE)
            .field("topic", BROKER_NAME)
            .field("recallHandle", handle);
        let asked = checker.asking();
        let code = instance
            .call(master, &request, TIMEOUT)
            .await?
            .response_code();
        note!("{master} answers the recall of r{number} with {code}");
        if code == ResponseCode::SUCCESS {
            world.count("clients: recalls");
            set(Fate::Recalled(asked));
        } else if code == ResponseCode::ILLEGAL_OPERATION {
            world.count("clients: recalls too late");
            set(Fate::Due);
        }
        Some(())
    }
}
