//! Requests about the broker as a whole: its config and its figures.

use smol_str::SmolStr;

use super::answers::listing_as;
use super::{Answer, Call};
use crate::broker::Admin;
use crate::json;
use crate::protocol::Response;

pub async fn config(admin: Admin, _: Call) -> Answer {
    let (version, text) = admin.render_config().await;
    Ok(Response::success()
        .field("version", json::to_string(&version))
        .body(text))
}

pub async fn update_config(admin: Admin, call: Call) -> Answer {
    let client = call.session.address;
    for line in admin.update_config(call.frame.into_body()).await? {
        tracing::info!("the client at {client} has set {line}");
    }
    Ok(Response::success())
}

pub async fn runtime_info(admin: Admin, _: Call) -> Answer {
    listing_as("table", admin.runtime_info().await?).await
}

pub async fn traffic(admin: Admin, call: Call) -> Answer {
    let name: SmolStr = call.required("statsName")?;
    let key: SmolStr = call.required("statsKey")?;
    Ok(Response::success().json_body(&admin.traffic(&name, &key).await?))
}
