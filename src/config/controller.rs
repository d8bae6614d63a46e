//! The way over for a config that asks for RocketMQ 5's controller or its quorum writes: the lines of a Raft group.

use super::error::{ConfigError, Note};
use super::properties::Entry;
use super::{BrokerConfig, apache_keys};

const IN_NAMESRV: &str = "enableControllerInNamesrv";
/// DLedger's own, in RocketMQ's samples.
const RAFT_PORT: u16 = 40911;

pub(super) fn note_needless(entries: &[Entry], notes: &mut Vec<Note>) {
    if last(entries, IN_NAMESRV).is_some_and(|it| it.value.eq_ignore_ascii_case("true")) {
        notes.push(Note::Info(format!(
            "{IN_NAMESRV} has no effect: Corestage needs no controller, since the brokers of a Raft group elect their master themselves"
        )));
    }
}

/// Call it before the keys are read, so that all of them are named at once.
pub(super) fn refuse(entries: &[Entry]) -> Result<(), ConfigError> {
    let asks = |key: &&str| {
        let entry = last(entries, key)?;
        let row = apache_keys::unsupported(key)?;
        (!row.is_harmless(&entry.value)).then_some((entry, row.feature))
    };
    let found = Vec::from_iter(apache_keys::REPLACED_BY_RAFT.iter().filter_map(asks));
    let Some(&(first, feature)) = found.first() else {
        return Ok(());
    };
    let value = |key| last(entries, key).map(|it| it.value.as_str());
    let own = value("brokerIP1").unwrap_or("THIS_HOST");
    let default_name = BrokerConfig::default().broker_name;
    let group = value("brokerName").unwrap_or(&default_name);
    let keys = Vec::from_iter(found.iter().map(|it| it.0.key.as_str())).join(", ");
    Err(ConfigError::Unsupported {
        origin: first.origin.clone(),
        key: first.key.clone(),
        value: first.value.clone(),
        feature,
        remedy: format!(
            "a Raft group takes its place, and needs three members to fail over. Remove {keys}, and give each broker these lines, \
             with its own id in the last: enableDLegerCommitLog=true dLegerGroup={group} \
             dLegerPeers=n0-{own}:{RAFT_PORT};n1-SECOND_HOST:{RAFT_PORT};n2-THIRD_HOST:{RAFT_PORT} dLegerSelfId=n0. \
             Two brokers can be a SYNC_MASTER and its SLAVE, with failover by hand"
        ),
    })
}

fn last<'a>(entries: &'a [Entry], key: &str) -> Option<&'a Entry> {
    entries.iter().rfind(|it| it.key == key)
}
