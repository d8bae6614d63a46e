//! The two ends of a registration: a broker that is only its topics, and name servers to watch.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::rc::Rc;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use bytes::BytesMut;
use corestage::config::{BrokerConfig, Sources};
use corestage::model::TopicConfig;
use corestage::net::blocking::Client;
use corestage::protocol::body::{KvTable, QueueData, RegisterBrokerBody, TopicRouteData};
use corestage::protocol::{Frame, Reply, Request, RequestCode, Response};
use corestage::registration::{Registration, TopicSource};
use corestage_shards::runtime;
use futures_channel::mpsc::{UnboundedSender, unbounded};
use futures_lite::StreamExt;
use smol_str::SmolStr;

use crate::common::PATIENCE;

pub fn config(name_servers: &[SocketAddr], settings: &[&str]) -> BrokerConfig {
    let list: Vec<_> = name_servers.iter().map(SocketAddr::to_string).collect();
    let fixed = [
        "brokerName=broker-a",
        "brokerIP1=127.0.0.1",
        "registerBrokerTimeoutMills=600000",
    ];
    let sources = Sources {
        namesrv_addr_flag: Some(list.join(";")),
        assignments: fixed
            .iter()
            .chain(settings)
            .map(|&text| text.into())
            .collect(),
        ..Sources::default()
    };
    sources.load_broker().unwrap().config
}

#[derive(Clone, Default)]
pub struct Topics {
    table: Arc<Mutex<BTreeMap<SmolStr, TopicConfig>>>,
    pub order: Arc<Mutex<Option<KvTable>>>,
}

impl Topics {
    fn put(&self, name: &str, queues: u32) {
        let topic = TopicConfig::new(name, queues);
        self.table.lock().unwrap().insert(name.into(), topic);
    }
}

impl TopicSource for Topics {
    fn topic_names(&self, after: Option<&str>, count: usize) -> Vec<SmolStr> {
        let table = self.table.lock().unwrap();
        let rest = table.keys().skip_while(|name| Some(name.as_str()) <= after);
        rest.take(count).cloned().collect()
    }

    fn topic(&self, name: &str) -> Option<TopicConfig> {
        self.table.lock().unwrap().get(name).cloned()
    }

    fn order_topics_received(&self, table: KvTable) {
        *self.order.lock().unwrap() = Some(table);
    }
}

enum Order {
    Change(Vec<String>),
    Configure(Arc<BrokerConfig>),
    Stop,
}

/// A [`Registration`] on an executor of its own. Each method returns when that has done its part.
pub struct Broker {
    pub topics: Topics,
    orders: UnboundedSender<Order>,
    done: mpsc::Receiver<()>,
}

impl Broker {
    /// Each topic has four queues.
    pub fn start(config: BrokerConfig, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let topics = Topics::default();
        names
            .into_iter()
            .for_each(|name| topics.put(name.as_ref(), 4));
        let (orders, mut inbox) = unbounded();
        let (report, done) = mpsc::channel();
        let source = topics.clone();
        let main = async move || {
            let registration = Registration::new(Arc::new(config), Default::default());
            registration.start(Rc::new(source)).await;
            report.send(()).unwrap();
            while let Some(order) = inbox.next().await {
                match order {
                    Order::Change(names) => {
                        names
                            .iter()
                            .for_each(|name| registration.topic_changed(name));
                        registration.settled().await;
                    }
                    Order::Configure(config) => registration.config_changed(config),
                    Order::Stop => registration.stop().await,
                }
                report.send(()).unwrap();
            }
            registration.stop().await;
        };
        runtime::launch("broker", None, main).unwrap();
        done.recv_timeout(PATIENCE).unwrap();
        Self {
            topics,
            orders,
            done,
        }
    }

    pub fn put_topics(&self, names: &[&str], queues: u32) {
        names.iter().for_each(|name| self.topics.put(name, queues));
        self.carry_out(Order::Change(
            names.iter().map(|&name| name.into()).collect(),
        ));
    }

    pub fn configure(&self, config: BrokerConfig) {
        self.carry_out(Order::Configure(Arc::new(config)));
    }

    pub fn stop(&self) {
        self.carry_out(Order::Stop);
    }

    fn carry_out(&self, order: Order) {
        self.orders.unbounded_send(order).unwrap();
        self.done.recv_timeout(PATIENCE).unwrap();
    }
}

pub fn ask(name_server: SocketAddr, request: Request) -> Frame {
    let mut client = Client::connect(name_server, PATIENCE).unwrap();
    client.call(&request).unwrap()
}

pub fn route(name_server: SocketAddr, topic: &str) -> Option<QueueData> {
    let request = Request::new(RequestCode::GET_ROUTEINFO_BY_TOPIC).field("topic", topic);
    let reply = ask(name_server, request).success().ok()?;
    reply
        .json_body::<TopicRouteData>()
        .unwrap()
        .queue_datas
        .pop()
}

/// A name server that says yes to everything, and shows what it was asked.
pub struct Recorder {
    pub address: SocketAddr,
    requests: mpsc::Receiver<Frame>,
}

impl Recorder {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (record, requests) = mpsc::channel();
        thread::spawn(move || Self::answer(listener.accept().ok()?.0, &record));
        Self { address, requests }
    }

    fn answer(mut stream: TcpStream, record: &mpsc::Sender<Frame>) -> Option<()> {
        let (mut input, mut buffer) = (BytesMut::new(), [0; 4096]);
        loop {
            let bytes = stream.read(&mut buffer).ok().filter(|&bytes| bytes > 0)?;
            input.extend_from_slice(&buffer[..bytes]);
            while let Some(request) = Frame::decode(&mut input).unwrap() {
                let mut reply = Vec::new();
                let response = Response::success().field("changed", false);
                response.encode(request.reply_to()?, &mut reply);
                record.send(request).ok()?;
                stream.write_all(&reply).ok()?;
            }
        }
    }

    #[track_caller]
    pub fn expect(&self, code: RequestCode) -> Frame {
        let request = self.requests.recv_timeout(PATIENCE).unwrap();
        assert_eq!(request.request_code(), code);
        request
    }

    #[track_caller]
    pub fn expect_registration(&self) -> RegisterBrokerBody {
        let request = self.expect(RequestCode::REGISTER_BROKER);
        RegisterBrokerBody::decode(request.body(), request.required("compressed").unwrap()).unwrap()
    }
}

/// Serves `list` over HTTP at `/rocketmq/nsaddr`.
pub fn address_server(list: Arc<Mutex<String>>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut request = [0; 1024];
            if stream.read(&mut request).is_ok()
                && request.starts_with(b"GET /rocketmq/nsaddr HTTP/")
            {
                let _ = write!(stream, "HTTP/1.1 200 OK\r\n\r\n{}\n", list.lock().unwrap());
            }
        }
    });
    address
}
