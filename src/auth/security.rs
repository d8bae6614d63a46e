//! What a broker's connections are guarded with: its certificates and its ACL files. Both follow edits to their
//! files, so they live apart from the config, which is a plain value.

use std::sync::Arc;

use super::AclFiles;
use crate::config::{BrokerConfig, ConfigError, Note};
use crate::tls::Tls;

/// Clones share the certificates and the files.
#[derive(Clone, Default)]
pub struct Security {
    pub tls: Tls,
    /// `None` if access control is off.
    pub acl: Option<Arc<AclFiles>>,
}

impl Security {
    /// Reads the ACL files, if access control is on. It blocks, and writes nothing.
    pub fn load(config: &BrokerConfig, tls: Tls) -> Result<(Self, Vec<Note>), ConfigError> {
        let Some((main, directory)) = config.acl_paths()? else {
            return Ok((Self { tls, acl: None }, Vec::new()));
        };
        let (acl, mut warnings) =
            AclFiles::open(main, directory).map_err(|it| ConfigError::Acl(it.into()))?;
        warnings.extend(config.check_replica_keys(acl.files().admin_secret_bytes_min())?);
        let acl = Some(Arc::new(acl));
        Ok((
            Self { tls, acl },
            warnings.into_iter().map(Note::Warning).collect(),
        ))
    }

    /// The keys of which a replica must prove one. `None` if it need not; with none, nobody can.
    pub fn replication_keys(&self, config: &BrokerConfig) -> Option<Vec<Vec<u8>>> {
        let of_admins = || self.acl.as_ref().map(|it| it.files().replication_keys());
        match config.replication_secret.reveal() {
            Some(secret) => Some(vec![secret.to_vec()]),
            None => config.acl_enable.then(|| of_admins().unwrap_or_default()),
        }
    }
}
