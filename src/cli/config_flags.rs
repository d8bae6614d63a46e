//! The flags by which a command that runs no server is given a server's config.

use std::path::PathBuf;

use clap::Args;

use crate::config::Sources;

#[derive(Args)]
pub(super) struct ConfigFlags {
    /// The server's config file
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Set a config key, whatever the file says; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl ConfigFlags {
    pub fn sources(&self) -> Sources {
        Sources {
            file: self.config.clone(),
            assignments: self.set.clone(),
            ..Sources::default()
        }
    }
}
