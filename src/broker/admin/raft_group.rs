//! Listing and changing the members of this broker's Raft group. Only its master does.

use std::rc::Rc;

use smol_str::SmolStr;

use crate::broker::Admin;
use crate::config::GroupMember;
use crate::model::{MemberReport, Result};
use crate::replication::{Group, Replication};
use crate::router::CONTROL_CORE;

impl Admin {
    pub async fn raft_members(&self) -> Result<Vec<MemberReport>> {
        self.on_group(async |it| Ok(it.list())).await
    }

    pub async fn add_member(&self, new: GroupMember) -> Result<()> {
        self.on_group(async |it| it.add(new).await).await
    }

    pub async fn remove_member(&self, name: SmolStr) -> Result<()> {
        self.on_group(async move |it| it.remove(&name).await).await
    }

    pub async fn choose_leader(&self, name: SmolStr) -> Result<()> {
        self.on_group(async move |it| it.lead(&name)).await
    }

    async fn on_group<T: Send + 'static>(
        &self,
        job: impl AsyncFnOnce(Group) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let job = async |it: Rc<Replication>| job(Group::of_master(it).await?).await;
        self.router.call(CONTROL_CORE, job).await
    }
}
