//! Gives up damage, so that the shard opens and serves all the rest.
//!
//! Each step is atomic and synced, and a repair that stopped between two is finished by the next:
//!
//! 1. A missing segment becomes an empty one.
//! 2. The list of repairs takes the damage, and all that the indexes and the snapshot know about it.
//! 3. Only then do those go: first the snapshot, so that the next start builds every index again.

use super::identify::identify;
use super::survey::survey;
use super::{Finding, GivenUp, Inspector, Knowledge, Problem, Repair, Severity, Step};
use crate::directory::{REPAIRS, SNAPSHOT};
use crate::error::Result;
use crate::log::repairs::Repairs;

impl Inspector {
    /// What [`repair`](Self::repair) would do.
    pub async fn plan_repair(&self) -> Result<Repair> {
        Ok(self.plan().await?.0)
    }

    pub async fn repair(self) -> Result<Repair> {
        let ((repair, repairs), directory) = (self.plan().await?, &self.files.directory);
        for step in &repair.steps {
            let (Step::Create(path) | Step::Write(path) | Step::Remove(path)) = step;
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            match step {
                Step::Create(_) => directory.replace(&name, &[]).await?,
                Step::Write(_) => repairs.save(directory, self.files.salt).await?,
                Step::Remove(_) => {
                    directory.remove(&name).await?;
                    directory.sync().await?;
                }
            }
        }
        Ok(repair)
    }

    async fn plan(&self) -> Result<(Repair, Repairs)> {
        let files = &self.files;
        let first = survey(files, &files.repairs).await?;
        let (mut repair, mut repairs) = (
            Repair {
                found: first.verification,
                ..Repair::default()
            },
            files.repairs.clone(),
        );
        let mut findings = repair.found.findings.clone();
        drop(first.tracker);
        let mut held = Vec::new();
        for damage in &first.damage {
            let found = identify(files, damage).await?;
            repair.given_up.push(GivenUp {
                file: files.directory.path(&damage.segment.name()),
                at: damage.range.start - damage.segment.base,
                bytes: damage.range.end - damage.range.start,
                content: match (found.is_whole, damage.is_indexed) {
                    (true, _) => Knowledge::Known,
                    (false, true) => Knowledge::Indexed,
                    (false, false) => Knowledge::Unknown,
                },
            });
            if !repairs.cover(&damage.range) {
                repairs.ranges.push(damage.range.clone());
                repairs.notes.extend(found.notes);
            }
            held.extend(found.held);
        }
        if !first.damage.is_empty() {
            repairs.notes.sort_by_key(|note| note.at);
            let mut second = survey(files, &repairs).await?;
            findings.append(&mut second.verification.findings);
            let mut tracker = second.tracker;
            held.into_iter()
                .for_each(|(meta, queue)| tracker.lose(&meta, Some(queue)));
            repairs.notes.append(&mut tracker.notes);
            repair.losses = tracker.losses();
            repairs.notes.sort_by_key(|note| note.at);
        }
        if repair.found.severity() > Some(Severity::Notice) {
            repair.steps = self.steps(&findings, repairs != files.repairs);
        }
        Ok((repair, repairs))
    }

    fn steps(&self, findings: &[Finding], has_new_repairs: bool) -> Vec<Step> {
        let files_with = |problems: &'static [Problem]| {
            let mut paths: Vec<_> = findings
                .iter()
                .filter(|found| problems.contains(&found.problem))
                .map(|found| found.file.clone())
                .collect();
            paths.sort_unstable();
            paths.dedup();
            paths
        };
        let directory = &self.files.directory;
        let mut steps: Vec<_> = files_with(&[Problem::SegmentMissing])
            .into_iter()
            .map(Step::Create)
            .collect();
        if has_new_repairs || !files_with(&[Problem::RepairsDamaged]).is_empty() {
            steps.push(Step::Write(directory.path(REPAIRS)));
        }
        // Its cursors point into the indexes' lists of timers, so it falls with an index that is wrong.
        let is_stale = has_new_repairs
            || !files_with(&[Problem::IndexDisagrees, Problem::SnapshotDisagrees]).is_empty();
        if is_stale && self.files.snapshot.is_some() {
            steps.push(Step::Remove(directory.path(SNAPSHOT)));
        }
        let bad = &[
            Problem::SnapshotDamaged,
            Problem::IndexDamaged,
            Problem::IndexDisagrees,
            Problem::CheckpointDamaged,
        ];
        steps.extend(files_with(bad).into_iter().map(Step::Remove));
        steps
    }
}
