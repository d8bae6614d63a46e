//! Reading and changing the ACL files, and carrying their rules to the cores.
//!
//! - The files are each broker's own, so a slave or a follower takes changes like a master.
//! - A change is on disk before any core uses it, and every core uses it before it is acknowledged.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use corestage_shards::runtime;
use corestage_shards::signal::Permits;
use futures_util::future::join_all;

use super::survey::listing;
use crate::acl::signature::ACCESS_KEY;
use crate::acl::{AclError, Change, Files, Keeper, POLL_INTERVAL, Rules};
use crate::broker::{Answer, Call, Core};
use crate::control::CONTROL_CORE;
use crate::protocol::{Frame, Refusal, Response, ResponseCode, json};

/// What the cores' rules were made from. It is used on the control core alone.
pub(super) struct Published {
    turn: Permits,
    files: RefCell<Option<Arc<Files>>>,
}

impl Default for Published {
    fn default() -> Self {
        Self {
            turn: Permits::new(1),
            files: RefCell::default(),
        }
    }
}

pub async fn put_account(call: Call) -> Answer {
    let failure = ResponseCode::UPDATE_AND_CREATE_ACL_CONFIG_FAILED;
    change(call, Change::put_account, failure).await
}

pub async fn delete_account(call: Call) -> Answer {
    let failure = ResponseCode::DELETE_ACL_CONFIG_FAILED;
    change(call, Change::delete_account, failure).await
}

pub async fn set_white_list(call: Call) -> Answer {
    let failure = ResponseCode::UPDATE_GLOBAL_WHITE_ADDRS_CONFIG_FAILED;
    change(call, Change::set_white_list, failure).await
}

pub async fn acl_versions(call: Call) -> Answer {
    let keeper = keeper(&call.core, ResponseCode::SYSTEM_ERROR)?;
    let (files, config) = (keeper.files(), call.core.config());
    let main = files.versions().find(|it| it.0 == keeper.main_path());
    let main = main.map(|(_, version)| version).unwrap_or_default();
    let all = files.versions();
    let all = BTreeMap::from_iter(all.map(|(path, it)| (path.to_string_lossy(), it)));
    Ok(Response::success()
        .field("version", json::to_string(&main))
        .field("allAclFileVersion", json::to_string(&all))
        .field("brokerName", &config.broker_name)
        .field("brokerAddr", config.advertised_addr())
        .field("clusterName", &config.broker_cluster_name))
}

pub async fn accounts(call: Call) -> Answer {
    let files = keeper(&call.core, ResponseCode::SYSTEM_ERROR)?.files();
    listing(1, runtime::blocking(move || files.listing()).await).await
}

/// Takes up edits to the files until the broker stops. Run it on the control core.
pub async fn watch_acl_files(core: Rc<Core>) {
    let Some(keeper) = core.config().acl().cloned() else {
        return;
    };
    while core.rest(POLL_INTERVAL).await {
        update(&core, &keeper, Keeper::poll).await;
    }
}

fn keeper(core: &Core, failure: ResponseCode) -> Result<Arc<Keeper>, Refusal> {
    let off = || Refusal::new(failure, "this broker has no access control (aclEnable)");
    core.config().acl().cloned().ok_or_else(off)
}

async fn change(
    call: Call,
    parse: fn(&Frame) -> Result<Change, AclError>,
    failure: ResponseCode,
) -> Answer {
    let keeper = keeper(&call.core, failure)?;
    let address = call.session.address();
    let is_checked = call.session.connection.has_checked_certificate();
    call.core.guard.admit_change(address.ip(), is_checked)?;
    let change = parse(&call.frame).map_err(|error| Refusal::new(failure, error))?;
    let deed = change.to_string();
    let changed = call.core.mesh.call(CONTROL_CORE, async move |core| {
        update(&core, &keeper, move |keeper| keeper.change(&change)).await
    });
    (changed.await).map_err(|error| Refusal::new(failure, error))?;
    let admin = call.frame.field(ACCESS_KEY).unwrap_or_default();
    tracing::info!("the admin {admin:?} at {address} has {deed}");
    Ok(Response::success())
}

/// Runs `work` off the executor, and then gives every core the rules that are in force.
async fn update<T: Send + 'static>(
    core: &Core,
    keeper: &Arc<Keeper>,
    work: impl FnOnce(&Keeper) -> T + Send + 'static,
) -> T {
    let published = &core.admin.acl;
    let _turn = published.turn.acquire().await;
    let worker = keeper.clone();
    let outcome = runtime::blocking(move || work(&worker)).await;
    let files = keeper.files();
    let known = published.files.replace(Some(files.clone()));
    if known.is_none_or(|known| !Arc::ptr_eq(&known, &files)) {
        let cores = Vec::from_iter(core.mesh.cores());
        let copy = move |id| (id, Rules::new(&files));
        let copies = runtime::blocking(move || Vec::from_iter(cores.into_iter().map(copy))).await;
        let hand_over = |(id, rules)| core.mesh.ask(id, |core| core.guard.set_rules(rules));
        join_all(copies.into_iter().map(hand_over)).await;
    }
    outcome
}
