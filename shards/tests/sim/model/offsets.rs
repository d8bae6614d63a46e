//! A restart keeps the last offset that was secured, or a later one.

use corestage_shards::QueueOffset;

use super::{LifeId, Model};

#[derive(Clone, Copy, Debug, Default)]
pub struct Commit {
    pub number: u64,
    pub offset: Option<QueueOffset>,
}

impl Model {
    /// Gives the commit's number.
    pub fn commit(&mut self, life: LifeId, offset: Option<QueueOffset>) -> u64 {
        let commits = &mut self.lives[life].commits;
        let number = commits.last().unwrap().number + 1;
        commits.push(Commit { number, offset });
        number
    }

    pub fn secured(&mut self, life: LifeId, number: u64) {
        self.lives[life].commits.retain(|it| it.number >= number);
    }

    pub fn committed(&self, life: LifeId) -> Option<QueueOffset> {
        self.lives[life].commits.last().unwrap().offset
    }

    pub(super) fn check_kept(&mut self, life: LifeId, found: Option<QueueOffset>) {
        let known = &self.lives[life];
        assert!(
            known.commits.iter().any(|it| it.offset == found),
            "the offset in {} is {found:?} after {:?}",
            known.queue,
            known.commits
        );
        let number = self.commit(life, found);
        self.secured(life, number);
    }
}
