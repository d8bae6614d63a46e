//! What the commands that talk to a cluster share: their flags, and work on several brokers.
//!
//! A broker that fails is reported at once and the others go on; the command then exits with that failure.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use smol_str::SmolStr;

use super::credentials::CredentialArgs;
use super::failure::{Done, Exit, Failure};
use super::output::{Output, joined, tell_warnings};
use super::time;
use crate::config::{Loaded, Sources, java_options, parse_address_list};
use crate::model::names::{self, NameError};
use crate::tls::{Sides, Tls};
use crate::tools::client::{Broker, Cluster, Dialer};

const DEFAULT_NAME_SERVER: &str = "127.0.0.1:9876";

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub(super) struct ClusterArgs {
    /// Name servers, such as 'ns1:9876;ns2:9876' [default: $NAMESRV_ADDR, or 127.0.0.1:9876]
    #[arg(short, long, global = true, value_name = "ADDRS")]
    #[arg(alias = "namesrvAddr")]
    namesrv_addr: Option<String>,
    /// How long a server may take to answer
    #[arg(long, global = true, value_name = "DURATION", default_value = "10s")]
    #[arg(value_parser = time::parse_duration)]
    timeout: Duration,
    /// Use TLS; the server's certificate is checked only if the TLS settings say so
    #[arg(long, global = true)]
    tls: bool,
    /// Use TLS with the tls.client.* settings in this properties file
    #[arg(long, global = true, value_name = "FILE")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    tls_config: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    #[command(flatten)]
    credentials: CredentialArgs,
}

impl ClusterArgs {
    pub fn cluster(&self) -> Result<Cluster, Failure> {
        let variable = std::env::var_os("NAMESRV_ADDR").unwrap_or_default();
        let variable = variable.to_string_lossy();
        let (origin, list) = match (&self.namesrv_addr, variable.trim()) {
            (Some(flag), _) => ("-n", flag.as_str()),
            (None, "") => ("the default", DEFAULT_NAME_SERVER),
            (None, variable) => ("NAMESRV_ADDR", variable),
        };
        let Some(addresses) = parse_address_list(list).filter(|it| !it.is_empty()) else {
            let failure = Failure::usage(format!("{origin} cannot be {list:?}"));
            return Err(failure.remedy("write HOST:PORT, or several of them with ';' between"));
        };
        let dialer = Dialer {
            timeout: self.timeout,
            tls: self.tls()?,
            credentials: self.credentials.find()?,
        };
        Ok(Cluster::new(addresses, dialer))
    }

    fn tls(&self) -> Result<Option<Tls>, Failure> {
        let file = self.tls_config.iter();
        let file = file.map(|path| format!("tls.config.file={path}"));
        let switch = (self.tls || self.tls_config.is_some()).then(|| "tls.enable=true".to_owned());
        let sources = Sources {
            java_options: java_options(),
            assignments: file.chain(switch).collect(),
            ..Sources::default()
        };
        let Loaded { config, notes } = sources.load_client().map_err(Failure::usage)?;
        tell_warnings(notes);
        if !config.use_tls {
            return Ok(None);
        }
        let tls = Tls::new(config);
        tls.load(Sides::Dials).map_err(Failure::usage)?;
        Ok(Some(tls))
    }

    pub fn run(&self, command: impl FnOnce(&mut Session) -> Done) -> Done {
        let mut session = Session {
            cluster: self.cluster()?,
            out: Output::new(self.json),
            first_failure: None,
        };
        match command(&mut session) {
            Err(failure) if failure.exit != Exit::Success => Err(failure),
            _ => session.require_no_failure(),
        }
    }
}

/// Which brokers get a new topic or group.
#[derive(Args)]
pub(super) struct Placement {
    /// Only on the brokers of this cluster; needed when there are several clusters
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Only on this broker; may be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "cluster")]
    broker: Vec<String>,
}

pub(super) struct Session {
    pub cluster: Cluster,
    pub out: Output,
    first_failure: Option<Exit>,
}

impl Session {
    /// Never empty.
    pub fn brokers(&mut self) -> Result<Vec<Broker>, Failure> {
        let brokers = self.cluster.brokers()?;
        if brokers.is_empty() {
            return Err(no_brokers());
        }
        Ok(brokers)
    }

    pub fn place(&mut self, placement: &Placement) -> Result<Vec<Broker>, Failure> {
        let mut brokers = self.brokers()?;
        let unknown = |kind, name| {
            Failure::new(Exit::NotFound, format!("there is no {kind} called {name}"))
                .remedy("`corestage status` lists the clusters and their brokers")
        };
        if let Some(cluster) = &placement.cluster {
            brokers.retain(|broker| broker.0.cluster == cluster);
            if brokers.is_empty() {
                return Err(unknown("cluster", cluster));
            }
        } else if !placement.broker.is_empty() {
            let mut names = placement.broker.iter();
            if let Some(name) = names.find(|name| brokers.iter().all(|it| it.name() != name)) {
                return Err(unknown("broker", name));
            }
            brokers.retain(|broker| placement.broker.iter().any(|name| broker.name() == name));
        } else {
            let clusters: std::collections::BTreeSet<_> =
                brokers.iter().map(|broker| &broker.0.cluster).collect();
            if clusters.len() > 1 {
                let problem = format!("there are several clusters: {}", joined(clusters));
                return Err(Failure::usage(problem).remedy("choose one with --cluster"));
            }
        }
        Ok(brokers)
    }

    /// What `work` gave for each broker on which it succeeded. It is an error if that is none.
    pub fn on_each<T>(
        &mut self,
        brokers: &[Broker],
        mut work: impl FnMut(&mut Cluster, &Broker) -> Result<T, Failure>,
    ) -> Result<Vec<(SmolStr, T)>, Failure> {
        let mut results = Vec::new();
        for broker in brokers {
            match work(&mut self.cluster, broker) {
                Ok(result) => results.push((broker.name().clone(), result)),
                Err(failure) => self.note(failure.concerning(broker.name())),
            }
        }
        if results.is_empty() {
            self.require_no_failure()?;
        }
        Ok(results)
    }

    /// Reports a failure that does not end the command.
    pub fn note(&mut self, failure: Failure) {
        failure.print();
        self.first_failure.get_or_insert(failure.exit);
    }

    pub fn require_no_failure(&self) -> Done {
        self.first_failure.map(Failure::silent).map_or(Ok(()), Err)
    }
}

pub(super) fn no_brokers() -> Failure {
    Failure::new(Exit::Unreachable, "the name server knows no broker")
        .remedy("start one with `corestage broker -n ADDRS`; if one runs, see its log")
}

/// Asks a person at a terminal. A script is not asked.
pub(super) fn confirm(question: &str, is_answered: bool) -> Done {
    if is_answered || !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Ok(());
    }
    let _ = write!(io::stderr(), "{question} [y/N] ");
    let mut answer = String::new();
    let _ = io::stdin().read_line(&mut answer);
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::failed("cancelled; nothing was changed")),
    }
}

pub(super) fn topic_name(text: &str) -> Result<SmolStr, NameError> {
    names::check_topic(text).map(|()| text.into())
}

pub(super) fn group_name(text: &str) -> Result<SmolStr, NameError> {
    names::check_existing_group(text).map(|()| text.into())
}
