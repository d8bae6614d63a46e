//! How this member stands in each of the group's logs, at one moment.

use std::rc::Rc;

use corestage_shards::replica::{Member, MemberId, MemberStatus};

use super::Replication;

pub(super) struct Leaders {
    pub control: MemberStatus,
    pub shards: Vec<MemberStatus>,
}

impl Leaders {
    /// Also tells the shards that the leader of `control` is their wanted leader.
    pub async fn ask(replication: &Replication, control: &Member) -> Self {
        let wanted_leader = control.status().leader;
        let look = move |replication: &Rc<Replication>| {
            if replication.wanted_leader.replace(wanted_leader) != wanted_leader {
                replication.leaders_changed.notify();
            }
            let shards = replication.message_shards();
            let members = shards.iter().filter_map(|shard| shard.member.get());
            members.map(|member| member.status()).collect::<Vec<_>>()
        };
        Self {
            shards: replication.router.ask_all(look).await.concat(),
            control: control.status(),
        }
    }

    pub fn logs(&self) -> impl Iterator<Item = &MemberStatus> {
        self.shards.iter().chain([&self.control])
    }

    /// Whether `member` could take every log that this one leads.
    pub fn is_in_step(&self, member: MemberId) -> bool {
        let mut led = self.logs().filter(|log| log.is_leading);
        led.all(|log| log.in_step.contains(&member))
    }

    pub fn can_take_over(&self, member: MemberId) -> bool {
        self.control.fit.contains(&member) && self.is_in_step(member)
    }
}
