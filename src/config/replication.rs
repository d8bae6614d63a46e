//! The keys of replication: their kinds, what follows from them, and how they must fit together.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use clap::ValueEnum;
use corestage_shards::Role;
use corestage_shards::replica::MemberId;

use super::BrokerConfig;
use super::error::{ConfigError, Note, Notes};
use super::kinds::{Form, Kind, NAME, items, parse_address, with_port};
use super::properties::Entry;
use super::table::Table;

/// More members only slow a group down.
pub const MEMBERS_MAX: usize = 15;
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
        let parsed = items(text).map(|item| item.parse().ok());
        let mut members: Vec<GroupMember> = parsed.collect::<Option<_>>()?;
        members.sort_by_key(|member| (member.name.len(), member.name.clone()));
        let repeats = |(index, member): (usize, &GroupMember)| {
            let mut earlier = members[..index].iter();
            earlier.any(|it| it.name == member.name || it.address == member.address)
        };
        (members.len() <= MEMBERS_MAX && !members.iter().enumerate().any(repeats))
            .then_some(members)
    },
    render: |members| Vec::from_iter(members.iter().map(GroupMember::to_string)).join(";"),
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
        let own = self.members().find(|it| it.name == self.dleger_self_id);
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

    /// Until its store or its group has told it, this is its place in `dLegerPeers`.
    pub fn member_id(&self) -> Option<MemberId> {
        (self.part() == Part::Member).then_some(MemberId(self.broker_id as u64))
    }

    /// The items of `dLegerPeers`, if this is a Raft member.
    pub fn members(&self) -> impl Iterator<Item = &GroupMember> {
        let members = self.dleger_peers.iter();
        members.filter(|_| self.part() == Part::Member)
    }

    /// The address under which the master is registered, if this broker is that.
    pub fn master_addr(&self) -> String {
        match self.stable_broker_addr.is_empty() {
            true => self.advertised_addr(),
            false => self.stable_broker_addr.clone(),
        }
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        self.members().position(|it| it.name == name)
    }
}

impl FromStr for GroupMember {
    type Err = &'static str;

    fn from_str(item: &str) -> Result<Self, Self::Err> {
        let parse = |(name, address)| {
            let (name, address) = (NAME.parse(name)?, parse_address(address)?);
            Some(Self { name, address })
        };
        let parsed = item.split_once('-').and_then(parse);
        parsed.ok_or("write the member as in dLegerPeers, such as n3-10.0.0.4:40911")
    }
}

impl fmt::Display for GroupMember {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.name, self.address)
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
    if !config.stable_broker_addr.is_empty() && config.part() != Part::Member {
        let problem =
            "is for the members of a Raft group; give any other broker's address as brokerIP1";
        return Err(config.conflict("stableBrokerAddr", problem));
    }
    if config.stable_broker_addr == config.advertised_addr() {
        let problem = "is this member's own address; it must lead to any member that is up";
        return Err(config.conflict("stableBrokerAddr", problem));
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
    let Some(place) = config.place_of(&config.dleger_self_id) else {
        let problem = "needs dLegerPeers, and one of its ids as dLegerSelfId";
        return Err(config.conflict("enableDLegerCommitLog", problem));
    };
    if !config.preferred_leader_id.is_empty()
        && config.place_of(&config.preferred_leader_id).is_none()
    {
        let problem = "is none of the ids in dLegerPeers";
        return Err(config.conflict("preferredLeaderId", problem));
    }
    if config.dleger_group.is_empty() {
        config.dleger_group = config.broker_name.clone();
    }
    config.broker_id = place as i64 + 1;
    Ok(())
}
