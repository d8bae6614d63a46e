//! The name server as brokers, clients and admin tools see it.

mod common;

use common::{Node, PATIENCE, wait_until};
use corestage::model::{DataVersion, Perm, TopicConfig};
use corestage::net::blocking::{Client, Error};
use corestage::protocol::body::{
    ClusterInfo, KvTable, RegisterBrokerBody, TopicList, TopicRouteData, register_body_crc,
};
use corestage::protocol::{Frame, Request, RequestCode as Code, ResponseCode};
use rustix::process::{Resource, Rlimit, prlimit};

fn connect(node: &Node) -> Client {
    Client::connect(node.namesrv_addr(), PATIENCE).unwrap()
}

fn version(counter: i64) -> DataVersion {
    DataVersion {
        counter,
        timestamp: 1,
    }
}

fn body(counter: i64, topics: impl IntoIterator<Item = TopicConfig>) -> RegisterBrokerBody {
    let mut body = RegisterBrokerBody::default();
    body.topics.data_version = version(counter);
    body.topics.topic_config_table = topics
        .into_iter()
        .map(|topic| (topic.topic_name.clone(), topic))
        .collect();
    body
}

/// Speaks for a broker. Nothing ever dials its address.
struct Broker {
    link: Client,
    cluster: &'static str,
    name: &'static str,
    id: i64,
    port: u16,
}

impl Broker {
    fn new(node: &Node, name: &'static str, id: i64, port: u16) -> Self {
        Self {
            link: connect(node),
            cluster: "East",
            name,
            id,
            port,
        }
    }

    fn request(&self, code: Code) -> Request {
        Request::new(code)
            .field("clusterName", self.cluster)
            .field("brokerName", self.name)
            .field("brokerId", self.id)
            .field("brokerAddr", format!("127.0.0.1:{}", self.port))
            .field("haServerAddr", format!("127.0.0.1:{}", self.port + 1))
    }

    fn registration(&self, body: &RegisterBrokerBody, compressed: bool) -> Request {
        let bytes = body.encode(compressed);
        let request = self
            .request(Code::REGISTER_BROKER)
            .field("compressed", compressed);
        request
            .field("bodyCrc32", register_body_crc(&bytes))
            .body(bytes)
    }

    fn register(&mut self, counter: i64, topics: &[&str]) -> Frame {
        let body = body(
            counter,
            topics.iter().map(|name| TopicConfig::new(*name, 4)),
        );
        self.link.call_ok(&self.registration(&body, false)).unwrap()
    }

    fn unregister(&mut self) {
        self.link
            .call_ok(&self.request(Code::UNREGISTER_BROKER))
            .unwrap();
    }

    fn query_version(&mut self, counter: i64) -> Frame {
        self.link
            .call_ok(
                &self
                    .request(Code::QUERY_DATA_VERSION)
                    .json_body(&version(counter)),
            )
            .unwrap()
    }
}

fn route(client: &mut Client, topic: &str) -> Option<TopicRouteData> {
    let reply = client
        .call(&Request::new(Code::GET_ROUTEINFO_BY_TOPIC).field("topic", topic))
        .unwrap();
    (reply.response_code() != ResponseCode::TOPIC_NOT_EXIST)
        .then(|| reply.success().unwrap().json_body().unwrap())
}

/// A route in short: `name id=address` for each broker.
fn brokers(client: &mut Client, topic: &str) -> Vec<String> {
    let groups = route(client, topic).unwrap_or_default().broker_datas;
    let lines = groups.iter().flat_map(|group| {
        group
            .broker_addrs
            .iter()
            .map(|(id, address)| format!("{} {id}={address}", group.broker_name))
    });
    lines.collect()
}

fn list(client: &mut Client, request: Request) -> TopicList {
    client.call_ok(&request).unwrap().json_body().unwrap()
}

fn kv(code: Code, namespace: &str, key: &str) -> Request {
    Request::new(code)
        .field("namespace", namespace)
        .field("key", key)
}

fn code_of(client: &mut Client, request: Request) -> ResponseCode {
    client.call(&request).unwrap().response_code()
}

#[test]
fn a_route_is_written_as_each_client_version_needs_it() {
    let node = Node::namesrv().start();
    let (mut master, mut client) = (Broker::new(&node, "a", 0, 10), connect(&node));
    master.register(1, &["T"]);
    for (version, extra, key) in [
        (401, "", r#""0""#),
        (317, "", "0"),
        (317, r#","acceptStandardJsonOnly":"true""#, r#""0""#),
    ] {
        let header =
            format!(r#"{{"code":105,"version":{version},"extFields":{{"topic":"T"{extra}}}}}"#);
        let length = header.len() as u32;
        client
            .send_bytes(
                &[
                    &(length + 4).to_be_bytes(),
                    &length.to_be_bytes(),
                    header.as_bytes(),
                ]
                .concat(),
            )
            .unwrap();
        let expected = concat!(
            r#"{"brokerDatas":[{"brokerAddrs":{KEY:"127.0.0.1:10"},"brokerName":"a","cluster":"East"}],"#,
            r#""filterServerTable":{},"queueDatas":[{"brokerName":"a","perm":6,"readQueueNums":4,"#,
            r#""topicSysFlag":0,"writeQueueNums":4}]}"#
        );
        assert_eq!(
            str::from_utf8(client.receive().unwrap().body()).unwrap(),
            expected.replace("KEY", key)
        );
    }
}

#[test]
fn a_slave_learns_its_master_and_keeps_the_topics_alive_without_it() {
    let node = Node::namesrv().start();
    let (mut master, mut slave, mut client) = (
        Broker::new(&node, "a", 0, 10),
        Broker::new(&node, "a", 1, 20),
        connect(&node),
    );
    assert!(
        slave
            .register(1, &["OnlyOnSlave"])
            .field("masterAddr")
            .is_none()
    );
    master.register(1, &["T"]);
    let reply = slave.register(1, &[]);
    assert_eq!(
        ["masterAddr", "haServerAddr"].map(|key| reply.required::<String>(key).unwrap()),
        ["127.0.0.1:10", "127.0.0.1:11"]
    );
    assert_eq!(
        brokers(&mut client, "T"),
        ["a 0=127.0.0.1:10", "a 1=127.0.0.1:20"]
    );
    assert_eq!(route(&mut client, "OnlyOnSlave"), None);

    drop(master);
    wait_until("the master to leave", || {
        brokers(&mut client, "T") == ["a 1=127.0.0.1:20"]
    });
    slave.id = 0;
    slave.register(1, &["U"]);
    assert_eq!(
        [brokers(&mut client, "T"), brokers(&mut client, "U")],
        [["a 0=127.0.0.1:20"]; 2]
    );

    slave.unregister();
    assert_eq!(route(&mut client, "T"), None);
    let cluster = client
        .call_ok(&Request::new(Code::GET_BROKER_CLUSTER_INFO))
        .unwrap();
    assert_eq!(cluster.json_body(), Ok(ClusterInfo::default()));
}

#[test]
fn a_replaced_broker_cannot_remove_its_successor() {
    let node = Node::namesrv().start();
    let (mut old, mut new) = (
        Broker::new(&node, "a", 0, 10),
        Broker::new(&node, "a", 0, 20),
    );
    old.register(1, &["T"]);
    new.register(1, &["T"]);
    old.unregister();
    assert_eq!(brokers(&mut connect(&node), "T"), ["a 0=127.0.0.1:20"]);
}

#[test]
fn a_silent_broker_expires_and_loses_its_connection() {
    let node = Node::namesrv()
        .set("brokerExpiryMillis", 50)
        .set("scanNotActiveBrokerInterval", 10);
    let node = node.set("serverChannelMaxIdleTimeSeconds", 0).start();
    let mut broker = Broker::new(&node, "a", 0, 10);
    broker.register(1, &["T"]);
    assert!(matches!(broker.link.receive(), Err(Error::Closed)));
    assert_eq!(route(&mut connect(&node), "T"), None);
}

#[test]
fn a_version_query_tells_whether_to_register() {
    let node = Node::namesrv().start();
    let mut broker = Broker::new(&node, "a", 0, 10);
    let unknown = broker.query_version(1);
    assert_eq!(
        (unknown.required("changed"), unknown.body()),
        (Ok(true), &b""[..])
    );
    broker.register(1, &[]);
    for (counter, changed) in [(1, false), (2, true)] {
        let reply = broker.query_version(counter);
        assert_eq!(
            (reply.required("changed"), reply.json_body()),
            (Ok(changed), Ok(version(1)))
        );
    }
}

#[test]
fn a_wiped_permission_lasts_until_the_version_changes() {
    let node = Node::namesrv().start();
    let (mut broker, mut client) = (Broker::new(&node, "a", 0, 10), connect(&node));
    let perm = || route(&mut connect(&node), "T").unwrap().queue_datas[0].perm;
    let mut change = |code, key| {
        client
            .call_ok(&Request::new(code).field("brokerName", "a"))
            .unwrap()
            .required::<i32>(key)
    };
    broker.register(1, &["T", "U"]);
    assert_eq!(
        change(Code::WIPE_WRITE_PERM_OF_BROKER, "wipeTopicCount"),
        Ok(2)
    );
    broker.register(1, &["T", "U"]);
    assert_eq!(perm(), Perm::READ);
    assert_eq!(
        change(Code::ADD_WRITE_PERM_OF_BROKER, "addTopicCount"),
        Ok(2)
    );
    assert_eq!(perm(), Perm::READ_WRITE);
    assert_eq!(
        change(Code::WIPE_WRITE_PERM_OF_BROKER, "wipeTopicCount"),
        Ok(2)
    );
    broker.register(2, &["T"]);
    assert_eq!(perm(), Perm::READ_WRITE);
}

#[test]
fn topics_are_listed_and_deleted_by_cluster() {
    let node = Node::namesrv().start();
    let (mut east, client) = (Broker::new(&node, "a", 0, 10), &mut connect(&node));
    let mut west = Broker {
        cluster: "West",
        ..Broker::new(&node, "b", 0, 20)
    };
    east.register(1, &["F0"]);
    let flagged = (0..4).map(|flag| TopicConfig {
        topic_sys_flag: flag,
        ..TopicConfig::new(format!("F{flag}"), 1)
    });
    west.link
        .call_ok(&west.registration(&body(1, flagged), false))
        .unwrap();
    for (code, expected) in [
        (
            Code::GET_ALL_TOPIC_LIST_FROM_NAMESERVER,
            &["F0", "F1", "F2", "F3"][..],
        ),
        (Code::GET_TOPICS_BY_CLUSTER, &["F0"]),
        (Code::GET_UNIT_TOPIC_LIST, &["F1", "F3"]),
        (Code::GET_HAS_UNIT_SUB_TOPIC_LIST, &["F2", "F3"]),
        (Code::GET_HAS_UNIT_SUB_UNUNIT_TOPIC_LIST, &["F2"]),
        (
            Code::GET_SYSTEM_TOPIC_LIST_FROM_NS,
            &["East", "West", "a", "b"],
        ),
    ] {
        assert_eq!(
            list(client, Request::new(code).field("cluster", "East")).topic_list,
            expected,
            "{code}"
        );
    }
    assert_eq!(
        list(client, Request::new(Code::GET_SYSTEM_TOPIC_LIST_FROM_NS))
            .broker_addr
            .unwrap(),
        "127.0.0.1:10"
    );

    let delete = Request::new(Code::DELETE_TOPIC_IN_NAMESRV).field("topic", "F0");
    client
        .call_ok(&delete.clone().field("clusterName", "East"))
        .unwrap();
    assert_eq!(brokers(client, "F0"), ["b 0=127.0.0.1:20"]);
    client.call_ok(&delete).unwrap();
    assert_eq!(route(client, "F0"), None);
}

#[test]
fn a_hundred_thousand_topics_arrive_in_parts() {
    let node = Node::namesrv().start();
    let (mut broker, client) = (Broker::new(&node, "a", 0, 10), &mut connect(&node));
    for part in 0..4 {
        let topics = (0..25_000).map(|n| TopicConfig::new(format!("T{part}-{n}"), 1));
        broker
            .link
            .call_ok(&broker.registration(&body(part, topics), part > 0))
            .unwrap();
    }
    broker.register(4, &["OneMore"]);
    assert_eq!(
        list(
            client,
            Request::new(Code::GET_ALL_TOPIC_LIST_FROM_NAMESERVER)
        )
        .topic_list
        .len(),
        100_001
    );
    assert!(
        ["T0-0", "T3-24999", "OneMore"]
            .iter()
            .all(|topic| route(client, topic).is_some())
    );
}

#[test]
fn bad_requests_are_refused_and_change_nothing() {
    let node = Node::namesrv().start();
    let (broker, client) = (Broker::new(&node, "a", 0, 10), &mut connect(&node));
    let good = broker.registration(&body(1, [TopicConfig::new("T", 1)]), false);
    for bad in [
        good.clone().field("bodyCrc32", 1),
        good.clone().field("compressed", true),
        good.clone().field("brokerId", "zero"),
        good.clone().field("brokerName", "x".repeat(2000)),
        good.field("bodyCrc32", 0).body("{"),
        Request::new(Code::GET_ROUTEINFO_BY_TOPIC),
        kv(Code::PUT_KV_CONFIG, "n", "no value"),
    ] {
        assert_eq!(code_of(client, bad), ResponseCode::SYSTEM_ERROR);
    }
    assert_eq!(
        code_of(client, Request::new(Code(9999))),
        ResponseCode::REQUEST_CODE_NOT_SUPPORTED
    );
    assert_eq!(route(client, "T"), None);
}

#[test]
fn the_kv_config_survives_a_kill_and_a_damaged_file() {
    let mut node = Node::namesrv().start();
    let mut client = connect(&node);
    for key in ["kept", "deleted"] {
        client
            .call_ok(&kv(Code::PUT_KV_CONFIG, "n", key).field("value", "订单 \"1\""))
            .unwrap();
    }
    client
        .call_ok(&kv(Code::DELETE_KV_CONFIG, "n", "deleted"))
        .unwrap();
    node.kill();
    std::fs::write(node.dir().join("namesrv/kvConfig.json"), "{\"configT").unwrap();
    node.restart();

    let client = &mut connect(&node);
    assert_eq!(
        client
            .call_ok(&kv(Code::GET_KV_CONFIG, "n", "kept"))
            .unwrap()
            .required::<String>("value")
            .unwrap(),
        "订单 \"1\""
    );
    let table: KvTable = client
        .call_ok(&kv(Code::GET_KVLIST_BY_NAMESPACE, "n", ""))
        .unwrap()
        .json_body()
        .unwrap();
    assert_eq!(Vec::from_iter(table.table.into_keys()), ["kept"]);
    for absent in [
        kv(Code::GET_KV_CONFIG, "n", "deleted"),
        kv(Code::GET_KVLIST_BY_NAMESPACE, "other", ""),
    ] {
        assert_eq!(code_of(client, absent), ResponseCode::QUERY_NOT_FOUND);
    }
}

#[test]
fn a_kv_change_that_cannot_be_saved_is_refused_and_not_served() {
    let node = Node::namesrv().start();
    let client = &mut connect(&node);
    let put = kv(Code::PUT_KV_CONFIG, "n", "k");
    assert_eq!(
        code_of(client, put.clone().field("value", "x".repeat(9 << 20))),
        ResponseCode::SYSTEM_ERROR
    );
    let _ = std::fs::remove_dir_all(node.dir().join("namesrv"));
    std::fs::write(
        node.dir().join("namesrv"),
        "a file in the directory's place",
    )
    .unwrap();
    assert_eq!(
        code_of(client, put.field("value", "v")),
        ResponseCode::SYSTEM_ERROR
    );
    assert_eq!(
        code_of(client, kv(Code::GET_KV_CONFIG, "n", "k")),
        ResponseCode::QUERY_NOT_FOUND
    );
}

#[test]
fn order_topics_reach_brokers_at_once_and_routes_when_enabled() {
    let mut node = Node::namesrv().start();
    let (mut broker, client) = (Broker::new(&node, "a", 0, 10), &mut connect(&node));
    client
        .call_ok(&kv(Code::PUT_KV_CONFIG, "ORDER_TOPIC_CONFIG", "T").field("value", "a:4"))
        .unwrap();
    assert_eq!(
        broker.register(1, &["T"]).body(),
        br#"{"table":{"T":"a:4"}}"#
    );
    assert_eq!(route(client, "T").unwrap().order_topic_conf, None);

    let update = |lines: &'static str| Request::new(Code::UPDATE_NAMESRV_CONFIG).body(lines);
    assert_eq!(
        code_of(
            client,
            update("orderMessageEnable=true\nkvConfigPath=elsewhere")
        ),
        ResponseCode::SYSTEM_ERROR
    );
    assert_eq!(route(client, "T").unwrap().order_topic_conf, None);
    client.call_ok(&update("orderMessageEnable=true")).unwrap();
    assert_eq!(route(client, "T").unwrap().order_topic_conf.unwrap(), "a:4");

    assert!(node.terminate().success());
    node.restart();
    let config = connect(&node)
        .call_ok(&Request::new(Code::GET_NAMESRV_CONFIG))
        .unwrap();
    assert!(
        str::from_utf8(config.body())
            .unwrap()
            .lines()
            .any(|line| line == "orderMessageEnable=true")
    );
}

#[test]
fn running_out_of_descriptors_stops_no_connection_and_not_the_listener() {
    let node = Node::namesrv().start();
    let mut early = connect(&node);
    assert_eq!(route(&mut early, "T"), None);
    let open = std::fs::read_dir(format!("/proc/{}/fd", node.pid().as_raw_nonzero()))
        .unwrap()
        .count() as u64;
    let few = Rlimit {
        current: Some(open + 8),
        maximum: Some(open + 8),
    };
    prlimit(Some(node.pid()), Resource::Nofile, few).unwrap();

    let crowd: Vec<_> = (0..32).map(|_| connect(&node)).collect();
    node.wait_for_log("cannot accept a connection");
    assert_eq!(route(&mut early, "T"), None);
    drop(crowd);
    wait_until("a new connection to be served", || {
        connect(&node)
            .call(&Request::new(Code::GET_BROKER_CLUSTER_INFO))
            .is_ok()
    });
}

fn zone_route(client: &mut Client, zone: &str, mode: bool) -> Vec<String> {
    let request = Request::new(Code::GET_ROUTEINFO_BY_TOPIC)
        .field("topic", "TBW102")
        .field("__ZONE_NAME", zone)
        .field("__ZONE_MODE", mode);
    let route: TopicRouteData = client.call_ok(&request).unwrap().json_body().unwrap();
    let names = Vec::from_iter(
        route
            .broker_datas
            .iter()
            .map(|it| it.broker_name.to_string()),
    );
    assert!(
        route
            .queue_datas
            .iter()
            .map(|it| &it.broker_name)
            .eq(&names)
    );
    names
}

#[test]
fn a_client_in_zone_mode_gets_the_brokers_of_its_zone_and_those_without_a_master() {
    let node = Node::namesrv().start();
    let mut real = Node::broker(&[node.namesrv_addr()]);
    let mut command = real.command();
    command.env("ROCKETMQ_ZONE", "East");
    real.spawn(command);
    real.wait_until_ready();
    let enter = |name, id, port, zone: Option<&str>| {
        let mut broker = Broker::new(&node, name, id, port);
        let request = broker.registration(&body(1, [TopicConfig::new("TBW102", 1)]), false);
        let request = request.optional_field("__ZONE_NAME", zone);
        broker.link.call_ok(&request).unwrap();
        broker
    };
    let mut master = enter("west", 0, 1000, Some("west"));
    let _others = [
        enter("west", 1, 1010, Some("east")),
        enter("nowhere", 0, 1020, None),
    ];
    let client = &mut connect(&node);
    let all = ["broker-a", "nowhere", "west"];
    wait_until("every broker", || zone_route(client, "east", false) == all);
    assert_eq!(zone_route(client, " ", true), all);
    assert_eq!(zone_route(client, "east", true), ["broker-a"]);
    assert_eq!(zone_route(client, "WEST", true), ["west"]);
    assert_eq!(zone_route(client, "north", true), [""; 0]);
    master.unregister();
    assert_eq!(zone_route(client, "north", true), ["west"]);
}

#[test]
fn a_broker_that_needs_what_the_name_server_lacks_is_refused_by_name() {
    use std::io::{Read, Write};

    let node = Node::namesrv().start();
    let mut broker = Broker::new(&node, "a", 0, 1000);
    let topics = body(1, [TopicConfig::new("T", 1)]);
    let compressed_with = |static_topics: u32| {
        let mut plain = Vec::new();
        let compressed = topics.encode(true);
        let mut decoder = flate2::read::ZlibDecoder::new(&*compressed);
        decoder.read_to_end(&mut plain).unwrap();
        *plain.last_chunk_mut().unwrap() = static_topics.to_be_bytes();
        let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
        encoder.write_all(&plain).unwrap();
        let request = broker.request(Code::REGISTER_BROKER);
        request
            .field("compressed", true)
            .body(encoder.finish().unwrap())
    };
    let plain_with = |map: &str| {
        let text = r#"{"topicConfigSerializeWrapper":{"topicQueueMappingInfoMap":MAP}}"#;
        broker
            .request(Code::REGISTER_BROKER)
            .body(text.replace("MAP", map))
    };
    let acting = |is_on| {
        broker
            .registration(&topics, false)
            .field("enableActingMaster", is_on)
    };
    let cases = [
        (acting(true), acting(false), "enableActingMaster"),
        (compressed_with(1), compressed_with(0), "static topics"),
        (
            plain_with(r#"{"T":{"totalQueues":8}}"#),
            plain_with("{}"),
            "static topics",
        ),
    ];
    for (refused, taken, cause) in cases {
        let refusal = broker.link.call(&refused).unwrap().success().unwrap_err();
        assert!(refusal.remark.contains(cause), "{refusal}");
        broker.link.call_ok(&taken).unwrap();
    }
}
