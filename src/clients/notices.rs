//! Telling a group's members to share out the queues again.
//!
//! Each member that is told asks for the list of all, so a round of notices costs the square of the group's size. A small
//! group is told of every change at once. A larger one is told at once of the first, and then rests for a time that grows
//! with its size. All that changes during the rest shares the next round.

use std::rc::Rc;
use std::time::Duration;

use corestage_shards::{Group, runtime};
use futures_util::future::join_all;

use super::{ClientRegistry, Clients, Notice, Peer};

const SMALL_GROUP_MAX: usize = 32;
/// The largest group rests for 5 s. Clients rebalance by themselves every 20 s.
const REST_PER_MEMBER: Duration = Duration::from_micros(500);
const NOTICES_AT_ONCE: usize = 128;

impl ClientRegistry {
    pub(super) async fn notify(self: &Rc<Self>, groups: impl IntoIterator<Item = Group>) {
        for group in groups {
            self.notify_group(group);
            runtime::yield_if_needed().await;
        }
    }

    fn notify_group(self: &Rc<Self>, group: Group) {
        let consumers = self.consumers.borrow();
        let size = consumers
            .group(group.as_str())
            .map_or(0, |it| it.members().len());
        drop(consumers);
        if size <= SMALL_GROUP_MAX {
            drop(self.tell(&group, &self.members_to_tell(&group)));
        } else if self
            .resting
            .borrow_mut()
            .insert(group.clone(), true)
            .is_none()
        {
            self.tasks
                .spawn_background(self.clone().tell_in_rounds(group));
        }
    }

    async fn tell_in_rounds(self: Rc<Self>, group: Group) {
        while self.resting.borrow_mut().insert(group.clone(), false) == Some(true) {
            let members = self.members_to_tell(&group);
            for some in members.chunks(NOTICES_AT_ONCE) {
                self.tell(&group, some).await;
                runtime::yield_if_needed().await;
            }
            if !self
                .tasks
                .sleep(REST_PER_MEMBER * members.len() as u32)
                .await
            {
                break;
            }
        }
        self.resting.borrow_mut().remove(&group);
    }

    fn members_to_tell(&self, name: &Group) -> Vec<Peer> {
        let (catalog, consumers) = (self.metadata.catalog(), self.consumers.borrow());
        let config = catalog.group(name.as_str());
        let is_on = self.router.config().notify_consumer_ids_changed_enable
            && config.is_none_or(|it| it.notify_consumer_ids_changed_enable);
        let group = consumers.group(name.as_str()).filter(|_| is_on);
        group.map_or_else(Vec::new, |it| it.members().map(|(peer, _)| peer).collect())
    }

    /// It takes one job for each core. The future may be dropped.
    fn tell(&self, group: &Group, members: &[Peer]) -> impl Future + use<> {
        let on_core = |core| {
            let own = Vec::from_iter(members.iter().copied().filter(|it| it.core == core));
            let notice = Notice::MembersChanged(group.clone());
            (!own.is_empty()).then(|| {
                self.router.ask(core, move |clients: &Rc<Clients>| {
                    for connected in own.into_iter().filter_map(|it| clients.connected(it)) {
                        connected.channel.offer(&notice);
                    }
                })
            })
        };
        join_all(self.router.cores().filter_map(on_core))
    }
}
