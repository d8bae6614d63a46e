//! What name servers learn from a broker, and when.

mod common;
#[path = "registration/fixtures.rs"]
mod fixtures;

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use common::{Node, Ports, wait_for, wait_until};
use corestage::model::Perm;
use corestage::protocol::body::TopicList;
use corestage::protocol::{Request, RequestCode};
use fixtures::{Broker, Recorder, address_server, ask, config, route};

fn names(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("{number:0127}"))
}

#[test]
fn routes_follow_the_topics_and_end_with_the_broker() {
    for compressed in ["compressedRegister=false", "compressedRegister=true"] {
        let nodes = [Node::namesrv().start(), Node::namesrv().start()];
        let addresses = nodes.each_ref().map(Node::namesrv_addr);
        let broker = Broker::start(config(&addresses, &[compressed]), ["A", "B"]);
        broker.put_topics(&["B", "C"], 7);
        for address in addresses {
            let queues =
                || ["A", "B", "C"].map(|name| Some(route(address, name)?.write_queue_nums));
            wait_until("the routes", || queues() == [Some(4), Some(7), Some(7)]);
        }
        broker.stop();
        for address in addresses {
            wait_until("the routes to go", || route(address, "A").is_none());
        }
    }
}

#[test]
fn a_change_sends_only_the_changed_topics_once() {
    let recorder = Recorder::start();
    let broker = Broker::start(config(&[recorder.address], &[]), names(500));
    let first = recorder.expect_registration().topics;
    assert_eq!(first.topic_config_table.len(), 500);

    broker.put_topics(&["X", "Y", "X"], 1);
    let change = recorder.expect_registration().topics;
    assert_eq!(
        change.topic_config_table.keys().collect::<Vec<_>>(),
        ["X", "Y"]
    );
    assert_ne!(change.data_version, first.data_version);

    broker.stop();
    let farewell = recorder.expect(RequestCode::UNREGISTER_BROKER);
    assert_eq!(
        farewell.required("brokerAddr"),
        Ok("127.0.0.1:10911".to_owned())
    );
}

#[test]
fn a_restarted_name_server_gets_every_topic_without_waiting_for_the_period() {
    let mut node = Node::namesrv().start();
    let address = node.namesrv_addr();
    let mut config = config(&[], &[]);
    config.namesrv_addr = vec![format!("localhost:{}", address.port())];
    let recorder = Recorder::start();
    config.namesrv_addr.push(recorder.address.to_string());
    config.register_name_server_period = std::time::Duration::from_secs(60);
    let broker = Broker::start(config, ["A", "B"]);
    wait_for("the first route", || route(address, "A"));

    node.kill();
    broker.put_topics(&["C"], 1);
    node.restart();
    wait_for("the old route", || route(address, "A"));
    wait_for("the new route", || route(address, "C"));

    // The other name server, on the same period, has seen no renewal yet.
    broker.stop();
    recorder.expect_registration();
    recorder.expect_registration();
    recorder.expect(RequestCode::UNREGISTER_BROKER);
}

#[test]
fn name_servers_that_are_down_or_silent_hold_up_no_other() {
    let down = Ports::claim();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let node = Node::namesrv().start();
    let addresses = [
        down.namesrv(),
        silent.local_addr().unwrap(),
        node.namesrv_addr(),
    ];
    // A request to the silent one takes longer to time out than this test is willing to wait.
    let broker = Broker::start(config(&addresses, &[]), ["A", "B"]);
    broker.put_topics(&["C"], 1);
    wait_for("the route", || route(node.namesrv_addr(), "C"));
    broker.stop();
    wait_until("the route to go", || {
        route(node.namesrv_addr(), "C").is_none()
    });
}

#[test]
fn a_table_larger_than_a_frame_registers() {
    const TOPICS: usize = 100_000;
    let node = Node::namesrv().start();
    let address = node.namesrv_addr();
    let _broker = Broker::start(config(&[address], &[]), names(TOPICS));
    let last = names(TOPICS).last().unwrap();
    wait_for("the last topic", || route(address, &last));
    let list = ask(
        address,
        Request::new(RequestCode::GET_ALL_TOPIC_LIST_FROM_NAMESERVER),
    );
    assert_eq!(
        list.json_body::<TopicList>().unwrap().topic_list.len(),
        TOPICS
    );
}

#[test]
fn a_renewal_repeats_the_version_unless_a_topic_changed() {
    let start = |force: &str| {
        let recorder = Recorder::start();
        let settings = ["registerNameServerPeriod=0", force];
        let broker = Broker::start(config(&[recorder.address], &settings), ["A", "B"]);
        let version = recorder.expect_registration().topics.data_version;
        (broker, recorder, version)
    };
    let (_broker, forced, version) = start("forceRegister=true");
    let (changing, changed, _) = start("forceRegister=true");
    changing.put_topics(&["C"], 1);
    let (quiet, asked, asked_version) = start("forceRegister=false");

    forced.expect(RequestCode::QUERY_DATA_VERSION);
    assert_eq!(forced.expect_registration().topics.data_version, version);

    let change = changed.expect_registration().topics;
    let renewal = changed.expect_registration().topics;
    assert_eq!(renewal.topic_config_table.len(), 3);
    assert_ne!(renewal.data_version, change.data_version);

    let query = asked.expect(RequestCode::QUERY_DATA_VERSION);
    assert_eq!(query.json_body(), Ok(asked_version));
    quiet.stop();
    asked.expect(RequestCode::UNREGISTER_BROKER);
}

#[test]
fn a_broker_permission_replaces_that_of_the_topics_at_once() {
    let node = Node::namesrv().start();
    let address = node.namesrv_addr();
    let perm = || Some(route(address, "A")?.perm);
    let broker = Broker::start(config(&[address], &["brokerPermission=4"]), ["A", "B"]);
    assert_eq!(wait_for("the route", perm), Perm::READ);
    broker.configure(config(&[address], &["brokerPermission=6"]));
    wait_until("write permission", || perm() == Some(Perm::READ_WRITE));
}

#[test]
fn the_order_topics_of_the_name_server_reach_the_broker() {
    let node = Node::namesrv().start();
    let put = Request::new(RequestCode::PUT_KV_CONFIG)
        .field("namespace", "ORDER_TOPIC_CONFIG")
        .field("key", "A")
        .field("value", "broker-a:4");
    ask(node.namesrv_addr(), put).success().unwrap();
    let broker = Broker::start(config(&[node.namesrv_addr()], &[]), ["A", "B"]);
    let order = wait_for("the order topics", || {
        broker.topics.order.lock().unwrap().take()
    });
    assert_eq!(order.table["A"], "broker-a:4");
}

#[test]
fn the_broker_follows_the_address_server() {
    let nodes = [Node::namesrv().start(), Node::namesrv().start()];
    let [old, new] = nodes.each_ref().map(Node::namesrv_addr);
    let list = Arc::new(Mutex::new(old.to_string()));
    let domain = format!("rocketmq.namesrv.domain={}", address_server(list.clone()));
    let settings = [
        "fetchNamesrvAddrByAddressServer=true",
        "fetchNamesrvAddrInterval=50",
        &domain,
    ];
    let _broker = Broker::start(config(&[], &settings), ["A", "B"]);
    wait_for("the first name server's route", || route(old, "A"));

    *list.lock().unwrap() = new.to_string();
    wait_for("the second name server's route", || route(new, "A"));
    wait_until("the first route to go", || route(old, "A").is_none());
}
