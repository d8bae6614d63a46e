//! Who is in a Raft group, and the single steps by which that changes. No I/O.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Never 0, and never given to a second member of the same group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberId(pub u64);

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Tells one founding of a Raft group from another, whose terms and positions name other frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// Its encodings are part of the store format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Members {
    pub epoch: Epoch,
    /// 1 at the founding, and one more with each step. With 0 it only says whom to ask.
    pub version: u64,
    /// The highest that has been given out. A lower one that is not listed has been removed.
    pub last_id: MemberId,
    /// In the order of their ids.
    pub list: Vec<Listing>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    pub id: MemberId,
    pub name: String,
    pub address: String,
    /// If not, it is a learner: it is sent the log, and counts towards no majority.
    pub is_voter: bool,
    /// The run of its process that was found empty when it was added. That run has promised nothing.
    pub first_run: Option<u64>,
}

impl Members {
    /// Each is a name and an address. All vote.
    pub fn founding(epoch: Epoch, founders: impl IntoIterator<Item = (String, String)>) -> Self {
        let listing = |(id, (name, address))| Listing {
            id: MemberId(id),
            name,
            address,
            is_voter: true,
            first_run: None,
        };
        let list = Vec::from_iter((1..).zip(founders).map(listing));
        Self {
            epoch,
            version: 1,
            last_id: MemberId(list.len() as u64),
            list,
        }
    }

    pub fn get(&self, id: MemberId) -> Option<&Listing> {
        self.list.iter().find(|it| it.id == id)
    }

    pub fn named(&self, name: &str) -> Option<&Listing> {
        self.list.iter().find(|it| it.name == name)
    }

    pub fn ids(&self) -> impl Iterator<Item = MemberId> + Clone {
        self.list.iter().map(|it| it.id)
    }

    pub fn voters(&self) -> impl Iterator<Item = MemberId> + Clone {
        self.list.iter().filter(|it| it.is_voter).map(|it| it.id)
    }

    pub fn is_voter(&self, id: MemberId) -> bool {
        self.get(id).is_some_and(|it| it.is_voter)
    }

    pub fn has_removed(&self, id: MemberId) -> bool {
        id <= self.last_id && self.get(id).is_none()
    }

    pub fn with_learner(mut self, name: String, address: String, first_run: Option<u64>) -> Self {
        self.last_id = MemberId(self.last_id.0.saturating_add(1));
        self.list.push(Listing {
            id: self.last_id,
            name,
            address,
            is_voter: false,
            first_run,
        });
        self
    }

    pub fn without(mut self, id: MemberId) -> Self {
        self.list.retain(|it| it.id != id);
        self
    }

    /// Whether more than half of the voters are among those that `is_counted`.
    pub fn has_majority(&self, is_counted: impl Fn(MemberId) -> bool) -> bool {
        2 * self.voters().filter(|&it| is_counted(it)).count() > self.voters().count()
    }

    /// Whether a leader can have written this. Whatever comes from a disk or a peer is checked.
    pub fn is_sound(&self) -> bool {
        let ids = [MemberId(0)].into_iter().chain(self.ids());
        ids.is_sorted_by(|a, b| a < b)
            && self.ids().all(|it| it <= self.last_id)
            && self.voters().next().is_some()
            && self.version > 0
    }

    /// The next version on the way to `wanted`, if one is due. It has at most one voter more or less, so that any
    /// majority of it meets any majority of this one.
    ///
    /// `wanted` may be out of date, and then undoes nothing. Its voters are those that may be promoted.
    pub(crate) fn step_towards(
        &self,
        wanted: &Self,
        leader: MemberId,
        is_in_step: impl Fn(MemberId) -> bool,
        has_caught_up: impl Fn(MemberId) -> bool,
    ) -> Option<Self> {
        let mut next = Self {
            version: self.version.checked_add(1)?,
            ..self.clone()
        };
        let keeps_majority = |it: &Self| it.has_majority(|id| id == leader || is_in_step(id));
        let unwanted = self
            .ids()
            .filter(|&id| id != leader && wanted.has_removed(id));
        let mut smaller = unwanted.map(|id| next.clone().without(id));
        if let Some(smaller) = smaller.find(keeps_majority) {
            return Some(smaller);
        }
        if wanted.last_id > self.last_id {
            let new = wanted.list.iter().filter(|it| it.id > self.last_id);
            next.list.extend(new.map(|it| Listing {
                is_voter: false,
                ..it.clone()
            }));
            next.last_id = wanted.last_id;
            return Some(next);
        }
        let is_due =
            |it: &&mut Listing| !it.is_voter && wanted.is_voter(it.id) && has_caught_up(it.id);
        next.list.iter_mut().find(is_due)?.is_voter = true;
        Some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three() -> Members {
        Members::founding(Epoch(1), [(); 3].map(|()| Default::default()))
    }

    fn grown(members: Members) -> Members {
        let mut wanted = members.with_learner(String::new(), String::new(), None);
        wanted.list.iter_mut().for_each(|it| it.is_voter = true);
        wanted
    }

    /// The voters after each step, while the members in `down` do not answer.
    fn steps(from: Members, wanted: &Members, down: &[u64]) -> Vec<Vec<u64>> {
        let is_up = |id: MemberId| !down.contains(&id.0);
        let step = |it: &Members| it.step_towards(wanted, MemberId(1), is_up, is_up);
        let voters = |it: Members| Vec::from_iter(it.voters().map(|id| id.0));
        Vec::from_iter(std::iter::successors(step(&from), step).map(voters))
    }

    #[test]
    fn a_member_is_replaced_one_voter_at_a_time() {
        let wanted = grown(three()).without(MemberId(2));
        let expected = [vec![1, 3], vec![1, 3], vec![1, 3, 4]];
        assert_eq!(steps(three(), &wanted, &[]), expected);
    }

    #[test]
    fn no_step_loses_the_majority_or_the_leader_or_promotes_a_member_that_is_behind() {
        assert!(steps(three(), &three().without(MemberId(2)), &[3]).is_empty());
        assert!(steps(three(), &three().without(MemberId(1)), &[]).is_empty());
        assert_eq!(steps(three(), &grown(three()), &[4]), [[1, 2, 3]]);
    }

    #[test]
    fn a_wish_that_is_out_of_date_undoes_nothing() {
        assert!(steps(grown(three()).without(MemberId(2)), &three(), &[]).is_empty());
    }
}
