//! The monitoring port: metrics, health and the console, over HTTP/1.1.
//!
//! - Nothing here changes the server, and all of it runs at background priority.
//! - The port answers from before the store is opened until the process exits, so that a long
//!   recovery, or a wait for other replicas, shows as alive and not ready.
//! - Work that a request starts runs to its end even if the client leaves, and only so much at once.

mod console;
mod health;
pub mod metrics;
mod reply;
mod socket;
mod turns;

use std::cell::OnceCell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::runtime;
use corestage_shards::signal::completion;
use hyper::header::{ALLOW, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};

use self::metrics::{Monitor, NamesrvProbe};
pub use self::reply::{Failure, Reply, reply};
use crate::broker::Broker;
use crate::logging::LIFECYCLE;
use crate::net::{self, BindError};
use crate::tasks::TaskGroup;

const PORT_KEY: &str = "metricsPromExporterPort";
const BACKLOG: u32 = 128;
/// Scrapes and console requests that are worked on at once. Health checks are not counted.
const JOBS_MAX: usize = 16;
const JOB_TIMEOUT: Duration = Duration::from_secs(20);

/// The port, open but not yet served.
pub struct Port {
    listener: runtime::Listener,
    address: SocketAddr,
}

impl Port {
    /// `None` if the port is 0, or is the default and cannot be had.
    pub fn bind(address: SocketAddr, is_configured: bool) -> Result<Option<Self>, BindError> {
        let listener = match (address.port(), is_configured) {
            (0, _) => return Ok(None),
            (_, true) => net::bind(address, BACKLOG, PORT_KEY)?,
            // One try: several brokers on a host are usual, and must not start late for it.
            (_, false) => match net::bind_once(address, BACKLOG) {
                Ok(listener) => listener.into(),
                Err(error) => {
                    tracing::warn!(
                        target: LIFECYCLE,
                        "running without metrics and the console: cannot listen on {address}: \
                         {error}; set {PORT_KEY} to a free port, or to 0 for none"
                    );
                    return Ok(None);
                }
            },
        };
        Ok(Some(Self { listener, address }))
    }

    pub fn try_clone(&self) -> std::io::Result<Self> {
        let (listener, address) = (self.listener.try_clone()?, self.address);
        Ok(Self { listener, address })
    }
}

/// What one port reports on.
pub struct Site {
    /// `None` on a name server of its own. Empty until the broker serves.
    broker: Option<OnceCell<Monitor>>,
    namesrv: Option<NamesrvProbe>,
    /// Why there is no broker yet.
    not_ready: &'static str,
    jobs: TaskGroup,
}

impl Site {
    /// Serves on this core, which must be the control core.
    pub fn for_broker(port: Port, namesrv: Option<NamesrvProbe>) -> Rc<Self> {
        let address = port.address;
        tracing::info!(target: LIFECYCLE, "console at http://{address}/, metrics at http://{address}/metrics");
        Self::serve(port, Some(OnceCell::new()), namesrv)
    }

    /// Serves the port until this is dropped, for a replica that cannot open its store before it has heard from its group.
    pub async fn wait_for_group<T>(port: Port) -> T {
        let site = Self {
            broker: Some(OnceCell::new()),
            namesrv: None,
            not_ready: "the broker is waiting for the other brokers of its group",
            jobs: TaskGroup::default(),
        };
        match socket::accept(port.listener, Rc::new(site)).await {}
    }

    pub fn for_namesrv(port: Port, namesrv: NamesrvProbe) -> Rc<Self> {
        tracing::info!(target: LIFECYCLE, "metrics at http://{}/metrics", port.address);
        Self::serve(port, None, Some(namesrv))
    }

    /// Call it once control has started and clients are served.
    pub fn broker_started(&self, broker: &Rc<Broker>) {
        if let Some(monitor) = &self.broker {
            monitor.get_or_init(|| Monitor::new(broker.own_admin()));
        }
    }

    fn serve(
        port: Port,
        broker: Option<OnceCell<Monitor>>,
        namesrv: Option<NamesrvProbe>,
    ) -> Rc<Self> {
        let site = Rc::new(Self {
            broker,
            namesrv,
            not_ready: "the broker is starting",
            jobs: TaskGroup::default(),
        });
        let accept = socket::accept(port.listener, site.clone());
        runtime::spawn_background(async { match accept.await {} });
        site
    }

    /// `Ok(None)` on a name server of its own.
    fn monitor(&self) -> Result<Option<&Monitor>, Failure> {
        let starting = || Failure::unavailable(self.not_ready);
        let broker = self.broker.as_ref();
        broker.map(|it| it.get().ok_or_else(starting)).transpose()
    }

    async fn answer(self: &Rc<Self>, peer: IpAddr, request: Parts) -> Reply {
        if !matches!(request.method, Method::GET | Method::HEAD) {
            let status = StatusCode::METHOD_NOT_ALLOWED;
            let mut reply = Failure::new(status, "this port is read-only").into_reply();
            let allowed = HeaderValue::from_static("GET, HEAD");
            reply.headers_mut().insert(ALLOW, allowed);
            return reply;
        }
        let answer = match request.uri.path() {
            "/healthz" => health::liveness(self).await,
            "/readyz" => health::readiness(self).await,
            "/staleness" => health::staleness(self).await,
            _ => self.start_job(peer, request).await,
        };
        answer.unwrap_or_else(Failure::into_reply)
    }

    async fn start_job(self: &Rc<Self>, peer: IpAddr, request: Parts) -> Result<Reply, Failure> {
        if self.jobs.running() == JOBS_MAX {
            return Err(Failure::unavailable("too many requests at once; try again"));
        }
        let (site, (done, answer)) = (self.clone(), completion());
        self.jobs
            .spawn_background(async move { done(site.job(peer, request).await) });
        let answer = runtime::timeout(JOB_TIMEOUT, answer).await;
        answer.unwrap_or_else(|| Err(Failure::unavailable("no answer in time; see /healthz")))
    }

    async fn job(&self, peer: IpAddr, request: Parts) -> Result<Reply, Failure> {
        match (request.uri.path(), self.monitor()?) {
            ("/metrics", monitor) => {
                let text = metrics::scrape(monitor, self.namesrv.as_ref()).await;
                Ok(reply(metrics::CONTENT_TYPE, text))
            }
            ("/turns", Some(monitor)) => turns::answer(&monitor.admin, request.uri.query()).await,
            (_, Some(monitor)) => {
                console::answer(monitor, peer, &request.headers, &request.uri).await
            }
            (_, None) => Err(Failure::not_found(
                "a name server has /metrics, /healthz and /readyz",
            )),
        }
    }
}
