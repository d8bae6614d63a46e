//! Every message that was sent, what was promised about it, and who has been given it.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::record::Record;

use super::subscriptions::Claim;
use super::{Checker, Life, Subscription, TAGS, TopicState};
use crate::plan::TOPICS;

/// A body is the message's number, and then its lowest byte over and over.
const NUMBER_BYTES: usize = 4;

/// Each attempt to send is a message of its own.
pub struct Message {
    pub number: usize,
    pub topic: usize,
    pub queue: usize,
    pub tag: usize,
    body_bytes: usize,
    /// When it was acknowledged, and at which offset.
    pub ack: Option<(Duration, i64)>,
    /// It was stored in this life of its topic, or an earlier one.
    stored_by: Option<Life>,
    /// If it is acknowledged, it must be kept.
    is_promised: bool,
    /// A slave that takes over must have it.
    pub is_replicated: bool,
    /// For each group, until that is given the message.
    claims: Vec<Claim>,
}

#[derive(Default)]
pub struct Messages {
    all: Vec<Message>,
    /// Retention has had cause to delete segments.
    may_be_trimmed: bool,
    /// A former master may tell offsets past the ends of this one's queues, from which this one sends consumers back.
    pub has_other_offsets: bool,
}

impl Message {
    pub fn body(&self) -> Vec<u8> {
        let mut body = vec![self.number as u8; NUMBER_BYTES + self.body_bytes];
        body[..NUMBER_BYTES].copy_from_slice(&(self.number as u32).to_be_bytes());
        body
    }

    /// Its offset, if it is acknowledged and must be kept.
    pub fn promised_at(&self) -> Option<i64> {
        self.ack.filter(|_| self.is_promised).map(|ack| ack.1)
    }

    /// Also true of one whose acknowledgement may be on its way.
    pub fn is_acknowledged_after(&self, time: Duration) -> bool {
        self.ack.is_none_or(|ack| ack.0 >= time)
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (topic, tag) = (TOPICS[self.topic], TAGS[self.tag]);
        write!(f, "m{} ({topic}/{}, tag {tag}", self.number, self.queue)?;
        match self.ack {
            Some((time, offset)) => write!(f, ", offset {offset}, acknowledged at {time:.3?})"),
            None => write!(f, ")"),
        }
    }
}

impl Messages {
    pub fn iter(&self) -> impl Iterator<Item = &Message> {
        self.all.iter()
    }

    pub fn get(&self, number: usize) -> &Message {
        &self.all[number]
    }

    /// These are promised no more. Gives how many of them were acknowledged and promised.
    pub fn release(&mut self, is_meant: impl Fn(&Message) -> bool) -> u64 {
        let meant = self.all.iter_mut().filter(|it| is_meant(it));
        let released = meant.map(|it| std::mem::take(&mut it.is_promised) && it.ack.is_some());
        released.map(u64::from).sum()
    }

    /// No slave need have these any more.
    pub fn leave_to_master(&mut self, is_meant: impl Fn(&Message) -> bool) {
        let meant = self.all.iter_mut().filter(|it| is_meant(it));
        meant.for_each(|it| it.is_replicated = false);
    }

    pub(super) fn may_be_trimmed(&self) -> bool {
        self.may_be_trimmed
    }

    /// Retention may delete segments, and a slave that lacks those starts over.
    pub fn allow_trimming(&mut self) {
        self.may_be_trimmed = true;
        self.leave_to_master(|_| true);
    }

    fn drop_claims(&mut self, group: usize, is_meant: impl Fn(&Message) -> bool) {
        let meant = self.all.iter_mut().filter(|it| is_meant(it));
        meant.for_each(|it| it.claims[group] = Claim::None);
    }
}

impl Checker {
    /// Gives the message's number.
    pub fn begin_send(&self, topic: usize, queue: usize, tag: usize, body_bytes: usize) -> usize {
        let (mut messages, groups) = (self.messages.borrow_mut(), self.subscriptions.borrow());
        let claims = groups.iter().zip(&self.plan.groups);
        let claims = claims.map(|(group, plan)| match plan.topic == topic {
            true => group.claim(tag),
            false => Claim::None,
        });
        let number = messages.all.len();
        messages.all.push(Message {
            number,
            topic,
            queue,
            tag,
            body_bytes,
            ack: None,
            stored_by: None,
            is_promised: self.topics.borrow().state(topic) != TopicState::Deleting,
            is_replicated: true,
            claims: claims.collect(),
        });
        number
    }

    pub fn acknowledged(&self, number: usize, offset: i64, is_replicated: bool) {
        let message = &mut self.messages.borrow_mut().all[number];
        message.ack = Some((self.world.now(), offset));
        message.is_replicated &= is_replicated;
        let life = self.topics.borrow().newest_life(message.topic);
        message.stored_by.get_or_insert(life);
    }

    /// Gives the number of a record's message. `deleted` is what `broker` knew when it was asked.
    pub fn pulled(&self, record: &Record<'_>, broker: SocketAddr, deleted: Life) -> usize {
        let number = u32::from_be_bytes(*record.body.first_chunk().unwrap()) as usize;
        let message = &mut self.messages.borrow_mut().all[number];
        let offset = record.queue_offset.0 as i64;
        assert!(
            record.body == message.body()
                && record.topic == TOPICS[message.topic]
                && record.queue_id.0 as usize == message.queue
                && message.ack.is_none_or(|ack| ack.1 == offset),
            "altered: {broker} serves {message} as {}, offset {offset}",
            record.queue(),
        );
        let life = self.topics.borrow().newest_life(message.topic);
        assert!(
            *message.stored_by.get_or_insert(life) > deleted,
            "returned: {broker} serves {message}, whose topic has been deleted since"
        );
        number
    }

    pub fn delivered(&self, group: usize, number: usize) {
        self.world.count("clients: deliveries");
        self.messages.borrow_mut().all[number].claims[group] = Claim::None;
    }

    /// `source` says who holds `offset` for the group.
    pub fn check_offset(&self, group: usize, queue: usize, offset: i64, source: &str) {
        if self.messages.borrow().has_other_offsets && self.is_past_end(group, queue, offset) {
            return;
        }
        let messages = self.messages.borrow();
        let passed = messages.iter().find(|it| {
            it.claims[group] == Claim::Firm
                && it.queue == queue
                && it.promised_at().is_some_and(|at| at < offset)
        });
        if let Some(message) = passed {
            let name = self.plan.groups[group].name;
            panic!(
                "skipped: {source} puts {name} at offset {offset}, and it was never given {message}"
            );
        }
    }

    /// A commit past the queue's end is not yet the group's offset, since the broker may refuse it.
    pub fn check_commit(&self, group: usize, queue: usize, offset: i64) {
        if !self.is_past_end(group, queue, offset) {
            self.check_offset(group, queue, offset, "a consumer's commit");
        }
    }

    fn is_past_end(&self, group: usize, queue: usize, offset: i64) -> bool {
        let (messages, topic) = (self.messages.borrow(), self.plan.groups[group].topic);
        let sent = messages.all.iter().rev();
        let mut sent = sent.filter(|it| (it.topic, it.queue) == (topic, queue));
        sent.find_map(|it| it.ack)
            .is_none_or(|(_, last)| offset > last + 1)
    }

    /// A message that some group still waits for.
    pub fn undelivered(&self) -> Option<String> {
        let messages = self.messages.borrow();
        let mut promised = messages.iter().filter(|it| it.promised_at().is_some());
        promised.find_map(|message| {
            let group = message.claims.iter().position(|&it| it != Claim::None)?;
            Some(format!(
                "{} was never given {message}",
                self.plan.groups[group].name
            ))
        })
    }

    /// `stored` are all the messages that the master holds.
    pub fn check_store(&self, stored: &BTreeSet<usize>) {
        let messages = self.messages.borrow();
        let mut promised = messages.iter().filter(|it| it.promised_at().is_some());
        match promised.find(|it| !stored.contains(&it.number)) {
            Some(_) if messages.may_be_trimmed => self.world.count("retention: queues shortened"),
            Some(message) => panic!("lost: the master lacks {message}"),
            None => {}
        }
    }

    /// The group's members are about to change to `subscription`.
    pub fn subscribe(&self, group: usize, subscription: &Rc<Subscription>) {
        self.subscriptions.borrow_mut()[group].add(subscription);
        let is_given_up = |it: &Message| !subscription.takes(it.tag);
        self.messages.borrow_mut().drop_claims(group, is_given_up);
    }

    /// A member may lose its connection, and then nothing is held back for it.
    pub fn disturb(&self) {
        self.leases.borrow_mut().is_disturbed = true;
        for (place, group) in self.subscriptions.borrow_mut().iter_mut().enumerate() {
            group.is_newest_online = false;
            let is_held = |it: &Message| it.claims[place] == Claim::HeldBack;
            self.messages.borrow_mut().drop_claims(place, is_held);
        }
    }

    /// No group need be given these, though the master must keep them.
    pub fn allow_skipping(&self, is_meant: impl Fn(&Message) -> bool) {
        for group in 0..self.plan.groups.len() {
            self.messages.borrow_mut().drop_claims(group, &is_meant);
        }
    }

    /// Retention may delete what has been sent so far before the group reads it.
    pub fn allow_expiry(&self, group: usize, has_offsets: bool) {
        self.messages.borrow_mut().drop_claims(group, |_| true);
        self.subscriptions.borrow_mut()[group].may_start_late |= !has_offsets;
    }
}
