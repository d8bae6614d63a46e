//! How an operator's command fails: one line that says what, one that says what to do, and an exit code.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use super::output::tell;
use crate::tools::client::{Cause, Error};

/// The exit codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    Success = 0,
    Failed = 1,
    Usage = 2,
    Unreachable = 3,
    NotFound = 4,
}

pub(super) type Done = Result<(), Failure>;

#[derive(Debug)]
pub(super) struct Failure {
    pub exit: Exit,
    /// `None` if all has been said.
    problem: Option<String>,
    remedy: Option<String>,
}

impl Failure {
    pub fn new(exit: Exit, problem: impl Display) -> Self {
        Self {
            problem: Some(problem.to_string()),
            ..Self::silent(exit)
        }
    }

    /// The command could not do its work.
    pub fn failed(problem: impl Display) -> Self {
        Self::new(Exit::Failed, problem)
    }

    /// The command line is wrong.
    pub fn usage(problem: impl Display) -> Self {
        Self::new(Exit::Usage, problem)
    }

    pub fn silent(exit: Exit) -> Self {
        Self {
            exit,
            problem: None,
            remedy: None,
        }
    }

    pub fn remedy(self, remedy: impl Display) -> Self {
        let remedy = Some(remedy.to_string());
        Self { remedy, ..self }
    }

    /// Says what the problem is about.
    pub fn concerning(self, subject: impl Display) -> Self {
        let problem = self.problem.map(|problem| format!("{subject}: {problem}"));
        Self { problem, ..self }
    }

    /// A reader that has seen enough is no failure.
    pub fn of_output(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::silent(Exit::Success),
            _ => Self::failed(format!("cannot write the output: {error}")),
        }
    }

    pub fn print(&self) {
        for (label, text) in [("error", &self.problem), ("hint", &self.remedy)] {
            if let Some(text) = text {
                tell(format_args!("{label}: {text}"));
            }
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use Error::*;
        let is_absent = error.is_about_absent_topic();
        let exit = match error {
            NoNameServer(..) | Unreachable { .. } | NoMaster(_) => Exit::Unreachable,
            _ if is_absent => Exit::NotFound,
            _ => Exit::Failed,
        };
        let remedy = match error {
            NoNameServer(_, cause) | Unreachable { cause, .. } if cause == Cause::Tls => {
                "compare the TLS settings with the server's, whose log gives its reason"
            }
            NoNameServer(_, Cause::Closed) => "if it enforces TLS, add --tls or --tls-config FILE",
            NoNameServer(..) => {
                "start one with `corestage serve`, or name yours with -n HOST:PORT or NAMESRV_ADDR"
            }
            Unreachable { .. } => {
                "check that it runs, and that this machine can reach the address that it advertises"
            }
            NoMaster(_) => "start the master, and try again",
            NoQueue(..) => {
                "see its permission with `corestage topic describe`, and its brokers with `corestage status`"
            }
            Denied { .. } => {
                "name an account that may do this with --credentials, or with ROCKETMQ_ACCESS_KEY and ROCKETMQ_SECRET_KEY"
            }
            _ if is_absent => {
                "see `corestage topic list` and `corestage status`, or make it with `corestage topic create`"
            }
            _ => return Self::new(exit, error),
        };
        Self::new(exit, error).remedy(remedy)
    }
}

pub(super) fn report(done: Done) -> ExitCode {
    let exit = done.err().map_or(Exit::Success, |failure| {
        failure.print();
        failure.exit
    });
    ExitCode::from(exit as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_follows_the_cause_and_not_a_word_in_a_host_name() {
        let remedy = |cause| {
            let error = Error::NoNameServer("TLS-1:9876: connection refused".into(), cause);
            Failure::from(error).remedy.unwrap()
        };
        assert!(remedy(Cause::Other).starts_with("start one"));
        assert!(remedy(Cause::Closed).contains("add --tls"));
        assert!(remedy(Cause::Tls).starts_with("compare the TLS settings"));
    }
}
