//! TLS on real servers: modes, certificates, reloads, links between servers, and the commands.

mod acl_changes;
mod certificates;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod grpc;
mod links;
mod pki;
mod ports;
mod settings;
#[path = "../traffic/mod.rs"]
mod traffic;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;

use corestage::config::Sources;
use corestage::net::blocking::{Client, Error};
use corestage::protocol::{Request, RequestCode};

use self::common::{Node, PATIENCE};
use self::pki::Issued;

/// A file that OpenSSL made; see `openssl/make`.
fn fixture(name: &str) -> String {
    format!("{}/tests/tls/openssl/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Connects with these `tls.client.*` settings.
fn dial(address: SocketAddr, settings: &[(&str, &str)]) -> io::Result<Client> {
    let settings = settings
        .iter()
        .map(|(key, value)| format!("tls.client.{key}={value}"));
    let always = [
        "tls.enable=true".to_owned(),
        "tls.config.file=/dev/null".to_owned(),
    ];
    let sources = Sources {
        assignments: settings.chain(always).collect(),
        ..Sources::default()
    };
    let tls = corestage::tls::Tls::new(sources.load_client().unwrap().config);
    Client::connect_tls(&address.to_string(), PATIENCE, &tls)
}

/// Name servers and brokers both answer this, if only with a refusal.
fn question() -> Request {
    Request::new(RequestCode::GET_BROKER_CLUSTER_INFO)
}

#[track_caller]
fn is_served(client: io::Result<Client>) -> bool {
    let answer = client
        .map_err(Error::from)
        .and_then(|mut it| it.call(&question()));
    assert!(
        !matches!(answer, Err(Error::Timeout(_))),
        "neither served nor refused"
    );
    answer.is_ok()
}

/// Says that this machine cannot run a test. It is not `eprintln!`, which the harness would hide.
fn skip(notice: &str) {
    assert!(std::env::var_os("CI").is_none(), "{notice}");
    let line = format!("SKIPPED: {notice}\n");
    io::stderr().write_all(line.as_bytes()).unwrap();
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

impl Node {
    fn enforcing(self) -> Self {
        self.set("tls.server.mode", "enforcing")
    }

    fn showing(self, identity: &Issued) -> Self {
        self.set("tls.server.certPath", text(&identity.certificate))
            .set("tls.server.keyPath", text(&identity.key))
    }

    fn asking(self, need: &str, authorities: &str) -> Self {
        self.set("tls.server.need.client.auth", need)
            .set("tls.server.trustCertPath", authorities)
    }

    fn trusting(self, authorities: &str) -> Self {
        self.set("tls.client.trustCertPath", authorities)
    }

    /// The log of a start that fails.
    #[track_caller]
    fn refusal(mut self) -> String {
        self.spawn(self.command());
        assert_eq!(self.wait_for_exit().code(), Some(1));
        self.log()
    }
}
