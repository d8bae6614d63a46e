//! Opening and closing the ports for clients. Both are done on the control core.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::runtime::{self, CoreId};
use futures_lite::future::{or, zip};

use super::Remoting;
use crate::config::{BrokerConfig, Part};
use crate::net::{self, BindError, ConnectionLimit, Server};
use crate::replication::{Arrival, ClientPort, Replication};
use crate::stats::Load;

/// How long a stop waits for the long polls that it has released to be answered.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a stop waits for clients to take their answers.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// `listenPort` and the VIP port, open but not yet served.
pub struct Listeners([runtime::Listener; 2]);

impl Listeners {
    pub fn bind(config: &BrokerConfig) -> Result<Self, BindError> {
        let bind = |address| net::bind(address, config.server_socket_backlog, "listenPort");
        Ok(Self([
            bind(config.listen_addr())?,
            bind(config.vip_listen_addr())?,
        ]))
    }
}

/// Begins to take clients, until the broker begins to stop.
pub async fn start(remoting: &Rc<Remoting>, listeners: Listeners, limit: &ConnectionLimit) {
    let router = &remoting.router;
    let shared = limit.clone();
    router.ask_all(move |it| start_here(it, shared)).await;
    for listener in listeners.0 {
        remoting
            .listeners
            .spawn(accept(remoting.clone(), listener, limit.clone()));
    }
}

/// Comes before the broker releases its long polls, so that no client's next one is taken and then left unanswered.
///
/// A Raft member's clients can go on at once elsewhere. It ends their connections with a reset, since the 4.9 client would
/// wait out whatever it had sent on one that is closed in order.
pub async fn stop_reading(remoting: &Remoting) {
    let (router, replication) = (&remoting.router, remoting.router.service::<Replication>());
    router
        .ask_all(|it: &Rc<Remoting>| it.is_ending.set(true))
        .await;
    let end_here = async |it: Rc<Remoting>| it.end_forwarded().await;
    zip(replication.release_forwarded(), router.call_all(end_here)).await;
    let stop_here = |it: &Rc<Remoting>| {
        it.router.service::<Replication>().refuse_forwarded();
        it.server()
            .stop_reading(it.router.role.part == Part::Member);
    };
    router.ask_all(stop_here).await;
}

/// Answers what is in flight and closes every connection. The broker must have begun to stop.
pub async fn stop(remoting: &Remoting) {
    remoting.listeners.ended().await;
    remoting.router.call_all(drain_here).await;
}

async fn drain_here(remoting: Rc<Remoting>) {
    // In a fixed order, so that a seed of the simulator gives the same run each time.
    let sessions = BTreeMap::from_iter(remoting.sessions.borrow().clone());
    let answered = async {
        for session in sessions.into_values() {
            session.client.long_polls_answered().await;
        }
    };
    runtime::timeout(RELEASE_TIMEOUT, answered).await;
    remoting.server().drain(DRAIN_TIMEOUT).await;
}

impl Remoting {
    pub(super) fn server(&self) -> &Rc<Server<Self>> {
        self.server
            .get()
            .expect("every core starts before a port is served")
    }
}

fn start_here(remoting: &Rc<Remoting>, limit: ConnectionLimit) {
    let config = remoting.router.config();
    let idle_time = config.server_channel_max_idle_time;
    remoting.server.get_or_init(|| {
        Server::new(
            remoting.clone(),
            idle_time,
            remoting.memory.clone(),
            remoting.router.security.tls.clone(),
        )
    });
    let own = remoting.clone();
    let serve = move |arrival| runtime::spawn(serve_forwarded(own.clone(), arrival));
    let replication = remoting.router.service::<Replication>();
    replication.take_forwarded(&[ClientPort::Remoting, ClientPort::Vip], limit, serve);
    let own = remoting.clone();
    remoting.router.role.watch_front_end(move || own.is_busy());
    let watched = remoting.clone();
    remoting.broker.watch_front_end(move || Load {
        connections: watched.server().connection_count(),
        buffered_bytes: watched.server().buffered_bytes(),
        waiting_queries: watched.bulky_answers.waiting() as u64,
        queries_max: super::BULKY_ANSWERS_MAX,
    });
}

async fn serve_forwarded(remoting: Rc<Remoting>, arrival: Arrival) {
    let (config, forwarded) = (remoting.router.config(), arrival.forwarded);
    let local = match forwarded.port {
        ClientPort::Vip => config.vip_listen_addr(),
        _ => config.listen_addr(),
    };
    let (ends, hops) = ((forwarded.client, local), forwarded.hops.max(1));
    let Some(connection) =
        remoting
            .server()
            .serve_forwarded(arrival.stream, ends, hops, arrival.permit)
    else {
        return;
    };
    let released = async {
        let replication = remoting.router.service::<Replication>();
        replication.released(arrival.via).await;
        remoting.session(&connection).client.send_away();
    };
    or(connection.closed(), released).await;
}

/// Hands new connections to the cores in turn.
async fn accept(remoting: Rc<Remoting>, listener: runtime::Listener, limit: ConnectionLimit) {
    let (router, mut next) = (&remoting.router, CoreId(0));
    let place = async |accepted| {
        router.post(next, |it: &Rc<Remoting>| it.server().serve(accepted));
        next = CoreId((next.0 + 1) % router.cores().len());
    };
    net::accept(listener, limit, remoting.broker.stopping(), place).await;
}
