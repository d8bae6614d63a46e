//! `status`: each name server and broker, and what it says of itself.

use std::collections::BTreeMap;

use corestage_shards::Timestamp;
use serde::Serialize;
use serde_json::json;
use smol_str::SmolStr;

use super::failure::{Done, Failure};
use super::output::{Table, or_dash, table};
use super::session::{ClusterArgs, Session, no_brokers};
use super::time;
use crate::model::MASTER_ID;
use crate::tools::client::Error;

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
    in_per_second: Option<f64>,
    out_per_second: Option<f64>,
    disk_used_ratio: Option<f64>,
    boot_time: Option<Timestamp>,
    role: Option<String>,
    term: Option<u64>,
    lag_bytes: Option<u64>,
    replication_fault: Option<String>,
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
        Self {
            version,
            in_per_second: number("putTps"),
            out_per_second: number("getTransferredTps").or(number("getTransferedTps")),
            disk_used_ratio: number("commitLogDiskRatio"),
            boot_time: number("bootTimestamp").map(|millis| Timestamp(millis as i64)),
            role: info.get("replicationRole").cloned(),
            term: number("replicationTerm").map(|term| term as u64),
            lag_bytes: number("replicationLagBytes").map(|bytes| bytes as u64),
            replication_fault: info.get("replicationFault").cloned(),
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
            }
            Ok(())
        })?;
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
        let info = noting(session, &broker, info);
        BrokerStatus {
            cluster,
            broker,
            broker_id,
            address,
            up,
            figures: info.as_ref().map(Figures::read).unwrap_or_default(),
        }
    };
    (name_servers, addresses.into_iter().map(ask).collect())
}

fn noting<T>(session: &mut Session, subject: &str, result: Result<T, Error>) -> Option<T> {
    let note = |error| session.note(Failure::from(error).concerning(subject));
    result.map_err(note).ok()
}

fn state(up: bool) -> &'static str {
    if up { "up" } else { "DOWN" }
}

fn broker_table(brokers: &[BrokerStatus]) -> Table<12> {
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
        "STATE" => state(it.up),
        "VERSION" => or_dash(figures.version.as_ref()),
        ">IN/S" => rate(figures.in_per_second),
        ">OUT/S" => rate(figures.out_per_second),
        ">DISK" => or_dash(figures.disk_used_ratio.map(|it| format!("{:.0}%", it * 100.0))),
        ">UPTIME" => or_dash(figures.boot_time.map(uptime)),
        ">TERM" => or_dash(figures.term),
        ">LAG BYTES" => or_dash(figures.lag_bytes),
    }
}
