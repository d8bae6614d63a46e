//! The account that a command signs its requests with.

use std::env;
use std::path::{Path, PathBuf};

use clap::Args;

use super::failure::Failure;
use crate::auth::read_credentials;
use crate::protocol::signature::Credentials;

const ACCESS_KEY: &str = "ROCKETMQ_ACCESS_KEY";
const SECRET_KEY: &str = "ROCKETMQ_SECRET_KEY";

#[derive(Args)]
pub(super) struct CredentialArgs {
    /// The account, for brokers with access control [default: $ROCKETMQ_ACCESS_KEY]
    #[arg(long, global = true, value_name = "KEY")]
    access_key: Option<String>,
    /// Its secret, which other users can see in this form [default: $ROCKETMQ_SECRET_KEY]
    #[arg(long, global = true, value_name = "KEY", allow_hyphen_values = true)]
    secret_key: Option<String>,
    /// A YAML file with accessKey and secretKey [default: $ROCKETMQ_HOME/conf/tools.yml]
    #[arg(long, global = true, value_name = "FILE")]
    #[arg(conflicts_with_all = ["access_key", "secret_key"])]
    credentials: Option<PathBuf>,
}

impl CredentialArgs {
    /// Flags outrank the environment, which outranks `tools.yml`.
    pub fn find(&self) -> Result<Option<Credentials>, Failure> {
        let read = |path: &Path| read_credentials(path).map_err(Failure::usage);
        if let Some(path) = &self.credentials {
            let empty = || Failure::usage(format!("{} has no keys", path.display()));
            return read(path)?.ok_or_else(empty).map(Some);
        }
        let variable = |name| env::var(name).ok().filter(|it| !it.is_empty());
        let access_key = self.access_key.clone().or_else(|| variable(ACCESS_KEY));
        let secret_key = self.secret_key.clone().or_else(|| variable(SECRET_KEY));
        match (access_key, secret_key) {
            (Some(name), Some(secret)) => Ok(Some(Credentials::new(&name, &secret))),
            (None, None) => {
                let file =
                    variable("ROCKETMQ_HOME").map(|it| Path::new(&it).join("conf/tools.yml"));
                let file = file.filter(|it| it.exists());
                file.map_or(Ok(None), |it| read(&it))
            }
            _ => {
                let remedy =
                    format!("give --access-key or {ACCESS_KEY}, and --secret-key or {SECRET_KEY}");
                Err(Failure::usage("an access key and a secret key go together").remedy(remedy))
            }
        }
    }
}
