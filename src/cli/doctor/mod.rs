//! `doctor`: whether this machine can run the server that a config describes.
//!
//! - It never changes or locks the store and creates no directory, so it can run beside a broker.
//! - It contacts only addresses that the config names.
//! - Whatever is not in order comes with a remedy.

mod disk;
mod host;
mod network;
mod tls;

use std::fmt::Display;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::config_flags::ConfigFlags;
use super::failure::{Done, Exit, Failure};
use super::output::{Output, counted};
use super::server::Role;
use crate::auth::Security;
use crate::config::{BrokerConfig, ConfigError, IoBackend, Loaded, Note, java_options};
use crate::metadata::Catalog;
use crate::node::{NodeError, Roles, check_for_apache_store};
use crate::tls::{Sides, Tls};

#[derive(Args)]
pub(super) struct DoctorArgs {
    /// The command to check for [default: broker if the config sets namesrvAddr, or else serve]
    role: Option<Role>,
    #[command(flatten)]
    flags: ConfigFlags,
    /// The name servers that the broker would be given
    #[arg(short, long, value_name = "ADDRS")]
    namesrv_addr: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Status {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

/// The name of a check, from which its findings are made.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn ok(self, detail: impl Display) -> Finding {
        Finding {
            check: self.0,
            status: Status::Ok,
            detail: detail.to_string(),
            remedy: None,
        }
    }

    fn warn(self, detail: impl Display, remedy: impl Display) -> Finding {
        Finding {
            status: Status::Warn,
            remedy: Some(remedy.to_string()),
            ..self.ok(detail)
        }
    }

    fn fail(self, detail: impl Display, remedy: impl Display) -> Finding {
        Finding {
            status: Status::Fail,
            ..self.warn(detail, remedy)
        }
    }

    /// For the server's own warnings, which go on after a semicolon with what to do.
    fn warn_with(self, warning: impl Display) -> Finding {
        let text = warning.to_string();
        let parts = text.split_once("; ");
        let (detail, remedy) = parts.unwrap_or((&text, "correct the config"));
        self.warn(detail, remedy)
    }

    fn fail_with(self, error: impl Display) -> Finding {
        Finding {
            status: Status::Fail,
            ..self.warn_with(error)
        }
    }
}

fn load(args: &DoctorArgs) -> Result<(Role, Loaded<Roles>), ConfigError> {
    let mut sources = args.flags.sources();
    sources.java_options = java_options();
    sources.namesrv_addr_flag = args.namesrv_addr.clone();
    let role = args.role.unwrap_or_else(|| match sources.load_broker() {
        Ok(loaded) if !loaded.config.namesrv_addr.is_empty() => Role::Broker,
        _ => Role::Serve,
    });
    let mut loaded = role.load(sources)?;
    if let Some(broker) = &mut loaded.config.broker {
        loaded
            .notes
            .extend(Security::load(broker, Tls::default())?.1);
        loaded.notes.extend(broker.load_overrides()?);
    }
    Ok((role, loaded))
}

fn examine(args: &DoctorArgs) -> Vec<Finding> {
    const CONFIG: Check = Check("config");
    let loaded = load(args);
    let io_backend = loaded.as_ref().map(|(_, it)| it.config.io_backend());
    let mut findings = host::examine(io_backend.unwrap_or(IoBackend::Auto));
    let (role, Loaded { config, notes }) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            findings.push(CONFIG.fail_with(error));
            return findings;
        }
    };
    let command = format!("{role:?}").to_lowercase();
    findings.push(CONFIG.ok(format_args!("valid for `corestage {command}`")));
    for note in notes {
        if let Note::Warning(text) = note {
            findings.push(CONFIG.warn_with(text));
        }
    }
    findings.extend(apache_store(&config));
    findings.extend(config.broker.iter().flat_map(disk::examine));
    findings.extend(config.broker.iter().flat_map(groups));
    let (certificates, sides) = match (&config.broker, &config.namesrv) {
        (Some(broker), _) => (Tls::new(broker.tls().clone()), Sides::Both),
        (None, Some(namesrv)) => (Tls::new(namesrv.tls().clone()), Sides::Listens),
        (None, None) => unreachable!("every command runs a server"),
    };
    findings.extend(tls::examine(&certificates, sides));
    findings.extend(network::examine(&config, &certificates));
    findings
}

/// The consumer groups in the store whose names leave no room for a retry topic.
fn groups(config: &BrokerConfig) -> Vec<Finding> {
    let check = Check("groups");
    match Catalog::read_saved(&config.metadata_dir()) {
        Ok(it) => Vec::from_iter(it.groups_without_retries().map(|it| check.warn_with(it))),
        Err(error) => vec![check.warn_with(error)],
    }
}

/// As at a start, a store that Apache RocketMQ has left stops `broker`, and `serve` only warns.
fn apache_store(servers: &Roles) -> Option<Finding> {
    let checked = check_for_apache_store(servers.broker.as_ref()?);
    // Whatever is wrong with the broker's own store is found with the disk.
    let Err(error @ NodeError::ApacheStoreLeftBehind(..)) = checked else {
        return None;
    };
    Some(match servers.namesrv {
        Some(_) => Check("store").warn_with(error),
        None => Check("store").fail_with(error),
    })
}

pub(super) fn run(args: DoctorArgs) -> Done {
    let findings = examine(&args);
    let count = |status| findings.iter().filter(|it| it.status == status).count();
    let (failures, warnings) = (count(Status::Fail), count(Status::Warn));
    let json = json!({"ok": failures == 0, "checks": findings});
    let printed = Output::new(args.json).result(json, |out| {
        for finding in &findings {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Warn => "WARN",
                Status::Fail => "FAIL",
            };
            let Finding { check, detail, .. } = finding;
            out.line(format_args!("{status:4}  {check:12}  {detail}"))?;
            if let Some(remedy) = &finding.remedy {
                out.line(format_args!("{:20}-> {remedy}", ""))?;
            }
        }
        out.line("")?;
        if failures + warnings == 0 {
            return out.line("All is in order.");
        }
        let (failures, warnings) = (counted(failures, "failure"), counted(warnings, "warning"));
        out.line(format_args!("{failures}, {warnings}."))
    });
    match failures {
        0 => printed,
        _ => Err(Failure::silent(Exit::Failed)),
    }
}
