//! `serve`, `namesrv` and `broker`: from flags to a running node, or to one line that says why not.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, ValueEnum};

use crate::auth::Security;
use crate::config::{ConfigError, Loaded, LogFormat, LogLevel, Note, Notes, Sources, java_options};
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

/// A command that runs a server.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub(super) enum Role {
    Serve,
    Broker,
    Namesrv,
}

impl Role {
    /// Only `broker` reads `NAMESRV_ADDR`, so that a trial run never joins the cluster that the shell points at.
    pub fn load(self, mut sources: Sources) -> Result<Loaded<Roles>, ConfigError> {
        let (namesrv, broker, notes) = match self {
            Self::Serve => {
                let Loaded { config, notes } = sources.load_serve()?;
                (Some(config.0), Some(config.1), notes)
            }
            Self::Broker => {
                let variable = std::env::var_os("NAMESRV_ADDR");
                sources.namesrv_addr_variable = variable.map(|it| it.to_string_lossy().into());
                let Loaded { config, mut notes } = sources.load_broker()?;
                if !config.has_name_server() {
                    notes.warn(
                        "no name server is set, so clients cannot find this broker; \
                         set namesrvAddr, -n or NAMESRV_ADDR",
                    );
                }
                (None, Some(config), notes)
            }
            Self::Namesrv => {
                let Loaded { config, notes } = sources.load_namesrv()?;
                (Some(config), None, notes)
            }
        };
        let config = Roles { namesrv, broker };
        Ok(Loaded { config, notes })
    }
}

pub(super) fn serve(args: ServeArgs) -> ExitCode {
    report(run(Role::Serve, args, Sources::default(), None))
}

pub(super) fn namesrv(args: NamesrvArgs) -> ExitCode {
    let warning = (!args.namesrv_addr.is_empty()).then_some(
        "-n has no effect on a name server, as in Apache RocketMQ; \
         bindAddress and listenPort say where it listens",
    );
    let flags = ServeArgs {
        common: args.common,
        namesrv_addr: Vec::new(),
    };
    let sources = Sources {
        words: args.words,
        ..Sources::default()
    };
    report(run(Role::Namesrv, flags, sources, warning))
}

pub(super) fn broker(args: BrokerArgs) -> ExitCode {
    let warning = (!args.proxy_settings.is_empty()).then_some(
        "the proxy's own flags and config file are not read; the broker serves gRPC itself, \
         on the grpcServerPort of its config",
    );
    let sources = Sources {
        words: args.words,
        enables_proxy: args.enable_proxy,
        ..Sources::default()
    };
    report(run(Role::Broker, args.flags, sources, warning))
}

fn run(
    role: Role,
    flags: ServeArgs,
    of_start_line: Sources,
    warning: Option<&str>,
) -> Result<(), NodeError> {
    // Where a flag is repeated, `mqbroker` takes the last file and the first list of name servers.
    let mut warnings = Vec::new();
    if flags.common.config.len() > 1 {
        warnings.warn("only the last -c is read; put all keys in one file");
    }
    if flags.namesrv_addr.len() > 1 {
        warnings.warn("only the first -n is read; give it all name servers, with ';' between");
    }
    warnings.extend(warning.map(|text| Note::Warning(text.to_owned())));
    let sources = Sources {
        java_options: java_options(),
        file: flags.common.config.last().cloned(),
        namesrv_addr_flag: flags.namesrv_addr.first().cloned(),
        assignments: flags.common.set,
        ..of_start_line
    };
    let Loaded { config, notes } = role.load(sources)?;
    match (&config.broker, &config.namesrv) {
        (Some(broker), _) => logging::init(broker.log_level, broker.log_format),
        (_, Some(namesrv)) => logging::init(namesrv.log_level, namesrv.log_format),
        (None, None) => {}
    }
    logging::write_notes([warnings, notes].concat());
    match flags.common.print_config {
        true => print_config(config),
        false => node::run(config),
    }
}

fn report(outcome: Result<(), NodeError>) -> ExitCode {
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    // A config that could not be read has not started the log.
    logging::init(LogLevel::Error, LogFormat::Text);
    tracing::error!(target: LIFECYCLE, "{error}");
    ExitCode::FAILURE
}

fn print_config(mut roles: Roles) -> Result<(), NodeError> {
    let mut text = String::new();
    if let Some(broker) = &mut roles.broker {
        logging::write_notes(Security::load(broker, Tls::default())?.1);
        logging::write_notes(broker.load_overrides()?);
        text += &broker.to_properties();
    }
    if let Some(namesrv) = &mut roles.namesrv {
        logging::write_notes(namesrv.load_overrides()?);
        text += &match roles.broker {
            Some(_) => namesrv.to_serve_properties(),
            None => namesrv.render(),
        };
    }
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(NodeError::System {
            action: "print the config",
            source: error,
        }),
        _ => Ok(()),
    }
}
