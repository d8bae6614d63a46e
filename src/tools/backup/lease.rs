//! Keeps a prune from deleting the objects that a running backup counts on.
//!
//! Each writes a marker, keeps it fresh, and only then looks for the other kind's. So of two that overlap, at least one sees the other.

use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, SystemTime};

use super::storage::Listed;
use super::{Error, Result, Target};

const MARKERS: &str = "corestage-running";
const RENEWAL_PERIOD: Duration = Duration::from_secs(5);
/// A marker that is this old is that of a command that has died.
const LIFETIME: Duration = Duration::from_secs(30);
const CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Backup,
    Prune,
}

pub(super) struct Lease<'a> {
    target: &'a Target,
    kind: Kind,
    name: String,
    /// When the last renewal began. `None` once the marker may have looked dead.
    renewed: Mutex<Option<SystemTime>>,
}

impl Kind {
    fn prefix(self) -> String {
        match self {
            Self::Backup => format!("{MARKERS}/backup-"),
            Self::Prune => format!("{MARKERS}/prune-"),
        }
    }
}

/// Runs `work` once no command of the other kind is running. A backup waits for that, and a prune does not.
pub(super) fn hold<T>(
    target: &Target,
    kind: Kind,
    work: impl FnOnce(&Lease<'_>) -> Result<T>,
) -> Result<T> {
    let lease = &Lease {
        target,
        kind,
        name: format!("{}{:016x}", kind.prefix(), fastrand::u64(..)),
        renewed: Mutex::new(Some(SystemTime::now())),
    };
    lease.renew()?;
    let (running, ended) = mpsc::channel::<()>();
    let outcome = thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(RENEWAL_PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
                let _shows_in_the_next_check = lease.renew();
            }
        });
        let _running = running;
        lease.exclude_others().and_then(|()| work(lease))
    });
    let _expires_by_itself = target.delete(&lease.name);
    outcome
}

impl Lease<'_> {
    fn renew(&self) -> Result<()> {
        let started = SystemTime::now();
        self.target.put(&self.name, &[])?;
        let is_unbroken = self.check().is_ok();
        *self.renewed.lock().expect("no holder panics") = is_unbroken.then_some(started);
        Ok(())
    }

    /// Fails unless the others have taken this command for alive all along, and will for a while.
    pub fn check(&self) -> Result<()> {
        let renewed = *self.renewed.lock().expect("no holder panics");
        match renewed.and_then(|it| it.elapsed().ok()) {
            Some(age) if age < LIFETIME / 2 => Ok(()),
            _ => Err(Error::Stalled(self.target.to_string())),
        }
    }

    /// After a stall, what was seen before no longer counts.
    pub fn regain(&self) -> Result<()> {
        *self.renewed.lock().expect("no holder panics") = Some(SystemTime::now());
        self.renew().and_then(|()| self.exclude_others())
    }

    fn exclude_others(&self) -> Result<()> {
        let (mut first_seen, other) = (
            None,
            match self.kind {
                Kind::Backup => Kind::Prune.prefix(),
                Kind::Prune => Kind::Backup.prefix(),
            },
        );
        loop {
            let markers = self.target.list(MARKERS)?;
            let own = markers.iter().find(|it| it.name == self.name);
            let now = own
                .ok_or_else(|| Error::Stalled(self.target.to_string()))?
                .modified;
            let is_alive =
                |it: &&Listed| now.duration_since(it.modified).unwrap_or_default() < LIFETIME;
            let others = markers.iter().filter(|it| it.name.starts_with(&other));
            let Some(newest) = others.filter(is_alive).map(|it| it.modified).max() else {
                let mut dead = markers
                    .iter()
                    .filter(|it| !is_alive(it) && self.kind == Kind::Prune);
                return dead.try_for_each(|it| self.target.delete(&it.name));
            };
            if self.kind == Kind::Prune && newest > *first_seen.get_or_insert(newest) {
                return Err(Error::Busy(self.target.to_string()));
            }
            thread::sleep(CHECK_PERIOD);
        }
    }
}
