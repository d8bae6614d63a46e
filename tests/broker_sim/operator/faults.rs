//! The steps of which a run is made. A fault may last until later steps have struck too.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::runtime;

use super::Operator;
use super::brokers::Stop;
use crate::checker::{LOCK_TRUST, TopicState};
use crate::machines::{Cut, Network};
use crate::plan::{Kind, Mode, NAME_SERVER};
use crate::trace::note;

/// What the link of the control log calls its shard.
const CONTROL_SHARD: u8 = u8::MAX;

impl Operator {
    pub(super) async fn take_step(self: &Rc<Self>) {
        let (world, plan) = (&self.world, self.plan());
        let (has_replicas, group) = (plan.brokers > 1, world.below(self.groups.len()));
        if world.one_in(2) {
            self.send_burst(world.draw(2..8), world.below(1500)).await;
        }
        match world.draw(..if plan.mode == Mode::Raft { 30 } else { 24 }) {
            24..27 => self.change_master_unnoticed().await,
            27.. => self.replace_member().await,
            0..5 => self.restart_broker().await,
            5 => self.restart_all().await,
            6 if plan.mode == Mode::Raft => self.make_masters_unfit().await,
            6..9 => self.partition(),
            9..12 => self.change_topics().await,
            12..14 => self.shorten_disk().await,
            14 if world.one_in(3) => self.expire_segments().await,
            14 => self.step_clock(),
            15 => self.change_subscription(group).await,
            16 => self.stop_group(group).await,
            17 => {
                let members = &self.groups[group].members;
                self.stop_consumer(&members[world.below(members.len())])
                    .await;
                self.pause(1000).await;
                self.start_consumers();
            }
            18 if has_replicas => self.wipe_replica().await,
            23 if has_replicas && world.one_in(2) => self.shorten_disk().await,
            19..23 if has_replicas => self.lag_and_fail_over().await,
            19..21 => self.restart_broker().await,
            _ => self.mend_at_once(),
        }
        if plan.groups[0].kind == Kind::Orderly && world.one_in(5) {
            let millis = world.draw(..2 * LOCK_TRUST.as_millis() as u64);
            runtime::sleep(Duration::from_millis(millis)).await;
        }
    }

    pub(super) fn disturb(&self) {
        self.is_calm.set(false);
        self.checker.disturb();
    }

    pub(super) fn any_stop(&self) -> Stop {
        self.world.pick(&[Stop::Clean, Stop::Kill, Stop::PowerCut])
    }

    /// Heals the network and starts whatever has stopped, without waiting for any of it.
    pub(super) fn mend_at_once(&self) {
        note!("HEAL");
        Network::current().heal();
        self.start_brokers();
        self.start_consumers();
    }

    pub(super) async fn mend_servers(&self) -> usize {
        note!("HEAL");
        Network::current().heal();
        self.start_brokers();
        self.wait_for_brokers().await
    }

    async fn restart_broker(&self) {
        let master = self.find_master().await.filter(|_| self.world.one_in(2));
        let place = master.unwrap_or(self.world.below(self.brokers.len()));
        self.stop_broker(place, self.any_stop()).await;
        self.pause(1500).await;
        if self.brokers.len() == 1 || !self.world.one_in(4) {
            self.start_broker(place);
        }
    }

    async fn restart_all(&self) {
        let how = self.any_stop();
        for place in 0..self.brokers.len() {
            self.stop_broker(place, how).await;
        }
        for place in 0..self.brokers.len() {
            self.pause(500).await;
            self.start_broker(place);
        }
    }

    fn partition(&self) {
        let (world, place) = (&self.world, self.world.below(self.brokers.len()));
        let broker = self.brokers[place].host.ip;
        let replicas = Vec::from_iter(
            self.others(place)
                .iter()
                .map(|&it| self.brokers[it].host.ip),
        );
        let members = self.groups.iter().flat_map(|it| &it.members);
        let consumer = world.pick_any(members.map(|it| it.host.ip)).unwrap();
        let brokers = Vec::from_iter(self.brokers.iter().map(|it| it.host.ip));
        match world.draw(..8) {
            0..2 if !replicas.is_empty() => self.cut(broker, &replicas, None),
            2 if !replicas.is_empty() => self.cut(broker, &replicas[..1], None),
            3..5 if !replicas.is_empty() => self.cut(broker, &replicas, Some(self.any_shard())),
            5 => self.cut(broker, &[&replicas[..], &[NAME_SERVER.ip()]].concat(), None),
            6 => self.cut(consumer, &[NAME_SERVER.ip(), broker], None),
            _ => self.cut(consumer, &brokers, None),
        }
    }

    fn any_shard(&self) -> u8 {
        match self.world.one_in(4) {
            true => CONTROL_SHARD,
            false => self.world.below(self.plan().shards) as u8,
        }
    }

    pub(super) fn cut(&self, host: IpAddr, others: &[IpAddr], shard: Option<u8>) {
        note!("PARTITION of {host} from {others:?}, shard {shard:?}");
        self.disturb();
        self.world.count(match shard {
            Some(_) => "faults: partitions of one shard",
            None => "faults: partitions",
        });
        for &other in others {
            let hosts = [host, other];
            Network::current().cut(Cut { hosts, shard });
        }
    }

    /// Deletes a topic, and mostly makes it again. The next step may strike before that is done.
    async fn change_topics(self: &Rc<Self>) {
        let (own, topic) = (self.clone(), self.world.below(self.plan().topics));
        let (done, finished) = corestage_shards::signal::completion();
        runtime::spawn(async move {
            own.change_topic(topic).await;
            done(());
        });
        if self.world.one_in(4) {
            return;
        }
        runtime::timeout(Duration::from_secs(3), finished).await;
        if self.checker.topics.borrow().state(topic) == TopicState::Absent && !self.world.one_in(4)
        {
            self.pause(1000).await;
            self.change_topic(topic).await;
            self.send_burst(self.world.draw(2..10), 100).await;
        }
    }

    fn step_clock(&self) {
        let host = &self.brokers[self.world.below(self.brokers.len())].host;
        let millis = self.world.pick(&[2_000, 100_000, 4_000_000]) * self.world.pick(&[-1, 1]);
        note!("CLOCK of {} steps by {millis} ms", host.name);
        self.disturb();
        self.world.count("faults: clock steps");
        self.checker.leases.borrow_mut().has_stepped_clock = true;
        host.step_clock(millis);
    }

    /// A Raft group survives the loss of one store at a time, so a run has only one.
    async fn wipe_replica(&self) {
        let is_raft = self.plan().mode == Mode::Raft;
        let mut places = self.others(self.master.get());
        places.extend(is_raft.then_some(self.master.get()));
        if !(self.has_wiped.replace(true) && is_raft) {
            self.world.count("faults: wiped stores");
            self.wipe(self.world.pick(&places)).await;
        }
    }

    /// Often lets a replica fall behind on one log, or on all, before the master goes.
    async fn lag_and_fail_over(self: &Rc<Self>) {
        let Some(master) = self.find_master().await else {
            return self.mend_at_once();
        };
        let (world, replicas) = (&self.world, self.others(master));
        let successor = world.pick(&replicas);
        if !world.one_in(3) {
            let shard = (!world.one_in(4)).then(|| self.any_shard());
            let [one, other] = [master, successor].map(|it| self.brokers[it].host.ip);
            self.cut(one, &[other], shard);
            if world.one_in(3) {
                self.change_topics().await;
            }
            self.send_burst(world.draw(2..8), 100).await;
            self.pause(1500).await;
        }
        self.fail_over(successor).await;
    }

    /// Stops the master. A Raft group elects whom it likes.
    pub(super) async fn fail_over(&self, wanted: usize) {
        let Some(old) = self.find_master().await else {
            return;
        };
        if self.plan().has_slaves() {
            self.take_over(self.any_stop(), wanted).await;
        } else {
            self.stop_broker(old, self.any_stop()).await;
            runtime::sleep(Duration::from_millis(self.world.draw(..2500))).await;
        }
        if self.world.one_in(2) {
            Network::current().heal();
        }
        let is_renewed =
            self.master.get() != old && self.plan().has_slaves() && self.world.one_in(4);
        if is_renewed {
            self.change_topic(0).await;
            self.create_topics().await;
            self.send_burst(self.world.draw(2..10), 100).await;
        }
        self.pause(1000).await;
        self.start_broker(old);
        // The old master still has the groups' offsets in the topic's former life.
        if is_renewed && self.world.one_in(2) {
            self.stop_group(0).await;
            self.send_burst(self.world.draw(2..10), 100).await;
            runtime::sleep(Duration::from_millis(self.world.draw(..2000))).await;
            self.take_over(self.any_stop(), old).await;
        }
    }
}
