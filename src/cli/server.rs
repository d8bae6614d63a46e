//! `serve`, `namesrv` and `broker`: from flags to a running node, or to one line that says why not.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use crate::auth::Security;
use crate::config::{Loaded, LogFormat, LogLevel, Note, Sources, java_options};
use crate::logging::{self, LIFECYCLE};
use crate::node::{self, NodeError, Roles};
use crate::tls::Tls;

#[derive(Args)]
struct ConfigArgs {
    /// A config file of Java properties, such as an existing broker.conf
    #[arg(short, long, value_name = "FILE", aliases = ["configFile", "brokerConfigPath"])]
    config: Vec<PathBuf>,
    /// Set a config key, whatever the file says; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Check the config, print every key's effective value and exit
    #[arg(short, long, short_alias = 'm', aliases = ["printConfigItem", "printImportantConfig"])]
    print_config: bool,
}

#[derive(Args)]
pub(super) struct ServeArgs {
    #[command(flatten)]
    common: ConfigArgs,
    /// The name servers to register with, such as 'ns1:9876;ns2:9876'
    #[arg(short, long, value_name = "ADDRS", alias = "namesrvAddr")]
    namesrv_addr: Vec<String>,
}

#[derive(Args)]
pub(super) struct BrokerArgs {
    #[command(flatten)]
    flags: ServeArgs,
    /// Set a config key, unless the file sets it
    #[arg(value_name = "KEY=VALUE")]
    words: Vec<String>,
    #[arg(long, hide = true)]
    enable_proxy: bool,
    #[arg(
        long = "proxyConfigPath",
        alias = "proxyMode",
        hide = true,
        requires = "enable_proxy"
    )]
    proxy_settings: Vec<String>,
}

#[derive(Args)]
pub(super) struct NamesrvArgs {
    #[command(flatten)]
    common: ConfigArgs,
    /// Set a config key, unless the file sets it
    #[arg(value_name = "KEY=VALUE")]
    words: Vec<String>,
    #[arg(short, long = "namesrvAddr", hide = true)]
    namesrv_addr: Vec<String>,
}

/// Where a flag is repeated, `mqbroker` takes the last file and the first list of name servers.
impl ConfigArgs {
    fn sources(&self, name_servers: &[String]) -> (Sources, Vec<Note>) {
        let sources = Sources {
            java_options: java_options(),
            file: self.config.last().cloned(),
            namesrv_addr_flag: name_servers.first().cloned(),
            assignments: self.set.clone(),
            ..Sources::default()
        };
        let repeats = [
            (
                self.config.len(),
                "only the last -c is read; put all keys in one file",
            ),
            (
                name_servers.len(),
                "only the first -n is read; give it all name servers, with ';' between",
            ),
        ];
        let repeats = repeats.into_iter().filter(|&(count, _)| count > 1);
        (
            sources,
            repeats
                .map(|(_, text)| Note::Warning(text.to_owned()))
                .collect(),
        )
    }
}

/// It ignores `NAMESRV_ADDR`, so that a trial run never joins the cluster that the shell points at.
pub(super) fn serve(args: ServeArgs) -> Result<(), NodeError> {
    let (sources, remarks) = args.common.sources(&args.namesrv_addr);
    let Loaded { config, notes } = sources.load_serve()?;
    let (mut namesrv, mut broker) = config;
    logging::init(broker.log_level, broker.log_format);
    logging::write_notes([remarks, notes].concat());
    if args.common.print_config {
        logging::write_notes(Security::load(&broker, Tls::default())?.1);
        logging::write_notes(broker.load_overrides()?);
        logging::write_notes(namesrv.load_overrides()?);
        return print(&(broker.to_properties() + &namesrv.to_serve_properties()));
    }
    node::run(Roles {
        namesrv: Some(namesrv),
        broker: Some(broker),
    })
}

pub(super) fn namesrv(args: NamesrvArgs) -> Result<(), NodeError> {
    let (sources, mut remarks) = args.common.sources(&[]);
    if !args.namesrv_addr.is_empty() {
        let text = "-n has no effect on a name server, as in Apache RocketMQ; \
                    bindAddress and listenPort say where it listens";
        remarks.push(Note::Warning(text.to_owned()));
    }
    let Loaded { mut config, notes } = sources.load_namesrv_with(&args.words)?;
    logging::init(config.log_level, config.log_format);
    logging::write_notes([remarks, notes].concat());
    if args.common.print_config {
        logging::write_notes(config.load_overrides()?);
        return print(&config.render());
    }
    node::run(Roles {
        namesrv: Some(config),
        broker: None,
    })
}

pub(super) fn broker(args: BrokerArgs) -> Result<(), NodeError> {
    let variable = std::env::var_os("NAMESRV_ADDR");
    let common = &args.flags.common;
    let (mut sources, mut remarks) = common.sources(&args.flags.namesrv_addr);
    sources.namesrv_addr_variable = variable.map(|list| list.to_string_lossy().into_owned());
    if args.enable_proxy {
        let text = "--enable-proxy starts no proxy, as Corestage has none, so gRPC clients cannot connect; \
                    use remoting clients, and remove the flag";
        remarks.push(Note::Warning(text.to_owned()));
    }
    let Loaded { mut config, notes } = sources.load_broker_with(&args.words)?;
    logging::init(config.log_level, config.log_format);
    logging::write_notes([remarks, notes].concat());
    if common.print_config {
        logging::write_notes(Security::load(&config, Tls::default())?.1);
        logging::write_notes(config.load_overrides()?);
        return print(&config.to_properties());
    }
    node::run(Roles {
        namesrv: None,
        broker: Some(config),
    })
}

pub(super) fn report(outcome: Result<(), NodeError>) -> ExitCode {
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    // A config that could not be read has not started the log.
    logging::init(LogLevel::Error, LogFormat::Text);
    tracing::error!(target: LIFECYCLE, "{error}");
    ExitCode::FAILURE
}

fn print(text: &str) -> Result<(), NodeError> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(NodeError::System {
            action: "print the config",
            source: error,
        }),
        _ => Ok(()),
    }
}
