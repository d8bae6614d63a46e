//! Creating, updating, listing and deleting consumer groups, and listing their offsets.

use corestage_shards::Group;
use serde::Deserialize;
use smol_str::SmolStr;

use super::whole_table;
use crate::broker::{Answer, Call, Core};
use crate::control::limits::{Limit, TOPIC_QUEUES_MAX};
use crate::control::{self, Catalog, Change, ControlError};
use crate::protocol::body::SubscriptionGroupConfig;
use crate::protocol::{Refusal, Response, excerpt, json, names};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupConfigList {
    group_config_list: Vec<SubscriptionGroupConfig>,
}

pub async fn put_group(call: Call) -> Answer {
    put(&call.core, vec![call.frame.json_body()?]).await
}

/// All of the list is taken, or none.
pub async fn put_groups(call: Call) -> Answer {
    let list: GroupConfigList = call.frame.json_body()?;
    put(&call.core, list.group_config_list).await
}

pub async fn group_config(call: Call) -> Answer {
    let name: SmolStr = call.frame.required("group")?;
    let group = call.core.view.group(&name);
    let group = group.ok_or_else(|| ControlError::NoGroup(Group::new(&excerpt(&name))))?;
    Ok(Response::success().json_body(&group.config))
}

pub async fn all_groups(call: Call) -> Answer {
    let body = control::call(&call.core, |control| async move {
        let render = |catalog: &Catalog| json::to_vec(catalog.group_table());
        control.read_catalog(render).await
    });
    whole_table(body.await?, "subscriptionGroup.json")
}

pub async fn delete_group(call: Call) -> Answer {
    let group = Group::new(&call.frame.required::<SmolStr>("groupName")?);
    // 4.9 and 5.x have different names for this.
    let is_set = |key| call.frame.optional(key).map(|set| set == Some(true));
    let forgets_offsets = is_set("removeOffset")? || is_set("cleanOffset")?;
    control::call(&call.core, move |control| async move {
        let change = Change::DeleteGroup(group.clone());
        control.change(move |_| vec![change.clone()]).await?;
        match forgets_offsets {
            true => control.forget_offsets(group).await,
            false => Ok(()),
        }
    })
    .await?;
    Ok(Response::success())
}

pub async fn all_offsets(call: Call) -> Answer {
    let body = control::call(&call.core, |it| async move { it.offsets_json().await });
    whole_table(body.await?, "consumerOffset.json")
}

async fn put(core: &Core, groups: Vec<SubscriptionGroupConfig>) -> Answer {
    groups.iter().try_for_each(|group| check(core, group))?;
    let plan = move |catalog: &Catalog| catalog.plan_groups(&groups);
    control::call(core, |it| async move { it.try_change_routes(plan).await }).await?;
    Ok(Response::success())
}

fn check(core: &Core, group: &SubscriptionGroupConfig) -> Result<(), Refusal> {
    if core.view.group(&group.group_name).is_none() {
        names::check_group(&group.group_name)?;
    }
    let retry_queues = i64::from(group.retry_queue_nums);
    Ok(Limit::TopicQueues.check(retry_queues <= TOPIC_QUEUES_MAX.into())?)
}
