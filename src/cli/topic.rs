//! `topic create`, `list`, `describe` and `delete`.

mod shrink;

use std::collections::{BTreeMap, BTreeSet};

use clap::{Args, Subcommand, ValueEnum, value_parser};
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::create::{CreateArgs, Settings};
use super::failure::{Done, Failure};
use super::output::{counted, joined, table, tell};
use super::session::{ClusterArgs, Session, confirm, topic_name};
use super::time;
use crate::model::limits::TOPIC_QUEUES_MAX;
use crate::model::{Perm, TopicConfig, names};
use crate::tools::client::{Broker, Cluster, Error, QueueRange, Route};

/// As `mqadmin updateTopic`.
const DEFAULT_QUEUES: u32 = 8;

#[derive(Args)]
pub(super) struct TopicArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Subcommand)]
enum Action {
    /// Create a topic on every broker of the cluster
    Create {
        /// The topic's name
        #[arg(value_parser = topic_name)]
        topic: SmolStr,
        /// Queues on each broker [default: 8]
        #[arg(short, long, value_name = "N")]
        #[arg(value_parser = value_parser!(u32).range(1..=i64::from(TOPIC_QUEUES_MAX)))]
        queues: Option<u32>,
        /// What clients may do with it [default: read-write]
        #[arg(long)]
        permission: Option<Permission>,
        /// The only kind of message that gRPC producers may send to it [default: mixed]
        #[arg(long, value_name = "TYPE", ignore_case = true)]
        #[arg(value_parser = ["normal", "fifo", "delay", "transaction", "mixed"])]
        message_type: Option<String>,
        /// Take queues away even if they hold messages that have not been read
        #[arg(long, requires = "update")]
        force: bool,
        #[command(flatten)]
        create: CreateArgs,
    },
    /// List the topics
    List {
        /// Include system, retry and dead-letter topics
        #[arg(short, long)]
        all: bool,
    },
    /// Show a topic's brokers, queues and consumer groups
    Describe {
        /// The topic's name
        #[arg(value_parser = topic_name)]
        topic: SmolStr,
    },
    /// Delete a topic and its messages from every broker
    Delete {
        /// The topic's name
        #[arg(value_parser = topic_name)]
        topic: SmolStr,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Permission {
    ReadWrite = 6,
    Read = 4,
    Write = 2,
}

pub(super) fn run(args: TopicArgs) -> Done {
    args.cluster.run(|session| match args.action {
        Action::Create {
            topic,
            queues,
            permission,
            message_type,
            force,
            create,
        } => {
            let edit = |config: &mut TopicConfig| {
                config.read_queue_nums = queues.unwrap_or(config.read_queue_nums);
                config.write_queue_nums = queues.unwrap_or(config.write_queue_nums);
                config.perm = permission.map_or(config.perm, |it| Perm(it as u32));
                if let Some(name) = &message_type {
                    let attribute = TopicConfig::MESSAGE_TYPE.into();
                    (config.attributes).insert(attribute, name.to_uppercase().into());
                }
            };
            let created =
                create.apply(session, &topic, edit, |cluster, broker, old, new| match old
                    .filter(|old| new.read_queue_nums < old.read_queue_nums && !force)
                {
                    Some(old) => shrink::shrink(cluster, broker, old, new),
                    None => Ok(cluster.put_topic(broker.master()?, new)?),
                })?;
            let is_current = |route: &Route| {
                created.changed().all(|(broker, config)| {
                    let queues = route.on(broker);
                    queues.is_some_and(|it| it.write_queue_nums == config.write_queue_nums)
                })
            };
            if !session.cluster.await_route(&topic, is_current) {
                tell("warning: the name server does not show the change yet");
            }
            created.print(session, &topic)
        }
        Action::List { all } => list(session, all),
        Action::Describe { topic } => describe(session, &topic),
        Action::Delete { topic, yes } => delete(session, &topic, yes),
    })
}

impl Settings for TopicConfig {
    const KIND: &str = "topic";

    fn fresh(name: &str) -> Self {
        Self::new(name, DEFAULT_QUEUES)
    }

    fn read(cluster: &mut Cluster, address: &str) -> Result<BTreeMap<SmolStr, Self>, Error> {
        cluster.topics(address)
    }

    fn summary(&self) -> String {
        let queues = match (self.read_queue_nums, self.write_queue_nums) {
            (read, write) if read == write => counted(read, "queue"),
            (read, write) => format!("{read} read and {write} write queues"),
        };
        let only = self
            .message_type()
            .map(|it| format!(", for {it:?} messages").to_lowercase());
        format!(
            "{queues}, {}{}",
            permission(self.perm),
            only.unwrap_or_default()
        )
    }
}

fn permission(perm: Perm) -> &'static str {
    match (perm.contains(Perm::READ), perm.contains(Perm::WRITE)) {
        (true, true) => "read-write",
        (true, false) => "read",
        (false, true) => "write",
        (false, false) => "none",
    }
}

fn placed(broker: &str, read_queues: u32, write_queues: u32, perm: Perm) -> Value {
    json!({
        "broker": broker,
        "readQueues": read_queues,
        "writeQueues": write_queues,
        "permission": permission(perm),
    })
}

fn is_internal(topic: &str, Broker(broker): &Broker) -> bool {
    let prefixes = [names::RETRY_PREFIX, names::DLQ_PREFIX];
    names::is_system_topic(topic)
        || prefixes.iter().any(|prefix| topic.starts_with(prefix))
        || topic == broker.broker_name
        || topic.strip_suffix("_REPLY_TOPIC").unwrap_or(topic) == broker.cluster
}

fn list(session: &mut Session, all: bool) -> Done {
    let brokers = session.brokers()?;
    let tables = session.on_each(&brokers, |cluster, broker| {
        let mut table = cluster.topics(broker.reader()?)?;
        table.retain(|topic, _| all || !is_internal(topic, broker));
        Ok(table)
    })?;
    let mut topics: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (broker, table) in &tables {
        for (topic, config) in table {
            topics.entry(topic).or_default().push((broker, config));
        }
    }
    let json = topics.iter().map(|(topic, places)| {
        let brokers = places
            .iter()
            .map(|(broker, it)| placed(broker, it.read_queue_nums, it.write_queue_nums, it.perm));
        json!({"topic": topic, "brokers": brokers.collect::<Value>()})
    });
    session.out.result(json.collect(), |out| {
        if topics.is_empty() {
            tell(
                "There are no topics. Make one with `corestage topic create` or `corestage send`.",
            );
            return Ok(());
        }
        let queues = |it: &TopicConfig| u64::from(it.read_queue_nums.max(it.write_queue_nums));
        out.table(table! { for (topic, places) in &topics;
            "TOPIC" => topic,
            ">QUEUES" => places.iter().map(|(_, it)| queues(it)).sum::<u64>(),
            "PERMISSION" => joined(BTreeSet::from_iter(places.iter().map(|(_, it)| permission(it.perm)))),
            "BROKERS" => joined(places.iter().map(|(broker, _)| broker)),
        })
    })
}

fn describe(session: &mut Session, topic: &str) -> Done {
    let route = session.cluster.existing_route(topic)?;
    let brokers = route.brokers();
    let (mut groups, mut queues) = (BTreeSet::new(), BTreeMap::new());
    session.on_each(&brokers, |cluster, broker| {
        queues.extend(cluster.queue_ranges(broker.reader()?, topic)?);
        groups.extend(cluster.groups_of(broker.reader()?, topic)?);
        Ok(())
    })?;
    let places = brokers.iter().filter_map(|broker| route.on(broker.name()));
    let held = |it: &QueueRange| {
        it.max_offset
            .saturating_sub(it.min_offset)
            .saturating_sub(it.skipped_offsets)
    };
    let messages = queues.values().map(held).fold(0, i64::saturating_add);
    let json = json!({
        "topic": topic,
        "messages": messages,
        "groups": groups,
        "brokers": places.clone().map(|it| {
            placed(&it.broker_name, it.read_queue_nums, it.write_queue_nums, it.perm)
        }).collect::<Value>(),
        "queues": queues.iter().map(|(queue, range)| json!({
            "broker": queue.broker_name,
            "queueId": queue.queue_id,
            "minOffset": range.min_offset,
            "maxOffset": range.max_offset,
            "lastStoreTime": time::known(range.last_update_timestamp),
        })).collect::<Value>(),
    });
    session.out.result(json, |out| {
        out.line(format_args!("Topic:     {topic}"))?;
        out.line(format_args!("Messages:  {messages}"))?;
        out.line(format_args!("Groups:    {}", joined(&groups)))?;
        out.section(table! { for it in places;
            "BROKER" => it.broker_name,
            ">READ QUEUES" => it.read_queue_nums,
            ">WRITE QUEUES" => it.write_queue_nums,
            "PERMISSION" => permission(it.perm),
        })?;
        out.section(table! { for (queue, it) in &queues;
            "BROKER" => queue.broker_name,
            ">QUEUE" => queue.queue_id,
            ">START" => it.min_offset,
            ">END" => it.max_offset,
            ">MESSAGES" => held(it),
            "LAST STORED" => time::to_second(it.last_update_timestamp),
        })
    })
}

fn delete(session: &mut Session, topic: &str, yes: bool) -> Done {
    if names::is_system_topic(topic) {
        let problem = format!("{topic} is a system topic, which cannot be deleted");
        return Err(Failure::failed(problem));
    }
    let brokers = session.cluster.existing_route(topic)?.brokers();
    confirm(&format!("Delete the topic {topic} and its messages?"), yes)?;
    let deleted = session.on_each(&brokers, |cluster, broker| {
        Ok(cluster.delete_topic(broker.master()?, topic)?)
    })?;
    // While a broker still has the topic the route stays, so that the command can be repeated.
    if session.require_no_failure().is_ok() {
        for address in session.cluster.name_servers.clone() {
            if let Err(error) = session.cluster.delete_route(&address, topic) {
                session.note(Failure::from(error).concerning("a name server keeps the route"));
            }
        }
    }
    let brokers: Vec<_> = deleted.iter().map(|(broker, ())| broker).collect();
    let json = json!({"topic": topic, "deletedFrom": brokers});
    let text = format!("Deleted topic {topic} from {}.", joined(brokers));
    session.out.result(json, |out| out.line(text))
}
