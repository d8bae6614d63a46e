//! The conversation with one name server.
//!
//! - A name server applies a registration only if its data version differs from the one before.
//!   Each request that carries news therefore gets a new version, and a repeat keeps the old one,
//!   which leaves a `wipeWritePerm` in force until a topic changes.
//! - Name servers merge, so a large table goes in many small requests, with changes between them.
//! - Any failure ends the connection, and a new connection starts with every topic.

use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corestage_shards::{Timestamp, runtime};
use futures_lite::future::or;
use smol_str::SmolStr;

use super::link::{Link, Phase};
use super::{CHANGE_WAIT, Registration, TopicSource};
use crate::json;
use crate::model::{DataVersion, MASTER_ID, Perm, names};
use crate::net::{CallError, Client};
use crate::protocol::body::{
    GRPC_PORT_PREFIX, RegisterBrokerBody, STORE_ID_FIELD, ZONE_NAME_FIELD, register_body_crc,
};
use crate::protocol::{FieldError, Frame, Refusal, Request, RequestCode};

/// Keeps a request far below the frame limit, and its encoding to about a millisecond.
const TOPICS_PER_REQUEST: usize = 1000;
const PERIOD_MIN: Duration = Duration::from_secs(10);
const PERIOD_MAX: Duration = Duration::from_secs(60);
/// Of a name server that has answered before, to a broker that reminds it each second.
const SILENCE_MAX: Duration = Duration::from_secs(4);
const SUCCESSOR_CHECK_PERIOD: Duration = Duration::from_millis(50);
const RETRY_PAUSE_MIN: Duration = Duration::from_millis(25);
const RETRY_PAUSE_MAX: Duration = Duration::from_millis(500);
/// A connection that is refused costs nothing to try again; a table that is refused does.
const REFUSAL_PAUSE: Duration = Duration::from_secs(5);

const _: () =
    assert!(TOPICS_PER_REQUEST * 16 * names::TOPIC_BYTES_MAX < crate::protocol::FRAME_BYTES_MAX);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("it answered {0}")]
    Refused(#[from] Refusal),
    #[error("its answer is malformed: {0}")]
    Field(#[from] FieldError),
}

/// Keeps the link's name server up to date until the link is closed, and then unregisters.
pub(super) async fn run(owner: Rc<Registration>, link: Rc<Link>, source: Rc<dyn TopicSource>) {
    let mut session = Session {
        owner,
        link: link.clone(),
        source,
        connection: None,
        version: DataVersion::default(),
        changed_since_full_round: false,
    };
    let closing = link.work.until(|| link.is_closing.get());
    or(session.keep_registered(), closing).await;
    session.unregister().await;
    session.enter(Phase::Ended);
}

/// A broker id and an address.
type Place = (i64, String);

struct Session {
    owner: Rc<Registration>,
    link: Rc<Link>,
    source: Rc<dyn TopicSource>,
    connection: Option<Client>,
    /// The version that was sent last.
    version: DataVersion,
    changed_since_full_round: bool,
}

impl Session {
    async fn keep_registered(&mut self) {
        let mut pause = RETRY_PAUSE_MIN;
        loop {
            let started = Instant::now();
            let Err(failure) = self.connect_and_follow().await;
            self.connection = None;
            if self.enter(Phase::Down) != Phase::Down {
                let address = &self.link.address;
                tracing::warn!(
                    "not registered with the name server {address}: {failure}; retrying"
                );
            }
            pause = match failure {
                Failure::Refused(_) | Failure::Field(_) => REFUSAL_PAUSE,
                _ if started.elapsed() > PERIOD_MIN => RETRY_PAUSE_MIN,
                _ => (pause * 2).min(RETRY_PAUSE_MAX),
            };
            runtime::sleep(pause).await;
        }
    }

    async fn connect_and_follow(&mut self) -> Result<Infallible, Failure> {
        let config = self.owner.config();
        let timeout = config.register_broker_timeout;
        self.connection = Some(Client::dial(&self.link.address, timeout, &self.owner.tls).await?);
        self.link.changed.replace(Some(Default::default()));
        self.send_everything().await?;
        self.enter(Phase::Registered);
        tracing::info!("registered with the name server {}", self.link.address);

        let mut renewed = Instant::now();
        loop {
            let period = self.owner.config().register_name_server_period;
            let until_renewal = period
                .clamp(PERIOD_MIN, PERIOD_MAX)
                .saturating_sub(renewed.elapsed());
            if until_renewal.is_zero() {
                self.renew().await?;
                renewed = Instant::now();
            } else if let Some(woken) = runtime::timeout(until_renewal, self.idle()).await {
                woken?;
                if self.link.wants_everything.take() {
                    self.send_everything().await?;
                }
                if self.link.wants_reminder.take() {
                    self.remind().await?;
                }
                self.send_changes().await?;
            }
        }
    }

    async fn remind(&mut self) -> Result<(), Failure> {
        match self.name_server_is_outdated().await? {
            true => self.send_everything().await,
            false => self.register(&[]).await.map(drop),
        }
    }

    /// Those for one request.
    fn topic_names(&self, after: Option<&str>) -> Vec<SmolStr> {
        match self.owner.broker_id.get() {
            MASTER_ID => self.source.topic_names(after, TOPICS_PER_REQUEST),
            _ => Vec::new(),
        }
    }

    async fn idle(&self) -> Result<(), Failure> {
        let connection = self.connection.as_ref().ok_or(CallError::Closed)?;
        let closed = async {
            connection.closed().await;
            Err(CallError::Closed.into())
        };
        let work = async {
            self.link.work.until(|| self.link.has_work()).await;
            Ok(())
        };
        or(closed, work).await
    }

    async fn renew(&mut self) -> Result<(), Failure> {
        if self.changed_since_full_round || self.name_server_is_outdated().await? {
            self.send_everything().await?;
        } else if self.owner.config().force_register {
            // The name server ignores topics under a version that it has, so one request will do.
            let reply = self.register(&self.topic_names(None)).await?;
            self.pass_on_order_topics(&reply);
        }
        Ok(())
    }

    async fn name_server_is_outdated(&self) -> Result<bool, Failure> {
        self.await_successor().await?;
        self.is_outdated_at(self.place()).await
    }

    async fn is_outdated_at(&self, place: Place) -> Result<bool, Failure> {
        let query = self.request(RequestCode::QUERY_DATA_VERSION, place);
        let reply = self.call(query.json_body(&self.version)).await?;
        Ok(reply.required("changed")?)
    }

    async fn await_successor(&self) -> Result<(), Failure> {
        let (until, place) = (
            &self.link.awaits_successor_until,
            (MASTER_ID, self.owner.config().master_addr()),
        );
        while let Some(deadline) = until.get() {
            if Instant::now() >= deadline || self.is_outdated_at(place.clone()).await? {
                until.update(|it| it.filter(|&it| it != deadline));
            } else {
                runtime::sleep(SUCCESSOR_CHECK_PERIOD).await;
            }
        }
        Ok(())
    }

    async fn send_everything(&mut self) -> Result<(), Failure> {
        self.changed_since_full_round = false;
        let mut part = self.topic_names(None);
        // Even a broker without topics registers.
        let mut reply = self.register_news(&part).await?;
        while let Some(last) = part.pop() {
            part = self.topic_names(Some(&last));
            if !part.is_empty() {
                self.send_changes().await?;
                reply = self.register_news(&part).await?;
            }
        }
        self.pass_on_order_topics(&reply);
        self.send_changes().await
    }

    async fn send_changes(&mut self) -> Result<(), Failure> {
        let changes = self.owner.changes.get();
        let mut changed = self.link.take_changed().into_iter();
        while changed.len() > 0 {
            let part = Vec::from_iter(changed.by_ref().take(TOPICS_PER_REQUEST));
            self.changed_since_full_round = true;
            self.register_news(&part).await?;
        }
        self.link.acknowledged.set(changes);
        self.owner.progress.notify();
        Ok(())
    }

    async fn register_news(&mut self, names: &[SmolStr]) -> Result<Frame, Failure> {
        self.await_successor().await?;
        self.version = self.version.next(Timestamp::now().0);
        self.register(names).await
    }

    async fn register(&self, names: &[SmolStr]) -> Result<Frame, Failure> {
        self.await_successor().await?;
        let (place, own) = (self.place(), self.own_place());
        // Consumers then send it their heartbeats directly too, and so stay members when the stable address moves them.
        let has_two = place.1 != own.1;
        let reply = self.register_at(place, names).await?;
        if has_two {
            self.register_at(own, &[]).await?;
        }
        Ok(reply)
    }

    /// The id and the address that say what this broker is now.
    fn place(&self) -> Place {
        match self.owner.broker_id.get() {
            MASTER_ID => (MASTER_ID, self.owner.config().master_addr()),
            _ => self.own_place(),
        }
    }

    fn own_place(&self) -> Place {
        let config = self.owner.config();
        (config.broker_id, config.advertised_addr())
    }

    async fn register_at(&self, place: Place, names: &[SmolStr]) -> Result<Frame, Failure> {
        let config = self.owner.config();
        let broker_perm = Perm(config.broker_permission);
        let mut body = RegisterBrokerBody::default();
        body.topics.data_version = self.version;
        if let port @ 1.. = config.grpc_server_port {
            (body.filter_server_list).push(format!("{GRPC_PORT_PREFIX}{port}"));
        }
        for mut topic in names.iter().filter_map(|name| self.source.topic(name)) {
            // No route carries them.
            topic.attributes.clear();
            if !broker_perm.contains(Perm::READ_WRITE) {
                topic.perm = broker_perm;
            }
            let table = &mut body.topics.topic_config_table;
            table.insert(topic.topic_name.clone(), topic);
        }
        let body = body.encode(config.compressed_register);
        let replication_addr = config.advertised_replication_addr().unwrap_or_default();
        let request = self
            .request(RequestCode::REGISTER_BROKER, place)
            .field("haServerAddr", replication_addr.as_str())
            .optional_field(ZONE_NAME_FIELD, self.owner.zone.as_deref())
            .optional_field(
                STORE_ID_FIELD,
                self.owner.store.get().map(|it| it.0.cast_signed()),
            )
            .field("compressed", config.compressed_register)
            .field("bodyCrc32", register_body_crc(&body));
        let reply = self.call(request.body(body)).await?;
        let master: Option<String> = reply.optional("haServerAddr")?;
        if master.as_ref().is_some_and(|address| !address.is_empty()) {
            self.owner.master.replace(master);
        }
        Ok(reply)
    }

    fn pass_on_order_topics(&self, reply: &Frame) {
        if reply.body().is_empty() || !self.owner.is_source_of_order_topics(&self.link) {
            return;
        }
        match json::from_slice(reply.body()) {
            Ok(table) => self.source.order_topics_received(table),
            Err(error) => tracing::warn!(
                "ignoring the order topics of the name server {}: {error}",
                self.link.address
            ),
        }
    }

    /// If this fails, the closed connection tells the name server the same.
    async fn unregister(&mut self) {
        drop(self.await_successor().await);
        // A stable address may be the next master's by now.
        let (place, own) = (self.place(), self.own_place());
        let request = self.request(
            RequestCode::UNREGISTER_BROKER,
            if place.1 == own.1 { place } else { own },
        );
        if self.call(request).await.is_ok() {
            tracing::info!("unregistered from the name server {}", self.link.address);
        }
        self.connection = None;
    }

    fn request(&self, code: RequestCode, (id, address): Place) -> Request {
        let config = self.owner.config();
        Request::new(code)
            .field("clusterName", config.broker_cluster_name.as_str())
            .field("brokerName", config.broker_name.as_str())
            .field("brokerId", id)
            .field("brokerAddr", address.as_str())
    }

    async fn call(&self, request: Request) -> Result<Frame, Failure> {
        let timeout = self.owner.config().register_broker_timeout;
        let connection = self.connection.as_ref().ok_or(CallError::Closed)?;
        let started = Instant::now();
        let reply = connection.call(&request, timeout).await?.success()?;
        self.link
            .silent_from
            .set(Some(Instant::now() + SILENCE_MAX));
        self.link.is_prompt.set(started.elapsed() < CHANGE_WAIT);
        Ok(reply)
    }

    /// Returns the phase before.
    fn enter(&self, phase: Phase) -> Phase {
        if matches!(phase, Phase::Down | Phase::Ended) {
            self.link.changed.replace(None);
            self.link.is_prompt.set(false);
        }
        self.owner.progress.notify();
        self.link.phase.replace(phase)
    }
}
