//! `doctor`: whether this machine can run the server that a config describes.
//!
//! - It never changes or locks the store and creates no directory, so it can run beside a broker.
//! - It contacts only addresses that the config names.
//! - Whatever is not in order comes with a remedy.

mod disk;
mod groups;
mod host;
mod network;
mod tls;

use std::fmt::Display;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::json;

use super::failure::{Done, Exit, Failure};
use super::output::{Output, counted};
use crate::auth::Security;
use crate::config::{
    BrokerConfig, ConfigError, Loaded, NamesrvConfig, Note, Sources, java_options,
};
use crate::node::{NodeError, check_for_apache_store};
use crate::tls::{Sides, Tls};

#[derive(Args)]
pub(super) struct DoctorArgs {
    /// The command to check for [default: broker if the config sets namesrvAddr, or else serve]
    role: Option<Role>,
    /// The server's config file
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Set a config key, whatever the file says; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The name servers that the broker would be given
    #[arg(short, long, value_name = "ADDRS")]
    namesrv_addr: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    Serve,
    Broker,
    Namesrv,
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

    /// For the server's own errors, which go on after a semicolon with what to do.
    fn fail_with(self, error: impl Display) -> Finding {
        let text = error.to_string();
        let (detail, remedy) = split_remedy(&text);
        self.fail(detail, remedy)
    }
}

fn split_remedy(text: &str) -> (&str, &str) {
    text.split_once("; ")
        .unwrap_or((text, "correct the config"))
}

struct Servers {
    command: &'static str,
    namesrv: Option<NamesrvConfig>,
    broker: Option<BrokerConfig>,
    notes: Vec<Note>,
}

impl Servers {
    fn tls(&self) -> (Tls, Sides) {
        match (&self.broker, &self.namesrv) {
            (Some(broker), _) => (Tls::new(broker.tls().clone()), Sides::Both),
            (None, Some(namesrv)) => (Tls::new(namesrv.tls().clone()), Sides::Listens),
            (None, None) => unreachable!("every command runs a server"),
        }
    }
}

fn load(args: &DoctorArgs) -> Result<Servers, ConfigError> {
    let mut sources = Sources {
        java_options: java_options(),
        file: args.config.clone(),
        assignments: args.set.clone(),
        namesrv_addr_flag: args.namesrv_addr.clone(),
        namesrv_addr_variable: None,
    };
    let role = args.role.unwrap_or_else(|| match sources.load_broker() {
        Ok(loaded) if !loaded.config.namesrv_addr.is_empty() => Role::Broker,
        _ => Role::Serve,
    });
    let (command, namesrv, mut broker, mut notes) = match role {
        Role::Serve => {
            let Loaded { config, notes } = sources.load_serve()?;
            ("serve", Some(config.0), Some(config.1), notes)
        }
        Role::Broker => {
            sources.namesrv_addr_variable = std::env::var("NAMESRV_ADDR").ok();
            let Loaded { config, notes } = sources.load_broker()?;
            ("broker", None, Some(config), notes)
        }
        Role::Namesrv => {
            let Loaded { config, notes } = sources.load_namesrv()?;
            ("namesrv", Some(config), None, notes)
        }
    };
    if let Some(broker) = &mut broker {
        notes.extend(Security::load(broker, Tls::default())?.1);
        notes.extend(broker.load_overrides()?);
    }
    Ok(Servers {
        command,
        namesrv,
        broker,
        notes,
    })
}

fn examine(args: &DoctorArgs) -> Vec<Finding> {
    const CONFIG: Check = Check("config");
    let mut findings = host::examine();
    let servers = match load(args) {
        Ok(servers) => servers,
        Err(error) => {
            findings.push(CONFIG.fail_with(error));
            return findings;
        }
    };
    findings.push(CONFIG.ok(format_args!("valid for `corestage {}`", servers.command)));
    for note in &servers.notes {
        if let Note::Warning(text) = note {
            let (detail, remedy) = split_remedy(text);
            findings.push(CONFIG.warn(detail, remedy));
        }
    }
    findings.extend(apache_store(&servers));
    findings.extend(servers.broker.iter().flat_map(disk::examine));
    findings.extend(servers.broker.iter().flat_map(groups::examine));
    let (certificates, sides) = servers.tls();
    findings.extend(tls::examine(&certificates, sides));
    findings.extend(network::examine(&servers));
    findings
}

/// As at a start, a store that Apache RocketMQ has left stops `broker`, and `serve` only warns.
fn apache_store(servers: &Servers) -> Option<Finding> {
    let checked = check_for_apache_store(servers.broker.as_ref()?);
    // Whatever is wrong with the broker's own store is found with the disk.
    let Err(error @ NodeError::ApacheStoreLeftBehind(..)) = checked else {
        return None;
    };
    let mut finding = Check("store").fail_with(error);
    if servers.namesrv.is_some() {
        finding.status = Status::Warn;
    }
    Some(finding)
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
            out.line(format_args!(
                "{status:4}  {:12}  {}",
                finding.check, finding.detail
            ))?;
            if let Some(remedy) = &finding.remedy {
                out.line(format_args!("{:20}-> {remedy}", ""))?;
            }
        }
        out.line("")?;
        out.line(match (failures, warnings) {
            (0, 0) => "All is in order.".to_owned(),
            _ => format!(
                "{}, {}.",
                counted(failures, "failure"),
                counted(warnings, "warning")
            ),
        })
    });
    match failures {
        0 => printed,
        _ => Err(Failure::silent(Exit::Failed)),
    }
}
