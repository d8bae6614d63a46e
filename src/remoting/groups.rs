//! Requests that create, update, list and delete consumer groups.

use std::rc::Rc;

use serde::{Deserialize, Deserializer};

use super::answers::whole_table;
use super::{Answer, Call};
use crate::broker::{Admin, Broker};
use crate::model::SubscriptionGroupConfig;
use crate::model::limits::{GROUPS_MAX, Limit};
use crate::protocol::Response;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupConfigList {
    #[serde(deserialize_with = "groups")]
    group_config_list: Vec<SubscriptionGroupConfig>,
}

fn groups<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<SubscriptionGroupConfig>, D::Error> {
    Limit::Groups.read_list(GROUPS_MAX, list)
}

pub async fn put_group(admin: Admin, call: Call) -> Answer {
    admin.put_groups(vec![call.read_body().await?]).await?;
    Ok(Response::success())
}

pub async fn put_groups(admin: Admin, call: Call) -> Answer {
    let list: GroupConfigList = call.read_body().await?;
    admin.put_groups(list.group_config_list).await?;
    Ok(Response::success())
}

pub async fn delete_group(admin: Admin, call: Call) -> Answer {
    let group = call.required("groupName")?;
    // 4.9 and 5.x have different names for this.
    let forgets_offsets = call.is_set("removeOffset")? || call.is_set("cleanOffset")?;
    admin.delete_group(group, forgets_offsets).await?;
    Ok(Response::success())
}

pub async fn group_config(broker: Rc<Broker>, call: Call) -> Answer {
    let config = broker.group_config(&call.who, &call.required::<String>("group")?)?;
    Ok(Response::success().json_body(&*config))
}

pub async fn all_groups(admin: Admin, _: Call) -> Answer {
    whole_table(admin.export_groups().await?, "subscriptionGroup.json")
}

pub async fn all_offsets(admin: Admin, _: Call) -> Answer {
    whole_table(admin.export_offsets().await?, "consumerOffset.json")
}
