//! Requests about the broker as a whole: its config and its figures.

use smol_str::SmolStr;

use super::answers::listing_as;
use super::{Answer, Call};
use crate::json;
use crate::protocol::Response;

pub async fn config(call: Call) -> Answer {
    let (version, text) = call.admin()?.render_config().await;
    Ok(Response::success()
        .field("version", json::to_string(&version))
        .body(text))
}

pub async fn update_config(call: Call) -> Answer {
    let (admin, client) = (call.admin()?, call.session.address);
    for line in admin.update_config(call.frame.into_body()).await? {
        tracing::info!("the client at {client} has set {line}");
    }
    Ok(Response::success())
}

pub async fn runtime_info(call: Call) -> Answer {
    listing_as("table", 1, call.admin()?.runtime_info().await?).await
}

pub async fn traffic(call: Call) -> Answer {
    let name: SmolStr = call.frame.required("statsName")?;
    let key: SmolStr = call.frame.required("statsKey")?;
    Ok(Response::success().json_body(&call.admin()?.traffic(&name, &key).await?))
}
