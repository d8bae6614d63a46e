//! The consumers that the group's master has, and that have sent this broker no heartbeat yet.
//!
//! A broker that has just started or taken over would give a short list of members without them. So the master
//! lists its consumers to the other replicas: all of them at first, and then those of each group that has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::{Duration, Instant};

use corestage_shards::{ClientId, Group, runtime};

use super::ClientRegistry;
use crate::steps;

/// A Java client learns of a broker within 30 s, and sends it a heartbeat within 30 s more.
const PATIENCE: Duration = Duration::from_secs(60);
/// A part of the news of changes ends with the group that takes it past this.
const PART_BYTES: usize = 256 << 10;

/// Its JSON form is part of the store format.
pub type OnlineConsumers = BTreeMap<Group, BTreeSet<ClientId>>;

/// All consumers of some groups.
#[derive(Default)]
pub struct ConsumerNews {
    pub groups: OnlineConsumers,
    /// The other groups have none.
    pub replaces_all: bool,
}

pub(super) struct Expected {
    /// The master's last list.
    listed: OnlineConsumers,
    /// Those of it that have not been here. One that came and left is not expected back.
    missing: OnlineConsumers,
    until: Instant,
    /// On the master, the groups that have changed since it last listed them. `None` if it must list all.
    changed: Option<BTreeSet<Group>>,
    /// On the master, whether its list has consumers that it only awaited.
    has_listed_missing: bool,
}

impl Expected {
    pub fn new(now: Instant) -> Self {
        Self {
            listed: OnlineConsumers::new(),
            missing: OnlineConsumers::new(),
            until: now + PATIENCE,
            changed: None,
            has_listed_missing: false,
        }
    }

    pub fn heard(&mut self, group: &str, client: &ClientId) {
        if self
            .missing
            .get_mut(group)
            .is_some_and(|it| it.remove(client))
        {
            self.note_change(&Group::new(group));
        }
    }

    pub fn note_change(&mut self, group: &Group) {
        if let Some(changed) = &mut self.changed {
            changed.insert(group.clone());
        }
    }

    fn adopt(
        &mut self,
        group: Group,
        listed: BTreeSet<ClientId>,
        is_here: impl Fn(&ClientId) -> bool,
    ) {
        let was_listed = self.listed.remove(&group).unwrap_or_default();
        let was_missing = self.missing.remove(&group).unwrap_or_default();
        let is_missing = |client: &&ClientId| {
            !is_here(client) && (was_missing.contains(*client) || !was_listed.contains(*client))
        };
        if !listed.is_empty() {
            let missing = listed.iter().filter(is_missing).cloned().collect();
            self.missing.insert(group.clone(), missing);
            self.listed.insert(group, listed);
        }
    }

    fn awaited(&self, group: &Group, now: Instant) -> impl Iterator<Item = &ClientId> {
        let missing = self.missing.get(group).filter(|_| now < self.until);
        missing.into_iter().flatten()
    }

    /// The groups to list now, or `None` for all.
    fn take_changed(&mut self, now: Instant) -> Option<BTreeSet<Group>> {
        let lists_missing = now < self.until && !self.missing.is_empty();
        let is_as_before =
            std::mem::replace(&mut self.has_listed_missing, lists_missing) == lists_missing;
        self.changed
            .replace(BTreeSet::new())
            .filter(|_| is_as_before)
    }

    fn group_after(&self, group: Option<&Group>) -> Option<Group> {
        let start = group.map_or(Bound::Unbounded, Bound::Excluded);
        let mut rest = self.listed.range::<Group, _>((start, Bound::Unbounded));
        rest.next().map(|(group, _)| group.clone())
    }
}

impl ClientRegistry {
    /// Hands `write` what a master has yet to tell the other replicas, in parts. That includes the consumers that it
    /// still awaits.
    pub async fn list_consumers<E>(
        &self,
        write: impl AsyncFn(ConsumerNews) -> Result<(), E>,
    ) -> Result<(), E> {
        let now = Instant::now();
        let changed = self.expected.borrow_mut().take_changed(now);
        let (mut part, mut bytes) = (ConsumerNews::default(), 0);
        part.replaces_all = changed.is_none();
        let groups = match changed {
            Some(groups) => groups,
            None => self.groups_with_consumers().await,
        };
        let write = async |part| {
            write(part)
                .await
                .inspect_err(|_| self.list_all_consumers_next())
        };
        for group in groups {
            let clients = self.consumers_of(&group, now);
            bytes +=
                group.as_str().len() + clients.iter().map(|it| it.as_str().len()).sum::<usize>();
            part.groups.insert(group, clients);
            // Half of a list that replaces all would tell a successor that the other groups have nobody.
            if bytes >= PART_BYTES && !part.replaces_all {
                bytes = 0;
                write(std::mem::take(&mut part)).await?;
            }
            runtime::yield_if_needed().await;
        }
        match part.replaces_all || !part.groups.is_empty() {
            true => write(part).await,
            false => Ok(()),
        }
    }

    pub fn list_all_consumers_next(&self) {
        self.expected.borrow_mut().changed = None;
    }

    /// Takes the master's news.
    pub async fn expect_consumers(&self, mut news: ConsumerNews) {
        self.list_all_consumers_next();
        if news.replaces_all {
            steps::each(self.listed_groups(), |it| {
                _ = news.groups.entry(it).or_default()
            })
            .await;
        }
        for (name, listed) in news.groups {
            let is_here = |client: &ClientId| {
                let consumers = self.consumers.borrow();
                consumers
                    .group(name.as_str())
                    .is_some_and(|it| it.has_client(client))
            };
            self.expected
                .borrow_mut()
                .adopt(name.clone(), listed, is_here);
            runtime::yield_if_needed().await;
        }
    }

    /// For a member that takes over: some clients send heartbeats only to a master.
    pub fn await_expected_consumers(&self) {
        self.expected.borrow_mut().until = Instant::now() + PATIENCE;
        self.list_all_consumers_next();
    }

    pub fn awaits_consumers_of(&self, group: &Group) -> bool {
        self.expected
            .borrow()
            .awaited(group, Instant::now())
            .next()
            .is_some()
    }

    fn listed_groups(&self) -> impl Iterator<Item = Group> {
        let after = |group: Option<&Group>| self.expected.borrow().group_after(group);
        std::iter::successors(after(None), move |group| after(Some(group)))
    }

    async fn groups_with_consumers(&self) -> BTreeSet<Group> {
        let mut groups = BTreeSet::new();
        self.visit_groups(|name, _| _ = groups.insert(name.clone()))
            .await;
        let add_if_awaited = |it| groups.extend(self.awaits_consumers_of(&it).then_some(it));
        steps::each(self.listed_groups(), add_if_awaited).await;
        groups
    }

    fn consumers_of(&self, name: &Group, now: Instant) -> BTreeSet<ClientId> {
        let (consumers, expected) = (self.consumers.borrow(), self.expected.borrow());
        let here = consumers
            .group(name.as_str())
            .into_iter()
            .flat_map(|it| it.client_ids());
        here.chain(expected.awaited(name, now)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_is_awaited_until_it_comes_or_the_master_drops_it_or_time_is_up() {
        let (now, group) = (Instant::now(), Group::new("g"));
        let list = |ids: [&str; 4]| ids.map(ClientId::new).into();
        let awaited =
            |it: &Expected, now| Vec::from_iter(it.awaited(&group, now).map(ClientId::to_string));
        let mut expected = Expected::new(now);
        let listed = list(["here", "comes", "leaves", "dead"]);
        expected.adopt(group.clone(), listed, |it| it.as_str() == "here");
        expected.heard("g", &ClientId::new("comes"));
        assert_eq!(awaited(&expected, now), ["dead", "leaves"]);
        expected.adopt(
            group.clone(),
            list(["here", "comes", "dead", "new"]),
            |_| false,
        );
        assert_eq!(awaited(&expected, now), ["dead", "new"]);
        assert_eq!(awaited(&expected, now + PATIENCE), [""; 0]);
    }

    #[test]
    fn a_master_lists_all_groups_only_at_first_and_when_it_stops_waiting() {
        let (now, group) = (Instant::now(), Group::new("g"));
        let mut expected = Expected::new(now);
        expected.adopt(Group::new("awaited"), [ClientId::new("c")].into(), |_| {
            false
        });
        assert_eq!(expected.take_changed(now), None);
        expected.note_change(&group);
        assert_eq!(expected.take_changed(now), Some([group].into()));
        assert_eq!(expected.take_changed(now), Some([].into()));
        assert_eq!(expected.take_changed(now + PATIENCE), None);
        assert_eq!(expected.take_changed(now + PATIENCE), Some([].into()));
    }
}
