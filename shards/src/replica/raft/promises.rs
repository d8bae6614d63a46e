//! What a member keeps on its disk beside the log: its vote, and the last members that it knows to be committed.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Member, MemberConfig, Past};
use crate::directory::{Directory, MEMBERS, VOTE};
use crate::error::Result;
use crate::log::frame::{Link, Term};
use crate::members::{MemberId, Members};
use crate::replica::Replica;

const SPACE_RETRY: Duration = Duration::from_millis(200);

/// Orders logs by how up to date they are: by the term of the last frame, and then by its sequence.
pub(super) type Freshness = (Term, u64);

pub(super) fn freshness(last: Link) -> Freshness {
    (last.term, last.sequence.0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Vote {
    pub term: Term,
    pub cast_for: Option<MemberId>,
    /// The member votes for no log that is short of this, and so does not stand while its own is.
    pub owes: Freshness,
}

impl Vote {
    pub async fn save(&self, member: &Member) -> Result<()> {
        save(member, VOTE, self).await
    }
}

/// A damaged file counts as none. Without a vote the member has to [join](super::joining::join).
pub(super) async fn load(
    replica: &Replica,
    config: &MemberConfig,
) -> Result<(Option<Vote>, Members)> {
    let is_ours = |it: &Members| it.epoch == config.members.epoch && it.is_sound();
    let saved = read(replica, MEMBERS).await?.filter(is_ours);
    // Otherwise the store has come from another group, where it cast that vote.
    let is_of_this_group = saved.is_some() || config.past == Past::Unknown;
    let members = saved.filter(|it| it.version >= config.members.version);
    let members = members.unwrap_or_else(|| config.members.clone());
    let vote = read(replica, VOTE).await?;
    Ok((
        vote.filter(|_| is_of_this_group && members.is_sound()),
        members,
    ))
}

pub(super) async fn save_members(member: &Member, members: &Members) -> Result<()> {
    match read::<Members>(&member.replica, MEMBERS).await? {
        // A start must not wait for space.
        Some(saved) if saved == *members => Ok(()),
        _ => save(member, MEMBERS, members).await,
    }
}

async fn read<T: DeserializeOwned>(replica: &Replica, name: &str) -> Result<Option<T>> {
    let content = Directory(replica.env.disk.clone()).read(name).await?;
    let payload = content
        .as_ref()
        .and_then(|it| replica.shard().salt().unwrap(it));
    Ok(payload.and_then(|payload| postcard::from_bytes(payload).ok()))
}

/// Waits for space if it has to: the member may say nothing until this is on the disk.
async fn save(member: &Member, name: &str, value: &impl Serialize) -> Result<()> {
    let (env, salt) = (&member.replica.env, member.replica.shard().salt());
    let content = salt.wrap(&postcard::to_stdvec(value).expect("it is plain data"));
    loop {
        match Directory(env.disk.clone()).replace(name, &content).await {
            Err(error) if error.is_disk_full() && !member.stopping.get() => {
                tracing::warn!(
                    "{error}; this member takes no part in its group until there is space"
                );
                env.clock.sleep(SPACE_RETRY).await;
            }
            saved => return saved,
        }
    }
}
