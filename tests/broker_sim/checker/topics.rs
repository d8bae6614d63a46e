//! Each topic's lives, from a creation to a deletion, and which brokers are known to have heard of their ends.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::Checker;
use crate::plan::TOPICS;
use crate::trace::note;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Life(pub usize);

/// A request that has failed may still have had its effect, so a topic is in between until one succeeds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TopicState {
    #[default]
    Absent,
    Creating,
    Live,
    Deleting,
}

#[derive(Default)]
pub struct Topics([Topic; TOPICS.len()]);

#[derive(Default)]
struct Topic {
    state: TopicState,
    /// For each life that has begun, what `deleted` was then. The first life is 1.
    lives: Vec<Life>,
    /// The last life that the operator has tried to end, and the last that has ended.
    doomed: Life,
    deleted: Life,
    /// What `deleted` was when each broker last answered as the master. Any other may lag.
    known: BTreeMap<SocketAddr, Life>,
    /// The last life in which each broker was seen to have the topic.
    listed: BTreeMap<SocketAddr, Life>,
}

impl Topics {
    pub fn state(&self, topic: usize) -> TopicState {
        self.0[topic].state
    }

    /// No message can be in a later one.
    pub fn newest_life(&self, topic: usize) -> Life {
        Life(self.0[topic].lives.len())
    }

    /// The last life of which `broker` must serve nothing.
    pub fn deleted_at(&self, topic: usize, broker: SocketAddr) -> Life {
        let known = self.0[topic].known.get(&broker);
        known.copied().unwrap_or_default()
    }

    pub fn begin_creation(&mut self, topic: usize) -> Life {
        let own = &mut self.0[topic];
        if own.state == TopicState::Absent {
            own.lives.push(own.deleted);
        }
        own.state = TopicState::Creating;
        self.newest_life(topic)
    }

    pub fn created(&mut self, topic: usize, master: SocketAddr) {
        self.0[topic].state = TopicState::Live;
        self.note_master(topic, master);
    }

    pub fn note_master(&mut self, topic: usize, master: SocketAddr) {
        let topic = &mut self.0[topic];
        topic.known.insert(master, topic.deleted);
    }

    pub fn note_listed(&mut self, topic: usize, broker: SocketAddr, life: Life) {
        self.0[topic].listed.insert(broker, life);
    }

    /// The broker has lost its store, or its part.
    pub fn forget(&mut self, broker: SocketAddr) {
        for topic in &mut self.0 {
            topic.known.remove(&broker);
            topic.listed.remove(&broker);
        }
    }
}

impl Checker {
    pub fn begin_deletion(&self, topic: usize) {
        let own = &mut self.topics.borrow_mut().0[topic];
        (own.state, own.doomed) = (TopicState::Deleting, Life(own.lives.len()));
        self.messages.borrow_mut().release(|it| it.topic == topic);
    }

    pub fn deleted(&self, topic: usize, master: SocketAddr) {
        let mut topics = self.topics.borrow_mut();
        let own = &mut topics.0[topic];
        (own.state, own.deleted) = (TopicState::Absent, own.doomed);
        topics.note_master(topic, master);
        let mut groups = self.subscriptions.borrow_mut();
        for (group, plan) in groups.iter_mut().zip(&self.plan.groups) {
            group.may_start_late &= plan.topic != topic;
        }
    }

    /// A slave that has taken over has the topic in this life, or not at all. It may lack the last changes to topics,
    /// and the topic's messages are then promised no more. Under `SYNC_MASTER` none of them can have got `SEND_OK`.
    pub fn found_after_take_over(&self, topic: usize, master: SocketAddr, life: Option<Life>) {
        note!("the new master has {} in {life:?}", TOPICS[topic]);
        let Some(life) = life else {
            self.messages.borrow_mut().release(|it| it.topic == topic);
            self.deleted(topic, master);
            // Of a life that it never listed, it may have missed both the creation and the deletion.
            let mut topics = self.topics.borrow_mut();
            let own = &mut topics.0[topic];
            own.deleted = (own.listed.get(&master).copied().unwrap_or_default()).min(own.doomed);
            return topics.note_master(topic, master);
        };
        let newest = self.topics.borrow().newest_life(topic);
        if life != newest || self.topics.borrow().state(topic) == TopicState::Absent {
            self.world.count("take-overs: deletions lost");
            self.begin_deletion(topic);
        }
        let mut topics = self.topics.borrow_mut();
        topics.0[topic].deleted = topics.0[topic].lives[life.0 - 1];
        topics.note_master(topic, master);
    }
}
