//! Chooses the queue of each try. Time comes in as an argument.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use corestage_shards::filter::TagHash;
use smol_str::SmolStr;

use crate::tools::client::Queue;

/// An answer that takes this long marks its broker as slow. RocketMQ's producer draws the same line.
const SLOW: Duration = Duration::from_millis(550);
const AVOID_SLOW: Duration = Duration::from_secs(10);
const AVOID_FAILED: Duration = Duration::from_secs(30);

pub(super) struct Picker {
    /// Never empty.
    queues: Vec<Queue>,
    turn: usize,
    /// Until when each broker gets messages only if there is no better one.
    avoided: HashMap<SmolStr, Instant>,
}

impl Picker {
    pub fn new(queues: Vec<Queue>, first_turn: usize) -> Option<Self> {
        (!queues.is_empty()).then(|| Self {
            turn: first_turn % queues.len(),
            queues,
            avoided: HashMap::new(),
        })
    }

    /// Keeps the old queues if there are no new ones: a broker may answer before it registers again.
    pub fn update(&mut self, queues: Vec<Queue>, now: Instant) {
        self.avoided.retain(|_, until| *until > now);
        if !queues.is_empty() {
            self.queues = queues;
        }
    }

    pub fn queues(&self) -> &[Queue] {
        &self.queues
    }

    /// As Java's `SelectMessageQueueByHash`. Order matters more here than a broker's health.
    pub fn by_key(&self, key: &str) -> Queue {
        let hash = TagHash::of(key.as_bytes()).0.unsigned_abs();
        self.queues[hash as usize % self.queues.len()].clone()
    }

    /// The next queue on a broker that is not avoided, or else on the one whose time is up first.
    pub fn in_turn(&mut self, now: Instant) -> Queue {
        let count = self.queues.len();
        let order = (0..count).map(|step| (self.turn + step) % count);
        let until = |&at: &usize| self.avoided_until(&self.queues[at], now);
        let good = order.clone().find(|at| until(at).is_none());
        let at = good.or_else(|| order.min_by_key(until)).unwrap_or(0);
        self.turn = at + 1;
        self.queues[at].clone()
    }

    pub fn has_good_broker(&self, now: Instant) -> bool {
        let mut queues = self.queues.iter();
        queues.any(|queue| self.avoided_until(queue, now).is_none())
    }

    pub fn answered(&mut self, broker: &SmolStr, took: Duration, now: Instant) {
        if took >= SLOW {
            self.avoided.insert(broker.clone(), now + AVOID_SLOW);
        }
    }

    pub fn failed(&mut self, broker: &SmolStr, now: Instant) {
        self.avoided.insert(broker.clone(), now + AVOID_FAILED);
    }

    fn avoided_until(&self, queue: &Queue, now: Instant) -> Option<Instant> {
        let until = self.avoided.get(&queue.broker).copied();
        until.filter(|&until| until > now)
    }
}

#[cfg(test)]
mod tests {
    use corestage_shards::QueueId;

    use super::*;

    fn picker() -> Picker {
        let queue = |(broker, id): (&str, u32)| Queue {
            broker: broker.into(),
            id: QueueId(id),
            address: broker.into(),
        };
        let queues = [("a", 0), ("a", 1), ("b", 0), ("b", 1)].map(queue);
        Picker::new(queues.into(), 0).unwrap()
    }

    fn four_turns(picker: &mut Picker, now: Instant) -> String {
        let mut turns = [(); 4].map(|()| picker.in_turn(now));
        turns.sort_by_key(Queue::to_string);
        turns.map(|it| format!("{}{}", it.broker, it.id)).join(" ")
    }

    #[test]
    fn a_failed_broker_is_left_out_for_a_while() {
        let (mut picker, now) = (picker(), Instant::now());
        assert_eq!(four_turns(&mut picker, now), "a0 a1 b0 b1");
        picker.failed(&"a".into(), now);
        assert_eq!(four_turns(&mut picker, now), "b0 b0 b1 b1");
        assert_eq!(four_turns(&mut picker, now + AVOID_FAILED), "a0 a1 b0 b1");
    }

    #[test]
    fn a_slow_broker_is_left_out_but_comes_before_a_failed_one() {
        let (mut picker, now) = (picker(), Instant::now());
        picker.answered(&"a".into(), SLOW / 2, now);
        picker.answered(&"b".into(), SLOW, now);
        assert_eq!(four_turns(&mut picker, now), "a0 a0 a1 a1");
        picker.failed(&"a".into(), now);
        assert!(!picker.has_good_broker(now));
        assert_eq!(four_turns(&mut picker, now), "b0 b0 b1 b1");
    }

    #[test]
    fn a_key_picks_the_queue_that_java_picks_even_on_a_failed_broker() {
        let mut picker = picker();
        picker.failed(&"a".into(), Instant::now());
        // In Java these hash to 97 and to the lowest 32-bit integer.
        assert_eq!(picker.by_key("a").to_string(), "a queue 1");
        assert_eq!(picker.by_key("polygenelubricants").to_string(), "a queue 0");
    }
}
