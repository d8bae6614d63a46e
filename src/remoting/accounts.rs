//! Requests that read and change the ACL files.

use std::collections::BTreeMap;

use corestage_shards::runtime;

use super::answers::listing;
use super::{Answer, Call};
use crate::auth::{AclError, Change, Fields};
use crate::broker::Admin;
use crate::json;
use crate::model::{ErrorKind, Result, limits};
use crate::protocol::signature::{ACCESS_KEY, SIGNATURE};
use crate::protocol::{Frame, Refusal, Response, ResponseCode};

type Parse = fn(&Fields<'_>) -> Result<Change, AclError>;

pub async fn put_account(admin: Admin, call: Call) -> Answer {
    let failure = ResponseCode::UPDATE_AND_CREATE_ACL_CONFIG_FAILED;
    change(admin, call, Change::put_account, failure).await
}

pub async fn delete_account(admin: Admin, call: Call) -> Answer {
    let failure = ResponseCode::DELETE_ACL_CONFIG_FAILED;
    change(admin, call, Change::delete_account, failure).await
}

pub async fn set_white_list(admin: Admin, call: Call) -> Answer {
    let failure = ResponseCode::UPDATE_GLOBAL_WHITE_ADDRS_CONFIG_FAILED;
    change(admin, call, Change::set_white_list, failure).await
}

pub async fn acl_versions(admin: Admin, _: Call) -> Answer {
    let acl = admin.acl()?;
    let (files, config) = (acl.files(), admin.config());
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

pub async fn accounts(admin: Admin, _: Call) -> Answer {
    let files = admin.acl()?.files();
    listing(runtime::blocking(move || files.listing()).await).await
}

async fn change(admin: Admin, call: Call, parse: Parse, failure: ResponseCode) -> Answer {
    let changed = admin.change_acl(call.origin, || read_change(&call, parse));
    let done = changed.await.map_err(|error| match error.kind {
        ErrorKind::Denied => error.into(),
        _ => Refusal::new(failure, error),
    })?;
    let (key, address) = (
        call.field(ACCESS_KEY).unwrap_or_default(),
        call.session.address,
    );
    tracing::info!("the admin {key:?} at {address} has {done}");
    Ok(Response::success())
}

/// All that the signature covers must be part of the change, except the fields that clients add to every request.
fn read_change(frame: &Frame, parse: Parse) -> Result<Change> {
    limits::check_list_text(frame.frame_bytes() - frame.body().len())?;
    let fields = frame
        .fields()
        .map(|(key, value)| (key.text(), value.text()));
    let fields = fields.filter(|(key, value)| {
        ![ACCESS_KEY, SIGNATURE].contains(&&**key) && (&**key, &**value) != ("ReqT", "0")
    });
    let invalid = ErrorKind::InvalidArgument;
    let change = parse(&Vec::from_iter(fields)).map_err(|error| invalid.because(error))?;
    match frame.body() {
        [] => Ok(change),
        _ => Err(invalid.because("this request takes no body")),
    }
}
