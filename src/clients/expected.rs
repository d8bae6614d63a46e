//! The consumers that the group's master has, and that have sent this broker no heartbeat yet.
//!
//! A broker that has just started or taken over would give a short list of members without them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use corestage_shards::{ClientId, Group};

use super::ClientRegistry;

/// A Java client learns of a broker within 30 s, and sends it a heartbeat within 30 s more.
const PATIENCE: Duration = Duration::from_secs(60);

/// Its JSON form is part of the store format.
pub type OnlineConsumers = BTreeMap<Group, BTreeSet<ClientId>>;

pub(super) struct Expected {
    /// The master's last list.
    listed: OnlineConsumers,
    /// Those of it that have not been here. One that came and left is not expected back.
    missing: OnlineConsumers,
    until: Instant,
}

impl Expected {
    pub fn new(now: Instant) -> Self {
        Self {
            listed: OnlineConsumers::new(),
            missing: OnlineConsumers::new(),
            until: now + PATIENCE,
        }
    }

    pub fn heard(&mut self, group: &str, client: &ClientId) {
        if let Some(missing) = self.missing.get_mut(group) {
            missing.remove(client);
        }
    }

    fn adopt(&mut self, listed: OnlineConsumers, here: &OnlineConsumers) {
        let mut missing = listed.clone();
        for (group, clients) in &mut missing {
            clients.retain(|client| {
                let is_in =
                    |list: &OnlineConsumers| list.get(group).is_some_and(|it| it.contains(client));
                !is_in(here) && (is_in(&self.missing) || !is_in(&self.listed))
            });
        }
        (self.listed, self.missing) = (listed, missing);
    }

    fn awaited(&self, now: Instant) -> Option<&OnlineConsumers> {
        (now < self.until).then_some(&self.missing)
    }
}

impl ClientRegistry {
    /// What a master tells the other replicas. It includes the consumers that it still awaits.
    pub fn online_consumers(&self) -> OnlineConsumers {
        let (mut online, expected) = (self.consumers_here(), self.expected.borrow());
        for (group, clients) in expected.awaited(Instant::now()).into_iter().flatten() {
            online
                .entry(group.clone())
                .or_default()
                .extend(clients.iter().cloned());
        }
        online.retain(|_, clients| !clients.is_empty());
        online
    }

    /// Takes the master's list.
    pub fn expect_consumers(&self, listed: OnlineConsumers) {
        self.expected
            .borrow_mut()
            .adopt(listed, &self.consumers_here());
    }

    /// For a member that takes over: some clients send heartbeats only to a master.
    pub fn await_expected_consumers(&self) {
        self.expected.borrow_mut().until = Instant::now() + PATIENCE;
    }

    pub fn awaits_consumers_of(&self, group: &Group) -> bool {
        let expected = self.expected.borrow();
        let awaited = expected
            .awaited(Instant::now())
            .and_then(|it| it.get(group));
        awaited.is_some_and(|clients| !clients.is_empty())
    }

    fn consumers_here(&self) -> OnlineConsumers {
        let consumers = self.consumers.borrow();
        let groups = consumers.groups().map(|(name, group)| {
            let clients = group.members().map(|(_, it)| it.client.id.clone());
            (name.clone(), clients.collect())
        });
        groups.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(clients: &[&str]) -> OnlineConsumers {
        [(
            Group::new("g"),
            clients.iter().map(|it| ClientId::new(it)).collect(),
        )]
        .into()
    }

    #[test]
    fn a_consumer_is_awaited_until_it_comes_or_the_master_drops_it_or_time_is_up() {
        let now = Instant::now();
        let mut expected = Expected::new(now);
        expected.adopt(list(&["here", "comes", "leaves", "dead"]), &list(&["here"]));
        expected.heard("g", &ClientId::new("comes"));
        assert_eq!(expected.awaited(now), Some(&list(&["leaves", "dead"])));
        expected.adopt(list(&["here", "comes", "dead", "new"]), &list(&[]));
        assert_eq!(expected.awaited(now), Some(&list(&["dead", "new"])));
        assert_eq!(expected.awaited(now + PATIENCE), None);
    }
}
