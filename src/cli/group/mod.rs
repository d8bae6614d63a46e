//! `group create`, `list`, `describe`, `delete`, `lag` and `reset`.

mod reset;
mod show;

use std::collections::BTreeMap;

use clap::{ArgAction, Args, Subcommand, value_parser};
use serde_json::json;
use smol_str::SmolStr;

use self::reset::ResetArgs;
use super::create::{CreateArgs, Settings};
use super::failure::{Done, Exit, Failure};
use super::output::{counted, joined};
use super::session::{ClusterArgs, Session, confirm, group_name, topic_name};
use crate::model::SubscriptionGroupConfig;
use crate::tools::client::{Broker, Cluster, Error};

#[derive(Args)]
pub(super) struct GroupArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Subcommand)]
enum Action {
    /// Create a consumer group on every broker of the cluster
    Create {
        /// The consumer group's name
        #[arg(value_parser = group_name)]
        group: SmolStr,
        /// Retries before a message becomes a dead letter, unless its consumer says otherwise [default: 16]
        #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(0..))]
        retries: Option<i32>,
        /// Whether the group may consume [default: true]
        #[arg(long, value_name = "BOOL", action = ArgAction::Set)]
        enabled: Option<bool>,
        /// Whether its gRPC consumers get each message group's messages in order [default: false]
        #[arg(long, value_name = "BOOL", action = ArgAction::Set)]
        orderly: Option<bool>,
        #[command(flatten)]
        create: CreateArgs,
    },
    /// List the consumer groups, with their members and lag
    List {
        /// Include the groups that every broker has
        #[arg(short, long)]
        all: bool,
    },
    /// Show a group's settings, members and subscriptions
    Describe {
        /// The consumer group's name
        #[arg(value_parser = group_name)]
        group: SmolStr,
    },
    /// Delete a group and its offsets from every broker
    Delete {
        /// The consumer group's name
        #[arg(value_parser = group_name)]
        group: SmolStr,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
    /// Show how far a group is behind in each queue
    Lag {
        /// The consumer group's name
        #[arg(value_parser = group_name)]
        group: SmolStr,
        /// Only this topic
        #[arg(short, long, value_parser = topic_name)]
        topic: Option<SmolStr>,
    },
    /// Move a group to the start or the end of a topic, or to a time
    Reset(ResetArgs),
}

pub(super) fn run(args: GroupArgs) -> Done {
    args.cluster.run(|session| match args.action {
        Action::Create {
            group,
            retries,
            enabled,
            orderly,
            create,
        } => {
            let edit = |config: &mut SubscriptionGroupConfig| {
                config.retry_max_times = retries.unwrap_or(config.retry_max_times);
                config.consume_enable = enabled.unwrap_or(config.consume_enable);
                config.consume_message_orderly = orderly.unwrap_or(config.consume_message_orderly);
            };
            let created = create.apply(session, &group, edit, |cluster, broker, _, new| {
                Ok(cluster.put_group(broker.master()?, new)?)
            })?;
            created.print(session, &group)
        }
        Action::List { all } => show::list(session, all),
        Action::Describe { group } => show::describe(session, &group),
        Action::Delete { group, yes } => delete(session, &group, yes),
        Action::Lag { group, topic } => show::lag(session, &group, topic.as_deref()),
        Action::Reset(args) => reset::run(session, &args),
    })
}

impl Settings for SubscriptionGroupConfig {
    const KIND: &str = "group";

    fn fresh(name: &str) -> Self {
        Self::new(name)
    }

    fn read(cluster: &mut Cluster, address: &str) -> Result<BTreeMap<SmolStr, Self>, Error> {
        cluster.groups(address)
    }

    fn summary(&self) -> String {
        let state = match self.consume_enable {
            true => "enabled",
            false => "disabled",
        };
        let order = if self.consume_message_orderly {
            ", orderly"
        } else {
            ""
        };
        format!("a retry limit of {}, {state}{order}", self.retry_max_times)
    }
}

/// By broker name.
type Configs = BTreeMap<SmolStr, SubscriptionGroupConfig>;

/// The brokers that answered, and the group's settings on those that have it, which is at least one.
fn find(
    session: &mut Session,
    group: &str,
    brokers: &[Broker],
) -> Result<(Vec<Broker>, Configs), Failure> {
    let (mut answering, mut configs) = (Vec::new(), BTreeMap::new());
    session.on_each(brokers, |cluster, broker| {
        let config = cluster.groups(broker.reader()?)?.remove(group);
        configs.extend(config.map(|config| (broker.name().clone(), config)));
        answering.push(broker.clone());
        Ok(())
    })?;
    if configs.is_empty() {
        session.require_no_failure()?;
        let problem = format!("the consumer group {group} does not exist");
        return Err(Failure::new(Exit::NotFound, problem)
            .remedy("see `corestage group list`, or make it with `corestage group create`"));
    }
    Ok((answering, configs))
}

fn delete(session: &mut Session, group: &str, yes: bool) -> Done {
    if show::is_internal(group) {
        let problem = format!("{group} is a system group, which cannot be deleted");
        return Err(Failure::failed(problem));
    }
    let brokers = session.brokers()?;
    let (mut answering, configs) = find(session, group, &brokers)?;
    answering.retain(|broker| configs.contains_key(broker.name()));
    // Their next heartbeat would bring the group back.
    session.on_each(&answering, |cluster, broker| {
        let Some(members) = cluster.members(broker.master()?, group)? else {
            return Ok(());
        };
        let members = counted(members.connection_set.len(), "member");
        let problem = format!("the group {group} has {members} online");
        Err(Failure::failed(problem).remedy("stop its consumers first"))
    })?;
    session.require_no_failure()?;
    confirm(&format!("Delete the group {group} and its offsets?"), yes)?;
    let deleted = session.on_each(&answering, |cluster, broker| {
        Ok(cluster.delete_group(broker.master()?, group)?)
    })?;
    let brokers: Vec<_> = deleted.into_iter().map(|(broker, ())| broker).collect();
    let text = format!("Deleted group {group} from {}.", joined(&brokers));
    let json = json!({"group": group, "deletedFrom": brokers});
    session.out.result(json, |out| out.line(text))
}
