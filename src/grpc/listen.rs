//! Opening and closing the gRPC port. Both are done on the control core.

use std::net::SocketAddr;
use std::rc::Rc;

use corestage_shards::runtime::{CoreId, Listener};

use super::{Grpc, forwarding};
use crate::config::BrokerConfig;
use crate::logging::LIFECYCLE;
use crate::net::{self, BindError, ConnectionLimit};
use crate::replication::{ClientPort, Replication};
use crate::stats::Load;

fn address(config: &BrokerConfig) -> SocketAddr {
    SocketAddr::new(config.bind_address, config.grpc_server_port)
}

/// `None` if the port is off. A default one that is taken is switched off, so that several `serve` can share a machine.
pub fn bind(config: &mut BrokerConfig) -> Result<Option<Listener>, BindError> {
    let (address, backlog) = (address(config), config.server_socket_backlog);
    if address.port() == 0 {
        return Ok(None);
    } else if config.grpc_port_is_configured() {
        return net::bind(address, backlog, "grpcServerPort").map(Some);
    }
    let listener = net::bind_once(address, backlog).inspect_err(|error| {
        config.grpc_server_port = 0;
        tracing::warn!(
            target: LIFECYCLE,
            "running without gRPC: cannot listen on {address}: {error}; set grpcServerPort to a free port, or to 0 for none"
        );
    });
    Ok(listener.ok().map(Into::into))
}

/// Hands new connections to the cores in turn, until the broker begins to stop.
pub async fn start(grpc: &Rc<Grpc>, listener: Listener, limit: ConnectionLimit) {
    let shared = limit.clone();
    let watch = |grpc: &Rc<Grpc>| {
        let own = grpc.clone();
        let serve = move |it| own.tasks.spawn(forwarding::take_forwarded(own.clone(), it));
        let replication = grpc.router.service::<Replication>();
        replication.take_forwarded(&[ClientPort::Grpc], shared, serve);
        // Each has been sent away by then, and ends with its last call.
        let own = grpc.clone();
        grpc.router
            .role
            .watch_front_end(move || own.connections.get() > 0);
        let watched = grpc.clone();
        grpc.broker.watch_front_end(move || Load {
            connections: watched.connections.get() + watched.forwarded.get(),
            buffered_bytes: 0,
            waiting_queries: 0,
            queries_max: 0,
        });
    };
    grpc.router.ask_all(watch).await;
    let own = grpc.clone();
    grpc.tasks.spawn(async move {
        let (router, mut next) = (&own.router, CoreId(0));
        let place = async |accepted| {
            router.post(next, |it: &Rc<Grpc>| {
                it.tasks
                    .spawn(forwarding::take_accepted(it.clone(), accepted))
            });
            next = CoreId((next.0 + 1) % router.cores().len());
        };
        net::accept(listener, limit, own.broker.stopping(), place).await;
    });
    tracing::info!(target: LIFECYCLE, "gRPC listening on {}", address(&grpc.router.config()));
}

/// Waits until the calls in flight are answered and every connection is closed. The broker must have begun to stop.
pub async fn stop(grpc: &Grpc) {
    let ended = async |it: Rc<Grpc>| it.tasks.ended().await;
    grpc.router.call_all(ended).await;
}
