//! The name server's role. It has an executor of its own, unpinned, so that a large registration
//! takes no time from a shard.

use std::net::TcpListener;

use corestage_shards::runtime;

use super::NodeError;
use super::supervisor::Lifeline;
use crate::config::NamesrvConfig;
use crate::logging::{self, LIFECYCLE};
use crate::{namesrv, net};

pub(super) struct Prepared {
    config: NamesrvConfig,
    listener: TcpListener,
}

/// Takes the port, and touches no file: under `serve` they lie in a store that is not locked yet.
pub(super) fn prepare(
    config: NamesrvConfig,
    port_key: &'static str,
) -> Result<Prepared, NodeError> {
    let listener = net::bind(config.listen_addr(), config.server_socket_backlog, port_key)?;
    Ok(Prepared { config, listener })
}

impl Prepared {
    pub fn launch(mut self, mut lifeline: Lifeline) -> Result<(), NodeError> {
        logging::write_notes(self.config.load_overrides()?);
        self.config.save_overrides()?;
        runtime::launch("namesrv", None, async move || {
            let outcome = self.run(&mut lifeline).await;
            lifeline.end(outcome);
        })?;
        Ok(())
    }

    async fn run(self, lifeline: &mut Lifeline) -> Result<(), NodeError> {
        let address = self.config.listen_addr();
        let server = namesrv::start(self.config, self.listener).map_err(NodeError::part)?;
        tracing::info!(target: LIFECYCLE, "name server listening on {address}");
        lifeline.serve().await;
        server.stop().await;
        Ok(())
    }
}
