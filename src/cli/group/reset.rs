//! `group reset`. A running consumer would overwrite an offset that is written behind its back, so
//! the broker is asked to move those. Without any, the offsets are written directly.

use clap::Args;
use corestage_shards::QueueOffset;
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::find;
use crate::cli::failure::{Done, Failure};
use crate::cli::output::{counted, or_dash, table};
use crate::cli::session::{Session, confirm, group_name, topic_name};
use crate::cli::time;
use crate::model::ConsumeType;
use crate::tools::client::{Cluster, Error, Position, Queue};

#[derive(Args)]
pub(super) struct ResetArgs {
    /// The consumer group's name
    #[arg(value_parser = group_name)]
    group: SmolStr,
    /// The topic in which the group moves
    #[arg(short, long, value_parser = topic_name)]
    topic: SmolStr,
    /// start, end, an age such as 10m, or a time such as '2030-01-31 08:00'
    #[arg(long, value_name = "POSITION", value_parser = time::parse_position)]
    to: Position,
    /// Show the new offsets and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

struct Move {
    queue: Queue,
    from: Option<i64>,
    to: QueueOffset,
    /// The consumers were told, and commit it themselves.
    is_online: bool,
}

pub(super) fn run(session: &mut Session, args: &ResetArgs) -> Done {
    let ResetArgs { group, topic, .. } = args;
    let route = session.cluster.existing_route(topic)?;
    let (brokers, queues) = (route.brokers(), route.readable());
    if queues.is_empty() {
        return Err(Error::NoQueue(topic.clone(), "readable").into());
    }
    find(session, group, &brokers)?;
    session.require_no_failure()?;
    let question = format!("Move {group} in {topic}? It may skip messages, or get them again.");
    confirm(&question, args.yes || args.dry_run)?;
    let moves = session.on_each(&brokers, |cluster, broker| {
        let own = queues.iter().filter(|queue| queue.broker == *broker.name());
        reset(cluster, broker.master()?, own, args)
    })?;
    let moves: Vec<_> = moves.into_iter().flat_map(|(_, moves)| moves).collect();
    let is_online = moves.iter().any(|it| it.is_online);
    let json = json!({
        "group": group,
        "topic": topic,
        "dryRun": args.dry_run,
        "online": is_online,
        "queues": moves.iter().map(|it| json!({
            "broker": it.queue.broker, "queueId": it.queue.id, "from": it.from, "to": it.to,
        })).collect::<Value>(),
    });
    session.out.result(json, |out| {
        out.table(table! { for it in &moves;
            "BROKER" => it.queue.broker, ">QUEUE" => it.queue.id, ">FROM" => or_dash(it.from), ">TO" => it.to,
        })?;
        let queues = counted(moves.len(), "queue");
        out.line(match (args.dry_run, is_online) {
            (true, _) => "This was a dry run; nothing was changed.".to_owned(),
            (_, true) => format!(
                "Told the consumers of {group} to move in {queues}. Java's take about 10 seconds."
            ),
            (_, false) => format!("Moved {group} in {queues} of {topic}."),
        })
    })
}

fn reset<'a>(
    cluster: &mut Cluster,
    address: &str,
    queues: impl Iterator<Item = &'a Queue>,
    args: &ResetArgs,
) -> Result<Vec<Move>, Failure> {
    let ResetArgs { group, topic, .. } = args;
    let before = cluster.committed(address, group, topic)?;
    let members = cluster.members(address, group)?;
    let told = match members.filter(|it| it.subscription_table.contains_key(topic)) {
        Some(members) if !args.dry_run => {
            if members.consume_type == Some(ConsumeType::ConsumeActively) {
                let problem =
                    format!("{group} has pull consumers online, which would ignore the reset");
                return Err(Failure::failed(problem).remedy("stop them, and try again"));
            }
            let told = cluster.reset_members(address, group, topic, args.to);
            told.map_err(|error| match error.code() {
                Some(_) => Failure::from(error).remedy(
                    "let the consumers commit an offset in every queue, or stop them, and try again",
                ),
                None => error.into(),
            })?
        }
        _ => None,
    };
    let mut moves = Vec::new();
    for queue in queues {
        let to = match told.as_ref().map(|told| told.get(&queue.id)) {
            Some(Some(&offset)) => offset,
            Some(None) => continue,
            None => cluster.locate(topic, queue, args.to)?,
        };
        moves.push(Move {
            queue: queue.clone(),
            from: before.get(&queue.id).copied(),
            to,
            is_online: told.is_some(),
        });
    }
    if told.is_none() && !args.dry_run {
        commit(cluster, &moves, args)?;
        // After a restart a broker may hold offsets for members that are not back. A reset ends that.
        let after = cluster.committed(address, group, topic)?;
        let is_held = |it: &Move| {
            after
                .get(&it.queue.id)
                .is_some_and(|&at| at < it.to.0 as i64)
        };
        if moves.iter().any(is_held) {
            cluster.reset_members(address, group, topic, args.to)?;
            commit(cluster, &moves, args)?;
        }
    }
    Ok(moves)
}

fn commit(cluster: &mut Cluster, moves: &[Move], args: &ResetArgs) -> Result<(), Error> {
    (moves.iter()).try_for_each(|it| cluster.commit(&args.group, &args.topic, &it.queue, it.to))
}
