//! The name server's requests. One that waits for the disk or a helper thread pauses its own
//! connection, so each peer's requests take effect in the order in which it sent them.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use corestage_shards::runtime;
use corestage_shards::signal::Semaphore;
use smol_str::SmolStr;

use super::kv::KvConfig;
use super::routes::{Registration, RouteTable};
use crate::config::NamesrvConfig;
use crate::model::names::ORDER_TOPIC_NAMESPACE;
use crate::model::{DataVersion, Perm, TopicConfig, Version, excerpt, limits};
use crate::net::{Connection, Flow, Responder, Service, has_long_body, read_body};
use crate::protocol::body::{
    RegisterBrokerBody, STORE_ID_FIELD, ZONE_MODE_FIELD, ZONE_NAME_FIELD, register_body_crc,
};
use crate::protocol::{Frame, Refusal, RequestCode, Response, ResponseCode};
use crate::{json, steps, thread};

type Answer = Result<Response, Refusal>;

pub struct NamesrvService {
    pub routes: RefCell<RouteTable>,
    kv: KvConfig,
    config: RefCell<NamesrvConfig>,
    reconfiguring: Semaphore,
    /// One large registration at a time bounds their memory, and leaves helper threads for others.
    decoding: Semaphore,
    /// A registration's topics are put in steps, and no other may come between them.
    registering: Semaphore,
    /// One list of topics at a time bounds their memory.
    listing: Semaphore,
}

impl Service for NamesrvService {
    fn handle(self: &Rc<Self>, request: Frame, responder: Responder) -> Flow {
        let this = self.clone();
        match request.request_code() {
            RequestCode::REGISTER_BROKER => Flow::pause(async move {
                let answer = this.register(request, responder.connection()).await;
                responder.send(answer);
            }),
            RequestCode::PUT_KV_CONFIG | RequestCode::DELETE_KV_CONFIG => {
                Flow::pause(async move { responder.send(this.change_kv(&request).await) })
            }
            // The rest of a registration that is under way would undo these.
            RequestCode::WIPE_WRITE_PERM_OF_BROKER
            | RequestCode::ADD_WRITE_PERM_OF_BROKER
            | RequestCode::DELETE_TOPIC_IN_NAMESRV => Flow::pause(async move {
                let _turn = this.registering.acquire().await;
                responder.send(this.answer(&request));
            }),
            RequestCode::UPDATE_NAMESRV_CONFIG => {
                Flow::pause(async move { responder.send(this.update_config(&request).await) })
            }
            RequestCode::QUERY_DATA_VERSION => {
                Flow::pause(async move { responder.send(this.check_version(&request).await) })
            }
            RequestCode::GET_ALL_TOPIC_LIST_FROM_NAMESERVER
            | RequestCode::GET_TOPICS_BY_CLUSTER
            | RequestCode::GET_UNIT_TOPIC_LIST
            | RequestCode::GET_HAS_UNIT_SUB_TOPIC_LIST
            | RequestCode::GET_HAS_UNIT_SUB_UNUNIT_TOPIC_LIST => {
                Flow::pause(async move { responder.send(this.list_topics(&request).await) })
            }
            _ => {
                responder.send(self.answer(&request));
                Flow::Continue
            }
        }
    }

    fn closed(self: &Rc<Self>, connection: &Rc<Connection>) {
        self.routes.borrow_mut().connection_closed(connection.id());
    }
}

impl NamesrvService {
    pub fn new(config: NamesrvConfig, kv: KvConfig) -> Self {
        Self {
            routes: RefCell::default(),
            kv,
            config: RefCell::new(config),
            reconfiguring: Semaphore::new(1),
            decoding: Semaphore::new(1),
            registering: Semaphore::new(1),
            listing: Semaphore::new(1),
        }
    }

    /// Everything that needs no waiting.
    fn answer(&self, request: &Frame) -> Answer {
        let text = |key| request.required::<Cow<'_, str>>(key);
        let routes = &mut *self.routes.borrow_mut();
        let ok = Response::success();
        Ok(match request.request_code() {
            RequestCode::GET_ROUTEINFO_BY_TOPIC => self.route(routes, request)?,
            RequestCode::GET_BROKER_CLUSTER_INFO => ok.json_body(&routes.cluster_info()),
            RequestCode::UNREGISTER_BROKER => {
                routes.unregister(&text("brokerName")?, &text("brokerAddr")?);
                ok
            }
            RequestCode::WIPE_WRITE_PERM_OF_BROKER => {
                let count =
                    routes.change_perms(&text("brokerName")?, |perm| perm.without(Perm::WRITE));
                ok.field("wipeTopicCount", count)
            }
            RequestCode::ADD_WRITE_PERM_OF_BROKER => ok.field(
                "addTopicCount",
                routes.change_perms(&text("brokerName")?, |_| Perm::READ_WRITE),
            ),
            RequestCode::DELETE_TOPIC_IN_NAMESRV => {
                let cluster = request
                    .optional::<String>("clusterName")?
                    .filter(|name| !name.is_empty());
                routes.delete_topic(&text("topic")?, cluster.as_deref());
                ok
            }
            RequestCode::GET_SYSTEM_TOPIC_LIST_FROM_NS => ok.json_body(&routes.system_topics()),
            RequestCode::GET_KV_CONFIG => {
                let (namespace, key) = (text("namespace")?, text("key")?);
                let missing = || not_in_kv(&format!("key {key} in namespace {namespace}"));
                ok.field("value", self.kv.get(&namespace, &key).ok_or_else(missing)?)
            }
            RequestCode::GET_KVLIST_BY_NAMESPACE => {
                let namespace = text("namespace")?;
                let table = self.kv.namespace(&namespace);
                ok.body(table.ok_or_else(|| not_in_kv(&format!("namespace {namespace}")))?)
            }
            RequestCode::GET_NAMESRV_CONFIG => ok.body(self.config.borrow().render()),
            code => return Err(Refusal::unsupported(code)),
        })
    }

    fn route(&self, routes: &RouteTable, request: &Frame) -> Answer {
        let topic: Cow<'_, str> = request.required("topic")?;
        let mut route = routes.route(&topic).ok_or_else(|| {
            // Operators search for these words, and some applications match them.
            let remark = format!(
                "No topic route info in name server for the topic: {}",
                excerpt(&topic)
            );
            Refusal::new(ResponseCode::TOPIC_NOT_EXIST, remark)
        })?;
        if self.config.borrow().order_message_enable {
            route.order_topic_conf = self.kv.get(ORDER_TOPIC_NAMESPACE, &topic);
        }
        if let Some(zone) = zone_of(request)?
            && request.optional(ZONE_MODE_FIELD)? == Some(true)
        {
            route.keep_zone(&zone);
        }
        // Go clients up to 2.1.1 read every quoted broker id as 0, and take a slave for the master.
        let standard = request.version() >= Version::V4_9_4
            || request.optional("acceptStandardJsonOnly")? == Some(true);
        let body = if standard {
            json::to_vec_standard(&route)
        } else {
            json::to_vec(&route)
        };
        Ok(Response::success().body(body))
    }

    async fn check_version(&self, request: &Frame) -> Answer {
        let claimed: DataVersion = read_body(request).await?;
        let (address, ok) = (
            request.required::<Cow<'_, str>>("brokerAddr")?,
            Response::success(),
        );
        let known = self
            .routes
            .borrow_mut()
            .check_version(&address, claimed, Instant::now());
        Ok(match known {
            Some(known) => ok.field("changed", known != claimed).json_body(&known),
            None => ok.field("changed", true),
        })
    }

    async fn list_topics(&self, request: &Frame) -> Answer {
        const UNIT: i32 = TopicConfig::UNIT;
        const SUBSCRIBED: i32 = TopicConfig::UNIT_SUBSCRIBED;
        // The bits of `topicSysFlag` that a topic must have, and those that it must not.
        let (cluster, set, clear): (Option<SmolStr>, _, _) = match request.request_code() {
            RequestCode::GET_TOPICS_BY_CLUSTER => (Some(request.required("cluster")?), 0, 0),
            RequestCode::GET_UNIT_TOPIC_LIST => (None, UNIT, 0),
            RequestCode::GET_HAS_UNIT_SUB_TOPIC_LIST => (None, SUBSCRIBED, 0),
            RequestCode::GET_HAS_UNIT_SUB_UNUNIT_TOPIC_LIST => (None, SUBSCRIBED, UNIT),
            _ => (None, 0, 0),
        };
        let _turn = self.listing.acquire().await;
        let wanted = |flag| flag & (set | clear) == set;
        let topics = RouteTable::topics(&self.routes, cluster.as_deref(), wanted).await;
        let body = thread::run(move || Ok(json::to_vec(&BTreeMap::from([("topicList", topics)]))));
        Ok(Response::success().body(body.await.map_err(Refusal::system_error)?))
    }

    async fn register(&self, request: Frame, connection: &Connection) -> Answer {
        // A few compressed kilobytes can hold megabytes.
        let is_large = has_long_body(&request) || request.optional("compressed")? == Some(true);
        let (registration, _decoding) = match is_large {
            false => (decode_registration(&request)?, None),
            true => {
                let turn = self.decoding.acquire().await;
                (
                    runtime::blocking(move || decode_registration(&request)).await?,
                    Some(turn),
                )
            }
        };
        let (_turn, broker) = (self.registering.acquire().await, registration.name.clone());
        let accepted =
            self.routes
                .borrow_mut()
                .register(registration, connection.id(), Instant::now());
        let accepted = accepted.map_err(Refusal::system_error)?;
        let put = |(name, topic)| self.routes.borrow_mut().put_topic(&broker, name, &topic);
        steps::each(accepted.topics, put).await;
        let mut response = Response::success();
        if let Some([for_clients, for_slaves]) = accepted.master {
            response = response
                .field("masterAddr", for_clients)
                .field("haServerAddr", for_slaves);
        }
        Ok(match self.kv.namespace(ORDER_TOPIC_NAMESPACE) {
            Some(order_topics) => response.body(order_topics),
            None => response,
        })
    }

    async fn change_kv(&self, request: &Frame) -> Answer {
        let (namespace, key) = (request.required("namespace")?, request.required("key")?);
        let is_put = request.request_code() == RequestCode::PUT_KV_CONFIG;
        let value = is_put.then(|| request.required("value")).transpose()?;
        self.kv
            .set(namespace, key, value)
            .await
            .map_err(Refusal::system_error)?;
        Ok(Response::success())
    }

    async fn update_config(&self, request: &Frame) -> Answer {
        let _turn = self.reconfiguring.acquire().await;
        limits::check_list_text(request.body().len()).map_err(Refusal::system_error)?;
        let (config, changes) = (self.config.borrow().clone(), request.body().to_vec());
        let changed = runtime::blocking(move || config.with_tunables(&changes)).await;
        let changed = changed.map_err(Refusal::system_error)?;
        let saved = runtime::blocking(move || changed.save_overrides().map(|()| changed)).await;
        self.config.replace(saved.map_err(Refusal::system_error)?);
        Ok(Response::success())
    }
}

fn not_in_kv(what: &str) -> Refusal {
    Refusal::new(
        ResponseCode::QUERY_NOT_FOUND,
        format_args!("the KV config has no {}", excerpt(what)),
    )
}

fn zone_of(request: &Frame) -> Result<Option<SmolStr>, Refusal> {
    let zone: Option<SmolStr> = request.optional(ZONE_NAME_FIELD)?;
    Ok(zone.filter(|zone| !zone.trim().is_empty()))
}

fn decode_registration(request: &Frame) -> Result<Registration, Refusal> {
    // Only such a broker sends a `heartbeatTimeoutMillis` of its own, too.
    if request.optional("enableActingMaster")? == Some(true) {
        return Err(Refusal::system_error(
            "this name server lets no slave act as master (enableActingMaster); set enableSlaveActingMaster=false on the broker",
        ));
    }
    let bytes = request.body();
    let crc: i32 = request.optional("bodyCrc32")?.unwrap_or(0);
    if crc != 0 && crc != register_body_crc(bytes) {
        return Err(Refusal::system_error(
            "the registration's body does not match its bodyCrc32",
        ));
    }
    let body = if bytes.is_empty() {
        RegisterBrokerBody::default()
    } else if request.version() < Version::V3_0_11 {
        RegisterBrokerBody {
            topics: json::from_peer(bytes)?,
            filter_server_list: Vec::new(),
        }
    } else {
        RegisterBrokerBody::decode(bytes, request.optional("compressed")? == Some(true))?
    };
    Ok(Registration {
        cluster: request.required("clusterName")?,
        name: request.required("brokerName")?,
        id: request.required("brokerId")?,
        address: request.required("brokerAddr")?,
        ha_address: request
            .optional::<SmolStr>("haServerAddr")?
            .unwrap_or_default(),
        store: request
            .optional::<i64>(STORE_ID_FIELD)?
            .map(i64::cast_unsigned),
        zone: zone_of(request)?,
        body,
    })
}
