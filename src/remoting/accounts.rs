//! Requests that read and change the ACL files.

use std::collections::BTreeMap;

use corestage_shards::runtime;

use super::answers::listing;
use super::{Answer, Call};
use crate::auth::{AclError, Change};
use crate::json;
use crate::model::ErrorKind;
use crate::protocol::signature::ACCESS_KEY;
use crate::protocol::{Frame, Refusal, Response, ResponseCode};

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
    let acl = call.admin()?.acl()?;
    let (files, config) = (acl.files(), call.broker.config());
    let main = files.versions().find(|it| it.0 == acl.main_path());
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
    let files = call.admin()?.acl()?.files();
    listing(1, runtime::blocking(move || files.listing()).await).await
}

async fn change(
    call: Call,
    parse: fn(&Frame) -> Result<Change, AclError>,
    failure: ResponseCode,
) -> Answer {
    let admin = call.admin()?;
    admin.acl().map_err(|error| Refusal::new(failure, error))?;
    let change = parse(&call.frame).map_err(|error| Refusal::new(failure, error))?;
    let deed = change.to_string();
    admin
        .change_acl(call.origin, change)
        .await
        .map_err(|error| match error.kind {
            ErrorKind::Denied => error.into(),
            _ => Refusal::new(failure, error),
        })?;
    let (key, address) = (
        call.frame.field(ACCESS_KEY).unwrap_or_default(),
        call.session.address,
    );
    tracing::info!("the admin {key:?} at {address} has {deed}");
    Ok(Response::success())
}
