//! Requests that create, update, list and delete consumer groups.

use serde::Deserialize;

use super::answers::whole_table;
use super::{Answer, Call};
use crate::model::SubscriptionGroupConfig;
use crate::protocol::Response;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupConfigList {
    group_config_list: Vec<SubscriptionGroupConfig>,
}

pub async fn put_group(call: Call) -> Answer {
    call.admin()?
        .put_groups(vec![call.frame.json_body()?])
        .await?;
    Ok(Response::success())
}

pub async fn put_groups(call: Call) -> Answer {
    let list: GroupConfigList = call.frame.json_body()?;
    call.admin()?.put_groups(list.group_config_list).await?;
    Ok(Response::success())
}

pub async fn delete_group(call: Call) -> Answer {
    let group = call.group("groupName")?;
    // 4.9 and 5.x have different names for this.
    let forgets_offsets = call.is_set("removeOffset")? || call.is_set("cleanOffset")?;
    call.admin()?.delete_group(group, forgets_offsets).await?;
    Ok(Response::success())
}

pub async fn group_config(call: Call) -> Answer {
    let config = call
        .broker
        .group_config(&call.who, call.group("group")?.as_str())?;
    Ok(Response::success().json_body(&*config))
}

pub async fn all_groups(call: Call) -> Answer {
    whole_table(
        call.admin()?.export_groups().await?,
        "subscriptionGroup.json",
    )
}

pub async fn all_offsets(call: Call) -> Answer {
    whole_table(call.admin()?.export_offsets().await?, "consumerOffset.json")
}
