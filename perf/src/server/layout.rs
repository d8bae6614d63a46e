//! What a cluster consists of, and the settings that make it so.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use corestage::protocol::signature::Credentials;

use crate::client::Security;

pub(super) const ACCESS_KEY: &str = "benchmark";
/// Made anew for each run, since Apache's servers listen on every interface.
pub(super) static SECRET_KEY: LazyLock<String> =
    LazyLock::new(|| format!("k{:032x}", fastrand::u128(..)));
static CREDENTIALS: LazyLock<Credentials> =
    LazyLock::new(|| Credentials::new(ACCESS_KEY, &SECRET_KEY));

#[derive(Clone, Copy, Default)]
pub struct Layout<'a> {
    pub topology: Topology,
    /// The brokers offer TLS, and take plain connections too.
    pub tls: bool,
    /// The brokers take only signed requests.
    pub acl: bool,
    /// The broker serves gRPC too. Apache's does so with its proxy in the same process.
    pub grpc: bool,
    /// Corestage's name server serves, whatever the brokers are. It saves a JVM.
    pub light_name_server: bool,
    /// Other cores than the servers' usual ones.
    pub cores: Option<&'a str>,
    pub settings: &'a [&'a str],
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Topology {
    #[default]
    Single,
    /// A `SYNC_MASTER` and one slave.
    MasterAndSlave,
    /// A Raft or DLedger group of three.
    Raft,
}

/// Free ports for one broker.
#[derive(Clone, Copy)]
pub(super) struct Ports {
    pub clients: SocketAddr,
    pub grpc: SocketAddr,
    /// Apache's proxy takes this one for its own remoting port.
    pub raft: SocketAddr,
}

impl Layout<'_> {
    pub(super) fn broker_count(&self) -> usize {
        match self.topology {
            Topology::Single => 1,
            Topology::MasterAndSlave => 2,
            Topology::Raft => 3,
        }
    }

    pub fn security(&self) -> Security {
        Security {
            tls: false,
            credentials: self.acl.then(|| &*CREDENTIALS),
        }
    }

    /// The settings that give broker `index` its part in the group.
    pub(super) fn replication(&self, index: usize, brokers: &[Ports]) -> Vec<String> {
        match (self.topology, index) {
            (Topology::Single, _) => Vec::new(),
            (Topology::MasterAndSlave, 0) => vec!["brokerRole=SYNC_MASTER".into()],
            // A slave of Apache's version 5 that is given `haMasterAddress` never connects.
            (Topology::MasterAndSlave, _) => {
                vec!["brokerRole=SLAVE".into(), format!("brokerId={index}")]
            }
            (Topology::Raft, _) => {
                let peer = |(id, ports): (usize, &Ports)| format!("n{id}-{}", ports.raft);
                let peers: Vec<String> = brokers.iter().enumerate().map(peer).collect();
                vec![
                    "enableDLegerCommitLog=true".into(),
                    "dLegerGroup=perf".into(),
                    format!("dLegerPeers={}", peers.join(";")),
                    format!("dLegerSelfId=n{index}"),
                ]
            }
        }
    }

    /// Writes a key and a certificate into `conf`, and returns the properties that name them.
    pub(super) fn write_tls(&self, conf: &Path) -> Result<Vec<String>> {
        if !self.tls {
            return Ok(Vec::new());
        }
        let made = rcgen::generate_simple_self_signed(vec!["127.0.0.1".to_owned()])?;
        let (key, certificate) = (conf.join("server.key"), conf.join("server.pem"));
        fs::write(&key, made.signing_key.serialize_pem())?;
        fs::write(&certificate, made.cert.pem())?;
        Ok(vec![
            "tls.server.mode=permissive".into(),
            "tls.test.mode.enable=false".into(),
            format!("tls.server.keyPath={}", key.display()),
            format!("tls.server.certPath={}", certificate.display()),
        ])
    }

    /// Writes `plain_acl.yml` into `conf`, with the generator's account.
    pub(super) fn write_accounts(conf: &Path) -> Result<()> {
        let secret = &*SECRET_KEY;
        let accounts = format!(
            "accounts:\n  - accessKey: {ACCESS_KEY}\n    secretKey: {secret}\n    admin: true\n"
        );
        Ok(fs::write(conf.join("plain_acl.yml"), accounts)?)
    }
}
