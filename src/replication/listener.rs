//! The port that other replicas call.
//!
//! - With a secret or access control, anybody may try to prove a key. With neither, only the group's
//!   own addresses may call.
//! - Callers cannot make this broker ask for those addresses more often than [`LOOKUP_PERIOD`] allows.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corestage_shards::signal::Semaphore;
use corestage_shards::{SHARDS_MAX, ShardId, runtime};
use futures_lite::AsyncReadExt;
use futures_util::future::join_all;

use super::handshake::{self, PREAMBLE, TLS_PREAMBLE};
use crate::config::BrokerConfig;
use crate::net::{self, Accepted, ConnectionLimit, ConnectionPermit};
use crate::protocol::body::ClusterInfo;
use crate::protocol::{Request, RequestCode};
use crate::tls::Tls;
use crate::warnings::RepeatedWarnings;

/// Room for 16 replicas of the largest store.
const CALLERS_MAX: usize = 16 * (SHARDS_MAX + 1);
const LOOKUP_PERIOD: Duration = Duration::from_millis(500);
/// An address that was found is not looked up again for this long.
const TRUST_PERIOD: Duration = Duration::from_secs(10);
const LOOKUP_PATIENCE: Duration = Duration::from_secs(1);

/// A connection that has named its shard, and belongs to no core yet.
pub(super) struct Caller {
    pub stream: runtime::Socket,
    pub ip: IpAddr,
    pub shard: ShardId,
    /// A TLS handshake comes next.
    pub wants_tls: bool,
    /// It may go on to the proofs.
    pub is_admitted: bool,
    _permit: ConnectionPermit,
}

pub(super) struct ReplicaListener {
    config: Arc<BrokerConfig>,
    tls: Tls,
    name_servers: Box<dyn Fn() -> Vec<String>>,
    /// The addresses that the Raft group has stored.
    members: Box<dyn Fn() -> Vec<String>>,
    /// The group's addresses at the last look that found any.
    group_ips: RefCell<BTreeSet<IpAddr>>,
    looked_up: Cell<Option<Instant>>,
    lookup: Semaphore,
    warnings: RepeatedWarnings,
}

impl ReplicaListener {
    pub fn new(
        config: Arc<BrokerConfig>,
        tls: Tls,
        name_servers: impl Fn() -> Vec<String> + 'static,
        members: impl Fn() -> Vec<String> + 'static,
    ) -> Rc<Self> {
        Rc::new(Self {
            config,
            tls,
            name_servers: Box::new(name_servers),
            members: Box::new(members),
            group_ips: RefCell::default(),
            looked_up: Cell::new(None),
            lookup: Semaphore::new(1),
            warnings: RepeatedWarnings::default(),
        })
    }

    /// Passes each caller to `on_call` until `stop` resolves.
    pub async fn serve(
        self: Rc<Self>,
        listener: runtime::Listener,
        stop: impl Future<Output = ()>,
        on_call: impl Fn(Caller) + Clone + 'static,
    ) {
        let on_accept = async |accepted| {
            let (port, on_call) = (self.clone(), on_call.clone());
            runtime::spawn(async move {
                if let Some(caller) = port.receive(accepted).await {
                    on_call(caller);
                }
            });
        };
        // Counting no shards leaves replicas descriptors that clients cannot take.
        net::accept(
            listener,
            ConnectionLimit::new(CALLERS_MAX, 0),
            stop,
            on_accept,
        )
        .await;
    }

    async fn receive(&self, accepted: Accepted) -> Option<Caller> {
        let (stream, address, _permit) = accepted.into_parts();
        let ip = address.ip();
        let mut preamble = [0; PREAMBLE.len() + 1];
        let mut here = runtime::adopt_stream(stream.try_clone().ok()?);
        let read = runtime::timeout(handshake::PATIENCE, here.read_exact(&mut preamble));
        read.await?.ok()?;
        let [magic @ .., shard] = preamble;
        if magic != PREAMBLE && magic != TLS_PREAMBLE {
            self.warnings.warn(format!(
                "{ip} called the replication port, and is no Corestage replica; a group is all Corestage or all RocketMQ"
            ));
            return None;
        }
        Some(Caller {
            stream,
            ip,
            shard: ShardId(shard),
            wants_tls: magic == TLS_PREAMBLE,
            is_admitted: self.config.replicas_prove_a_key() || self.lists(ip).await,
            _permit,
        })
    }

    async fn lists(&self, ip: IpAddr) -> bool {
        // A name server that hangs must not hold up the members.
        let is_literal = |it: &String| it.parse().is_ok_and(|it: SocketAddr| it.ip() == ip);
        if self.member_addresses().iter().any(is_literal) {
            return true;
        }
        let is_known = self.group_ips.borrow().contains(&ip);
        if is_known
            && self
                .looked_up
                .get()
                .is_some_and(|at| at.elapsed() < TRUST_PERIOD)
        {
            return true;
        }
        let _turn = self.lookup.acquire().await;
        if self
            .looked_up
            .get()
            .is_none_or(|at| at.elapsed() > LOOKUP_PERIOD)
        {
            let addresses = self.addresses().await;
            let resolve = |address| runtime::timeout(LOOKUP_PATIENCE, net::resolve(address));
            let resolved = join_all(addresses.iter().map(String::as_str).map(resolve)).await;
            let found = resolved.into_iter().flatten().flatten().flatten();
            let group_ips: BTreeSet<_> = found.map(|it| it.ip().to_canonical()).collect();
            // An outage of the name servers must not lock the slaves out.
            if !group_ips.is_empty() {
                self.group_ips.replace(group_ips);
            }
            self.looked_up.set(Some(Instant::now()));
        }
        self.group_ips.borrow().contains(&ip)
    }

    fn member_addresses(&self) -> Vec<String> {
        let configured = self.config.members().map(|it| it.address.clone());
        configured.chain((self.members)()).collect()
    }

    async fn addresses(&self) -> Vec<String> {
        let name_servers = (self.name_servers)();
        let answers = join_all(name_servers.iter().map(|it| self.registered_at(it))).await;
        let registered = answers.into_iter().flatten().flatten();
        registered.chain(self.member_addresses()).collect()
    }

    async fn registered_at(&self, name_server: &str) -> Option<Vec<String>> {
        let client = net::Client::dial(name_server, LOOKUP_PATIENCE, &self.tls)
            .await
            .ok()?;
        let request = Request::new(RequestCode::GET_BROKER_CLUSTER_INFO);
        let answer = client.call(&request, LOOKUP_PATIENCE).await.ok()?;
        let cluster: ClusterInfo = answer.success().ok()?.json_body().ok()?;
        let group = cluster
            .broker_addr_table
            .get(self.config.broker_name.as_str())?;
        Some(
            group
                .broker_addrs
                .values()
                .map(ToString::to_string)
                .collect(),
        )
    }
}
