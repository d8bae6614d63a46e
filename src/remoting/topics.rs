//! Requests that create, update, list and delete topics.

use serde::Deserialize;
use smol_str::SmolStr;

use super::answers::whole_table;
use super::{Answer, Call};
use crate::model::{Perm, TopicConfig, TopicFilterType, attributes, excerpt};
use crate::protocol::body::TopicList;
use crate::protocol::{Refusal, Response};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TopicConfigList {
    topic_config_list: Vec<TopicConfig>,
}

pub async fn put_topic(call: Call) -> Answer {
    let (admin, frame) = (call.admin()?, &call.frame);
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
    let changes: String = frame.optional("attributes")?.unwrap_or_default();
    let topic = TopicConfig {
        attributes: attributes::parse_changes(&changes).map_err(Refusal::system_error)?,
        order: frame.optional("order")?.unwrap_or(admin.is_ordered(&name)),
        perm: Perm(frame.required("perm")?),
        read_queue_nums: frame.required("readQueueNums")?,
        topic_filter_type,
        topic_name: name,
        topic_sys_flag: frame.optional("topicSysFlag")?.unwrap_or(0),
        write_queue_nums: frame.required("writeQueueNums")?,
    };
    admin.put_topics(vec![topic]).await?;
    Ok(Response::success())
}

pub async fn put_topics(call: Call) -> Answer {
    let list: TopicConfigList = call.frame.json_body()?;
    call.admin()?.put_topics(list.topic_config_list).await?;
    Ok(Response::success())
}

pub async fn delete_topic(call: Call) -> Answer {
    call.admin()?.delete_topic(call.topic()?).await?;
    Ok(Response::success())
}

pub async fn topic_config(call: Call) -> Answer {
    let config = call.broker.topic_config(&call.who, call.topic()?).await?;
    Ok(Response::success().json_body(&config))
}

pub async fn all_topics(call: Call) -> Answer {
    whole_table(call.admin()?.export_topics().await?, "topics.json")
}

pub async fn system_topics(call: Call) -> Answer {
    Ok(Response::success().json_body(&TopicList {
        broker_addr: None,
        topic_list: call.broker.system_topics().into_iter().collect(),
    }))
}

pub async fn clean_unused_topics(call: Call) -> Answer {
    call.admin()?.clean_unused_topics().await?;
    Ok(Response::success())
}

pub async fn delete_expired(call: Call) -> Answer {
    call.admin()?.delete_expired().await?;
    Ok(Response::success())
}
