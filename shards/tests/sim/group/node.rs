//! One machine of a group, and the process that runs its replica.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::env::Disk;
use corestage_shards::replica::{
    Confirmer, Member, MemberConfig, MemberId, Past, Replica, SlaveId, StreamError,
};
use corestage_shards::signal::Semaphore;
use corestage_shards::{Role, Shard};
use futures_lite::future::or;

use super::Group;
use super::network::{Links, Pipe};
use crate::world::{Fault, Machine, Process, World, trace};

pub struct Node {
    pub machine: Rc<Machine>,
    pub retention: Semaphore,
    pub id: Cell<MemberId>,
    /// For its next start.
    pub past: Cell<Past>,
    process: RefCell<Option<Rc<Process>>>,
    replica: RefCell<Option<Rc<Replica>>>,
    member: RefCell<Option<Rc<Member>>>,
    /// The process has failed, as it may on a full disk, and waits to be started again.
    has_failed: Cell<bool>,
}

impl Node {
    pub fn new(world: &Rc<World>, index: usize) -> Self {
        let (process, replica, member, has_failed) = Default::default();
        Self {
            machine: Machine::new(world),
            retention: Semaphore::new(1),
            id: Cell::new(MemberId(index as u64 + 1)),
            past: Cell::new(Past::Unknown),
            process,
            replica,
            member,
            has_failed,
        }
    }

    pub fn replica(&self) -> Option<Rc<Replica>> {
        self.replica.borrow().clone()
    }

    pub fn shard(&self) -> Option<Rc<Shard>> {
        self.replica().map(|replica| replica.shard())
    }

    pub fn member(&self) -> Option<Rc<Member>> {
        self.member.borrow().clone()
    }

    /// Runs `task` in the node's process, if it has one.
    pub fn run(&self, task: impl Future<Output = ()> + 'static) {
        if let Some(process) = &*self.process.borrow() {
            process.run(task);
        }
    }

    pub fn finish<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> T {
        let process = self.process.borrow().clone();
        process.expect("the node runs").finish(task)
    }

    /// SIGSTOP, until the node is revived.
    pub fn pause(&self) {
        if let Some(process) = &*self.process.borrow() {
            self.machine.world.count("faults: pauses");
            process.pause();
        }
    }

    pub fn kill(&self) {
        drop((
            self.replica.take(),
            self.member.take(),
            self.has_failed.take(),
        ));
        if let Some(process) = self.process.take() {
            process.kill();
        }
        self.machine.disk.disarm();
        self.machine.disk.forget_strikes();
    }

    pub fn wipe(&self) {
        self.kill();
        let disk = &self.machine.disk;
        disk.names().iter().for_each(|name| disk.delete(name));
        self.sync_directory();
    }

    /// Makes what an operator did to the directory durable.
    pub fn sync_directory(&self) {
        let (process, disk) = (self.machine.start(), self.machine.disk.clone());
        process.finish(async move { disk.sync().await }).unwrap();
    }

    pub fn describe(&self) -> String {
        let stats = self.shard().map(|shard| shard.stats());
        let log = stats.map(|stats| {
            (
                stats.log_start,
                stats.log_synced,
                stats.log_end,
                stats.pending_timers,
                stats.open_transactions,
            )
        });
        format!("{log:?} {:?}", self.member().map(|member| member.status()))
    }
}

impl Group {
    /// Gives the node its space back, and lets it go on or starts it.
    pub(super) fn revive(self: &Rc<Self>, index: usize) {
        let node = &self.nodes[index];
        node.machine.disk.leave_free(None);
        if node.has_failed.get() {
            node.kill();
        }
        if let Some(process) = &*node.process.borrow() {
            return process.resume();
        }
        trace!(self.world, "START node {index}");
        let process = node.machine.start();
        node.process.replace(Some(process.clone()));
        let this = self.clone();
        node.run(async move {
            let Err(error) = this.serve(index, process).await;
            let node = &this.nodes[index];
            assert!(
                node.machine.disk.has_struck(Fault::NoSpace),
                "node {index} has failed: {error}"
            );
            node.has_failed.set(true);
        });
    }

    async fn serve(
        self: &Rc<Self>,
        index: usize,
        process: Rc<Process>,
    ) -> Result<std::convert::Infallible, String> {
        let (node, config) = (&self.nodes[index], self.config(index));
        let (id, past) = (node.id.get(), node.past.replace(Past::Unknown));
        let links = Rc::new(Links {
            group: self.clone(),
            from: index,
            id,
        });
        let others = Vec::from_iter(
            self.wanted
                .borrow()
                .ids()
                .filter(|&it| it != id && self.is_raft),
        );
        let replica = Replica::open_healing(process.env(), config.clone(), &*links, &others).await;
        let replica = replica.map_err(|error| error.to_string())?;
        node.replica.replace(Some(replica.clone()));
        if self.is_raft {
            let (members, seed) = (self.members_at_start(id), self.world.draw(..));
            let member = Member::start(
                replica.clone(),
                MemberConfig {
                    id,
                    members,
                    past,
                    seed,
                },
                links,
            )
            .await;
            node.member
                .replace(Some(member.map_err(|error| error.to_string())?));
        }
        let follow = async {
            match config.role {
                Role::Slave => self.keep_following(index, &replica).await,
                Role::SyncMaster { .. } => self.keep_choosing_confirmer(&replica.shard()).await,
                Role::Master | Role::Member => std::future::pending().await,
            }
        };
        Err(or(
            or(async { replica.failure().await.to_string() }, follow),
            self.watch(&replica),
        )
        .await)
    }

    /// Passes the part of the confirming slave around, among those that may have it.
    async fn keep_choosing_confirmer(&self, shard: &Shard) -> String {
        loop {
            let slaves = shard.slave_progress().into_iter();
            if let Some(slave) = self
                .world
                .pick_any(slaves.filter(|it| it.has_all_confirmed))
            {
                shard.set_confirmer(Confirmer::Slave(slave.id));
                self.history
                    .confirmer
                    .set(Some(slave.id.broker_id as usize));
            }
            self.world.sleep(Duration::from_millis(100)).await;
        }
    }

    async fn keep_following(self: &Rc<Self>, index: usize, replica: &Replica) -> String {
        let id = SlaveId {
            broker_id: index as i64,
            run: self.world.draw(..),
        };
        loop {
            self.world
                .sleep(Duration::from_millis(self.world.draw(20..300)))
                .await;
            let master = &self.nodes[self.master.get()];
            let Some(feeder) = master.replica() else {
                continue;
            };
            let (near, far) = Pipe::pair(self, index, self.master.get());
            master.run(async move {
                let error = feeder.feed(id, &far).await;
                assert!(!matches!(error, StreamError::Malformed), "{error}");
            });
            match replica.follow(&near, async || Ok(())).await {
                error @ (StreamError::Diverged { .. }
                | StreamError::Malformed
                | StreamError::Shard(_)) => return error.to_string(),
                error => trace!(self.world, "node {index} loses its master: {error}"),
            }
        }
    }

    /// Counts the times that the replica's log is shortened.
    async fn watch(&self, replica: &Replica) -> String {
        loop {
            let before = replica.shard();
            self.world.sleep(Duration::from_millis(200)).await;
            if !Rc::ptr_eq(&before, &replica.shard()) {
                let has_jumped = replica.shard().stats().log_start > before.stats().log_end;
                self.world.count(if has_jumped {
                    "logs started over"
                } else {
                    "logs cut"
                });
            }
        }
    }
}
