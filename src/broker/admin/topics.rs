//! Creating, updating, listing and deleting topics.

use corestage_shards::Topic;
use serde::Deserialize;
use smol_str::SmolStr;

use super::whole_table;
use crate::broker::refusals::no_such_topic;
use crate::broker::{Answer, Call, Core};
use crate::control::{self, Catalog};
use crate::protocol::body::{Perm, TopicConfig, TopicFilterType, TopicList};
use crate::protocol::{Refusal, Response, attributes, excerpt, json, names};

/// Inherit, write, read and priority.
const PERM_MAX: u32 = 15;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TopicConfigList {
    topic_config_list: Vec<TopicConfig>,
}

pub async fn put_topic(call: Call) -> Answer {
    let frame = &call.frame;
    let topic_filter_type = match frame.optional::<SmolStr>("topicFilterType")? {
        None => TopicFilterType::default(),
        Some(name) => TopicFilterType::from_name(&name).ok_or_else(|| {
            Refusal::system_error(format_args!(
                "the topicFilterType {:?} is neither SINGLE_TAG nor MULTI_TAG",
                excerpt(&name)
            ))
        })?,
    };
    let name: SmolStr = frame.required("topic")?;
    let was_ordered = call.core.view.topic(&name).is_some_and(|it| it.order);
    let changes: String = frame.optional("attributes")?.unwrap_or_default();
    let topic = TopicConfig {
        attributes: attributes::parse_changes(&changes).map_err(Refusal::system_error)?,
        order: frame.optional("order")?.unwrap_or(was_ordered),
        perm: Perm(frame.required("perm")?),
        read_queue_nums: frame.required("readQueueNums")?,
        topic_filter_type,
        topic_name: name,
        topic_sys_flag: frame.optional("topicSysFlag")?.unwrap_or(0),
        write_queue_nums: frame.required("writeQueueNums")?,
    };
    put(&call.core, vec![topic]).await
}

/// All of the list is taken, or none.
pub async fn put_topics(call: Call) -> Answer {
    let list: TopicConfigList = call.frame.json_body()?;
    put(&call.core, list.topic_config_list).await
}

pub async fn topic_config(call: Call) -> Answer {
    let name: SmolStr = call.frame.required("topic")?;
    let topic = control::ask(&call.core, move |control| {
        let topic = control.catalog().topic(&name).cloned();
        topic.ok_or_else(|| no_such_topic(&name))
    });
    Ok(Response::success().json_body(&topic.await?))
}

pub async fn all_topics(call: Call) -> Answer {
    let body = control::call(&call.core, |control| async move {
        let render = |catalog: &Catalog| json::to_vec(catalog.topic_table());
        control.read_catalog(render).await
    });
    whole_table(body.await?, "topics.json")
}

pub async fn system_topics(call: Call) -> Answer {
    let list = TopicList {
        broker_addr: None,
        topic_list: control::reserved_topics(&call.core.config()),
    };
    Ok(Response::success().json_body(&list))
}

/// The name servers keep the route until they are told too, as admin tools do next.
pub async fn delete_topic(call: Call) -> Answer {
    let name: SmolStr = call.frame.required("topic")?;
    check_name(&call.core, &name)?;
    let topic = Topic::new(&name);
    control::call(&call.core, |it| async move { it.delete_topic(topic).await }).await?;
    Ok(Response::success())
}

async fn put(core: &Core, topics: Vec<TopicConfig>) -> Answer {
    for topic in &topics {
        check_name(core, &topic.topic_name)?;
        if topic.perm.0 > PERM_MAX {
            return Err(Refusal::system_error(format_args!(
                "{} is no permission; use 2 to write, 4 to read or 6 for both",
                topic.perm.0
            )));
        }
    }
    let plan = move |catalog: &Catalog| catalog.plan_topics(&topics);
    control::call(core, |it| async move { it.try_change_routes(plan).await }).await?;
    Ok(Response::success())
}

/// An imported store may hold topics whose names could not be given here.
fn check_name(core: &Core, name: &str) -> Result<(), Refusal> {
    if core.view.topic(name).is_none() {
        names::check_topic(name)?;
    }
    match control::is_reserved_topic(&core.config(), name) {
        true => Err(Refusal::system_error(format_args!(
            "the topic {name} is a system topic, which cannot be changed or deleted"
        ))),
        false => Ok(()),
    }
}
