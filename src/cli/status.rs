//! `status`: each name server and broker, and what it says of itself.

use std::collections::BTreeMap;

use corestage_shards::Timestamp;
use serde::Serialize;
use serde_json::json;
use smol_str::SmolStr;

use super::failure::{Done, Failure};
use super::output::{Table, counted, or_dash, table};
use super::session::{ClusterArgs, Session, no_brokers};
use super::time;
use crate::model::MASTER_ID;
use crate::tools::client::Error;

const STABLE_ADDRESS: &str = "stable address";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NameServerStatus {
    address: String,
    up: bool,
    brokers: Option<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BrokerStatus {
    cluster: SmolStr,
    broker: SmolStr,
    broker_id: i64,
    address: SmolStr,
    up: bool,
    #[serde(flatten)]
    figures: Figures,
}

/// A figure that the broker does not give is `None`, never 0.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Figures {
    version: Option<String>,
    io_backend: Option<String>,
    shards: Option<u64>,
    /// Only where the machine has cores for more.
    suggested_shards: Option<u64>,
    in_per_second: Option<f64>,
    out_per_second: Option<f64>,
    disk_used_ratio: Option<f64>,
    boot_time: Option<Timestamp>,
    role: Option<String>,
    term: Option<u64>,
    lag_bytes: Option<u64>,
    replication_fault: Option<String>,
    caught_up: Option<bool>,
    confirming_slave: Option<i64>,
    confirming_since: Option<Timestamp>,
    /// A master's, by broker id.
    #[serde(skip)]
    slave_lag_bytes: BTreeMap<i64, u64>,
}

impl Figures {
    fn read(info: &BTreeMap<String, String>) -> Self {
        // Rates come as three numbers, of which the first covers the last 10 seconds.
        let number = |key: &str| {
            let number: f64 = info.get(key)?.split(' ').next()?.parse().ok()?;
            (number.is_finite() && number >= 0.0).then_some(number)
        };
        let version = match (info.get("corestageVersion"), info.get("brokerVersionDesc")) {
            (Some(version), _) => Some(format!("Corestage {version}")),
            (None, name) => {
                name.map(|it| format!("RocketMQ {}", it.trim_start_matches('V').replace('_', ".")))
            }
        };
        let slave_lag = |(key, bytes): (&String, &String)| {
            let id = key.strip_prefix("replicationSlaveLagBytes_")?;
            Some((id.parse().ok()?, bytes.parse().ok()?))
        };
        Self {
            version,
            io_backend: info.get("ioBackend").cloned(),
            shards: number("shardCount").map(|it| it as u64),
            suggested_shards: number("suggestedShardCount").map(|it| it as u64),
            in_per_second: number("putTps"),
            out_per_second: number("getTransferredTps").or(number("getTransferedTps")),
            disk_used_ratio: number("commitLogDiskRatio"),
            boot_time: number("bootTimestamp").map(|millis| Timestamp(millis as i64)),
            role: info.get("replicationRole").cloned(),
            term: number("replicationTerm").map(|term| term as u64),
            lag_bytes: number("replicationLagBytes").map(|bytes| bytes as u64),
            replication_fault: info.get("replicationFault").cloned(),
            caught_up: info.get("replicationCaughtUp").map(|it| it == "true"),
            confirming_slave: number("replicationConfirmingSlave").map(|id| id as i64),
            confirming_since: number("replicationConfirmingSince")
                .map(|millis| Timestamp(millis as i64)),
            slave_lag_bytes: info.iter().filter_map(slave_lag).collect(),
        }
    }
}

pub(super) fn run(args: ClusterArgs) -> Done {
    args.run(|session| {
        // It fails with one line for all when none answers.
        session.cluster.brokers()?;
        let (name_servers, brokers) = ask_servers(session);
        let json = json!({"nameServers": name_servers, "brokers": brokers});
        session.out.result(json, |out| {
            out.table(table! { for it in &name_servers;
                "NAME SERVER" => it.address, "STATE" => state(it.up), ">BROKERS" => or_dash(it.brokers),
            })?;
            out.section(broker_table(&brokers))?;
            for it in &brokers {
                if let Some(fault) = &it.figures.replication_fault {
                    out.line(format_args!("{} at {}: {fault}", it.broker, it.address))?;
                }
                if let Some((shards, cores)) = it.figures.shards.zip(it.figures.suggested_shards) {
                    let (shards, name) = (counted(shards, "shard"), &it.broker);
                    out.line(format_args!("{name} at {}: its store has {shards}, and could use {cores} cores here; see `corestage doctor`", it.address))?;
                }
            }
            for group in brokers.chunk_by(is_same_group) {
                // A slave that has lost its master may not have heard of the last choice.
                let choices = group.iter().map(|it| &it.figures);
                let choices = choices.filter_map(|it| it.confirming_since.zip(it.confirming_slave));
                if let Some((since, id)) = choices.max() {
                    let (name, since) = (&group[0].broker, time::to_second(since));
                    out.line(format_args!("{name}: slave {id} has all that got SEND_OK; it has confirmed sends since {since}"))?;
                }
            }
            Ok(())
        })?;
        for group in brokers.chunk_by(is_same_group) {
            // A master that does not answer has been noted already.
            let has = |role| group.iter().any(|it| it.figures.role.as_deref() == Some(role));
            let is_stable = group[0].figures.role.as_deref() == Some(STABLE_ADDRESS);
            let is_deposed = (is_stable || group[0].figures.role.as_deref() == Some("follower")) && !has("leader");
            if group[0].broker_id != MASTER_ID || is_deposed {
                let problem = format!("{} has no master, and takes no sends", group[0].broker);
                let remedy = "start its master or a majority of its Raft members, or have a slave take over";
                session.note(Failure::failed(problem).remedy(remedy));
            }
        }
        match brokers.is_empty() {
            true => Err(no_brokers()),
            false => Ok(()),
        }
    })
}

fn ask_servers(session: &mut Session) -> (Vec<NameServerStatus>, Vec<BrokerStatus>) {
    let mut name_servers = Vec::new();
    let mut addresses = BTreeMap::new();
    for address in session.cluster.name_servers.clone() {
        let known = session.cluster.brokers_known_to(&address);
        let known = noting(session, "name server", known);
        name_servers.push(NameServerStatus {
            address,
            up: known.is_some(),
            brokers: known.as_ref().map(Vec::len),
        });
        for data in known.into_iter().flatten().map(|broker| broker.0) {
            for (id, address) in data.broker_addrs {
                let key = (data.cluster.clone(), data.broker_name.clone(), id);
                addresses.insert(key, address);
            }
        }
    }
    let ask = |((cluster, broker, broker_id), address): ((_, SmolStr, _), SmolStr)| {
        let info = session.cluster.runtime_info(&address);
        let up = !matches!(info, Err(Error::Unreachable { .. }));
        let mut info = noting(session, &broker, info);
        // Any member may have answered there, and has a row of its own.
        if let Some(info) = &mut info
            && info
                .get("replicationStableAddr")
                .is_some_and(|it| *it == address)
        {
            *info = [("replicationRole".to_owned(), STABLE_ADDRESS.to_owned())].into();
        }
        BrokerStatus {
            cluster,
            broker,
            broker_id,
            address,
            up,
            figures: info.as_ref().map(Figures::read).unwrap_or_default(),
        }
    };
    let mut brokers = Vec::from_iter(addresses.into_iter().map(ask));
    // A slave does not know of what has not reached it, so its master's figure is the better one.
    for group in brokers.chunk_by_mut(is_same_group) {
        let lags = std::mem::take(&mut group[0].figures.slave_lag_bytes);
        for it in group {
            it.figures.lag_bytes = lags.get(&it.broker_id).copied().or(it.figures.lag_bytes);
        }
    }
    (name_servers, brokers)
}

fn is_same_group(one: &BrokerStatus, other: &BrokerStatus) -> bool {
    (&one.cluster, &one.broker) == (&other.cluster, &other.broker)
}

fn noting<T>(session: &mut Session, subject: &str, result: Result<T, Error>) -> Option<T> {
    let note = |error| session.note(Failure::from(error).concerning(subject));
    result.map_err(note).ok()
}

fn state(up: bool) -> &'static str {
    if up { "up" } else { "DOWN" }
}

fn broker_table(brokers: &[BrokerStatus]) -> Table<13> {
    let rate = |rate: Option<f64>| or_dash(rate.map(|rate| format!("{rate:.1}")));
    let uptime = |boot| time::span(Timestamp::now().since(boot));
    table! { for it @ BrokerStatus { figures, .. } in brokers;
        "CLUSTER" => it.cluster,
        "BROKER" => it.broker,
        "ROLE" => match (it.broker_id, figures.role.as_deref()) {
            (MASTER_ID, role) => role.unwrap_or("master").to_owned(),
            (id, role) => format!("{} {id}", role.unwrap_or("slave")),
        },
        "ADDRESS" => it.address,
        "STATE" => match figures.caught_up {
            Some(false) => "NOT READY",
            _ => state(it.up),
        },
        "VERSION" => or_dash(figures.version.as_ref()),
        "I/O" => or_dash(figures.io_backend.as_ref()),
        ">IN/S" => rate(figures.in_per_second),
        ">OUT/S" => rate(figures.out_per_second),
        ">DISK" => or_dash(figures.disk_used_ratio.map(|it| format!("{:.0}%", it * 100.0))),
        ">UPTIME" => or_dash(figures.boot_time.map(uptime)),
        // Outside a Raft group it only tells one start of the master from another.
        ">TERM" => or_dash(figures.term.filter(|_| matches!(figures.role.as_deref(), Some("leader" | "follower")))),
        ">LAG BYTES" => or_dash(figures.lag_bytes),
    }
}
