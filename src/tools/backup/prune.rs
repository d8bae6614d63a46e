//! Deletes old backups, and then every object that no remaining one needs.

use std::collections::HashMap;
use std::num::NonZeroUsize;

use serde::Serialize;

use super::lease::{self, Kind};
use super::objects::{OBJECTS, subject_of};
use super::progress::in_parallel;
use super::{Backup, Error, Result, Target};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Pruned {
    pub deleted: Vec<String>,
    pub kept: usize,
    pub freed_bytes: u64,
}

/// It deletes nothing unless the backups that it keeps have all their objects.
pub fn prune(target: &Target, keep: NonZeroUsize, is_dry_run: bool) -> Result<Pruned> {
    Backup::some(target)?;
    lease::hold(target, Kind::Prune, |lease| {
        let (backups, mut needed) = (Backup::some(target)?, HashMap::new());
        let (old, kept) = backups.split_at(backups.len().saturating_sub(keep.get()));
        for backup in kept {
            needed.extend(
                backup
                    .load(target)?
                    .objects()
                    .map(|it| (it.name.clone(), it.bytes)),
            );
        }
        let (present, spare): (Vec<_>, Vec<_>) = (target.list(OBJECTS)?.into_iter())
            .partition(|it| needed.contains_key(subject_of(&it.name)));
        for object in &present {
            if needed.get(&object.name) == Some(&object.bytes) {
                needed.remove(&object.name);
            }
        }
        if let Some(missing) = needed.keys().next() {
            return Err(Error::Missing(target.place_of(missing)));
        }
        let pruned = Pruned {
            deleted: Vec::from_iter(old.iter().map(|it| it.id.clone())),
            kept: kept.len(),
            freed_bytes: spare.iter().map(|it| it.bytes).sum(),
        };
        if !is_dry_run {
            old.iter().try_for_each(|it| it.delete(target))?;
            in_parallel(spare, |it| {
                lease.check().and_then(|()| target.delete(&it.name))
            })?;
        }
        Ok(pruned)
    })
}
