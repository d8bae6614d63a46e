//! Changing who is in a Raft group while it serves. All of this runs on the control core.
//!
//! - The control log's members are the group's. Each shard of messages is brought to them in steps of its own.
//! - A new member is a learner in each log until it has caught up there. The control log promotes it last, so that it
//!   can win that log's election only once it could lead them all.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corestage_shards::replica::{Listing, Member, MemberId, MemberStatus, Members};
use corestage_shards::runtime;

use super::contacts::with_configured_addresses;
use super::handshake::{self, HandshakeError};
use super::identity::{Holding, Purpose};
use super::leaders::Leaders;
use super::saved_role::{Membership, SavedRole};
use super::{CONTROL_SHARD, Replication};
use crate::config::{GroupMember, MEMBERS_MAX};
use crate::logging::LIFECYCLE;
use crate::model::ErrorKind::{
    Forbidden, InvalidArgument, LimitExceeded, NotFound, Unavailable, Unsupported,
};
use crate::model::{MemberReport, MemberRole, Result, excerpt};

/// For the control log to commit a change. Clients give a request 3 s.
const COMMIT_PATIENCE: Duration = Duration::from_secs(2);

/// Carries the control log's members to the cores and to `role.json`.
pub(super) struct Publisher {
    saved: Membership,
    published: Option<Arc<Members>>,
}

impl Publisher {
    pub fn new(saved: Membership) -> Self {
        Self {
            saved,
            published: None,
        }
    }

    pub async fn publish(
        &mut self,
        replication: &Rc<Replication>,
        control: &Member,
        leaders: &Leaders,
    ) {
        let (committed, config) = (&leaders.control.members, replication.router.config());
        let change = replication.requests.change.borrow().clone();
        let mut wanted = change.unwrap_or_else(|| (**committed).clone());
        for listing in &mut wanted.list {
            listing.is_voter = leaders
                .shards
                .iter()
                .all(|it| it.members.is_voter(listing.id));
        }
        control.set_wanted(Arc::new(wanted));
        // Until each shard has taken that step too, it may need this member in order to take it.
        let is_removed_from = |it: &MemberStatus| it.members.has_removed(self.saved.number);
        let is_needed = is_removed_from(&leaders.control) && !leaders.logs().all(is_removed_from);
        if is_needed || self.published.replace(committed.clone()).as_ref() == Some(committed) {
            return;
        }
        let members = Arc::new(with_configured_addresses((**committed).clone(), &config));
        if members.version != self.saved.group.version {
            let describe = |it: &Listing| {
                format!("{}{}", it.name, if it.is_voter { "" } else { " (learner)" })
            };
            let names = Vec::from_iter(members.list.iter().map(describe)).join(", ");
            tracing::info!(target: LIFECYCLE, "the members of the group are now {names}");
            self.saved.group = (*members).clone();
            // The elector must not wait for a disk.
            replication
                .tasks
                .spawn(save(replication.clone(), self.saved.clone()));
        }
        if members.has_removed(self.saved.number) {
            replication.requests.is_removed.set(true);
        }
        replication
            .router
            .ask_all(move |it: &Rc<Replication>| it.set_members(members))
            .await;
    }
}

async fn save(replication: Rc<Replication>, own: Membership) {
    let _turn = replication.recording.acquire().await;
    let root = replication.router.config().store_path_root_dir.clone();
    if let Err(error) = runtime::blocking(move || SavedRole::Member(own).save(&root)).await {
        tracing::warn!("the next start will have to learn of the group's members anew: {error}");
    }
}

/// The group, as its master sees it.
pub struct Group {
    replication: Rc<Replication>,
    own: MemberId,
    control: Rc<Member>,
    leaders: Leaders,
}

impl Group {
    pub async fn of_master(replication: Rc<Replication>) -> Result<Self> {
        let control = replication
            .control_log()
            .and_then(|it| it.shard.member.get().cloned());
        let alone =
            || Unsupported.because("this broker is in no Raft group (enableDLegerCommitLog)");
        let (control, own) = control
            .zip(replication.router.config().member_id())
            .ok_or_else(alone)?;
        let leaders = Leaders::ask(&replication, &control).await;
        let is_master = leaders.logs().all(|it| it.is_leading);
        match is_master {
            true => Ok(Self {
                replication,
                own,
                control,
                leaders,
            }),
            false => Err(Unavailable.because("the group has no master just now")),
        }
    }

    pub fn list(&self) -> Vec<MemberReport> {
        let mut listings =
            Vec::from_iter(self.leaders.logs().flat_map(|it| it.members.list.clone()));
        listings.sort_by_key(|it| it.id);
        listings.dedup_by_key(|it| it.id);
        let report = |Listing {
                          id, name, address, ..
                      }| {
            let lag_in = |log: &MemberStatus| Some(log.lags.iter().find(|it| it.0 == id)?.1);
            let lag_bytes = if id == self.own {
                Some(0)
            } else {
                self.leaders.logs().map(lag_in).sum()
            };
            MemberReport {
                name,
                id: id.0,
                address: self
                    .replication
                    .contacts()
                    .address_of(id)
                    .map_or(address, str::to_owned),
                role: match self.members().get(id) {
                    _ if id == self.own => MemberRole::Leader,
                    Some(it) if it.is_voter => MemberRole::Follower,
                    Some(_) => MemberRole::Learner,
                    None => MemberRole::Removed,
                },
                connected: lag_bytes.is_some(),
                lag_bytes,
            }
        };
        listings.into_iter().map(report).collect()
    }

    /// Succeeds once it is listed, which it may have been already.
    pub async fn add(&self, new: GroupMember) -> Result<()> {
        let members = self.members();
        match members
            .list
            .iter()
            .find(|it| it.name == new.name || it.address == new.address)
        {
            Some(it) if (&it.name, &it.address) == (&new.name, &new.address) => return Ok(()),
            Some(Listing { name, address, .. }) => {
                return Err(InvalidArgument.because(format_args!(
                    "the group has {name}-{address}; remove that member first"
                )));
            }
            None if members.list.len() >= MEMBERS_MAX => {
                return Err(LimitExceeded
                    .because(format_args!("a group has at most {MEMBERS_MAX} members")));
            }
            None => {}
        }
        let first_run = self.meet(&new).await?;
        let is_listed = |it: &Members| it.named(&new.name).is_some();
        let wanted = members.with_learner(new.name.clone(), new.address, first_run);
        self.change(wanted, is_listed).await
    }

    /// The leader first hands over, and answers that it should be asked again.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let id = self.find(name)?.id;
        let is_up = |it| it == self.own || self.leaders.is_in_step(it);
        let rest = self.members().without(id);
        // A learner may vote in some of the logs already.
        let mut rests = self
            .leaders
            .logs()
            .map(|log| (*log.members).clone().without(id));
        if let Some(rest) = rests.find(|it| !it.has_majority(is_up)) {
            let behind = rest.list.iter().filter(|it| it.is_voter && !is_up(it.id));
            let cause = match Vec::from_iter(behind.map(|it| it.name.as_str())).join(", ") {
                names if names.is_empty() => "it is the only one that votes".to_owned(),
                names => format!("these are down or behind: {names}"),
            };
            return Err(Forbidden.because(format_args!(
                "without {name} the group would have no majority, as {cause}"
            )));
        }
        if id != self.own {
            return self.change(rest, |it| it.has_removed(id)).await;
        }
        let successor = rest.voters().find(|&it| self.leaders.can_take_over(it));
        let none =
            || Forbidden.because(format_args!("{name} leads, and no other member is fit to"));
        self.hand_over(successor.ok_or_else(none)?);
        Err(Unavailable.because(format_args!("{name} leads, and is handing over; ask again")))
    }

    /// Succeeds once the hand-over has been begun.
    pub fn lead(&self, name: &str) -> Result<()> {
        let (id, config) = (self.find(name)?.id, self.replication.router.config());
        let preferred = self
            .members()
            .named(&config.preferred_leader_id)
            .map(|it| it.id);
        if id == self.own {
            Ok(())
        } else if preferred
            .is_some_and(|it| it != id && (it == self.own || self.leaders.can_take_over(it)))
        {
            let preferred = &config.preferred_leader_id;
            Err(Forbidden.because(format_args!(
                "{preferred} would take the lead back at once (preferredLeaderId)"
            )))
        } else if self.leaders.can_take_over(id) {
            self.hand_over(id);
            Ok(())
        } else {
            Err(Unavailable.because(format_args!(
                "{name} is down, behind, unfit or still a learner"
            )))
        }
    }

    fn members(&self) -> Members {
        let committed = (*self.leaders.control.members).clone();
        with_configured_addresses(committed, &self.replication.router.config())
    }

    fn find(&self, name: &str) -> Result<&Listing> {
        let absent =
            || NotFound.because(format_args!("the group has no member {:?}", excerpt(name)));
        self.leaders.control.members.named(name).ok_or_else(absent)
    }

    fn hand_over(&self, successor: MemberId) {
        self.replication.requests.successor.set(Some(successor));
        self.replication.leaders_changed.notify();
    }

    /// Makes sure that the new member waits there, and gives the run of its process.
    async fn meet(&self, new: &GroupMember) -> Result<Option<u64>> {
        let contacts = self.replication.contacts();
        let ours = contacts.identity(Purpose::Replicate);
        let dial = handshake::dial(
            &contacts.config,
            &contacts.security,
            &ours,
            &new.address,
            CONTROL_SHARD,
        );
        let failed = |error: HandshakeError| {
            InvalidArgument.because(format_args!(
                "{new} does not wait to be added: {error}. Start it first, with an empty store"
            ))
        };
        let (_, theirs) = dial.await.map_err(failed)?;
        theirs.check_name(&new.name).map_err(failed)?;
        match theirs.holding {
            Holding::Nothing | Holding::Copy => Ok(theirs.run),
            Holding::Unshared | Holding::Shared(_) => Err(InvalidArgument.because(format_args!(
                "{new} has a store of its own; move that aside, and start it empty"
            ))),
        }
    }

    async fn change(&self, wanted: Members, is_done: impl Fn(&Members) -> bool) -> Result<()> {
        let change = &self.replication.requests.change;
        if change.borrow().is_some() {
            return Err(Unavailable.because("another change of the members is under way"));
        }
        change.replace(Some(wanted));
        self.replication.leaders_changed.notify();
        let done = self
            .control
            .changed
            .until(|| is_done(&self.control.members()));
        let done = runtime::timeout(COMMIT_PATIENCE, done).await;
        change.take();
        done.ok_or_else(|| {
            Unavailable.because("the group has not committed the change yet, and may still do so")
        })
    }
}
