//! Which subscription a `subVersion` stands for, so that a client that has reconnected can pull before
//! its next heartbeat. A version is the time at which one client subscribed, so members that agree
//! still have different ones.

use std::hash::BuildHasher;
use std::sync::Arc;

use corestage_shards::{Group, SelectionId, Topic};
use foldhash::HashMap;
use foldhash::fast::RandomState;

use super::MemberSubscriptions;
use crate::clients::Peer;

/// At least this many subscriptions of members that have left are kept, and at most twice as many.
const DEPARTED_MAX: usize = 16_384;

#[derive(Default)]
pub struct Versions {
    /// Has no group without a member.
    online: HashMap<Group, HashMap<Peer, Arc<MemberSubscriptions>>>,
    /// The newer, then the older, by the hash of group, topic and version. `None` where two differed.
    departed: [HashMap<u64, Option<SelectionId>>; 2],
    hasher: RandomState,
}

impl Versions {
    /// `own` is `None` for a member that has left.
    pub fn set(&mut self, group: &Group, peer: Peer, own: Option<Arc<MemberSubscriptions>>) {
        let members = self.online.entry(group.clone()).or_default();
        if let Some(own) = own {
            members.insert(peer, own);
            return;
        }
        let left = members.remove(&peer);
        if members.is_empty() {
            self.online.remove(group);
        }
        for (topic, subscription) in left.iter().flat_map(|it| &it.table.by_topic) {
            let key = self.key(group, topic, subscription.data.sub_version);
            let [newer, older] = &mut self.departed;
            if newer.len() == DEPARTED_MAX {
                *older = std::mem::take(newer);
            }
            let id = subscription.selection_id;
            let known = newer.entry(key).or_insert(Some(id));
            known.take_if(|it| *it != id);
        }
    }

    /// `None` unless some member, present or recent, has this version, and all that do select alike.
    pub fn selection(&self, group: &Group, topic: &Topic, version: i64) -> Option<SelectionId> {
        let members = self.online.get(group).into_iter().flat_map(HashMap::values);
        let online = members
            .filter_map(|it| it.table.by_topic.get(topic))
            .filter(|it| it.data.sub_version == version)
            .map(|it| Some(it.selection_id));
        let key = self.key(group, topic, version);
        let departed = self.departed.iter().filter_map(|it| it.get(&key).copied());
        let mut all = online.chain(departed);
        let first = all.next()?;
        first.filter(|_| all.all(|it| it == first))
    }

    fn key(&self, group: &Group, topic: &Topic, version: i64) -> u64 {
        self.hasher.hash_one((group, topic, version))
    }
}
