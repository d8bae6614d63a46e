//! Reading and changing the ACL files, and carrying their rules to the cores.
//!
//! - The files are each broker's own, so a slave or a follower takes changes like a master.
//! - A change is on disk before any core uses it, and every core uses it before it is acknowledged.

use std::rc::Rc;
use std::sync::Arc;

use corestage_shards::runtime;
use futures_util::future::join_all;

use crate::auth::{AclFiles, Change, Origin, POLL_INTERVAL, Rules};
use crate::broker::{Admin, Broker};
use crate::model::{ErrorKind, Result};
use crate::router::CONTROL_CORE;

impl Admin {
    /// The ACL files. It fails on a broker that has no access control.
    pub fn acl(&self) -> Result<Arc<AclFiles>> {
        let off =
            || ErrorKind::Unsupported.because("this broker has no access control (aclEnable)");
        self.router.security.acl.clone().ok_or_else(off)
    }

    /// The change is read only once `origin` may make one. Gives what was done, for the log.
    pub async fn change_acl(
        &self,
        origin: Origin,
        read: impl FnOnce() -> Result<Change>,
    ) -> Result<String> {
        let acl = self.acl()?;
        if !self.config().acl_allow_remote_changes {
            self.authorizer.require_safe_origin(origin)?;
        }
        let change = read()?;
        let done = change.to_string();
        let job =
            async move |it: Rc<Broker>| update(&it, &acl, move |acl| acl.change(&change)).await;
        let changed = self.router.call(CONTROL_CORE, job).await;
        changed.map_err(|error| ErrorKind::InvalidArgument.because(error))?;
        Ok(done)
    }
}

/// Takes up edits to the files until the broker stops. Run it on the control core.
pub async fn watch_acl_files(broker: Rc<Broker>) {
    let Some(acl) = broker.router.security.acl.clone() else {
        return;
    };
    while broker.tasks.sleep(POLL_INTERVAL).await {
        update(&broker, &acl, AclFiles::poll).await;
    }
}

/// Runs `work` off the executor, and then gives every core the rules that are in force.
async fn update<T: Send + 'static>(
    broker: &Broker,
    acl: &Arc<AclFiles>,
    work: impl FnOnce(&AclFiles) -> T + Send + 'static,
) -> T {
    let _turn = broker.admin.acl_turn.acquire().await;
    let worker = acl.clone();
    let outcome = runtime::blocking(move || work(&worker)).await;
    let files = acl.files();
    let known = broker.admin.acl_files.replace(Some(files.clone()));
    if known.is_none_or(|known| !Arc::ptr_eq(&known, &files)) {
        let cores = Vec::from_iter(broker.router.cores());
        let copy = move |id| (id, Rules::new(&files));
        let copies = runtime::blocking(move || Vec::from_iter(cores.into_iter().map(copy))).await;
        let hand_over = |(id, rules)| {
            broker.router.ask(id, |broker: &Rc<Broker>| {
                broker.authorizer().set_rules(rules)
            })
        };
        join_all(copies.into_iter().map(hand_over)).await;
    }
    outcome
}
