//! What an operator's update makes of the topics or groups that it names. No I/O.
//!
//! An update replaces every setting but the attributes, for which it carries changes, and a group's request modes. A name that
//! comes twice in one list is updated twice.

use std::collections::BTreeMap;

use corestage_shards::Group;
use smol_str::SmolStr;

use super::{Catalog, Change, MetadataError};
use crate::json;
use crate::model::attributes::{self, Attributes, Rule};
use crate::model::limits::{GROUP_SETTINGS_BYTES_MAX, Limit};
use crate::model::{RequestModeSetting, SubscriptionGroupConfig, TopicConfig, names};

impl Catalog {
    pub fn plan_topics(&self, updates: &[TopicConfig]) -> Result<Vec<Change>, MetadataError> {
        let mut topics = BTreeMap::new();
        for update in updates {
            let name = &update.topic_name;
            let current = topics.get(name).or(self.topic(name));
            let current = current.map(|it| &it.attributes);
            let topic = TopicConfig {
                attributes: changed(name, attributes::OF_TOPICS, current, &update.attributes)?,
                ..update.clone()
            };
            topics.insert(name, topic);
        }
        Ok(topics.into_values().map(Change::PutTopic).collect())
    }

    pub fn plan_groups(
        &self,
        updates: &[SubscriptionGroupConfig],
    ) -> Result<Vec<Change>, MetadataError> {
        let mut groups = BTreeMap::new();
        for update in updates {
            let name = &update.group_name;
            let current = groups.get(name).or(self.group(name));
            let request_modes = current.map(|it| it.request_modes.clone());
            let current = current.map(|it| &it.attributes);
            let group = SubscriptionGroupConfig {
                request_modes: request_modes.unwrap_or_default(),
                attributes: changed(name, attributes::OF_GROUPS, current, &update.attributes)?,
                ..update.clone()
            };
            Limit::GroupSettings.check(json::to_vec(&group).len() <= GROUP_SETTINGS_BYTES_MAX)?;
            groups.insert(name, group);
        }
        let grown = groups.values().filter_map(|it| self.grown_retry_topic(it));
        let mut changes = Vec::from_iter(grown.map(Change::PutTopic));
        changes.extend(groups.into_values().map(Change::PutGroup));
        Ok(changes)
    }

    /// It also drops the group's modes for topics that have been deleted.
    pub fn plan_request_mode(
        &self,
        name: &SmolStr,
        topic: &SmolStr,
        setting: RequestModeSetting,
    ) -> Result<Vec<Change>, MetadataError> {
        let absent = || MetadataError::NoGroup(Group::new(name));
        let mut group = self.group(name).ok_or_else(absent)?.clone();
        group.request_modes.retain(|it, _| self.topic(it).is_some());
        group.request_modes.insert(topic.clone(), setting);
        Limit::GroupSettings.check(json::to_vec(&group).len() <= GROUP_SETTINGS_BYTES_MAX)?;
        Ok(vec![Change::PutGroup(group)])
    }

    /// A retry topic follows its group's `retryQueueNums` up. Going down would hide retries.
    fn grown_retry_topic(&self, group: &SubscriptionGroupConfig) -> Option<TopicConfig> {
        let queues = u32::try_from(group.retry_queue_nums).ok()?;
        let topic = self.topic(&names::retry_topic(&group.group_name))?;
        (topic.read_queue_nums < queues).then(|| TopicConfig {
            read_queue_nums: queues,
            write_queue_nums: queues.max(topic.write_queue_nums),
            ..topic.clone()
        })
    }
}

fn changed(
    name: &SmolStr,
    rules: &[Rule],
    current: Option<&Attributes>,
    changes: &Attributes,
) -> Result<Attributes, MetadataError> {
    attributes::apply(rules, current, changes).map_err(|cause| MetadataError::Attribute {
        name: name.clone(),
        cause,
    })
}
