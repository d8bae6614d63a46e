//! Where a connection is served. On a Raft member that does not lead, its bytes are passed to the leader and back.
//!
//! A connection stays where it was placed. When that stops being right, whoever serves it sends HTTP/2's GOAWAY, and the
//! client makes a new one without failing a call.

use std::future::pending;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corestage_shards::replica::MemberId;
use corestage_shards::runtime;
use futures_lite::future::or;
use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Grpc, connection};
use crate::net::Accepted;
use crate::replication::{Arrival, ClientPort, Forwarded, HAND_OVER_PATIENCE, Replication};
use crate::router::{Role, Serving};
use crate::tls::Transport;

const COPY_BYTES: usize = 16 << 10;
/// A connection that found no leader is sent away after this, so that it looks again.
const STRANDED_TIME: Duration = Duration::from_secs(2);

pub async fn take_accepted(grpc: Rc<Grpc>, accepted: Accepted) {
    let (socket, client, _permit) = accepted.into_parts();
    let idle_max = grpc.router.config().server_channel_max_idle_time;
    let tls = &grpc.router.security.tls;
    let given_up = async {
        let idle = async {
            if idle_max.is_zero() {
                pending().await
            } else {
                runtime::sleep(idle_max).await
            }
        };
        or(grpc.broker.stopping(), idle).await;
        None
    };
    if let Some(stream) = or(
        tls.accept_http2(runtime::adopt_stream(socket), client.ip()),
        given_up,
    )
    .await
    {
        let (port, hops) = (ClientPort::Grpc, 0);
        place(&grpc, stream, Forwarded { port, client, hops }, None).await;
    }
}

pub async fn take_forwarded(grpc: Rc<Grpc>, arrival: Arrival) {
    place(&grpc, arrival.stream, arrival.forwarded, Some(arrival.via)).await;
    drop(arrival.permit);
}

async fn place(grpc: &Rc<Grpc>, stream: Transport, client: Forwarded, via: Option<MemberId>) {
    let (replication, role) = (grpc.router.service::<Replication>(), &grpc.router.role);
    let released = async {
        match via {
            Some(via) => replication.released(via).await,
            None => pending().await,
        }
    };
    let Some(onward) = replication.find_leader(client, Instant::now()).await else {
        let misplaced = or(released, misplaced(role));
        return connection::serve(grpc, stream, client, misplaced).await;
    };
    let leader = onward.leader;
    let pass_on_release = async {
        released.await;
        replication.release_forwarded().await;
        pending().await
    };
    // By then the leader has sent the client away, unless it hangs.
    let overdue = async {
        while !grpc.broker.is_stopping() && role.serving() == Serving::Leader(leader) {
            or(
                grpc.broker.stopping(),
                role.serving_leaves(Serving::Leader(leader)),
            )
            .await;
            runtime::sleep(HAND_OVER_PATIENCE).await;
        }
    };
    let (from_client, to_client) = futures_lite::io::split(stream);
    let (from_leader, to_leader) = futures_lite::io::split(onward.stream);
    let requests = async {
        drop(copy(from_client, to_leader).await);
        runtime::sleep(HAND_OVER_PATIENCE).await;
    };
    grpc.forwarded.update(|count| count + 1);
    or(
        async { drop(copy(from_leader, to_client).await) },
        or(requests, or(overdue, pass_on_release)),
    )
    .await;
    grpc.forwarded.update(|count| count - 1);
}

/// Resolves when a connection that is served here should be placed anew.
async fn misplaced(role: &Role) {
    if let stranded @ (Serving::Leader(_) | Serving::Nowhere(_)) = role.serving() {
        runtime::timeout(STRANDED_TIME, role.serving_leaves(stranded)).await;
    }
    role.serving_leaves(Serving::Here).await;
}

/// Unlike the library's, it flushes each piece, which TLS needs, and gives way.
async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BYTES];
    while let Ok(count @ 1..) = from.read(&mut buffer).await {
        to.write_all(&buffer[..count]).await?;
        to.flush().await?;
        runtime::yield_if_needed().await;
    }
    to.close().await
}
