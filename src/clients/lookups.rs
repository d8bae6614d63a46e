//! Questions to the registry, from any core. A list of all groups is made one group at a time.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use corestage_shards::{ClientId, Group, runtime};
use indexmap::IndexMap;

use super::members::{Member, Mismatch};
use super::{ClientRegistry, Clients, Peer, Subscriptions};
use crate::model::{ConsumeFromWhere, ConsumeType};

/// A consumer group as it was at one moment. It has at least one member.
pub struct OnlineGroup {
    pub members: IndexMap<Peer, Member>,
    pub subscriptions: Arc<Subscriptions>,
    pub consume_type: Option<ConsumeType>,
    pub consume_from_where: Option<ConsumeFromWhere>,
    pub shared_ids: Vec<ClientId>,
    pub mismatch: Option<Mismatch>,
}

impl Clients {
    pub async fn online_group(&self, group: &Group) -> Option<OnlineGroup> {
        let group = group.clone();
        self.router
            .ask_control(move |it| online_group(it, &group))
            .await
    }

    pub async fn online_groups(&self) -> BTreeMap<Group, OnlineGroup> {
        let all = self.router.call_control(async |it: Rc<ClientRegistry>| {
            let names = Vec::from_iter(it.consumers.borrow().groups().map(|it| it.0.clone()));
            describe_each(names, |name| online_group(&it, name)).await
        });
        all.await
    }

    /// The ids among which `asker` shares out the queues.
    pub async fn member_ids(&self, asker: Peer, group: Group) -> Option<Vec<ClientId>> {
        let list = move |it: &ClientRegistry| {
            let consumers = it.consumers.borrow();
            Some(consumers.group(group.as_str())?.client_ids_for(asker))
        };
        self.router.ask_control(list).await
    }

    /// One of the group's producers, each in turn.
    pub async fn pick_producer(&self, group: &Group) -> Option<Peer> {
        let group = group.clone();
        let pick = move |it: &ClientRegistry| it.producers.borrow_mut().pick(&group);
        self.router.ask_control(pick).await
    }

    pub async fn producers_of(&self, group: &Group) -> IndexMap<Peer, Member> {
        let group = group.clone();
        let list = move |it: &ClientRegistry| it.producers.borrow().members(&group).cloned();
        self.router.ask_control(list).await.unwrap_or_default()
    }

    pub async fn all_producers<T: Send + 'static>(
        &self,
        describe: fn(&Member) -> T,
    ) -> BTreeMap<Group, Vec<T>> {
        let all = self
            .router
            .call_control(async move |it: Rc<ClientRegistry>| {
                let producers = || it.producers.borrow();
                let names = Vec::from_iter(producers().groups().cloned());
                let list =
                    |name: &_| Some(producers().members(name)?.values().map(describe).collect());
                describe_each(names, list).await
            });
        all.await
    }

    pub async fn find_producer(&self, client: ClientId) -> Option<Peer> {
        let find = move |it: &ClientRegistry| it.producers.borrow().find(&client);
        self.router.ask_control(find).await
    }
}

fn online_group(registry: &ClientRegistry, name: &Group) -> Option<OnlineGroup> {
    let consumers = registry.consumers.borrow();
    let group = consumers.group(name.as_str())?;
    let members = group.members().map(|(peer, it)| (peer, it.clone()));
    Some(OnlineGroup {
        members: members.collect(),
        subscriptions: group.subscriptions().clone(),
        consume_type: group.consume_type,
        consume_from_where: group.consume_from_where,
        shared_ids: group.shared_ids().cloned().collect(),
        mismatch: group.mismatch(name),
    })
}

async fn describe_each<T>(
    names: Vec<Group>,
    describe: impl Fn(&Group) -> Option<T>,
) -> BTreeMap<Group, T> {
    let mut all = BTreeMap::new();
    for name in names {
        all.extend(describe(&name).map(|it| (name, it)));
        runtime::yield_if_needed().await;
    }
    all
}
