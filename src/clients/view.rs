//! One core's copy of the subscriptions. Nothing borrowed is handed out.

use std::sync::Arc;

use corestage_shards::{Consumer, Group, Selection, SelectionId, Topic};
use foldhash::HashMap;

use super::members::{Disagreements, MemberSubscriptions, Publication, Subscriptions, Versions};
use super::{Clients, Peer};

#[derive(Default)]
pub(super) struct View {
    subscriptions: HashMap<Group, Arc<Subscriptions>>,
    /// Only the groups that have any.
    disagreements: HashMap<Group, Arc<Disagreements>>,
    /// Those of the connections of this core.
    members: HashMap<Peer, HashMap<Group, Arc<MemberSubscriptions>>>,
    versions: Versions,
}

impl Clients {
    /// `None` while the group has no member.
    pub fn subscriptions(&self, group: &str) -> Option<Arc<Subscriptions>> {
        self.view.borrow().subscriptions.get(group).cloned()
    }

    /// Whether a connection of this core is in any consumer group.
    pub fn is_member(&self, peer: Peer) -> bool {
        self.view.borrow().members.contains_key(&peer)
    }

    /// What a connection of this core subscribes to as a member of `group`.
    pub fn member(&self, peer: Peer, group: &Group) -> Option<Arc<MemberSubscriptions>> {
        self.view.borrow().members.get(&peer)?.get(group).cloned()
    }

    /// What the member that has, or lately had, this `subVersion` takes from `topic`.
    pub fn selection_of(&self, group: &Group, topic: &Topic, version: i64) -> Option<SelectionId> {
        self.view.borrow().versions.selection(group, topic, version)
    }

    /// What a shard must know of `member`, or of a connection that is none, to move the group's offset.
    pub fn consumer(
        &self,
        member: Option<&MemberSubscriptions>,
        group: &Group,
        topic: &Topic,
    ) -> Consumer {
        Consumer {
            member: member.and_then(|it| Some((it.id, it.table.clustered(topic)?.selection_id))),
            disagreement: self.disagreement(group, topic),
        }
    }

    /// What the group's clustering members take from `topic`.
    pub fn selections(&self, group: &Group, topic: &Topic) -> Vec<Selection> {
        match self.disagreement(group, topic) {
            Some(selections) => selections.to_vec(),
            None => {
                let table = self.subscriptions(group.as_str());
                Vec::from_iter(table.and_then(|it| it.clustered(topic)?.selection()))
            }
        }
    }

    fn disagreement(&self, group: &Group, topic: &Topic) -> Option<Arc<[Selection]>> {
        let view = self.view.borrow();
        view.disagreements.get(group)?.by_topic.get(topic).cloned()
    }

    /// Brings this core and its shards up to date.
    pub(super) fn take(&self, new: Publication) {
        let (mut view, group) = (self.view.borrow_mut(), &new.group);
        set(&mut view.subscriptions, group, new.subscriptions);
        set(&mut view.disagreements, group, new.disagreements);
        if let Some((peer, own)) = new.member {
            view.versions.set(group, peer, own.clone());
            if peer.core == self.router.core() {
                let groups = view.members.entry(peer).or_default();
                set(groups, group, own);
                if groups.is_empty() {
                    view.members.remove(&peer);
                }
            }
        }
        drop(view);
        for shard in self.router.shards() {
            shard.release_offsets(group, |topic| self.selections(group, topic));
        }
    }
}

fn set<T>(table: &mut HashMap<Group, T>, group: &Group, value: Option<T>) {
    match value {
        Some(value) => table.insert(group.clone(), value),
        None => table.remove(group),
    };
}
