//! Corestage's own requests about the members of a Raft group.

use smol_str::SmolStr;

use super::answers::listing_as;
use super::{Answer, Call};
use crate::broker::Admin;
use crate::protocol::{Refusal, Response};

pub async fn list(admin: Admin, _: Call) -> Answer {
    listing_as("members", admin.raft_members().await?).await
}

pub async fn add(admin: Admin, call: Call) -> Answer {
    let new: SmolStr = call.required("member")?;
    admin
        .add_member(new.parse().map_err(Refusal::system_error)?)
        .await?;
    done(&call, "added", &new)
}

pub async fn remove(admin: Admin, call: Call) -> Answer {
    let name: SmolStr = call.required("member")?;
    admin.remove_member(name.clone()).await?;
    done(&call, "removed", &name)
}

pub async fn lead(admin: Admin, call: Call) -> Answer {
    let name: SmolStr = call.required("member")?;
    admin.choose_leader(name.clone()).await?;
    done(&call, "chosen as the leader", &name)
}

fn done(call: &Call, deed: &str, member: &str) -> Answer {
    tracing::info!(
        "the client at {} has {deed} the member {member:?}",
        call.session.address
    );
    Ok(Response::success())
}
