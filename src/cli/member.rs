//! `member`: listing and changing the members of a Raft group while it serves.

use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use serde_json::json;
use smol_str::SmolStr;

use super::failure::{Done, Exit, Failure};
use super::output::{or_dash, table, tell};
use super::session::{ClusterArgs, Session};
use crate::config::GroupMember;
use crate::model::{MemberReport, MemberRole};
use crate::protocol::RequestCode;
use crate::tools::client::{Cluster, Error};

/// For an election, a hand-over, or a member that has only just started.
const PATIENCE: Duration = Duration::from_secs(15);
const POLL_PERIOD: Duration = Duration::from_millis(100);
const PROGRESS_PERIOD: Duration = Duration::from_secs(2);

#[derive(Args)]
pub(super) struct MemberArgs {
    #[command(subcommand)]
    command: Command,
    /// The group's brokerName; needed when there are several
    #[arg(long, global = true, value_name = "NAME")]
    broker: Option<SmolStr>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Show each member's role and lag
    List,
    /// Add a member that has been started with an empty store, and wait until it votes
    Add {
        /// As in dLegerPeers, such as n3-10.0.0.4:40911
        #[arg(value_name = "ID-HOST:PORT")]
        member: GroupMember,
    },
    /// Take a member out of the group; if it is running, it then stops
    Remove { id: String },
    /// Hand the lead to a member
    Lead { id: String },
}

struct Group<'a> {
    session: &'a mut Session,
    name: SmolStr,
}

pub(super) fn run(args: MemberArgs) -> Done {
    args.cluster.run(|session| {
        let mut group = Group::find(session, args.broker)?;
        let members = match &args.command {
            Command::List => group.ask(Cluster::raft_members)?,
            Command::Add { member } => group.add(member)?,
            Command::Remove { id } => group.change(RequestCode::REMOVE_RAFT_MEMBER, id, None)?,
            Command::Lead { id } => group.change(
                RequestCode::CHOOSE_RAFT_LEADER,
                id,
                Some(MemberRole::Leader),
            )?,
        };
        session.out.result(json!({"members": members}), |out| {
            out.table(table! { for it in &members;
                "MEMBER" => it.name,
                ">BROKER ID" => it.id,
                "ADDRESS" => it.address,
                "ROLE" => it.role.name(),
                "STATE" => if it.connected { "up" } else { "DOWN" },
                ">LAG BYTES" => or_dash(it.lag_bytes),
            })
        })
    })
}

impl<'a> Group<'a> {
    fn find(session: &'a mut Session, wanted: Option<SmolStr>) -> Result<Self, Failure> {
        let mut names = Vec::from_iter(session.brokers()?.iter().map(|it| it.name().clone()));
        names.retain(|it| wanted.as_ref().is_none_or(|wanted| wanted == it));
        match (names.pop(), names.is_empty()) {
            (Some(name), true) => Ok(Self { session, name }),
            (Some(_), false) => {
                Err(Failure::usage("there are several brokers").remedy("choose one with --broker"))
            }
            (None, _) => {
                let problem = format!("there is no broker called {}", wanted.unwrap_or_default());
                Err(Failure::new(Exit::NotFound, problem)
                    .remedy("`corestage status` lists the brokers"))
            }
        }
    }

    /// Any member passes a request on to the leader, so it tries each in turn while the group cannot answer.
    fn ask<T>(
        &mut self,
        ask: impl Fn(&mut Cluster, &str) -> Result<T, Error>,
    ) -> Result<T, Failure> {
        let (cluster, began) = (&mut self.session.cluster, Instant::now());
        let mut failure = Error::NoMaster(self.name.clone());
        while began.elapsed() < PATIENCE {
            let groups = cluster
                .brokers()?
                .into_iter()
                .filter(|it| *it.name() == self.name);
            for address in groups.flat_map(|it| it.0.broker_addrs.into_values()) {
                match ask(cluster, &address) {
                    Err(error @ Error::Unreachable { .. }) => failure = error,
                    Err(error) if error.is_unavailability() => {
                        failure = error;
                        break;
                    }
                    answer => return Ok(answer?),
                }
            }
            std::thread::sleep(POLL_PERIOD);
        }
        Err(failure.into())
    }

    /// Waits for as long as the copy takes. The member stays a learner if this is interrupted.
    fn add(&mut self, new: &GroupMember) -> Result<Vec<MemberReport>, Failure> {
        let text = new.to_string();
        self.ask(|cluster, address| {
            cluster.change_raft_group(address, RequestCode::ADD_RAFT_MEMBER, &text)
        })?;
        let (mut told, mut heard) = (Instant::now(), Instant::now());
        loop {
            let members = self.ask(Cluster::raft_members)?;
            let own = members
                .iter()
                .find(|it| it.name == new.name && it.role != MemberRole::Removed);
            let own = own.ok_or_else(|| {
                Failure::failed(format!("{} has been removed meanwhile", new.name))
            })?;
            match own.lag_bytes {
                _ if own.role != MemberRole::Learner => return Ok(members),
                None if heard.elapsed() > 4 * PATIENCE => {
                    return Err(Failure::failed(format!("{} is a learner now, but does not answer", new.name))
                        .remedy("see its log; it will vote as soon as it has caught up, unless you remove it"));
                }
                None => {}
                Some(bytes) => {
                    heard = Instant::now();
                    if told.elapsed() >= PROGRESS_PERIOD {
                        told = heard;
                        tell(format_args!(
                            "{} is copying the log, and is {} MiB behind",
                            new.name,
                            bytes.div_ceil(1 << 20)
                        ));
                    }
                }
            }
            std::thread::sleep(POLL_PERIOD);
        }
    }

    /// Asks until the member has that role, or with `None` is gone.
    fn change(
        &mut self,
        code: RequestCode,
        name: &str,
        wanted: Option<MemberRole>,
    ) -> Result<Vec<MemberReport>, Failure> {
        let role_in =
            |members: &[MemberReport]| members.iter().rfind(|it| it.name == name).map(|it| it.role);
        let (began, mut members) = (Instant::now(), self.ask(Cluster::raft_members)?);
        if role_in(&members).is_none() {
            let problem = format!("{} has no member {name}", self.name);
            return Err(
                Failure::new(Exit::NotFound, problem).remedy("`corestage member list` shows them")
            );
        }
        while role_in(&members) != wanted {
            if began.elapsed() > 2 * PATIENCE {
                return Err(Failure::failed("the group has not made the change in time")
                    .remedy("see `corestage member list`, and the leader's log"));
            }
            let asked = match role_in(&members) {
                Some(MemberRole::Removed) => Ok(()),
                _ => self.ask(|cluster, address| cluster.change_raft_group(address, code, name)),
            };
            std::thread::sleep(POLL_PERIOD);
            members = self.ask(Cluster::raft_members)?;
            // A request that was repeated is refused if the first has had its effect.
            let is_under_way =
                role_in(&members) == wanted || role_in(&members) == Some(MemberRole::Removed);
            asked.or_else(|failure| if is_under_way { Ok(()) } else { Err(failure) })?;
        }
        Ok(members)
    }
}
