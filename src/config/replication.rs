//! The keys of replication: their kinds, what follows from them, and how they must fit together.

use std::fmt;
use std::net::SocketAddr;

use clap::ValueEnum;
use corestage_shards::Role;
use corestage_shards::replica::MemberId;

use super::BrokerConfig;
use super::error::{ConfigError, Note, Notes};
use super::kinds::{Form, Kind, NAME, items, parse_address, with_port};
use super::properties::Entry;
use super::table::Table;

/// More members only slow a group down.
const MEMBERS_MAX: usize = 15;
/// Stands for a secret wherever a config is shown.
pub(super) const MASK: &str = "******";
pub(super) const SECRET_BYTES_ADVISED: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum BrokerRole {
    AsyncMaster,
    SyncMaster,
    Slave,
}

/// What a broker is in its group, for as long as it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Master,
    Slave,
    /// Of a Raft group.
    Member,
}

/// One item of `dLegerPeers`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupMember {
    pub name: String,
    pub address: String,
}

/// No way of printing this shows it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// `None` if none is set.
    pub fn reveal(&self) -> Option<&[u8]> {
        Some(self.0.as_bytes()).filter(|secret| !secret.is_empty())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reveal().map_or("", |_| MASK))
    }
}

/// A printed config that is read back must not make the mask everybody's secret.
pub(super) const SECRET: Form<Secret> = Form {
    parse: |text| (text != MASK).then(|| Secret(text.to_owned())),
    render: |secret| format!("{secret:?}"),
    allowed: "any text but the asterisks that stand for it",
};

pub(super) const OPTIONAL_NAME: Form<String> = Form {
    parse: |text| (NAME.parse(text)).or_else(|| text.is_empty().then(String::new)),
    render: String::clone,
    allowed: "a name without spaces or quotes",
};

pub(super) const OPTIONAL_ADDRESS: Form<String> = Form {
    parse: |text| parse_address(text).or_else(|| text.is_empty().then(String::new)),
    render: String::clone,
    allowed: "host:port",
};

/// Sorted so that n10 follows n9, whatever the order in each member's file.
pub(super) const MEMBERS: Form<Vec<GroupMember>> = Form {
    parse: |text| {
        let member = |item: &str| {
            let (name, address) = item.split_once('-')?;
            let (name, address) = (NAME.parse(name)?, parse_address(address)?);
            Some(GroupMember { name, address })
        };
        let mut members: Vec<_> = items(text).map(member).collect::<Option<_>>()?;
        members.sort_by_key(|member| (member.name.len(), member.name.clone()));
        let repeats = |(index, member): (usize, &GroupMember)| {
            let mut earlier = members[..index].iter();
            earlier.any(|it| it.name == member.name || it.address == member.address)
        };
        (members.len() <= MEMBERS_MAX && !members.iter().enumerate().any(repeats))
            .then_some(members)
    },
    render: |members| {
        let items = members
            .iter()
            .map(|it| format!("{}-{}", it.name, it.address));
        Vec::from_iter(items).join(";")
    },
    allowed: "up to 15 different items such as n0-host:40911, separated by semicolons",
};

impl BrokerConfig {
    pub fn part(&self) -> Part {
        match self.broker_role {
            _ if self.enable_dleger_commit_log => Part::Member,
            BrokerRole::Slave => Part::Slave,
            BrokerRole::AsyncMaster | BrokerRole::SyncMaster => Part::Master,
        }
    }

    pub fn shard_role(&self) -> Role {
        match (self.part(), self.broker_role) {
            (Part::Member, _) => Role::Member,
            (Part::Slave, _) => Role::Slave,
            (Part::Master, BrokerRole::SyncMaster) => Role::SyncMaster {
                timeout: self.slave_timeout,
                lag_bytes_max: self.ha_slave_fallbehind_max,
            },
            (Part::Master, _) => Role::Master,
        }
    }

    /// Where a master listens for slaves, and a member for the others.
    pub fn replication_addr(&self) -> SocketAddr {
        let own = self
            .members()
            .map(|(_, member)| member)
            .find(|it| it.name == self.dleger_self_id);
        let port = own.and_then(|own| own.address.rsplit_once(':')?.1.parse().ok());
        let port = port.unwrap_or(match self.ha_listen_port {
            0 => self.listen_port.wrapping_add(1),
            port => port,
        });
        SocketAddr::new(self.bind_address, port)
    }

    /// Whether failing to take that port is an error. A broker that may well run alone only warns.
    pub fn needs_replication_port(&self) -> bool {
        self.shard_role() != Role::Master || self.ha_listen_port != 0
    }

    /// The `host:port` that name servers hand to this master's slaves.
    pub fn advertised_replication_addr(&self) -> Option<String> {
        let port = self.replication_addr().port();
        (self.part() == Part::Master).then(|| with_port(&self.broker_ip2, port))
    }

    /// This broker's place in its Raft group.
    pub fn member_id(&self) -> Option<MemberId> {
        self.place_of(&self.dleger_self_id)
    }

    pub fn preferred_member(&self) -> Option<MemberId> {
        self.place_of(&self.preferred_leader_id)
    }

    pub fn member_name(&self, id: MemberId) -> String {
        let member = self.members().find(|&(place, _)| place == id);
        member.map_or_else(|| id.to_string(), |(_, member)| member.name.clone())
    }

    pub fn member_names(&self) -> Vec<String> {
        Vec::from_iter(self.members().map(|(_, member)| member.name.clone()))
    }

    /// Each with its address.
    pub fn other_members(&self) -> impl Iterator<Item = (MemberId, String)> {
        let others = self
            .members()
            .filter(|(_, it)| it.name != self.dleger_self_id);
        others.map(|(id, member)| (id, member.address.clone()))
    }

    fn members(&self) -> impl Iterator<Item = (MemberId, &GroupMember)> {
        let members = (1..).map(MemberId).zip(&self.dleger_peers);
        members.filter(|_| self.part() == Part::Member)
    }

    fn place_of(&self, name: &str) -> Option<MemberId> {
        Some(self.members().find(|(_, it)| it.name == name)?.0)
    }
}

pub(super) fn complete(
    config: &mut BrokerConfig,
    notes: &mut Vec<Note>,
) -> Result<(), ConfigError> {
    let secret = config.replication_secret.reveal();
    if secret.is_some_and(|it| it.len() < SECRET_BYTES_ADVISED) {
        notes.warn(format!(
            "replicationSecret has under {SECRET_BYTES_ADVISED} characters, so it can be guessed from a recorded handshake"
        ));
    }
    match config.part() {
        Part::Master if config.broker_id != 0 => {
            let id = std::mem::take(&mut config.broker_id);
            notes.warn(format!("brokerId {id} is replaced by 0, a master's id"));
        }
        Part::Slave if config.broker_id <= 0 => {
            let problem = "needs a brokerId above 0, and another one for each slave";
            return Err(config.conflict("brokerRole", problem));
        }
        Part::Slave if config.ha_master_address.is_empty() && !config.has_name_server() => {
            let problem = "needs a way to find the master; set namesrvAddr or haMasterAddress";
            return Err(config.conflict("brokerRole", problem));
        }
        Part::Master | Part::Slave => {}
        Part::Member => complete_member(config)?,
    }
    let port = config.replication_addr();
    if config.part() != Part::Slave
        && [config.listen_addr(), config.vip_listen_addr()].contains(&port)
    {
        let key = config.member_id().map_or("haListenPort", |_| "dLegerPeers");
        let port = port.port();
        let problem = format!("gives replication the port {port}, which is for clients");
        return Err(config.conflict(key, problem));
    }
    Ok(())
}

/// Ignoring `storePathDLedgerCommitLog` would put a Raft member's log on another disk than was meant.
pub(super) fn refuse_dledger_path(
    config: &BrokerConfig,
    entries: &[Entry],
) -> Result<(), ConfigError> {
    const KEY: &str = "storePathDLedgerCommitLog";
    match entries.iter().rfind(|it| it.key == KEY) {
        Some(entry) if config.enable_dleger_commit_log && !entry.value.is_empty() => {
            let problem =
                "does not place the log here; remove it, and use storePathCommitLog for that";
            Err(entry.origin.clone().conflict(KEY, problem))
        }
        _ => Ok(()),
    }
}

fn complete_member(config: &mut BrokerConfig) -> Result<(), ConfigError> {
    let Some(id) = config.member_id() else {
        let problem = "needs dLegerPeers, and one of its ids as dLegerSelfId";
        return Err(config.conflict("enableDLegerCommitLog", problem));
    };
    if !config.preferred_leader_id.is_empty() && config.preferred_member().is_none() {
        let problem = "is none of the ids in dLegerPeers";
        return Err(config.conflict("preferredLeaderId", problem));
    }
    if config.dleger_group.is_empty() {
        config.dleger_group = config.broker_name.clone();
    }
    config.broker_id = id.0 as i64;
    Ok(())
}
