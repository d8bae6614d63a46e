//! Creating, updating, listing and deleting consumer groups, and listing their offsets.

use std::rc::Rc;

use corestage_shards::Group;
use smol_str::SmolStr;

use crate::auth::Principal;
use crate::broker::{Admin, Broker};
use crate::metadata::{Catalog, Change, MetadataError};
use crate::model::limits::{Limit, TOPIC_QUEUES_MAX};
use crate::model::{RequestModeSetting, Result, SubscriptionGroupConfig, excerpt, names};
use crate::{json, steps};

impl Broker {
    pub fn group_config(&self, who: &Principal, name: &str) -> Result<Rc<SubscriptionGroupConfig>> {
        self.require_manager(who, name, [])?;
        let absent = || MetadataError::NoGroup(Group::new(&excerpt(name)));
        Ok(self.metadata.group(name).ok_or_else(absent)?)
    }
}

impl Admin {
    /// Creates or updates all of them, or none.
    pub async fn put_groups(&self, groups: Vec<SubscriptionGroupConfig>) -> Result<()> {
        self.require_master()?;
        steps::try_each(&groups, |group| check(self, group)).await?;
        let plan = move |catalog: &Catalog| catalog.plan_groups(&groups);
        self.on_store(async |it| it.change_routes(plan).await).await
    }

    pub async fn set_request_mode(
        &self,
        group: SmolStr,
        topic: SmolStr,
        setting: RequestModeSetting,
    ) -> Result<()> {
        self.require_master()?;
        if topic.starts_with(names::RETRY_PREFIX) {
            bail!(Forbidden, "a retry topic is always pulled");
        }
        self.metadata.known_topic(&topic)?;
        self.metadata.ensure_group(&group).await?;
        let plan = move |catalog: &Catalog| catalog.plan_request_mode(&group, &topic, setting);
        self.on_store(async |it| it.change_routes(plan).await).await
    }

    pub async fn delete_group(&self, group: Group, forgets_offsets: bool) -> Result<()> {
        self.require_master()?;
        let deleted = self.metadata.store(async move |store| {
            let change = Change::DeleteGroup(group.clone());
            store.change(move |_| vec![change.clone()]).await?;
            match forgets_offsets {
                true => store.forget_offsets(group).await,
                false => Ok(()),
            }
        });
        Ok(deleted.await?)
    }

    /// As `subscriptionGroup.json` holds them.
    pub async fn export_groups(&self) -> Result<Vec<u8>> {
        let render = |catalog: &Catalog| json::to_vec(catalog.group_table());
        self.on_store(async move |it| it.read_catalog(render).await)
            .await
    }

    /// As `consumerOffset.json` holds them.
    pub async fn export_offsets(&self) -> Result<Vec<u8>> {
        self.on_store(async |it| it.offsets_json().await).await
    }
}

fn check(broker: &Broker, group: &SubscriptionGroupConfig) -> Result<()> {
    if broker.metadata.group(&group.group_name).is_none() {
        names::check_group(&group.group_name)?;
    }
    let retry_queues = i64::from(group.retry_queue_nums);
    Ok(Limit::TopicQueues.check(retry_queues <= TOPIC_QUEUES_MAX.into())?)
}
