//! Starting and stopping consumers, and changing what a group subscribes to.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::Operator;
use crate::checker::{Checker, Subscription};
use crate::clients::{Consumer, OffsetFile};
use crate::machines::{Host, Process};
use crate::plan::ip;
use crate::trace::note;

pub(super) struct Group {
    /// What a member that starts now subscribes to.
    subscription: RefCell<Rc<Subscription>>,
    pub members: Vec<Member>,
}

pub(super) struct Member {
    pub host: Rc<Host>,
    file: OffsetFile,
    /// Part of its client id, unless the application sets an `instanceName`.
    process_id: Cell<u32>,
    running: RefCell<Option<(Rc<Process>, Rc<Consumer>)>>,
}

impl Group {
    pub fn new(checker: &Checker, place: usize) -> Self {
        let (world, plan) = (&checker.world, checker.plan.groups[place]);
        let subscription = Rc::new(Subscription(world.pick(&[0b111, 0b011])));
        checker.subscribe(place, &subscription);
        let member = |number| Member {
            host: Host::new(
                world,
                format!("{}{number}", plan.name),
                ip((100 + 10 * place + number) as u8),
                1,
            ),
            file: OffsetFile::default(),
            process_id: Cell::new(0),
            running: RefCell::default(),
        };
        Self {
            subscription: RefCell::new(subscription),
            members: (0..plan.members).map(member).collect(),
        }
    }
}

impl Operator {
    /// Those that are not running.
    pub(super) fn start_consumers(&self) {
        for (place, group) in self.groups.iter().enumerate() {
            for member in group
                .members
                .iter()
                .filter(|it| it.running.borrow().is_none())
            {
                member
                    .process_id
                    .update(|id| id + u32::from(self.world.one_in(2)));
                let id = format!("{}@{}", member.host.name, member.process_id.get());
                note!("START {id}");
                let subscription = group.subscription.borrow().clone();
                let consumer =
                    Consumer::new(&self.checker, id, place, subscription, member.file.clone());
                let process = self.start_process(&member.host);
                member
                    .running
                    .replace(Some((process.clone(), consumer.clone())));
                process.clone().run(async move {
                    consumer.run().await;
                    process.kill();
                });
            }
        }
    }

    /// Until every queue has a reader in each group.
    pub(super) async fn wait_for_consumers(&self) {
        for group in &self.groups {
            let count = |it: &Member| Some(it.running.borrow().as_ref()?.1.queue_count());
            let is_reading =
                || group.members.iter().filter_map(count).sum::<usize>() >= self.plan().queues;
            let idle = || {
                format!(
                    "the group of {} does not read every queue",
                    group.members[0].host.name
                )
            };
            self.until(async || is_reading().then_some(()).ok_or_else(idle))
                .await;
        }
    }

    pub(super) async fn stop_consumer(&self, member: &Member) {
        let Some((process, consumer)) = member.running.take() else {
            return;
        };
        self.disturb();
        if self.world.one_in(2) {
            note!("STOP {}: Clean", consumer.id);
            consumer.ask_to_stop();
            let running = || format!("{} has not stopped", consumer.id);
            self.until(async || (!process.is_running()).then_some(()).ok_or_else(running))
                .await;
        } else {
            note!("STOP {}: Kill", consumer.id);
            self.world.count("consumers: kills");
            process.kill();
        }
        self.checker.locks.borrow_mut().client_ended(&consumer.id);
    }

    pub(super) async fn stop_group(&self, place: usize) {
        self.world.count("consumers: groups stopped");
        for member in &self.groups[place].members {
            self.stop_consumer(member).await;
        }
    }

    /// A rolling change, which may be left after the first member.
    pub(super) async fn change_subscription(&self, place: usize) {
        self.world.count("consumers: new subscriptions");
        let group = &self.groups[place];
        let subscription = Rc::new(Subscription(self.world.pick(&[0b001, 0b011, 0b101, 0b111])));
        self.checker.subscribe(place, &subscription);
        group.subscription.replace(subscription);
        self.resubscribe(
            group,
            self.world.pick(&group.members.iter().collect::<Vec<_>>()),
        )
        .await;
        self.checker.subscriptions.borrow_mut()[place].is_newest_online = self.is_calm.get();
        self.send_burst(6, 100).await;
        if !self.world.one_in(3) {
            self.pause(2000).await;
            self.finish_subscriptions().await;
        }
    }

    pub(super) async fn finish_subscriptions(&self) {
        for group in &self.groups {
            for member in &group.members {
                self.resubscribe(group, member).await;
            }
        }
    }

    async fn resubscribe(&self, group: &Group, member: &Member) {
        let subscription = group.subscription.borrow().clone();
        let running = member.running.borrow().clone();
        if let Some((process, consumer)) =
            running.filter(|it| !it.1.has_subscription(&subscription))
        {
            self.run_in(
                &process,
                async move { consumer.subscribe(subscription).await },
            )
            .await;
        }
    }
}
