//! The command line. It exits with 0 on success, 1 on failure and 2 on a wrong invocation.

mod server;
mod store;
mod store_dump;
mod store_report;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::server::{BrokerArgs, ConfigArgs};

/// A thread-per-core replacement for Apache RocketMQ's name server and broker.
///
/// Without a command it runs `serve`.
#[derive(Parser)]
#[command(name = "corestage", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: BrokerArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Run a name server and a broker in one process, on loopback unless bindAddress is set
    Serve(BrokerArgs),
    /// Run a name server, like mqnamesrv
    Namesrv(ConfigArgs),
    /// Run a broker, like mqbroker; its name servers default to $NAMESRV_ADDR
    Broker(BrokerArgs),
    /// Verify, list or repair the store of a stopped broker
    Store(store::StoreArgs),
}

pub fn run() -> ExitCode {
    let cli = Cli::parse();
    match cli.command.unwrap_or(Command::Serve(cli.serve)) {
        Command::Serve(args) => server::report(server::serve(args)),
        Command::Namesrv(args) => server::report(server::namesrv(args)),
        Command::Broker(args) => server::report(server::broker(args)),
        Command::Store(args) => store::run(args),
    }
}
