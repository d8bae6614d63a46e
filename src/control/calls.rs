//! Topics and groups that come into being through use. On `Ok`, a new one is on disk and in every
//! core's view. When nothing has to be made, the answer comes from this core alone.

use std::rc::Rc;

use corestage_shards::{Group, Topic};

use super::{Catalog, Change, ControlError, GroupView, TopicView, call};
use crate::broker::Core;
use crate::config::BrokerConfig;
use crate::protocol::body::{Perm, SubscriptionGroupConfig, TopicConfig};
use crate::protocol::names;

/// Makes the topic of a send after the pattern of `default_topic`, if that allows it.
pub async fn auto_create_topic(
    core: &Core,
    topic: &str,
    default_topic: &str,
    queues_wanted: i32,
    sys_flag: i32,
) -> Result<TopicView, ControlError> {
    if let Some(known) = core.view.topic(topic) {
        return Ok(known);
    }
    names::check_topic(topic)?;
    let is_off =
        default_topic == names::AUTO_CREATE_TOPIC && !core.config().auto_create_topic_enable;
    let pattern = core.view.topic(default_topic);
    let pattern = pattern.filter(|pattern| !is_off && pattern.perm.contains(Perm::INHERIT));
    let pattern = pattern.ok_or_else(|| ControlError::NoTopic(Topic::new(topic)))?;
    let queues = u32::try_from(queues_wanted).unwrap_or(0);
    let config = TopicConfig {
        perm: pattern.perm.without(Perm::INHERIT),
        topic_filter_type: pattern.filter_type,
        topic_sys_flag: sys_flag,
        ..TopicConfig::new(topic, queues.min(pattern.write_queues).max(1))
    };
    create_topic(core, config).await
}

/// Makes a retry, dead-letter or system topic, whether or not sends may create topics.
pub async fn ensure_topic(
    core: &Core,
    topic: &str,
    queues: u32,
    sys_flag: i32,
) -> Result<TopicView, ControlError> {
    if let Some(known) = core.view.topic(topic) {
        return Ok(known);
    }
    names::check_topic(topic)?;
    let config = TopicConfig {
        topic_sys_flag: sys_flag,
        ..TopicConfig::new(topic, queues)
    };
    create_topic(core, config).await
}

pub async fn ensure_group(core: &Core, group: &str) -> Result<Rc<GroupView>, ControlError> {
    if let Some(known) = core.view.group(group) {
        return Ok(known);
    }
    names::check_group(group)?;
    if may_create_group(&core.config(), group) {
        let config = SubscriptionGroupConfig::new(group);
        change(core, move |catalog| {
            let is_new = catalog.group(&config.group_name).is_none();
            Vec::from_iter(is_new.then(|| Change::PutGroup(config.clone())))
        })
        .await?;
    }
    let made = core.view.group(group);
    made.ok_or_else(|| ControlError::NoGroup(Group::new(group)))
}

/// Makes the changes that `plan` finds for the catalog as it is at their turn: all, or none.
/// `plan` may be asked more than once.
pub async fn change(
    core: &Core,
    plan: impl Fn(&Catalog) -> Vec<Change> + Send + 'static,
) -> Result<(), ControlError> {
    call(core, |control| async move { control.change(plan).await }).await
}

/// Like [`change`], and waits briefly until the name servers have the topics too.
pub async fn change_routes(
    core: &Core,
    plan: impl Fn(&Catalog) -> Vec<Change> + Send + 'static,
) -> Result<(), ControlError> {
    call(core, |control| async move {
        control.change(plan).await?;
        control.registration.settled().await;
        Ok(())
    })
    .await
}

/// Takes up tunables that changed. Call it once every core has the new config.
pub async fn config_changed(core: &Core) -> Result<(), ControlError> {
    call(core, |control| async move {
        control.registration.config_changed(control.core.config());
        control.provide_builtins().await
    })
    .await
}

/// Reports how far behind the log's end a pull of `group` read. If the config says so, a group that
/// is too far behind may no longer consume, until an operator enables it again.
pub fn note_lag(core: &Core, group: &str, behind_bytes: u64) {
    let config = core.config();
    if !config.disable_consume_if_consumer_read_slowly
        || behind_bytes <= config.consumer_fallbehind_threshold
        || !core.replication.is_master()
    {
        return;
    }
    let group = Group::new(group);
    drop(call(core, move |control| async move {
        let disable = move |catalog: &Catalog| {
            let enabled = catalog.group(group.as_str()).filter(|it| it.consume_enable);
            Vec::from_iter(enabled.map(|config| {
                Change::PutGroup(SubscriptionGroupConfig {
                    consume_enable: false,
                    ..config.clone()
                })
            }))
        };
        match control.commit(disable).await.as_deref() {
            Ok([Change::PutGroup(config)]) => tracing::warn!(
                "the group {} is {behind_bytes} bytes of log behind, over consumerFallbehindThreshold, and may no longer consume; move its offsets forward and enable it again",
                config.group_name
            ),
            Ok(_) => {}
            Err(error) => tracing::warn!("cannot stop a group that is too far behind: {error}"),
        }
    }));
}

pub(super) fn may_create_group(config: &BrokerConfig, group: &str) -> bool {
    config.auto_create_subscription_group || group.starts_with(names::SYSTEM_GROUP_PREFIX)
}

/// A producer that sent to a new topic soon asks for its route, and so does its consumer.
async fn create_topic(core: &Core, config: TopicConfig) -> Result<TopicView, ControlError> {
    let topic = Topic::new(&config.topic_name);
    change_routes(core, move |catalog| {
        let is_new = catalog.topic(&config.topic_name).is_none();
        Vec::from_iter(is_new.then(|| Change::PutTopic(config.clone())))
    })
    .await?;
    let made = core.view.topic(topic.as_str());
    made.ok_or(ControlError::NoTopic(topic))
}
