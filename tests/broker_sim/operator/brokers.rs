//! Starting and stopping brokers, what each kind of stop may lose, and asking how they stand.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use corestage::node::{self, Roles};
use corestage::protocol::body::KvTable;
use corestage::protocol::{Request, RequestCode};
use futures_channel::mpsc;

use super::servers::FLUSH_INTERVAL;
use super::{ADMIN_TIMEOUT, Operator};
use crate::clients::queue_request;
use crate::machines::{Host, Process};
use crate::plan::{BROKER_NAME, BROKER_PORT, Mode, ip};
use crate::trace::note;
use crate::world::World;

/// The flush interval, and time for a slow disk to finish the sync.
const UNSYNCED_MAX: Duration = FLUSH_INTERVAL.saturating_mul(3);
/// By then a process has recovered its store, and has synced what it found in the ring.
const RECOVERY_MAX: Duration = Duration::from_secs(3);

pub(super) struct Broker {
    pub host: Rc<Host>,
    pub address: SocketAddr,
    /// With the way to send it SIGTERM.
    process: RefCell<Option<(Rc<Process>, mpsc::UnboundedSender<()>)>>,
    /// When its disk last had space again.
    pub freed_at: Cell<Duration>,
    /// Whatever it had acknowledged by then is synced.
    synced_until: Cell<Duration>,
    /// It has lost its power under `ASYNC_FLUSH`, and has not been started since.
    has_lost_tail: Cell<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    Clean,
    Kill,
    PowerCut,
}

/// By topic and queue.
pub(super) type Offsets = Vec<Vec<i64>>;

impl Broker {
    pub fn new(world: &Rc<World>, place: usize) -> Self {
        let (ip, cpus) = (ip(10 + place as u8), world.pick(&[1, 2, 2]));
        Self {
            host: Host::new(world, format!("broker{place}"), ip, cpus),
            address: SocketAddr::new(ip, BROKER_PORT),
            process: RefCell::default(),
            freed_at: Cell::default(),
            synced_until: Cell::default(),
            has_lost_tail: Cell::new(false),
        }
    }

    pub fn is_running(&self) -> bool {
        let process = self.process.borrow();
        process.as_ref().is_some_and(|it| it.0.is_running())
    }
}

impl Operator {
    pub(super) fn start_brokers(&self) {
        (0..self.brokers.len()).for_each(|it| self.start_broker(it));
    }

    /// Does nothing if it is running.
    pub(super) fn start_broker(&self, place: usize) {
        let broker = &self.brokers[place];
        if broker.is_running() {
            return;
        }
        note!("START {}", broker.host.name);
        if broker.has_lost_tail.take() && place == self.master.get() {
            let since = broker.synced_until.get();
            let mut messages = self.checker.messages.borrow_mut();
            let count = messages.release(|it| it.is_acknowledged_after(since));
            self.world
                .count_many("messages: lost as the mode allows", count);
            self.may_diverge.set(true);
            self.checker.leases.borrow_mut().allow_losses();
        }
        let roles = Roles {
            namesrv: None,
            broker: Some(self.broker_config(place)),
        };
        let (process, (signal, signals)) = (self.start_process(&broker.host), mpsc::unbounded());
        broker.process.replace(Some((process.clone(), signal)));
        process.clone().run(async move {
            if let Err(error) = node::supervise(roles, signals).await {
                let host = &process.host;
                assert!(
                    host.has_run_out_of_space(),
                    "failed: {} has ended with: {error}",
                    host.name
                );
                note!("ends with: {error}");
            }
            process.kill();
        });
    }

    pub(super) async fn stop_broker(&self, place: usize, how: Stop) {
        let broker = &self.brokers[place];
        let Some((process, signal)) = broker.process.borrow().clone() else {
            return;
        };
        note!("STOP {}: {how:?}", broker.host.name);
        self.disturb();
        self.allow_late_starts(how);
        let now = self.world.now();
        if process.is_running() && now > process.started.max(broker.freed_at.get()) + RECOVERY_MAX {
            broker.synced_until.set(now - UNSYNCED_MAX);
        }
        match how {
            Stop::Clean => {
                self.world.count("faults: clean stops");
                let _has_ended = signal.unbounded_send(());
                self.until(async || match process.is_running() {
                    true => Err(format!("{} has not stopped", broker.host.name)),
                    false => Ok(()),
                })
                .await;
            }
            Stop::Kill => {
                self.world.count("faults: kills");
                process.kill();
            }
            Stop::PowerCut => {
                self.world.count("faults: power cuts");
                process.cut_power();
                if !self.plan().flushes_sync && self.plan().mode != Mode::Raft {
                    broker.has_lost_tail.set(true);
                    self.allow_for_another_gap();
                    if place != self.master.get() {
                        let since = broker.synced_until.get();
                        let mut messages = self.checker.messages.borrow_mut();
                        messages.leave_to_master(|it| it.is_acknowledged_after(since));
                    }
                }
            }
        }
    }

    /// Starts a slave or a member again with an empty store.
    pub(super) async fn wipe(&self, place: usize) {
        self.stop_broker(place, Stop::Kill).await;
        let broker = &self.brokers[place];
        note!("WIPE {}", broker.host.name);
        std::fs::remove_dir_all(self.store_of(place)).unwrap_or_default();
        broker.host.forget_disks();
        self.checker.topics.borrow_mut().forget(broker.address);
        self.checker.messages.borrow_mut().leave_to_master(|_| true);
        self.start_broker(place);
    }

    /// In a Raft group, the one that the name server lists.
    pub(super) async fn find_master(&self) -> Option<usize> {
        if self.plan().mode != Mode::Raft {
            return Some(self.master.get());
        }
        self.admin.refresh_route(BROKER_NAME).await;
        let master = self.admin.master()?;
        self.brokers.iter().position(|it| it.address == master)
    }

    /// Until every broker serves, and one is the master.
    pub(super) async fn wait_for_brokers(&self) -> usize {
        for (place, broker) in self.brokers.iter().enumerate() {
            self.until(async || {
                if self.max_offsets(place).await.is_some() {
                    return Ok(());
                }
                self.mend_if_diverged(place).await;
                Err(format!("{} does not serve", broker.host.name))
            })
            .await;
        }
        self.until(async || self.find_master().await.ok_or("there is no master".into()))
            .await
    }

    pub(super) async fn max_offsets(&self, place: usize) -> Option<Offsets> {
        let mut offsets = vec![Vec::new(); self.plan().topics];
        for (topic, queue) in self.queues() {
            let request = queue_request(RequestCode::GET_MAX_OFFSET, topic, queue);
            let answer = self
                .inspector
                .ask(self.brokers[place].address, &request, ADMIN_TIMEOUT);
            offsets[topic].push(answer.await?.required("offset").unwrap());
        }
        Some(offsets)
    }

    /// What `mqadmin brokerStatus` shows.
    pub(super) async fn status(&self, place: usize) -> Option<KvTable> {
        let request = Request::new(RequestCode::GET_BROKER_RUNTIME_INFO);
        let answer = self
            .admin
            .ask(self.brokers[place].address, &request, ADMIN_TIMEOUT);
        Some(answer.await?.json_body().unwrap())
    }

    /// The group's stored offset. `None` if there is none, or no answer.
    pub(super) async fn stored_offset(
        &self,
        place: usize,
        group: usize,
        queue: usize,
    ) -> Option<i64> {
        let plan = self.plan().groups[group];
        let request = queue_request(RequestCode::QUERY_CONSUMER_OFFSET, plan.topic, queue)
            .field("consumerGroup", plan.name)
            .field("setZeroIfNotFound", false);
        let answer = self
            .admin
            .ask(self.brokers[place].address, &request, ADMIN_TIMEOUT);
        let offset = answer.await?.required("offset").unwrap();
        (self.checker).check_offset(group, queue, offset, "the stored offset");
        Some(offset)
    }

    /// Each with its topic.
    pub(super) fn queues(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let queues = self.plan().queues;
        (0..self.plan().topics).flat_map(move |topic| (0..queues).map(move |it| (topic, it)))
    }

    /// The brokers other than this one.
    pub(super) fn others(&self, place: usize) -> Vec<usize> {
        (0..self.brokers.len()).filter(|&it| it != place).collect()
    }
}
